/* The losses of PPO, Q-learning and SAC, with their gradients by the networks' outputs.

`learner/algorithms` defines them. As there, a row that is not live has a share of 0 in the loss.
*/
#include <string.h>

#include "kernels.h"

static const float LARGEST_LOG_RATIO = 20; /* as in learner/losses.py */

enum { APPROX_KL, CLIP_FRACTION, POLICY_GAIN, ENTROPY, ACTION_STD, POLICY_STATS };

/* Adds one probability ratio to a row's `stats`, and returns the loss's slope by its logarithm. */
static float surrogate(float log_ratio, float log_prob, float advantage, float clip, float *stats) {
    double exact = exp(clamp(log_ratio, -INFINITY, LARGEST_LOG_RATIO));
    stats[APPROX_KL] += exact - 1 - log_ratio;
    if (clip < 0) {
        stats[POLICY_GAIN] += log_prob * advantage;
        return -advantage;
    }
    float gain = (float)exact * advantage, cap = advantage + clip * fabsf(advantage);
    stats[POLICY_GAIN] += gain > cap ? cap : gain;
    if (fabs(exact - 1) > clip) stats[CLIP_FRACTION] = 1;
    return gain > cap || log_ratio > LARGEST_LOG_RATIO ? 0 : -gain;
}

/* `each` is approx_kl. */
double policy_loss(const Term *term, const Block *block, float *work) {
    const Head *head = &block->head;
    const Samples *samples = &block->samples;
    const Size dims = head->continuous, parts = dims + head->branches;
    const float *log_std = term->learned, bonus = term->entropy_weight;
    float *log_prob = carve(&work, parts), *slope = carve(&work, parts);
    float *entropies = carve(&work, parts), *precision = carve(&work, dims), *log_p = work;
    float deviation = 0, gaussian_entropy = 0;
    for (Size d = 0; d < dims; d++) {
        precision[d] = expf(-log_std[d]);
        deviation += expf(log_std[d]) / dims;
        gaussian_entropy += log_std[d] + (0.5f + HALF_LOG_TAU);
    }
    double sums[POLICY_STATS] = {0};
    for (Size row = 0; row < head->rows; row++) {
        const float *mean = head->raw + row * head->width + head->choices;
        const float *before = samples->log_prob + row * parts, advantage = samples->advantage[row];
        const int64_t *chosen = samples->discrete + row * head->branches;
        /* These two lie in `by_raw`, until the gradient overwrites them. */
        float *p = block->by_raw + row * head->width, *noise = p + head->choices;
        float own[POLICY_STATS] = {[ENTROPY] = gaussian_entropy, [ACTION_STD] = deviation};

        for (Size d = 0; d < dims; d++) {
            noise[d] = (samples->continuous[row * dims + d] - mean[d]) * precision[d];
            log_prob[d] = gaussian_log_prob(noise[d], log_std[d]);
        }
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++]) {
            entropies[b] = softmax(head, row, start, start + head->sizes[b], p, log_p);
            own[ENTROPY] += entropies[b];
            log_prob[dims + b] = log_p[start + chosen[b]];
        }

        if (term->clip_each_part) {
            for (Size k = 0; k < parts; k++)
                slope[k] = surrogate(log_prob[k] - before[k], log_prob[k], advantage, term->clip, own);
        } else {
            float log_ratio = 0, joint = 0;
            for (Size k = 0; k < parts; k++) {
                log_ratio += log_prob[k] - before[k];
                joint += log_prob[k];
            }
            float common = surrogate(log_ratio, joint, advantage, term->clip, own);
            for (Size k = 0; k < parts; k++) slope[k] = common;
        }

        float share = samples->live[row] ? block->share : 0;
        for (Size d = 0; d < dims; d++) {
            term->by_learned[d] += share * slope[d] * (noise[d] * noise[d] - 1) - share * bonus;
            noise[d] *= share * slope[d] * precision[d];
        }
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++])
            for (Size c = start; c < start + head->sizes[b]; c++) {
                float by_log_prob = slope[dims + b] * ((c == start + chosen[b]) - p[c]);
                float by_entropy = bonus * p[c] * (log_p[c] + entropies[b]);
                p[c] = is_legal(head, row, c) ? share * (by_log_prob + by_entropy) : 0;
            }
        block->each[row] = own[APPROX_KL];
        for (int s = 0; samples->live[row] && s < POLICY_STATS; s++) sums[s] += own[s];
    }
    for (int s = 0; s < POLICY_STATS; s++) term->sums[s] += sums[s];
    return -(sums[POLICY_GAIN] + bonus * sums[ENTROPY]) * block->share;
}

