/* The compiled back end. Each kernel computes what a plain torch function defines.

All matrices are contiguous float32, row by row. Callers hold the GIL, so one call runs at a time.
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
/* Aligned memory that is valid until this thread's next call, or NULL. A kernel that calls others
   takes `outer_scratch`. */
float *scratch(Size floats);
float *outer_scratch(Size floats);

/* vector.h, once for each instruction set.

A panel holds PANEL rows of a matrix transposed, as [features][PANEL]. Vectors then run along the
rows, so layers of any width fill them, and the weights are read where they lie.
*/

enum { PANEL = 64, ALIGNMENT = 16 };

static inline Size parts(Size count, Size size) { return (count + size - 1) / size; }

/* The next `floats` of some scratch memory. */
static inline float *carve(float **memory, Size floats) { return (*memory += floats) - floats; }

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
/* These return false if memory ran out. `saved`, `gradient` and `by_input` may be NULL. The
   `gradient` is set, or with `add` added to. */
bool dense_forward(const Network *network, const float *x, Size rows, float *y, float *saved,
                   int threads);
bool dense_backward(const Network *network, float *saved, const float *by_output, Size rows,
                    const Network *gradient, bool add, float *by_input, int threads);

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

/* `steps` and `skipped` count the steps taken and passed over. */
typedef struct {
    AdamStep step;
    Size count;
    float *steps, *skipped;
    double lr, weight_decay, max_norm;
} Adam;

/* Returns the gradient's norm. */
double adam_step(const Adam *adam, double loss, int threads);

/* normalizers.c */

/* A `Normalizer` of `size` entries, or with `held` an `ObservationNormalizer`. */
typedef struct {
    Size size;
    double *count, *mean, *variance, floor;
    float *scale, *center;
    const bool *held;
} Moments;

/* What an `ObservationNormalizer` computes with. */
typedef struct {
    const float *scale, *center, *limit;
    bool squashes;
} Standardizer;

/* A `RewardScale` of one stream. */
typedef struct {
    double *count, *squares;
    float *unit;
} RewardScale;

void normalize(const Standardizer *by, const float *x, Size rows, Size size, float *restrict y);
/* `work` has room for 2 x size. */
void pool_moments(const Moments *moments, const float *x, const bool *counts, Size rows,
                  double *work);
/* Returns the factor from the old unit to the new. */
float follow_rewards(const RewardScale *scale, const float *reward, const bool *live, Size rows);

/* heads.c */

/* A head's output for `rows` samples. Each row has `width` entries, and begins with the `choices`
   of all `branches`. `mask [rows][choices]` may be NULL. */
typedef struct {
    Size rows, width, choices, branches, continuous;
    const int64_t *sizes;
    const float *raw;
    const bool *mask;
} Head;

/* As in policies/branches.py, policies/distributions.py and policies/heads.py */
static const float ILLEGAL = -1e30f, HALF_LOG_TAU = 0.918938533f;
static const float LOWEST_LOG_STD = -5, HIGHEST_LOG_STD = 2;

static inline bool is_legal(const Head *head, Size row, Size choice) {
    return !head->mask || head->mask[row * head->choices + choice];
}

static inline float gaussian_log_prob(float noise, float log_std) {
    return -0.5f * noise * noise - (log_std + HALF_LOG_TAU);
}

/* Over a row's choices from `start` to `end`. Returns the entropy. */
float softmax(const Head *head, Size row, Size start, Size end, float *p, float *log_p);
/* The Q-value of a choice in the branch of `size` that begins at `start`. */
float q_value(const Head *head, Size row, Size start, Size size, Size choice);
/* Draws the continuous action. `entropy [2][rows]` is minus its log-density, then its deviation. */
void squash(const Head *head, const float *noise, float *action, float *entropy);

/* One row under SAC's policy. `entropies` are by part of the action, the continuous one first. */
typedef struct {
    float *p, *log_p, *entropies, expected[2], bonus;
} SoftValue;

