/* The losses of PPO, Q-learning and SAC, with their gradients by the networks' outputs.

`learner/algorithms` defines them. As there, a row that is not live has a share of 0 in the loss.
*/
#include <math.h>
#include <string.h>

#include "kernels.h"

/* As in policies/branches.py, policies/distributions.py, policies/heads.py and learner/losses.py */
static const float ILLEGAL = -1e30f, HALF_LOG_TAU = 0.918938533f;
static const float LOWEST_LOG_STD = -5, HIGHEST_LOG_STD = 2, LARGEST_LOG_RATIO = 20;

static float share_of_one(const bool *live, Size rows) {
    Size count = 0;
    for (Size row = 0; row < rows; row++) count += live[row];
    return 1.0f / MAX(count, 1);
}

float softmax(const Head *head, Size row, Size start, Size end, float *p, float *log_p) {
    float most = -INFINITY, sum = 0, entropy = 0;
    for (Size c = start; c < end; c++) {
        log_p[c] = is_legal(head, row, c) ? head->raw[row * head->width + c] : ILLEGAL;
        most = MAX(log_p[c], most);
    }
    for (Size c = start; c < end; c++) sum += p[c] = expf(log_p[c] -= most);
    float log_sum = logf(sum), inverse = 1 / sum;
    for (Size c = start; c < end; c++) entropy -= (p[c] *= inverse) * (log_p[c] -= log_sum);
    return entropy;
}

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

/* `work` has room for 4 x width + choices. */
double policy_loss(const Head *head, const Samples *samples, const PolicyLoss *settings,
                   float *by_raw, float *by_log_std, float *stats, float *work) {
    const Size rows = head->rows, dims = head->continuous, parts = dims + head->branches;
    float *log_prob = work, *slope = log_prob + parts, *entropies = slope + parts;
    float *precision = entropies + parts, *log_p = precision + dims;
    float one = share_of_one(samples->live, rows), deviation = 0, gaussian_entropy = 0;
    for (Size d = 0; d < dims; d++) {
        precision[d] = expf(-settings->log_std[d]);
        deviation += expf(settings->log_std[d]) / dims;
        gaussian_entropy += settings->log_std[d] + (0.5f + HALF_LOG_TAU);
        by_log_std[d] = 0;
    }
    double loss = 0;
    for (Size row = 0; row < rows; row++) {
        const float *mean = head->raw + row * head->width + head->choices;
        const float *before = samples->log_prob + row * parts, advantage = samples->advantage[row];
        const int64_t *chosen = samples->discrete + row * head->branches;
        float *p = by_raw + row * head->width, *noise = p + head->choices; /* until overwritten */
        float own[POLICY_STATS] = {[ENTROPY] = gaussian_entropy, [ACTION_STD] = deviation};

        for (Size d = 0; d < dims; d++) {
            noise[d] = (samples->continuous[row * dims + d] - mean[d]) * precision[d];
            log_prob[d] = -0.5f * noise[d] * noise[d] - (settings->log_std[d] + HALF_LOG_TAU);
        }
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++]) {
            entropies[b] = softmax(head, row, start, start + head->sizes[b], p, log_p);
            own[ENTROPY] += entropies[b];
            log_prob[dims + b] = log_p[start + chosen[b]];
        }

        if (settings->clip_each_part) {
            for (Size k = 0; k < parts; k++)
                slope[k] = surrogate(log_prob[k] - before[k], log_prob[k], advantage,
                                     settings->clip, own);
        } else {
            float log_ratio = 0, joint = 0;
            for (Size k = 0; k < parts; k++) {
                log_ratio += log_prob[k] - before[k];
                joint += log_prob[k];
            }
            float common = surrogate(log_ratio, joint, advantage, settings->clip, own);
            for (Size k = 0; k < parts; k++) slope[k] = common;
        }

        float share = samples->live[row] ? one : 0, bonus = settings->entropy_weight;
        for (Size d = 0; d < dims; d++) {
            by_log_std[d] += share * slope[d] * (noise[d] * noise[d] - 1) - share * bonus;
            noise[d] *= share * slope[d] * precision[d];
        }
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++])
            for (Size c = start; c < start + head->sizes[b]; c++) {
                float by_log_prob = slope[dims + b] * ((c == start + chosen[b]) - p[c]);
                float by_entropy = bonus * p[c] * (log_p[c] + entropies[b]);
                p[c] = is_legal(head, row, c) ? share * (by_log_prob + by_entropy) : 0;
            }
        for (int s = 0; s < POLICY_STATS; s++) stats[s * rows + row] = own[s];
        if (samples->live[row]) loss -= own[POLICY_GAIN] + bonus * own[ENTROPY];
    }
    return loss * one;
}