/* The statistics are each stream's loss. */
double value_loss(const Term *term, const Block *block) {
    const Samples *samples = &block->samples;
    const Size streams = block->head.width;
    const float *value = block->head.raw, clip = term->clip, one = term->value_weight * block->share;
    double loss = 0;
    for (Size s = 0; s < streams; s++) {
        double sum = 0;
        for (Size row = 0, at = s; row < block->head.rows; row++, at += streams) {
            float error = value[at] - samples->target[at], slope = 2 * error;
            if (clip >= 0 && !(fabsf(value[at] - samples->value[at]) <= clip)) {
                float moved = clamp(value[at] - samples->value[at], -clip, clip);
                float clipped = samples->value[at] + moved - samples->target[at];
                if (!(fabsf(clipped) <= fabsf(error))) error = clipped, slope = 0;
            }
            block->by_raw[at] = (samples->live[row] ? one : 0) * term->active[s] * slope;
            if (samples->live[row]) sum += error * error * term->active[s];
        }
        term->sums[s] += sum;
        loss += sum;
    }
    return loss * one;
}

/* The statistics are q_loss, q_mean and td_error, which is also `each`. */
double td_loss(const Term *term, const Block *block) {
    const Head *head = &block->head;
    const Samples *samples = &block->samples;
    const bool dueling = head->width > head->choices;
    double loss = 0, sums[3] = {0};
    memset(block->by_raw, 0, head->rows * head->width * sizeof(float));
    for (Size row = 0; row < head->rows; row++) {
        const int64_t *chosen = samples->discrete + row * head->branches;
        float q = 0, *by = block->by_raw + row * head->width;
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++])
            q += q_value(head, row, start, head->sizes[b], chosen[b]);
        float error = q - samples->target[row], near = clamp(error, -1, 1);
        float own = term->huber ? near * (error - 0.5f * near) : error * error;
        float share = samples->live[row] ? samples->weight[row] : 0;
        float slope = share * (term->huber ? near : 2 * error);
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++]) {
            if (!is_legal(head, row, start + chosen[b])) continue;
            by[start + chosen[b]] = slope;
            if (!dueling) continue;
            for (Size c = start; c < start + head->sizes[b]; c++) by[c] -= slope / head->sizes[b];
            by[head->choices] += slope / head->branches;
        }
        block->each[row] = error;
        if (!samples->live[row]) continue;
        loss += own * share;
        sums[0] += own, sums[1] += q, sums[2] += error;
    }
    for (int s = 0; s < 3; s++) term->sums[s] += sums[s];
    return loss;
}

/* Of one critic, which has one output if there are no branches. The statistics are its part of
   q_loss, and td_error, which is also `each`. */
double soft_q_loss(const Term *term, const Block *block) {
    const Head *head = &block->head;
    const Samples *samples = &block->samples;
    double loss = 0, sums[2] = {0};
    memset(block->by_raw, 0, head->rows * head->width * sizeof(float));
    for (Size row = 0; row < head->rows; row++) {
        const int64_t *chosen = samples->discrete + row * head->branches;
        const float *q = head->raw + row * head->width;
        float sum = head->branches ? 0 : q[0], *by = block->by_raw + row * head->width;
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++])
            sum += q[start + chosen[b]];
        float error = sum - samples->target[row];
        float share = samples->live[row] ? samples->weight[row] : 0;
        if (!head->branches) by[0] = share * error;
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++])
            by[start + chosen[b]] = share * error;
        block->each[row] = error;
        if (!samples->live[row]) continue;
        loss += 0.5f * error * error * share;
        sums[0] += 0.5f * error * error, sums[1] += error;
    }
    for (int s = 0; s < 2; s++) term->sums[s] += sums[s];
    return loss;
}

