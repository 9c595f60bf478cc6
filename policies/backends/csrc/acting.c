/* The choices of `policies/action_selection.py`. All branches have the same size, and the noise is
[size][rows][branches]. */
#include <math.h>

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

void epsilon_greedy(const Head *head, const bool *explores, const float *uniform, int64_t *chosen) {
    for (Size row = 0; row < head->rows; row++)
        for (Size b = 0; b < head->branches; b++) {
            const float *q = head->raw + row * head->width + b * head->sizes[b];
            *chosen++ = explores[row] ? best(head, row, b, NULL, uniform) : best(head, row, b, q, NULL);
        }
}

/* `work` has room for 2 x choices. */
void softmax_draw(const Head *head, const float *gumbel, int64_t *chosen, float *log_prob,
                  float *work) {
    float *p = work, *log_p = work + head->choices;
    for (Size row = 0; row < head->rows; row++)
        for (Size b = 0, start = 0; b < head->branches; start += head->sizes[b++]) {
            softmax(head, row, start, start + head->sizes[b], p, log_p);
            *chosen = best(head, row, b, log_p + start, gumbel);
            *log_prob++ = log_p[start + *chosen++];
        }
}

/* `ObservationNormalizer.forward` */
void normalize(const float *x, Size rows, Size size, const float *scale, const float *center,
               const float *limit, bool squashes, float *restrict y) {
    for (Size row = 0; row < rows; row++, x += size, y += size)
        for (Size k = 0; k < size; k++)
            y[k] = limited((x[k] - center[k]) * scale[k], limit[k], squashes);
}
