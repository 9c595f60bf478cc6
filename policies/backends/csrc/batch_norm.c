/* The forward and backward passes of a `LayeredMLP` with batch norm.

Statistics need all rows, so every panel goes through one layer before any goes through the next.
A panel's slot has each layer's input twice: standardised, and then as the weights read it. The last
layer's output follows.
*/
#include <math.h>
#include <string.h>

#include "kernels.h"

typedef struct {
    const Network *network, *gradient;
    const BatchNorms *norms;
    int layer;
    Size rows, padded, count /* of live rows, at least 1 */, slot, start[MOST_LAYERS + 1];
    /* `deltas` are laid out as `slots`. `scales` has one for each feature, by `start / PANEL`. */
    float *slots, *deltas, *scales, *is_live;
} Job;

static Job plan(const Network *network, const BatchNorms *norms, Size rows, float *saved) {
    Job job = {.network = network, .norms = norms, .rows = rows};
    for (int layer = 0; layer < network->layers; layer++)
        job.start[layer + 1] = job.start[layer] + 2 * network->width[layer] * PANEL;
    job.slot = job.start[network->layers] + network->width[network->layers] * PANEL;
    job.padded = parts(rows, PANEL) * PANEL;
    if (!saved) return job;
    for (Size row = 0; norms->live && row < rows; row++) job.count += norms->live[row];
    job.count = MAX(job.count, 1);
    job.slots = aligned(saved);
    job.is_live = job.slots + parts(rows, PANEL) * job.slot;
    job.scales = job.is_live + job.padded;
    return job;
}

Size normed_size(const Network *network, Size rows) {
    Job job = plan(network, NULL, rows, NULL);
    return ALIGNMENT + parts(rows, PANEL) * job.slot + job.padded + job.slot / PANEL;
}

/* Where the job's layer has a feature standardised. What its weights read is `across` further. */
static Size place(const Job *job, Size first_row, Size feature) {
    return first_row / PANEL * job->slot + job->start[job->layer] + feature * PANEL;
}

static Size across(const Job *job) { return job->network->width[job->layer] * PANEL; }

static float *scale_of(const Job *job, Size feature) {
    return job->scales + job->start[job->layer] / PANEL + feature;
}

static Feature feature_of(const Job *job, Size feature) {
    return (Feature){
        .x = job->slots + place(job, 0, feature), .is_live = job->is_live, .rows = job->padded,
        .stride = job->slot, .across = across(job),
        .weight = job->norms->weight[job->layer][feature],
        .bias = job->norms->bias[job->layer][feature]};
}

static void follow(float *running, float latest, float momentum) {
    if (momentum && isfinite(latest)) *running += momentum * (latest - *running);
}

static void standardize(const Job *job) {
    const BatchNorms *norms = job->norms;
    float *means = norms->mean[job->layer], *variances = norms->variance[job->layer];
    for (Size at = 0; at < job->network->width[job->layer]; at++) {
        Feature feature = feature_of(job, at);
        float mean = means[at], variance = variances[at];
        if (norms->live) {
            mean = instructions->live_sum(&feature, 0, false) / job->count;
            variance = instructions->live_sum(&feature, mean, true) / job->count + norms->epsilon;
            follow(means + at, mean, norms->momentum);
            follow(variances + at, variance, norms->momentum);
        }
        feature.mean = mean;
        feature.scale = *scale_of(job, at) = 1 / sqrtf(variance);
        instructions->standardize(&feature);
    }
}

static void forward_panel(void *given, Size panel, int thread) {
    const Job *job = given;
    const Network *net = job->network;
    const int layer = job->layer;
    float *in = job->slots + place(job, panel * PANEL, 0) + across(job);
    if (layer) instructions->activate(in, net->width[layer], PANEL, net->tanh);
    instructions->product(net->weight[layer], net->width[layer], 1, net->width[layer + 1],
                          net->width[layer], net->bias[layer], in, in + across(job), PANEL);
}

