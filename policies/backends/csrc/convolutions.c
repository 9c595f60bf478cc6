/* An `ImageEncoder`'s normalisation, convolutions and ReLUs, forward and backward.

One image goes through all layers while it is in the cache. It is held as [height][width][channels],
so each row of a patch is contiguous, and all three passes are products that read it in place.
*/
#include <string.h>

#include "kernels.h"

/* Each task adds up the gradient of its own images, so the sum does not depend on the threads. */
enum { MOST_TASKS = 16, FEWEST_IMAGES = 8 };
enum { BYTE_VALUES = 256 };

typedef struct {
    const Convolutions *net;
    /* By layer: where each patch begins in its input, and each entry within a patch. */
    Size *corners[MOST_LAYERS], *entries[MOST_LAYERS];
    /* Where each layer's input lies in a thread's slot, and its gradient in a task's. */
    Size start[MOST_LAYERS + 2], gradient_start[MOST_LAYERS + 1], slot, tasks;
    const float *by_output;
    float *output, *saved, *slots, *gradients;
    /* [channels][BYTE_VALUES], for images of bytes */
    float *normalized_bytes;
} Job;

static Size pixels(Shape shape) { return shape.height * shape.width; }

static Size patch_size(const Convolutions *net, int layer) {
    return net->kernel[layer] * net->kernel[layer] * net->shape[layer].channels;
}

