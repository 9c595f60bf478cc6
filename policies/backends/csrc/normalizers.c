/* The running statistics of `policies/networks/normalizer.py`. */
#include "kernels.h"

static const double ROUNDING = 2e-7, SMALLEST_VARIANCE = 1e-20, SMALLEST_SCALE = 1e-37;
static const float LARGEST_RESCALING = 1e3f;

/* `ObservationNormalizer.forward` */
void normalize(const Standardizer *by, const float *x, Size rows, Size size, float *restrict y) {
    const float *scale = by->scale, *center = by->center, *limit = by->limit;
    for (Size row = 0; row < rows; row++, x += size, y += size) {
        int is_beyond = 0;
        for (Size k = 0; k < size; k++) {
            y[k] = (x[k] - center[k]) * scale[k];
            is_beyond |= fabsf(y[k]) > limit[k];
        }
        for (Size k = 0; is_beyond && k < size; k++) y[k] = limited(y[k], limit[k], by->squashes);
    }
}

static void follow_moments(const Moments *m, Size k) {
    if (m->held && m->held[k]) return;
    m->center[k] = m->mean[k];
    if (!(*m->count > 1)) return;
    if (!m->held) {
        m->scale[k] = 1 / sqrt(m->variance[k] + m->floor);
        return;
    }
    double rounding = ROUNDING * m->mean[k];
    bool varies = m->variance[k] > rounding * rounding + SMALLEST_VARIANCE;
    double deviation = varies ? sqrt(m->variance[k]) : MAX(1, fabs(m->mean[k]));
    m->scale[k] = MAX(SMALLEST_SCALE, 1 / deviation);
}

/* `Normalizer.update` */
void pool_moments(const Moments *m, const float *x, const bool *counts, Size rows, double *work) {
    const Size size = m->size;
    double *restrict mean = work, *restrict squares = work + size, added = 0, count = *m->count;
    for (Size k = 0; k < size; k++) mean[k] = squares[k] = 0;
    for (Size row = 0; row < rows; row++) {
        added += counts[row];
        for (Size k = 0; counts[row] && k < size; k++) mean[k] += x[row * size + k];
    }
    for (Size k = 0; k < size; k++) mean[k] /= MAX(added, 1);
    for (Size row = 0; row < rows; row++)
        for (Size k = 0; counts[row] && k < size; k++)
            squares[k] += (x[row * size + k] - mean[k]) * (x[row * size + k] - mean[k]);
    double total = MAX(count + added, 1);
    *m->count += added;
    for (Size k = 0; k < size; k++) {
        double gap = mean[k] - m->mean[k];
        m->variance[k] = (squares[k] + count * (m->variance[k] + gap * gap * added / total)) / total;
        m->mean[k] += gap * added / total;
        follow_moments(m, k);
    }
}

/* `RewardScale.update` */
float follow_rewards(const RewardScale *scale, const float *reward, const bool *live, Size rows) {
    bool had_unit = *scale->count > 0;
    double squares = 0;
    Size count = 0;
    for (Size row = 0; row < rows; row++) {
        double own = live[row] ? reward[row] : 0;
        count += own != 0;
        squares += own * own;
    }
    *scale->count += count;
    *scale->squares += squares;
    float before = *scale->unit, unit = *scale->count > 0 ? sqrt(*scale->squares / *scale->count) : 1;
    *scale->unit = clamp(unit, SMALLEST_SCALE, INFINITY);
    return had_unit ? clamp(before / *scale->unit, 0, LARGEST_RESCALING) : 1;
}