/* The statistics are each stream's loss. A negative `clip` stands for none. */
double value_loss(const float *value, Size rows, Size streams, const Samples *samples,
                  const float *active, float clip, float weight, float *by_value, float *stats) {
    float one = weight * share_of_one(samples->live, rows);
    double loss = 0;
    for (Size row = 0; row < rows; row++)
        for (Size s = 0, at = row * streams; s < streams; s++, at++) {
            float error = value[at] - samples->target[at], slope = 2 * error;
            if (clip >= 0 && !(fabsf(value[at] - samples->value[at]) <= clip)) {
                float moved = clamp(value[at] - samples->value[at], -clip, clip);
                float clipped = samples->value[at] + moved - samples->target[at];
                if (!(fabsf(clipped) <= fabsf(error))) error = clipped, slope = 0;
            }
            stats[s * rows + row] = error * error * active[s];
            by_value[at] = (samples->live[row] ? one : 0) * active[s] * slope;
            if (samples->live[row]) loss += stats[s * rows + row];
        }
    return loss * one;
}

/* The statistics are q_loss, q_mean and td_error. A dueling head has its value after the choices. */
double td_loss(const Head *head, const Samples *samples, bool huber, float *by_raw, float *stats) {
    const Size rows = head->rows;
    const bool dueling = head->width > head->choices;
    double loss = 0;
    memset(by_raw, 0, rows * head->width * sizeof(float));
    for (Size row = 0; row < rows; row++) {
        const float *raw = head->raw + row * head->width;
        const int64_t *chosen = samples->discrete + row * head->branches;
        float q = 0, *by = by_raw + row * head->width;
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++]) {
            float score = raw[start + chosen[b]];
            if (dueling) {
                float sum = 0;
                for (Size c = start; c < start + head->sizes[b]; c++) sum += raw[c];
                score = score - sum / head->sizes[b] + raw[head->choices] / head->branches;
            }
            q += is_legal(head, row, start + chosen[b]) ? score : ILLEGAL;
        }
        float error = q - samples->target[row], near = clamp(error, -1, 1);
        float each = huber ? near * (error - 0.5f * near) : error * error;
        float slope = (samples->live[row] ? samples->weight[row] : 0) * (huber ? near : 2 * error);
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++]) {
            if (!is_legal(head, row, start + chosen[b])) continue;
            by[start + chosen[b]] = slope;
            if (!dueling) continue;
            for (Size c = start; c < start + head->sizes[b]; c++) by[c] -= slope / head->sizes[b];
            by[head->choices] += slope / head->branches;
        }
        stats[row] = each;
        stats[rows + row] = q;
        stats[2 * rows + row] = error;
        if (samples->live[row]) loss += each * samples->weight[row];
    }
    return loss;
}

/* `q` is [2][rows][choices], or has one column without branches. The statistics are q_loss and
   td_error. */
double soft_q_loss(const Head *head, const Samples *samples, const float *q, float *by_q,
                   float *stats) {
    const Size rows = head->rows, width = MAX(head->choices, 1);
    double loss = 0;
    memset(by_q, 0, 2 * rows * width * sizeof(float));
    for (Size row = 0; row < rows; row++) {
        const int64_t *chosen = samples->discrete + row * head->branches;
        float share = samples->live[row] ? samples->weight[row] : 0, errors[2];
        for (int critic = 0; critic < 2; critic++) {
            Size at = (critic * rows + row) * width;
            float sum = head->branches ? 0 : q[at];
            for (Size b = 0, start = at; b < head->branches; start += head->sizes[b++])
                sum += q[start + chosen[b]];
            errors[critic] = sum - samples->target[row];
            if (!head->branches) by_q[at] = share * errors[critic];
            for (Size b = 0, start = at; b < head->branches; start += head->sizes[b++])
                by_q[start + chosen[b]] = share * errors[critic];
        }
        stats[row] = 0.5f * (errors[0] * errors[0] + errors[1] * errors[1]);
        stats[rows + row] = errors[0];
        if (samples->live[row]) loss += stats[row] * share;
    }
    return loss;
}

