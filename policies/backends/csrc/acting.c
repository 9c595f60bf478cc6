/* The choices of `policies/action_selection.py`. */
#include "kernels.h"

/* The legal choice whose `score + noise` is greatest. Either may be NULL, and then counts as 0. */
static int64_t best(const Head *head, Size row, Size branch, const float *score,
                    const float *noise) {
    const Size size = head->sizes[branch];
    int64_t found = -1;
    float most = 0;
    for (Size c = 0; c < size; c++) {
        float sum = noise ? noise[(c * head->rows + row) * head->branches + branch] : 0;
        if (score) sum += score[c];
        if (is_legal(head, row, branch * size + c) && (found < 0 || sum > most))
            found = c, most = sum;
    }
    return MAX(found, 0);
}

/* A dueling head adds the same to all choices of a branch, so that is left out. */
static void epsilon_greedy(const Head *head, const Choice *choice, Size row) {
    bool explores = choice->by_row[row] < choice->epsilon[row];
    for (Size b = 0; b < head->branches; b++) {
        const float *q = head->raw + row * head->width + b * head->sizes[b];
        choice->discrete[row * head->branches + b] =
            explores ? best(head, row, b, NULL, choice->by_choice) : best(head, row, b, q, NULL);
    }
}

static void sample(const Head *head, const Choice *choice, Size row, float *p, float *log_p) {
    const Size dims = head->continuous, parts = dims + head->branches;
    const float *mean = head->raw + row * head->width + head->choices;
    for (Size d = 0, at = row * dims; d < dims; d++, at++) {
        float noise = choice->by_row[at];
        if (choice->rule == SAMPLE_SQUASHED) {
            float log_std = clamp(mean[dims + d], LOWEST_LOG_STD, HIGHEST_LOG_STD);
            choice->continuous[at] = tanhf(mean[d] + expf(log_std) * noise);
        } else {
            choice->continuous[at] = mean[d] + expf(choice->log_std[d]) * noise;
            choice->log_prob[row * parts + d] = gaussian_log_prob(noise, choice->log_std[d]);
        }
    }
    for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++]) {
        softmax(head, row, start, start + head->sizes[b], p, log_p);
        int64_t chosen = best(head, row, b, log_p + start, choice->by_choice);
        choice->discrete[row * head->branches + b] = chosen;
        if (choice->log_prob) choice->log_prob[row * parts + dims + b] = log_p[start + chosen];
    }
}

void choose(const Head *head, const Choice *choice, float *work) {
    for (Size row = 0; row < head->rows; row++)
        if (choice->rule == EPSILON_GREEDY)
            epsilon_greedy(head, choice, row);
        else
            sample(head, choice, row, work, work + head->choices);
}