/* `q [2][rows][choices]` is the critics' at the action that `squash` drew, with its `entropy`. */
void soft_value(const Head *head, Size row, const float *q, const float *entropy,
                const float *temperature, SoftValue *found);

/* losses.c and steps.c */

/* What rows hold beside their observations. Only those that are `live` count. */
typedef struct {
    const bool *live;
    const float *continuous;
    const int64_t *discrete;
    const float *target, *weight, *advantage, *log_prob, *value, *noise;
} Samples;

typedef enum { POLICY, VALUE, TD, SOFT_Q, SOFT_POLICY } TermKind;

/* One network's term of a loss, for all minibatches of a stack. It shares no gradient with another
   term, so terms can run side by side. `head` has one minibatch's rows.

   `learned` is a policy's log_std, or SAC's log_temperature. The `critics` of a SOFT_POLICY read
   `critic_inputs`, which end with the action. `sums` are the statistics' over the live rows, and
   `each` is one of them for every row. A negative `clip` stands for none.
*/
typedef struct {
    TermKind kind;
    Network network, gradient, critics[2];
    Head head;
    Samples samples;
    const float *features, *critic_inputs, *learned, *active;
    float *by_features, *by_learned, *each;
    double *sums, loss;
    float clip, entropy_weight, value_weight, entropy_share;
    bool clip_each_part, huber, lacked_memory;
} Term;

/* Some rows of one minibatch. A live one has this `share` in a mean. */
typedef struct {
    Head head;
    Samples samples;
    float share, *by_raw, *each;
} Block;

/* Each returns its loss, writes `by_raw`, and adds to the term's `sums` and `by_learned`. `work`
   has room for 5 x width + 2. */
double policy_loss(const Term *term, const Block *block, float *work);
double value_loss(const Term *term, const Block *block);
double td_loss(const Term *term, const Block *block);
double soft_q_loss(const Term *term, const Block *block);
double soft_policy_loss(const Term *term, const Block *block, const float *q, const float *entropy,
                        float *by_q, float *work);
void squash_backward(const Term *term, const Block *block, const float *action,
                     const float *by_action);

/* Writes the gradient of one minibatch, and returns its loss. */
double minibatch_gradient(Term *terms, Size count, Size minibatch, int threads);

/* targets.c */

/* What came of the rows `[steps][columns]`. */
typedef struct {
    Size steps, columns;
    const float *reward;
    const bool *terminated, *live;
    float gamma;
} Outcome;

/* A `StateValue` of one stream, with its output layer. */
typedef struct {
    RewardScale rewards;
    Moments returns;
    Size inputs;
    float *weight, *bias;
} ValueScale;

typedef struct {
    float lam;
    bool vtrace, normalize_rewards, center_values, normalize_advantages, popart;
} Estimator;

void n_step(const Outcome *outcome, float unit, float *total, float *discount, int64_t *end);
void best_values(const Head *head, const Head *chooser, float *value);
/* `work` has room for 5 x width + 2. */
void soft_values(const Head *head, const float *q, const float *entropy,
                 const float *log_temperature, float *expected, float *bonus, float *work);
void log_probs(const Head *head, const float *log_std, const Samples *samples, float *log_prob,
               float *ratio, float *work);
/* `value [steps + 1][columns]` is the critic's output. Returns the explained variance. */
double estimate(const Outcome *outcome, const Estimator *how, const ValueScale *critic,
                const float *ratio, float *value, float *advantage, float *target);

/* acting.c */

typedef enum { EPSILON_GREEDY, SAMPLE, SAMPLE_SQUASHED } Rule;

/* All branches have the same size. `by_row` is noise for exploring or for the continuous part, and
   `by_choice` is [size][rows][branches]. `log_prob` may be NULL. */
typedef struct {
    Rule rule;
    const float *epsilon, *log_std, *by_row, *by_choice;
    float *continuous, *log_prob;
    int64_t *discrete;
} Choice;

/* `work` has room for 2 x choices. */
void choose(const Head *head, const Choice *choice, float *work);
