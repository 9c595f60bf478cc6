/* The kernels that use vectors. A file for each instruction set includes this, after defining:

NAME, SUPPORTED  The set's name, and whether this CPU has it.
TARGET           The attribute that lets a function use it.
LANES            The floats in a vector. BY_FOURS(f, x) lists f(x, 0), f(x, 4) and so on below it.
TILE_VECTORS     A product keeps 6 outputs by this many vectors in registers.
DOT_OUTPUTS      A gradient keeps this many outputs by 4 inputs in registers.
*/
#include <math.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")
#define TEXT(name) #name
#define QUOTED(name) TEXT(name)

enum { TILE_OUTPUTS = 6, DOT_INPUTS = 4, STRIP = 2 * TILE_OUTPUTS, FAR_APART = 128, LONGEST = 512 };

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));

#define AT(pointer) (*(Vector *)(pointer))
#define ALL(x) ((x) - (Vector){0})
/* Lanes for a shuffle of two vectors: the even or the odd ones, of both in a row or of each group
   of four in turn. */
#define FAR(odd, at) 2 * at + odd, 2 * at + 2 + odd, 2 * at + 4 + odd, 2 * at + 6 + odd
#define NEAR(odd, at) at + odd, at + 2 + odd, LANES + at + odd, LANES + at + 2 + odd
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Bits){__VA_ARGS__})
#endif

INLINE Vector where(Bits condition, Vector yes, Vector no) {
    return (Vector)((condition & (Bits)yes) | (~condition & (Bits)no));
}

INLINE float total(Vector x) {
    float sum = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

/* A minimax rational function, whose relative error is under float32's rounding. NaN passes. */
INLINE Vector tanh_of(Vector x) {
    x = where(x > 9.0f, ALL(9.0f), where(x < -9.0f, ALL(-9.0f), x));
    Vector s = x * x;
    Vector p = ((1.34198249e-8f * s + 2.06612647e-5f) * s + 0.0034989962f) * s + 0.133839804f;
    Vector q = ((7.80473059e-7f * s + 0.000329103858f) * s + 0.0258902068f) * s + 0.467173019f;
    return (p * s + 1.0f) * x / (q * s + 1.0f);
}

/* Sorting the lanes of a square into even and odd, once for each bit of LANES, transposes it. */
INLINE void transpose_square(const float *from, Size from_stride, float *to, Size to_stride) {
    Vector x[LANES], sorted[LANES];
    UNROLLED for (int k = 0; k < LANES; k++) x[k] = AT(from + k * from_stride);
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        UNROLLED for (int k = 0; k < LANES / 2; k++) {
            sorted[k] = SHUFFLE(x[2 * k], x[2 * k + 1], BY_FOURS(FAR, 0));
            sorted[LANES / 2 + k] = SHUFFLE(x[2 * k], x[2 * k + 1], BY_FOURS(FAR, 1));
        }
        UNROLLED for (int k = 0; k < LANES; k++) x[k] = sorted[k];
    }
    UNROLLED for (int k = 0; k < LANES; k++) AT(to + k * to_stride) = x[k];
}

static TARGET void transpose(const float *from, Size from_stride, Size rows, Size columns,
                             float *to, Size to_stride) {
    Size tall = rows - rows % LANES, wide = columns - columns % LANES;
    for (Size row = 0; row < tall; row += LANES)
        for (Size column = 0; column < wide; column += LANES)
            transpose_square(from + row * from_stride + column, from_stride,
                             to + column * to_stride + row, to_stride);
    for (Size column = wide; column < columns; column++)
        for (Size row = 0; row < tall; row++)
            to[column * to_stride + row] = from[row * from_stride + column];
    for (Size row = tall; row < rows; row++)
        for (Size column = 0; column < columns; column++)
            to[column * to_stride + row] = from[row * from_stride + column];
}

