/* The compiled back end. Each kernel computes what a plain torch function defines.

All matrices are contiguous float32, row by row. Callers hold the GIL, so one kernel runs at a time.
*/
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t Size;

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Unlike fminf and fmaxf, this keeps a NaN. */
static inline float clamp(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

/* `ObservationNormalizer.limited` */
static inline float limited(float x, float limit, bool squashes) {
    if (!(fabsf(x) > limit)) return x;
    return copysignf(squashes ? limit * (logf(MIN(fabsf(x) / limit, FLT_MAX)) + 1) : limit, x);
}

/* threads.c */

typedef void Task(void *job, Size index, int thread);

/* Runs `task` for each index below `count`. No result may depend on which thread takes which. */
void run_tasks(Task *task, void *job, Size count, int threads);
/* A bound on the `thread` that a task is told, when `threads` are asked for. */
int thread_slots(int threads);
/* Aligned memory that is valid until the next call, or NULL. */
float *scratch(Size floats);

/* vector.h, once for each instruction set.

A panel holds PANEL rows of a matrix transposed, as [features][PANEL]. Vectors then run along the
rows, so layers of any width fill them, and the weights are read where they lie.
*/

enum { PANEL = 64, ALIGNMENT = 16 };

static inline Size parts(Size count, Size size) { return (count + size - 1) / size; }

static inline float *aligned(float *memory) {
    return memory + -((uintptr_t)memory / sizeof(float)) % ALIGNMENT;
}

typedef struct {
    float *weights, *mean, *square;
    const float *gradient;
    float epsilon, gradient_scale, decay, step_size, square_scale;
} AdamStep;

/* c += a x b, or with a `bias` c = relu(bias + a x b). `columns` is a multiple of ALIGNMENT.

The rows of `a` and `c` begin at the offsets `..._rows`, or without those at a stride. A row of `a`
is several `segments` of `length` entries, which are a `step` apart. Rows of `c` may overlap.
*/
typedef struct {
    Size rows, columns, segments, segment_stride, length, step, a_stride, b_stride, c_stride;
    const Size *a_rows, *c_rows;
    const float *a, *b, *bias;
    float *c;
} PatchProduct;

/* One feature under batch norm, over `rows` in whole panels that are a `stride` apart. `x` is its
   value, which gets standardised, and `across` further lies `x * weight + bias`. */
typedef struct {
    float *x;
    const float *is_live;
    Size rows, stride, across;
    float mean, scale, weight, bias;
} Feature;

typedef struct {
    const char *name;
    bool (*supported)(void);
    void (*transpose)(const float *from, Size from_stride, Size rows, Size columns, float *to,
                      Size to_stride);
    void (*product)(const float *weights, Size output_stride, Size input_stride, Size outputs,
                    Size inputs, const float *bias, const float *in, float *out, Size rows);
    void (*activate)(float *panel, Size features, Size rows, bool tanh);
    void (*times_slope)(float *delta, const float *output, Size features, Size rows, bool tanh);
    void (*weight_gradient)(const float *delta, Size outputs, const float *in, Size inputs,
                            Size panel_stride, Size rows, bool add, float *weights, float *bias);
    float (*live_sum)(const Feature *feature, float center, bool square);
    void (*standardize)(const Feature *feature);
    void (*standardize_backward)(const Feature *feature, float share, float *delta,
                                 float *by_weight, float *by_bias);
    void (*patch_product)(const PatchProduct *product);
    double (*sum_of_squares)(const float *x, Size count);
    void (*adam)(const AdamStep *step, Size start, Size end);
} InstructionSet;

extern const InstructionSet avx512, avx2, portable, *instructions;

/* dense.c */

enum { MOST_LAYERS = 16, TASK_OUTPUTS = 24 /* of a layer's gradient */ };

typedef struct {
    int layers;
    bool tanh;
    Size width[MOST_LAYERS + 1];
    float *weight[MOST_LAYERS], *bias[MOST_LAYERS];
} Network;

int useful_threads(const Network *network, Size rows, int threads);
Size saved_size(const Network *network, Size rows);
/* These return false if memory ran out. `saved`, `gradient` and `by_input` may be NULL. */
bool dense_forward(const Network *network, const float *x, Size rows, float *y, float *saved,
                   int threads);
bool dense_backward(const Network *network, float *saved, const float *by_output, Size rows,
                    const Network *gradient, float *by_input, int threads);

/* batch_norm.c */

/* A norm for the input of each layer. Without `live [rows]`, the running `mean` and `variance`
   standardise. With it the live rows' own do, and the running ones follow them by `momentum`. */
typedef struct {
    float *weight[MOST_LAYERS], *bias[MOST_LAYERS], *mean[MOST_LAYERS], *variance[MOST_LAYERS];
    const bool *live;
    float momentum, epsilon;
} BatchNorms;

Size normed_size(const Network *network, Size rows);
void normed_forward(const Network *network, const BatchNorms *norms, const float *x, Size rows,
                    float *y, float *saved, int threads);
/* `gradient` and `by_norms` may both be NULL, and so may `by_input`. */
bool normed_backward(const Network *network, const BatchNorms *norms, float *saved,
                     const float *by_output, Size rows, const Network *gradient,
                     const BatchNorms *by_norms, float *by_input, int threads);

/* convolutions.c */

typedef struct {
    Size channels, height, width;
} Shape;

/* `count` images [channels][height][width], and the layers that they go through.

A weight is [kernel][kernel][inputs][outputs] going forward, and so is its gradient, which its
bias's follows. Going backward it is [kernel][outputs][kernel][inputs].
*/
typedef struct {
    int layers;
    Size count, kernel[MOST_LAYERS], stride[MOST_LAYERS];
    Shape shape[MOST_LAYERS + 1];
    bool is_bytes; /* or else the images are floats */
    bool squashes;
    const void *images;
    const float *scale, *center, *limit, *weight[MOST_LAYERS], *bias[MOST_LAYERS];
} Convolutions;

/* Of all layers' outputs for one image, which `saved` holds. */
Size convolved_size(const Convolutions *net);
bool convolve(const Convolutions *net, float *output, float *saved, int threads);
bool convolve_backward(const Convolutions *net, float *saved, const float *by_output,
                       float *restrict gradient, int threads);

/* adam.c */

/* Returns the gradient's norm. `steps` and `skipped` count the steps taken and passed over. */
double adam_step(AdamStep step, Size count, float *steps, float *skipped, double lr,
                 double weight_decay, double max_norm, double loss, int threads);

/* losses.c */

/* A head's output for `rows` samples. Each row has `width` entries, and begins with the `choices`
   of all `branches`. `mask [rows][choices]` may be NULL. */
typedef struct {
    Size rows, width, choices, branches, continuous;
    const int64_t *sizes;
    const float *raw;
    const bool *mask;
} Head;

static inline bool is_legal(const Head *head, Size row, Size choice) {
    return !head->mask || head->mask[row * head->choices + choice];
}

/* Over a row's choices from `start` to `end`. Returns the entropy. */
float softmax(const Head *head, Size row, Size start, Size end, float *p, float *log_p);

/* What the rows hold beside their observations. Only those that are `live` count. */
typedef struct {
    const bool *live;
    const float *continuous;
    const int64_t *discrete;
    const float *target, *weight, *advantage, *log_prob, *value;
} Samples;

typedef struct {
    const float *log_std;
    float clip, entropy_weight; /* a negative clip stands for none */
    bool clip_each_part;
} PolicyLoss;

/* Each returns its loss, and writes its gradients `by_...` and `stats [statistics][rows]`. */
double policy_loss(const Head *head, const Samples *samples, const PolicyLoss *settings,
                   float *by_raw, float *by_log_std, float *stats, float *work);
double value_loss(const float *value, Size rows, Size streams, const Samples *samples,
                  const float *active, float clip, float weight, float *by_value, float *stats);
double td_loss(const Head *head, const Samples *samples, bool huber, float *by_raw, float *stats);
double soft_q_loss(const Head *head, const Samples *samples, const float *q, float *by_q,
                   float *stats);
void squash(const Head *head, const float *noise, float *action, float *entropy);
double soft_policy_loss(const Head *head, const bool *live, const float *q, const float *entropy,
                        const float *log_temperature, float entropy_share, float *by_q,
                        float *by_raw, float *by_log_temperature, float *stats, float *work);
void squash_backward(const Head *head, const bool *live, const float *noise, const float *action,
                     const float *by_action, float temperature, float *by_raw);

/* acting.c */

void epsilon_greedy(const Head *head, const bool *explores, const float *uniform, int64_t *chosen);
void softmax_draw(const Head *head, const float *gumbel, int64_t *chosen, float *log_prob,
                  float *work);
void normalize(const float *x, Size rows, Size size, const float *scale, const float *center,
               const float *limit, bool squashes, float *restrict y);