/* Draws the continuous action. `entropy [2][rows]` is minus its log-density, then its deviation. */
void squash(const Head *head, const float *noise, float *action, float *entropy) {
    const Size rows = head->rows, dims = head->continuous;
    for (Size row = 0; row < rows; row++) {
        const float *mean = head->raw + row * head->width + head->choices;
        float log_prob = 0, deviations = 0;
        for (Size d = 0, at = row * dims; d < dims; d++, at++) {
            float log_std = clamp(mean[dims + d], LOWEST_LOG_STD, HIGHEST_LOG_STD);
            float deviation = expf(log_std), drawn = mean[d] + deviation * noise[at];
            double tail = exp(-2 * fabsf(drawn));
            float log_slope = 2 * (0.693147181f - fabsf(drawn) - logf(1 + tail));
            action[at] = copysign((1 - tail) / (1 + tail), drawn);
            log_prob += -0.5f * noise[at] * noise[at] - (log_std + HALF_LOG_TAU) - log_slope;
            deviations += deviation;
        }
        entropy[row] = -log_prob;
        entropy[rows + row] = deviations / MAX(dims, 1);
    }
}

/* Minus the soft value, plus the temperatures' loss. `q` is the critics' at the action that
   `squash` drew, with its `entropy`. `by_raw` gets the discrete part. The statistics are q_mean,
   entropy and temperature. `work` has room for choices + 2 x branches + 1. */
double soft_policy_loss(const Head *head, const bool *live, const float *q, const float *entropy,
                        const float *log_temperature, float entropy_share, float *by_q,
                        float *by_raw, float *by_log_temperature, float *stats, float *work) {
    const Size rows = head->rows, width = MAX(head->choices, 1), first = head->continuous > 0;
    float *log_p = work, *entropies = log_p + head->choices;
    float *temperature = entropies + head->branches, one = share_of_one(live, rows);
    for (Size k = 0; k < first + head->branches; k++) {
        temperature[k] = expf(log_temperature[k]);
        by_log_temperature[k] = 0;
    }
    double loss = 0;
    for (Size row = 0; row < rows; row++) {
        const float *qs[2] = {q + row * width, q + (rows + row) * width};
        float *p = by_raw + row * head->width, share = live[row] ? one : 0; /* until overwritten */
        float bonus = 0, entropy_sum = 0, temperature_loss = 0;
        for (Size k = 0, start = 0; k < first + head->branches; k++) {
            float own = entropy[row], wanted = -head->continuous;
            if (k >= first) {
                Size end = start + head->sizes[k - first], legal = 0;
                own = entropies[k - first] = softmax(head, row, start, end, p, log_p);
                for (; start < end; start++) legal += is_legal(head, row, start);
                wanted = entropy_share * logf(legal);
            }
            bonus += temperature[k] * own;
            entropy_sum += own;
            temperature_loss += log_temperature[k] * (own - wanted);
            by_log_temperature[k] += share * (own - wanted);
        }

        float expected[2] = {0, 0};
        for (int critic = 0; critic < 2; critic++)
            for (Size c = 0; c < width; c++)
                expected[critic] += head->branches ? p[c] * qs[critic][c] : qs[critic][c];
        /* The gradient goes to the lesser critic, or half to each of two that agree. */
        float to_first = expected[0] < expected[1] ? 1 : expected[0] == expected[1] ? 0.5f : 0;
        float value = to_first * expected[0] + (1 - to_first) * expected[1] + bonus;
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
                float by_entropy = temperature[first + b] * p[c] * (log_p[c] + entropies[b]);
                p[c] = is_legal(head, row, c) ? share * (by_entropy - p[c] * gain) : 0;
            }
        }
        stats[row] = value;
        stats[rows + row] = entropy_sum;
        stats[2 * rows + row] = temperature[0];
        if (live[row]) loss += temperature_loss - value;
    }
    return loss * one;
}

/* The continuous part of that loss's gradient, from the critics' gradient `by_action`. */
void squash_backward(const Head *head, const bool *live, const float *noise, const float *action,
                     const float *by_action, float temperature, float *by_raw) {
    const Size dims = head->continuous;
    float one = share_of_one(live, head->rows);
    for (Size row = 0; row < head->rows; row++) {
        const float *log_std = head->raw + row * head->width + head->choices + dims;
        float *by_mean = by_raw + row * head->width + head->choices;
        float by_log_prob = (live[row] ? one : 0) * temperature;
        for (Size d = 0, at = row * dims; d < dims; d++, at++) {
            float a = action[at], kept = clamp(log_std[d], LOWEST_LOG_STD, HIGHEST_LOG_STD);
            by_mean[d] = by_action[at] * (1 - a * a) + by_log_prob * 2 * a;
            float by_log_std = by_mean[d] * expf(kept) * noise[at] - by_log_prob;
            by_mean[dims + d] = kept == log_std[d] ? by_log_std : 0;
        }
    }
}