INLINE void tile(int outputs, int vectors, const float *weights, Size output_stride,
                 Size input_stride, Size inputs, const float *bias, const float *in, float *out) {
    Vector sums[TILE_OUTPUTS][TILE_VECTORS], x[TILE_VECTORS];
    UNROLLED for (int o = 0; o < outputs; o++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[o][v] = ALL(bias ? bias[o] : 0.0f);
    for (Size i = 0; i < inputs; i++, in += PANEL, weights += input_stride) {
        UNROLLED for (int v = 0; v < vectors; v++) x[v] = AT(in + v * LANES);
        UNROLLED for (int o = 0; o < outputs; o++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[o][v] += weights[o * output_stride] * x[v];
    }
    UNROLLED for (int o = 0; o < outputs; o++)
        UNROLLED for (int v = 0; v < vectors; v++) AT(out + o * PANEL + v * LANES) = sums[o][v];
}

INLINE void tiles(int vectors, const float *weights, Size output_stride, Size input_stride,
                  Size outputs, Size inputs, const float *bias, const float *in, float *out) {
    Size o = 0;
#define TILES_OF(count)                                                                  \
    for (; o + count <= outputs; o += count)                                             \
        tile(count, vectors, weights + o * output_stride, output_stride, input_stride,   \
             inputs, bias ? bias + o : NULL, in, out + o * PANEL)
    TILES_OF(TILE_OUTPUTS);
    TILES_OF(4);
    TILES_OF(2);
    TILES_OF(1);
}

static TARGET void all_tiles(const float *weights, Size output_stride, Size input_stride,
                             Size outputs, Size inputs, const float *bias, const float *in,
                             float *out, Size rows) {
    for (Size row = 0; row < rows; row += TILE_VECTORS * LANES) {
        Size vectors = MIN((rows - row + LANES - 1) / LANES, TILE_VECTORS);
#define WITH_VECTORS(count)                                                                \
    if (count <= TILE_VECTORS && vectors == count)                                         \
        tiles(MIN(count, TILE_VECTORS), weights, output_stride, input_stride, outputs,     \
              inputs, bias, in + row, out + row)
        WITH_VECTORS(1);
        WITH_VECTORS(2);
        WITH_VECTORS(3);
        WITH_VECTORS(4);
    }
}

/* Panel `out` = bias + weights x panel `in`. The strides can read the weights transposed. Rows of
   weights that lie far apart then evict each other from the cache, so strips of them are copied. */
static TARGET void product(const float *weights, Size output_stride, Size input_stride,
                           Size outputs, Size inputs, const float *bias, const float *in,
                           float *out, Size rows) {
    if (output_stride == 1 && input_stride >= FAR_APART && inputs <= LONGEST && !bias)
        for (; outputs >= STRIP; outputs -= STRIP, weights += STRIP, out += STRIP * PANEL) {
            float strip[LONGEST][STRIP];
            for (Size i = 0; i < inputs; i++)
                __builtin_memcpy(strip[i], weights + i * input_stride, sizeof strip[i]);
            all_tiles((float *)strip, 1, STRIP, STRIP, inputs, NULL, in, out, rows);
        }
    all_tiles(weights, output_stride, input_stride, outputs, inputs, bias, in, out, rows);
}

static TARGET void activate(float *panel, Size features, Size rows, bool tanh) {
    for (Size row = 0; row < rows; row += LANES)
        for (float *x = panel + row; x < panel + features * PANEL; x += PANEL)
            if (tanh)
                AT(x) = tanh_of(AT(x));
            else
                AT(x) = where(AT(x) < 0.0f, ALL(0.0f), AT(x));
}

/* Takes `delta` back through the activation that gave `output`. */
static TARGET void times_slope(float *delta, const float *output, Size features, Size rows,
                               bool tanh) {
    for (Size row = 0; row < rows; row += LANES)
        for (Size at = row; at < features * PANEL; at += PANEL) {
            Vector d = AT(delta + at), y = AT(output + at);
            if (tanh)
                AT(delta + at) = d * (1.0f - y * y);
            else
                AT(delta + at) = where(y <= 0.0f, ALL(0.0f), d);
        }
}

INLINE Vector pair_sums(Vector a, Vector b) {
    return SHUFFLE(a, b, BY_FOURS(NEAR, 0)) + SHUFFLE(a, b, BY_FOURS(NEAR, 1));
}

/* The dot products over `rows` of each feature of `deltas` with each of `ins`. */
INLINE void dots(const float *const *deltas, const float *const *ins, Size panel_stride, Size rows,
                 Four *result) {
    Vector sums[DOT_OUTPUTS * DOT_INPUTS], d[DOT_OUTPUTS];
    UNROLLED for (int s = 0; s < DOT_OUTPUTS * DOT_INPUTS; s++) sums[s] = ALL(0.0f);
    for (Size panel = 0; rows > 0; rows -= PANEL, panel += panel_stride)
        for (Size at = panel; at < panel + MIN(rows, PANEL); at += LANES) {
            UNROLLED for (int o = 0; o < DOT_OUTPUTS; o++) d[o] = AT(deltas[o] + at);
            UNROLLED for (int i = 0; i < DOT_INPUTS; i++) {
                Vector x = AT(ins[i] + at);
                UNROLLED for (int o = 0; o < DOT_OUTPUTS; o++) sums[o * DOT_INPUTS + i] += d[o] * x;
            }
        }
    /* Shuffles within groups of four lanes are cheap. They leave each group with a part of all
       four inputs' sums. */
    UNROLLED for (int o = 0; o < DOT_OUTPUTS; o++) {
        const Vector *own = sums + o * DOT_INPUTS;
        Vector parts = pair_sums(pair_sums(own[0], own[1]), pair_sums(own[2], own[3]));
        result[o] = (Four){parts[0], parts[1], parts[2], parts[3]};
        UNROLLED for (int at = 4; at < LANES; at += 4)
            result[o] += (Four){parts[at], parts[at + 1], parts[at + 2], parts[at + 3]};
    }
}

/* Sets a layer's gradient, or adds to it, from the panels of its `delta` and its input. */
static TARGET void weight_gradient(const float *delta, Size outputs, const float *in, Size inputs,
                                   Size panel_stride, Size rows, bool add, float *weights,
                                   float *bias) {
    for (Size i = 0; i < inputs; i += DOT_INPUTS) {
        const float *deltas[DOT_OUTPUTS], *ins[DOT_INPUTS]; /* at an edge, the last one repeats */
        UNROLLED for (int k = 0; k < DOT_INPUTS; k++) ins[k] = in + MIN(i + k, inputs - 1) * PANEL;
        for (Size o = 0; o < outputs; o += DOT_OUTPUTS) {
            UNROLLED for (int k = 0; k < DOT_OUTPUTS; k++)
                deltas[k] = delta + MIN(o + k, outputs - 1) * PANEL;
            Four result[DOT_OUTPUTS];
            dots(deltas, ins, panel_stride, rows, result);
            UNROLLED for (int k = 0; k < DOT_OUTPUTS; k++) {
                if (o + k == outputs) break;
                float *to = weights + (o + k) * inputs + i;
                Four sums = result[k];
                if (i + DOT_INPUTS > inputs)
                    for (Size j = 0; j < inputs - i; j++) to[j] = add ? to[j] + sums[j] : sums[j];
                else if (add)
                    *(Four *)to += sums;
                else
                    *(Four *)to = sums;
            }
        }
    }
    for (Size o = 0; o < outputs; o++) {
        Vector sum = ALL(0.0f);
        for (Size row = 0; row < rows; row += LANES)
            sum += AT(delta + row / PANEL * panel_stride + o * PANEL + row % PANEL);
        bias[o] = add ? bias[o] + total(sum) : total(sum);
    }
}

#define EACH_VECTOR(f, row, at)                                                \
    for (Size first = 0; first < (f).rows; first += PANEL)                     \
        UNROLLED for (Size row = first, at = first / PANEL * (f).stride;       \
                      row < first + PANEL; row += LANES, at += LANES)

/* Of `x - center`, or of its square. */
static TARGET float live_sum(const Feature *feature, float center, bool square) {
    const Feature f = *feature;
    Vector sum = ALL(0.0f);
    EACH_VECTOR(f, row, at) {
        Vector gap = where(AT(f.is_live + row) != 0.0f, AT(f.x + at) - center, ALL(0.0f));
        if (square) gap *= gap;
        sum += gap;
    }
    return total(sum);
}

static TARGET void standardize(const Feature *feature) {
    const Feature f = *feature;
    EACH_VECTOR(f, row, at) {
        Vector x = where(AT(f.is_live + row) != 0.0f, (AT(f.x + at) - f.mean) * f.scale, ALL(0.0f));
        AT(f.x + at) = x;
        AT(f.x + at + f.across) = x * f.weight + f.bias;
    }
}

/* `delta` is laid out as `x`. `share` is a live row's in the statistics, or 0 for running ones. */
static TARGET void standardize_backward(const Feature *feature, float share, float *delta,
                                        float *by_weight, float *by_bias) {
    const Feature f = *feature;
    Vector all = ALL(0.0f), live = all, along = all;
    EACH_VECTOR(f, row, at) {
        Vector d = AT(delta + at + f.across);
        all += d;
        live += d * AT(f.is_live + row);
        along += d * AT(f.x + at);
    }
    *by_weight = total(along);
    *by_bias = total(all);
    const float shift = share ? share * total(live) : 0, slope = share ? share * *by_weight : 0;
    EACH_VECTOR(f, row, at) {
        Vector centered = AT(delta + at + f.across) - shift - slope * AT(f.x + at);
        AT(delta + at) = centered * AT(f.is_live + row) * (f.scale * f.weight);
    }
}

INLINE void patch_tile(int rows, int vectors, const PatchProduct *p, Size row, Size column) {
    Vector sums[TILE_OUTPUTS][TILE_VECTORS], x[TILE_VECTORS];
    const float *a[TILE_OUTPUTS], *b = p->b + column;
    UNROLLED for (int r = 0; r < rows; r++) {
        a[r] = p->a + (p->a_rows ? p->a_rows[row + r] : (row + r) * p->a_stride);
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = ALL(0.0f);
    }
    const Size step = p->step, b_stride = p->b_stride, span = p->length * step;
    for (Size start = 0, left = p->segments; left--; start += p->segment_stride)
        for (Size at = start; at < start + span; at += step, b += b_stride) {
            UNROLLED for (int v = 0; v < vectors; v++) x[v] = AT(b + v * LANES);
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += a[r][at] * x[v];
        }
    const float *bias = p->bias;
    UNROLLED for (int r = 0; r < rows; r++) {
        float *c = p->c + (p->c_rows ? p->c_rows[row + r] : (row + r) * p->c_stride) + column;
        UNROLLED for (int v = 0; v < vectors; v++) {
            Vector sum = sums[r][v] + AT((bias ? bias + column : c) + v * LANES);
            if (bias) sum = where(sum < 0.0f, ALL(0.0f), sum);
            AT(c + v * LANES) = sum;
        }
    }
}

INLINE void patch_tiles(int vectors, const PatchProduct *p, Size column) {
    Size row = 0;
    for (; row + TILE_OUTPUTS <= p->rows; row += TILE_OUTPUTS)
        patch_tile(TILE_OUTPUTS, vectors, p, row, column);
    for (; row + 2 <= p->rows; row += 2) patch_tile(2, vectors, p, row, column);
    if (row < p->rows) patch_tile(1, vectors, p, row, column);
}

static TARGET void patch_product(const PatchProduct *p) {
    Size column = 0;
    for (; column + TILE_VECTORS * LANES <= p->columns; column += TILE_VECTORS * LANES)
        patch_tiles(TILE_VECTORS, p, column);
    if (TILE_VECTORS * LANES <= ALIGNMENT) return;
    for (; column + 2 * LANES <= p->columns; column += 2 * LANES) patch_tiles(2, p, column);
    if (column < p->columns) patch_tiles(1, p, column);
}

static TARGET double sum_of_squares(const float *x, Size count) {
    Vector sum = ALL(0.0f);
    Size at = 0;
    for (; at + LANES <= count; at += LANES) sum += AT(x + at) * AT(x + at);
    double rest = 0;
    for (; at < count; at++) rest += x[at] * x[at];
    return total(sum) + rest;
}

/* The compiler vectorises this loop itself, as there is no portable square root of a vector. */
static TARGET void adam(const AdamStep *step, Size start, Size end) {
    const AdamStep s = *step;
    float *restrict weights = s.weights, *restrict mean = s.mean, *restrict square = s.square;
    for (Size at = start; at < end; at++) {
        float gradient = s.gradient[at] * s.gradient_scale;
        mean[at] += 0.1f * (gradient - mean[at]);
        square[at] = 0.999f * square[at] + 0.001f * gradient * gradient;
        float deviation = sqrtf(square[at]) * s.square_scale + s.epsilon;
        weights[at] = weights[at] * s.decay - s.step_size * mean[at] / deviation;
    }
}

static bool supported(void) { return SUPPORTED; }

const InstructionSet NAME = {
    QUOTED(NAME), supported, transpose, product, activate, times_slope, weight_gradient,
    live_sum, standardize, standardize_backward, patch_product, sum_of_squares, adam,
};