/* Minus the soft value, plus the temperatures' loss. `by_raw` gets the discrete part. The
   statistics are q_mean, entropy, temperature and action_std. */
double soft_policy_loss(const Term *term, const Block *block, const float *q, const float *entropy,
                        float *by_q, float *work) {
    const Head *head = &block->head;
    const Size rows = head->rows, width = MAX(head->choices, 1), first = head->continuous > 0;
    const Size parts = first + head->branches;
    const float *log_temperature = term->learned;
    float *temperature = carve(&work, parts);
    for (Size k = 0; k < parts; k++) temperature[k] = expf(log_temperature[k]);
    SoftValue soft = {.entropies = carve(&work, parts)};
    soft.log_p = work;
    double loss = 0, sums[4] = {0};
    for (Size row = 0; row < rows; row++) {
        float *p = soft.p = block->by_raw + row * head->width; /* until overwritten */
        soft_value(head, row, q, entropy, temperature, &soft);
        float share = block->samples.live[row] ? block->share : 0;
        float entropy_sum = 0, temperature_loss = 0;
        for (Size k = 0, start = 0; k < parts; k++) {
            float wanted = -head->continuous;
            if (k >= first) {
                Size end = start + head->sizes[k - first], legal = 0;
                for (; start < end; start++) legal += is_legal(head, row, start);
                wanted = term->entropy_share * logf(legal);
            }
            entropy_sum += soft.entropies[k];
            temperature_loss += log_temperature[k] * (soft.entropies[k] - wanted);
            term->by_learned[k] += share * (soft.entropies[k] - wanted);
        }

        /* The gradient goes to the lesser critic, or half to each of two that agree. */
        const float *expected = soft.expected, *qs[2] = {q + row * width, q + (rows + row) * width};
        float to_first = expected[0] < expected[1] ? 1 : expected[0] == expected[1] ? 0.5f : 0;
        float value = to_first * expected[0] + (1 - to_first) * expected[1] + soft.bonus;
        for (Size c = 0; c < width; c++) {
            float slope = -share * (head->branches ? p[c] : 1);
            by_q[row * width + c] = to_first * slope;
            by_q[(rows + row) * width + c] = (1 - to_first) * slope;
        }
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++]) {
            const float *lesser = qs[to_first == 0], *other = qs[to_first < 1];
            float mean = 0;
            for (Size c = start; c < start + head->sizes[b]; c++)
                mean += p[c] * 0.5f * (lesser[c] + other[c]);
            for (Size c = start; c < start + head->sizes[b]; c++) {
                float gain = 0.5f * (lesser[c] + other[c]) - mean;
                float by_entropy =
                    temperature[first + b] * p[c] * (soft.log_p[c] + soft.entropies[first + b]);
                p[c] = is_legal(head, row, c) ? share * (by_entropy - p[c] * gain) : 0;
            }
        }
        if (!block->samples.live[row]) continue;
        loss += temperature_loss - value;
        sums[0] += value, sums[1] += entropy_sum;
        sums[2] += temperature[0], sums[3] += entropy[rows + row];
    }
    for (int s = 0; s < 4; s++) term->sums[s] += sums[s];
    return loss * block->share;
}

/* The continuous part of that loss's gradient, from the critics' gradient `by_action`. */
void squash_backward(const Term *term, const Block *block, const float *action,
                     const float *by_action) {
    const Head *head = &block->head;
    const Size dims = head->continuous;
    const float temperature = expf(term->learned[0]), *noise = block->samples.noise;
    for (Size row = 0; row < head->rows; row++) {
        const float *log_std = head->raw + row * head->width + head->choices + dims;
        float *by_mean = block->by_raw + row * head->width + head->choices;
        float by_log_prob = (block->samples.live[row] ? block->share : 0) * temperature;
        for (Size d = 0, at = row * dims; d < dims; d++, at++) {
            float a = action[at], kept = clamp(log_std[d], LOWEST_LOG_STD, HIGHEST_LOG_STD);
            by_mean[d] = by_action[at] * (1 - a * a) + by_log_prob * 2 * a;
            float by_log_std = by_mean[d] * expf(kept) * noise[at] - by_log_prob;
            by_mean[dims + d] = kept == log_std[d] ? by_log_std : 0;
        }
    }
}
