/* The forward and backward passes of `plain_mlp`.

One panel of rows goes through all layers while it is in the cache. Its input and every layer's
output lie one after another in a slot. Sums over rows are taken in an order that does not depend
on the threads, so neither does any result.
*/
#include <string.h>

#include "kernels.h"

enum {
    BLOCK = 8 * PANEL,       /* rows whose deltas are kept at a time */
    WORTH_A_THREAD = 1 << 20 /* multiplications */
};

typedef struct {
    const Network *network, *gradient;
    Size rows, slot, start[MOST_LAYERS + 2]; /* a slot's size, and where each layer starts in it */
    const float *from;
    float *to, *saved, *work;
    bool add;
} Job;

static Job plan(const Network *network, Size rows) {
    Job job = {.network = network, .rows = rows};
    for (int layer = 0; layer <= network->layers; layer++)
        job.start[layer + 1] = job.start[layer] + network->width[layer] * PANEL;
    job.slot = job.start[network->layers + 1];
    return job;
}

int useful_threads(const Network *network, Size rows, int threads) {
    Size weights = 0;
    for (int layer = 0; layer < network->layers; layer++)
        weights += network->width[layer] * network->width[layer + 1];
    return (int)MIN(threads, weights * rows / WORTH_A_THREAD);
}

/* Rows past the last are zero up to the end of their vector, and so add nothing to a gradient. */
static void to_panel(const float *matrix, Size rows, Size width, float *panel) {
    for (Size feature = 0; rows % ALIGNMENT && feature < width; feature++)
        memset(panel + feature * PANEL + rows - rows % ALIGNMENT, 0, ALIGNMENT * sizeof(float));
    instructions->transpose(matrix, width, rows, width, panel, PANEL);
}

static void from_panel(const float *panel, Size rows, Size width, float *matrix) {
    instructions->transpose(panel, PANEL, width, rows, matrix, width);
}

Size saved_size(const Network *network, Size rows) {
    return parts(rows, PANEL) * plan(network, rows).slot + ALIGNMENT;
}

static void forward_panel(void *given, Size panel, int thread) {
    const Job *job = given;
    const Network *net = job->network;
    const Size *width = net->width, first = panel * PANEL, rows = MIN(job->rows - first, PANEL);
    float *slot = job->saved ? job->saved + panel * job->slot : job->work + thread * job->slot;
    to_panel(job->from + first * width[0], rows, width[0], slot);
    for (int layer = 0; layer < net->layers; layer++) {
        float *in = slot + job->start[layer], *out = slot + job->start[layer + 1];
        Size inputs = width[layer], outputs = width[layer + 1];
        instructions->product(net->weight[layer], inputs, 1, outputs, inputs, net->bias[layer], in,
                              out, rows);
        if (layer + 1 < net->layers)
            instructions->activate(out, outputs, rows, net->tanh);
        else
            from_panel(out, rows, outputs, job->to + first * outputs);
    }
}

bool dense_forward(const Network *network, const float *x, Size rows, float *y, float *saved,
                   int threads) {
    Job job = plan(network, rows);
    threads = useful_threads(network, rows, threads);
    job.from = x;
    job.to = y;
    if (saved)
        job.saved = aligned(saved);
    else if (!(job.work = scratch(thread_slots(threads) * job.slot)))
        return false;
    run_tasks(forward_panel, &job, parts(rows, PANEL), threads);
    return true;
}

/* The gradient by every layer's output, before its activation. */
static void deltas_of_panel(void *given, Size panel, int thread) {
    const Job *job = given;
    const Network *net = job->network;
    const Size *width = net->width, first = panel * PANEL, rows = MIN(job->rows - first, PANEL);
    float *slot = job->saved + panel * job->slot, *deltas = job->work + panel * job->slot;
    Size last = width[net->layers];
    to_panel(job->from + first * last, rows, last, deltas + job->start[net->layers]);
    for (int layer = net->layers - 1; layer >= (job->to ? 0 : 1); layer--) {
        float *in = deltas + job->start[layer], *out = deltas + job->start[layer + 1];
        Size inputs = width[layer], outputs = width[layer + 1];
        instructions->product(net->weight[layer], 1, inputs, inputs, outputs, NULL, out, in, rows);
        if (layer)
            instructions->times_slope(in, slot + job->start[layer], inputs, rows, net->tanh);
        else
            from_panel(in, rows, inputs, job->to + first * inputs);
    }
}

/* The tasks count through each layer's outputs in turn. */
static void gradient_of_outputs(void *given, Size task, int thread) {
    const Job *job = given;
    const Size *width = job->network->width;
    int layer = 0;
    while (task >= parts(width[layer + 1], TASK_OUTPUTS))
        task -= parts(width[++layer], TASK_OUTPUTS);
    Size first = task * TASK_OUTPUTS, inputs = width[layer];
    instructions->weight_gradient(
        job->work + job->start[layer + 1] + first * PANEL,
        MIN(width[layer + 1] - first, TASK_OUTPUTS), job->saved + job->start[layer], inputs,
        job->slot, job->rows, job->add, job->gradient->weight[layer] + first * inputs,
        job->gradient->bias[layer] + first);
}

bool dense_backward(const Network *network, float *saved, const float *by_output, Size rows,
                    const Network *gradient, bool add, float *by_input, int threads) {
    Job job = plan(network, rows);
    if (!(job.work = scratch(parts(MIN(rows, BLOCK), PANEL) * job.slot))) return false;
    job.gradient = gradient;
    Size tasks = 0;
    for (int layer = 1; layer <= network->layers; layer++)
        tasks += parts(network->width[layer], TASK_OUTPUTS);
    for (Size first = 0; first == 0 || first < rows; first += BLOCK) {
        job.rows = MIN(rows - first, BLOCK);
        job.saved = aligned(saved) + first / PANEL * job.slot;
        job.from = by_output + first * network->width[network->layers];
        job.to = by_input ? by_input + first * network->width[0] : NULL;
        job.add = add || first > 0;
        int useful = useful_threads(network, job.rows, threads);
        run_tasks(deltas_of_panel, &job, parts(job.rows, PANEL), useful);
        if (gradient) run_tasks(gradient_of_outputs, &job, tasks, useful);
    }
    return true;
}