static Size rounded(Size floats) { return (floats + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

Size convolved_size(const Convolutions *net) {
    Size size = 0;
    for (int layer = 1; layer <= net->layers; layer++)
        size += pixels(net->shape[layer]) * net->shape[layer].channels;
    return size;
}

static float normalized(const Convolutions *net, Size channel, float pixel) {
    float limit = net->limit[channel];
    return limited((pixel - net->center[channel]) * net->scale[channel], limit, net->squashes);
}

static bool plan(Job *job, int threads) {
    const Convolutions *net = job->net;
    Size offsets = 0;
    for (int layer = 0; layer <= net->layers; layer++) {
        Shape shape = net->shape[layer];
        job->start[layer + 1] = job->start[layer] + rounded(pixels(shape) * shape.channels);
        if (layer == net->layers) break;
        Size patch = patch_size(net, layer), outputs = net->shape[layer + 1].channels;
        job->gradient_start[layer + 1] = job->gradient_start[layer] + (patch + 1) * outputs;
        offsets += pixels(net->shape[layer + 1]) + patch;
    }
    job->slot = job->start[net->layers + 1];
    Size slots = thread_slots(threads) * job->slot;
    Size gradients = job->tasks * job->gradient_start[net->layers];
    Size table = net->is_bytes ? net->shape[0].channels * BYTE_VALUES : 0;
    if (!(job->slots = scratch(slots + gradients + table + offsets * sizeof(Size) / sizeof(float))))
        return false;
    job->gradients = job->slots + slots;
    job->normalized_bytes = job->gradients + gradients;
    for (Size at = 0; at < table; at++)
        job->normalized_bytes[at] = normalized(net, at / BYTE_VALUES, at % BYTE_VALUES);
    Size *offset = (Size *)(job->normalized_bytes + table);
    for (int layer = 0; layer < net->layers; layer++) {
        Shape in = net->shape[layer], out = net->shape[layer + 1];
        Size row = net->kernel[layer] * in.channels;
        job->corners[layer] = offset;
        for (Size y = 0; y < out.height; y++)
            for (Size x = 0; x < out.width; x++)
                *offset++ = (y * in.width + x) * net->stride[layer] * in.channels;
        job->entries[layer] = offset;
        for (Size y = 0; y < net->kernel[layer]; y++)
            for (Size k = 0; k < row; k++) *offset++ = y * in.width * in.channels + k;
    }
    return true;
}

static void normalize_image(const Job *job, Size image, float *restrict to) {
    const Convolutions *net = job->net;
    const Size channels = net->shape[0].channels, count = pixels(net->shape[0]);
    for (Size channel = 0; channel < channels; channel++) {
        Size start = (image * channels + channel) * count;
        if (net->is_bytes) {
            const uint8_t *from = (const uint8_t *)net->images + start;
            const float *table = job->normalized_bytes + channel * BYTE_VALUES;
#pragma GCC unroll 4
            for (Size at = 0; at < count; at++) to[at * channels + channel] = table[from[at]];
        } else {
            const float *from = (const float *)net->images + start;
            for (Size at = 0; at < count; at++)
                to[at * channels + channel] = normalized(net, channel, from[at]);
        }
    }
}

/* The output of `layer - 1`, in the saved memory if there is any. */
static float *input_of(const Job *job, int layer, Size image, float *slot) {
    if (!layer || !job->saved) return slot + job->start[layer];
    return job->saved + image * convolved_size(job->net) + job->start[layer] - job->start[1];
}

static void forward_image(void *given, Size image, int thread) {
    const Job *job = given;
    const Convolutions *net = job->net;
    float *slot = job->slots + thread * job->slot;
    normalize_image(job, image, slot);
    for (int layer = 0; layer < net->layers; layer++) {
        Shape in = net->shape[layer], out = net->shape[layer + 1];
        instructions->patch_product(&(PatchProduct){
            .rows = pixels(out), .columns = out.channels, .bias = net->bias[layer],
            .a = input_of(job, layer, image, slot), .a_rows = job->corners[layer],
            .segments = net->kernel[layer], .segment_stride = in.width * in.channels,
            .length = net->kernel[layer] * in.channels, .step = 1,
            .b = net->weight[layer], .b_stride = out.channels,
            .c = input_of(job, layer + 1, image, slot), .c_stride = out.channels});
    }
    Shape last = net->shape[net->layers];
    instructions->transpose(input_of(job, net->layers, image, slot), last.channels, pixels(last),
                            last.channels, job->output + image * pixels(last) * last.channels,
                            pixels(last));
}

bool convolve(const Convolutions *net, float *output, float *saved, int threads) {
    Job job = {.net = net, .output = output, .saved = saved};
    if (!plan(&job, threads)) return false;
    run_tasks(forward_image, &job, net->count, threads);
    return true;
}

/* Past the normalised image, the `slot` holds the gradient by each layer's output. */
static void backward_image(const Job *job, Size image, float *slot, float *gradient) {
    const Convolutions *net = job->net;
    Shape last = net->shape[net->layers];
    normalize_image(job, image, slot);
    instructions->transpose(job->by_output + image * pixels(last) * last.channels, pixels(last),
                            last.channels, pixels(last), slot + job->start[net->layers],
                            last.channels);
    for (int layer = net->layers - 1; layer >= 0; layer--) {
        Shape in = net->shape[layer], out = net->shape[layer + 1];
        Size patch = patch_size(net, layer), row = net->kernel[layer] * in.channels;
        float *restrict delta = slot + job->start[layer + 1], *by_input = slot + job->start[layer];
        float *by_weight = gradient + job->gradient_start[layer];
        float *restrict by_bias = by_weight + patch * out.channels;
        const float *output = input_of(job, layer + 1, image, slot);
        for (Size at = 0; at < pixels(out) * out.channels; at++)
            delta[at] = output[at] <= 0 ? 0 : delta[at];
        for (Size at = 0; at < pixels(out) * out.channels; at += out.channels)
            for (Size channel = 0; channel < out.channels; channel++)
                by_bias[channel] += delta[at + channel];
        instructions->patch_product(&(PatchProduct){
            .rows = patch, .columns = out.channels,
            .a = input_of(job, layer, image, slot), .a_rows = job->entries[layer],
            .segments = out.height, .segment_stride = net->stride[layer] * in.width * in.channels,
            .length = out.width, .step = net->stride[layer] * in.channels,
            .b = delta, .b_stride = out.channels, .c = by_weight, .c_stride = out.channels});
        if (!layer) break;
        memset(by_input, 0, pixels(in) * in.channels * sizeof(float));
        for (Size y = 0; y < net->kernel[layer]; y++)
            instructions->patch_product(&(PatchProduct){
                .rows = pixels(out), .columns = row, .a = delta, .a_stride = out.channels,
                .segments = 1, .length = out.channels, .step = 1,
                .b = net->weight[layer] + y * out.channels * row, .b_stride = row,
                .c = by_input + y * in.width * in.channels, .c_rows = job->corners[layer]});
    }
}

static void backward_images(void *given, Size task, int thread) {
    const Job *job = given;
    Size size = job->gradient_start[job->net->layers], count = job->net->count;
    float *gradient = memset(job->gradients + task * size, 0, size * sizeof(float));
    for (Size image = task * count / job->tasks; image < (task + 1) * count / job->tasks; image++)
        backward_image(job, image, job->slots + thread * job->slot, gradient);
}

bool convolve_backward(const Convolutions *net, float *saved, const float *by_output,
                       float *restrict gradient, int threads) {
    Job job = {.net = net, .saved = saved, .by_output = by_output};
    job.tasks = MAX(MIN(net->count / FEWEST_IMAGES, MOST_TASKS), 1);
    if (!plan(&job, threads)) return false;
    run_tasks(backward_images, &job, job.tasks, threads);
    Size size = job.gradient_start[net->layers];
    memcpy(gradient, job.gradients, size * sizeof(float));
    for (Size task = 1; task < job.tasks; task++)
        for (Size at = 0; at < size; at++) gradient[at] += job.gradients[task * size + at];
    return true;
}
