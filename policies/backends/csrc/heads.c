/* What a head's outputs mean, as in `policies/heads.py` and `policies/distributions.py`. */
#include "kernels.h"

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

/* A dueling head has its value after the choices. */
float q_value(const Head *head, Size row, Size start, Size size, Size choice) {
    if (!is_legal(head, row, start + choice)) return ILLEGAL;
    const float *raw = head->raw + row * head->width;
    if (head->width == head->choices) return raw[start + choice];
    float sum = 0;
    for (Size c = start; c < start + size; c++) sum += raw[c];
    return raw[start + choice] - sum / size + raw[head->choices] / head->branches;
}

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
            log_prob += gaussian_log_prob(noise[at], log_std) - log_slope;
            deviations += deviation;
        }
        entropy[row] = -log_prob;
        entropy[rows + row] = deviations / MAX(dims, 1);
    }
}

/* `TwinCritics.soft_value`, before the lesser critic is taken. */
void soft_value(const Head *head, Size row, const float *q, const float *entropy,
                const float *temperature, SoftValue *found) {
    const Size width = MAX(head->choices, 1), first = head->continuous > 0;
    if (first) found->entropies[0] = entropy[row];
    for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++])
        found->entropies[first + b] =
            softmax(head, row, start, start + head->sizes[b], found->p, found->log_p);
    found->bonus = 0;
    for (Size k = 0; k < first + head->branches; k++)
        found->bonus += temperature[k] * found->entropies[k];
    for (int critic = 0; critic < 2; critic++) {
        const float *own = q + (critic * head->rows + row) * width;
        found->expected[critic] = head->branches ? 0 : own[0];
        for (Size c = 0; c < head->choices; c++) found->expected[critic] += found->p[c] * own[c];
    }
}
