/* The targets of PPO, Q-learning and SAC, as `learner/algorithms` and `learner/returns.py` have
   them. */
#include "kernels.h"

static const float LARGEST_WEIGHT = 2; /* as in learner/algorithms/on_policy.py */

static float discount_at(const Outcome *outcome, Size at) {
    return outcome->terminated[at] ? 0 : outcome->gamma;
}

/* From row 0, with rewards in `unit`. `end` is the place reached, among all rows of all columns. */
void n_step(const Outcome *outcome, float unit, float *total, float *discount, int64_t *end) {
    const Size columns = outcome->columns, size = outcome->steps * columns;
    for (Size column = 0; column < columns; column++) {
        float sum = 0, onward = outcome->live[column];
        Size at = column;
        for (; at < size && outcome->live[at]; at += columns) {
            sum += onward * (outcome->reward[at] / unit);
            onward *= discount_at(outcome, at);
        }
        total[column] = sum, discount[column] = onward, end[column] = at;
    }
}

/* The Q-value of the legal action that `chooser` thinks best. A NaN among its values wins. */
void best_values(const Head *head, const Head *chooser, float *value) {
    for (Size row = 0; row < head->rows; row++) {
        const float *scores = chooser->raw + row * chooser->width;
        value[row] = 0;
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++]) {
            Size best = 0;
            float most = -INFINITY;
            for (Size c = 0; c < head->sizes[b]; c++) {
                float score = is_legal(head, row, start + c) ? scores[start + c] : ILLEGAL;
                bool wins = (score > most) | (score != score);
                best = wins ? c : best, most = wins ? score : most;
            }
            value[row] += q_value(head, row, start, head->sizes[b], best);
        }
    }
}

void soft_values(const Head *head, const float *q, const float *entropy,
                 const float *log_temperature, float *expected, float *bonus, float *work) {
    const Size parts = (head->continuous > 0) + head->branches;
    float *temperature = carve(&work, parts);
    for (Size k = 0; k < parts; k++) temperature[k] = expf(log_temperature[k]);
    SoftValue soft = {.entropies = carve(&work, parts)};
    soft.p = carve(&work, head->choices), soft.log_p = work;
    for (Size row = 0; row < head->rows; row++) {
        soft_value(head, row, q, entropy, temperature, &soft);
        float first = soft.expected[0], second = soft.expected[1];
        expected[row] = first < second || first != first ? first : second;
        bonus[row] = soft.bonus;
    }
}

/* Of the actions in `samples`, and each one's `ratio` to the probability that it had there. */
void log_probs(const Head *head, const float *log_std, const Samples *samples, float *log_prob,
               float *ratio, float *work) {
    const Size dims = head->continuous, parts = dims + head->branches;
    float *deviation = carve(&work, dims), *p = carve(&work, head->choices), *log_p = work;
    for (Size d = 0; d < dims; d++) deviation[d] = expf(log_std[d]);
    for (Size row = 0; row < head->rows; row++, log_prob += parts) {
        const float *mean = head->raw + row * head->width + head->choices;
        for (Size d = 0; d < dims; d++) {
            float noise = (samples->continuous[row * dims + d] - mean[d]) / deviation[d];
            log_prob[d] = gaussian_log_prob(noise, log_std[d]);
        }
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++]) {
            softmax(head, row, start, start + head->sizes[b], p, log_p);
            log_prob[dims + b] = log_p[start + samples->discrete[row * head->branches + b]];
        }
        float log_ratio = 0;
        for (Size k = 0; k < parts; k++) log_ratio += log_prob[k] - samples->log_prob[row * parts + k];
        ratio[row] = samples->live[row] ? expf(log_ratio) : 1;
    }
}

static float td_error(const Outcome *outcome, float unit, const float *value, Size at) {
    float onward = discount_at(outcome, at) * value[at + outcome->columns];
    return outcome->reward[at] / unit + onward - value[at];
}

/* `value_offset` */
static float level_of(const Outcome *outcome, float unit, const float *value) {
    double errors = 0, endings = 0;
    for (Size at = 0; at < outcome->steps * outcome->columns; at++)
        if (outcome->live[at]) {
            errors += td_error(outcome, unit, value, at);
            endings += 1 - discount_at(outcome, at);
        }
    return errors / MAX(endings, 1);
}