/* Rows past the last are zero, and so add nothing to a gradient. */
static void to_panels(const Job *job, const float *matrix, Size width, float *panel) {
    for (Size row = 0; row < job->rows; row += PANEL, panel += job->slot) {
        if (job->rows - row < PANEL) memset(panel, 0, width * PANEL * sizeof(float));
        instructions->transpose(matrix + row * width, width, MIN(job->rows - row, PANEL), width,
                                panel, PANEL);
    }
}

static void from_panels(const Job *job, const float *panel, Size width, float *matrix) {
    for (Size row = 0; row < job->rows; row += PANEL, panel += job->slot)
        instructions->transpose(panel, PANEL, width, MIN(job->rows - row, PANEL),
                                matrix + row * width, width);
}

void normed_forward(const Network *network, const BatchNorms *norms, const float *x, Size rows,
                    float *y, float *saved, int threads) {
    Job job = plan(network, norms, rows, saved);
    for (Size row = 0; row < job.padded; row++)
        job.is_live[row] = row < rows && (!norms->live || norms->live[row]);
    to_panels(&job, x, network->width[0], job.slots);
    for (job.layer = 0; job.layer < network->layers; job.layer++) {
        standardize(&job);
        run_tasks(forward_panel, &job, parts(rows, PANEL), useful_threads(network, rows, threads));
    }
    from_panels(&job, job.slots + job.start[job.layer], network->width[job.layer], y);
}

static void backward_panel(void *given, Size panel, int thread) {
    const Job *job = given;
    const Network *net = job->network;
    const Size inputs = net->width[job->layer], at = place(job, panel * PANEL, 0) + across(job);
    instructions->product(net->weight[job->layer], 1, inputs, inputs, net->width[job->layer + 1],
                          NULL, job->deltas + at + across(job), job->deltas + at, PANEL);
    if (job->layer)
        instructions->times_slope(job->deltas + at, job->slots + at, inputs, PANEL, net->tanh);
}

static void gradient_of_outputs(void *given, Size task, int thread) {
    const Job *job = given;
    const int layer = job->layer;
    const Size first = task * TASK_OUTPUTS, *width = job->network->width + layer;
    instructions->weight_gradient(
        job->deltas + job->start[layer + 1] + first * PANEL, MIN(width[1] - first, TASK_OUTPUTS),
        job->slots + job->start[layer] + across(job), width[0], job->slot, job->padded, false,
        job->gradient->weight[layer] + first * width[0], job->gradient->bias[layer] + first);
}

static void standardize_backward(const Job *job, const BatchNorms *gradient) {
    const float share = job->norms->live ? 1.0f / job->count : 0;
    for (Size at = 0; at < job->network->width[job->layer]; at++) {
        Feature feature = feature_of(job, at);
        feature.scale = *scale_of(job, at);
        float by_weight, by_bias, *delta = job->deltas + place(job, 0, at);
        instructions->standardize_backward(&feature, share, delta, &by_weight, &by_bias);
        if (!gradient) continue;
        gradient->weight[job->layer][at] = by_weight;
        gradient->bias[job->layer][at] = by_bias;
    }
}

bool normed_backward(const Network *network, const BatchNorms *norms, float *saved,
                     const float *by_output, Size rows, const Network *gradient,
                     const BatchNorms *by_norms, float *by_input, int threads) {
    Job job = plan(network, norms, rows, saved);
    if (!(job.deltas = scratch(parts(rows, PANEL) * job.slot))) return false;
    job.gradient = gradient;
    threads = useful_threads(network, rows, threads);
    job.layer = network->layers;
    to_panels(&job, by_output, network->width[job.layer], job.deltas + job.start[job.layer]);
    while (job.layer--) {
        Size tasks = parts(network->width[job.layer + 1], TASK_OUTPUTS);
        if (gradient) run_tasks(gradient_of_outputs, &job, tasks, threads);
        run_tasks(backward_panel, &job, parts(rows, PANEL), threads);
        standardize_backward(&job, by_norms);
    }
    if (by_input) from_panels(&job, job.deltas, network->width[0], by_input);
    return true;
}