/* `vtrace`, or without a `ratio` `gae`. */
static void trace(const Outcome *outcome, float unit, float lam, const float *ratio,
                  const float *value, float *advantage, float *target) {
    const Size columns = outcome->columns, size = outcome->steps * columns;
    float *error = target; /* until the values are added */
    for (Size at = size - 1; at >= 0; at--) {
        float onward = at + columns < size ? error[at + columns] : 0;
        float own = td_error(outcome, unit, value, at) + discount_at(outcome, at) * lam * onward;
        advantage[at] = outcome->live[at] ? own : 0;
        error[at] = advantage[at] * (ratio ? clamp(ratio[at], 0, 1) : 1);
    }
    for (Size at = 0; at < size; at++) target[at] += value[at];
}

/* `StateValue.observe`, or without `popart` only its statistics */
static void observe_returns(const ValueScale *critic, const float *target, const bool *live,
                            Size size, bool popart) {
    const Moments *returns = &critic->returns;
    float scale = *returns->scale, bias = *critic->bias / scale + *returns->center;
    bool fitted = *returns->count > 1;
    double work[2];
    pool_moments(returns, target, live, size, work);
    if (!(fitted && popart)) return;
    for (Size k = 0; k < critic->inputs; k++) critic->weight[k] *= *returns->scale / scale;
    *critic->bias = (bias - *returns->center) * *returns->scale;
}

typedef struct {
    double mean, variance;
} Spread;

/* Of `x - less` over the live rows. `less` may be NULL. */
static Spread spread_of(const float *x, const float *less, const bool *live, Size size) {
    double sum = 0, squares = 0, count = 0;
    for (Size at = 0; at < size; at++)
        if (live[at]) sum += x[at] - (less ? less[at] : 0), count++;
    double mean = sum / MAX(count, 1);
    for (Size at = 0; at < size; at++) {
        double gap = x[at] - (less ? less[at] : 0) - mean;
        if (live[at]) squares += gap * gap;
    }
    return (Spread){mean, squares / MAX(count, 1)};
}

/* `OnPolicyUpdate._estimate` of one stream, and the weighting of its advantages. */
double estimate(const Outcome *outcome, const Estimator *how, const ValueScale *critic,
                const float *ratio, float *value, float *advantage, float *target) {
    const Size size = outcome->steps * outcome->columns, all = size + outcome->columns;
    const Moments *returns = &critic->returns;
    const bool *live = outcome->live;
    if (how->normalize_rewards) {
        float factor = follow_rewards(&critic->rewards, outcome->reward, live, size);
        *returns->mean *= factor, *returns->variance *= (double)factor * factor;
        *returns->center *= factor, *returns->scale /= factor;
    }
    float unit = *critic->rewards.unit, scale = *returns->scale, center = *returns->center;
    bool is_noise = how->normalize_rewards && !*critic->rewards.count;
    for (Size at = 0; at < all; at++) value[at] = is_noise ? 0 : value[at] / scale + center;
    if (how->center_values) {
        float level = level_of(outcome, unit, value);
        *critic->bias += level * scale;
        for (Size at = 0; at < all; at++) value[at] += level;
    }
    trace(outcome, unit, how->lam, how->vtrace ? ratio : NULL, value, advantage, target);
    if (how->normalize_rewards) observe_returns(critic, target, live, size, how->popart);

    scale = *returns->scale, center = *returns->center;
    for (Size at = 0; at < size; at++) {
        target[at] = (target[at] - center) * scale;
        value[at] = (value[at] - center) * scale;
        advantage[at] *= scale;
    }
    float mean = 0, factor = 1, largest = how->vtrace ? 1 : LARGEST_WEIGHT;
    if (how->normalize_advantages) {
        Spread spread = spread_of(advantage, NULL, live, size);
        mean = spread.mean, factor = 1 / sqrt(spread.variance + 1e-12);
    }
    for (Size at = 0; at < size; at++)
        advantage[at] = live[at] ? (advantage[at] - mean) * factor * clamp(ratio[at], 0, largest) : 0;
    double total = spread_of(target, NULL, live, size).variance;
    return total > 0 ? 1 - spread_of(target, value, live, size).variance / total : 0;
}
