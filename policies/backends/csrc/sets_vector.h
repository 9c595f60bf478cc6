/* The passes of sets.h over one chunk. A file for each instruction set includes this after
   vector.h. */
#include "sets.h"

/* A weight below this power of two adds nothing in float32, and is set to 0. Smaller ones would
   make denormal products, which are slow. */
#define NEGLIGIBLE -60.0f
#define LOGIT_SCALE (1 / sqrtf(HEAD_WIDTH))

enum { BOTH_WIDTH = 2 * SET_WIDTH, QKV_WIDTH = 3 * SET_WIDTH, BLOCK_ROWS = LANES == 16 ? 8 : 6 };

typedef uint32_t UnsignedBits __attribute__((vector_size(4 * LANES)));

INLINE Vector larger(Vector a, Vector b) { return where(a > b, a, b); }

/* Rows that are a `stride` apart. A stride of 0 repeats one row. */
typedef struct {
    float *at;
    Size stride;
} Rows;

#define ROWS(pointer, stride) ((Rows){(float *)(pointer), stride})
#define ROW(rows, row) ((rows).at + (row) * (rows).stride)

/* Addresses that will soon be read. */
typedef struct {
    uintptr_t at, end;
} Span;

/* to = a x b + bias + plus, where `a` is [rows][inner], or is stored `transposed`. The result may
   go through a ReLU, or back through the one that gave `gate`. `columns` fill whole vectors. */
typedef struct {
    Size rows, inner, columns;
    Rows a, b, to, plus, gate;
    const float *bias;
    Span *ahead; /* of which it prefetches a part */
    bool prefetches, transposed, adds, has_bias, relu, gated;
} RowProduct;

#define PLUS(rows) .adds = true, .plus = rows
#define BIAS(pointer) .has_bias = true, .bias = pointer
#define GATE(rows) .gated = true, .gate = rows
#define MULTIPLY(...) multiply_rows((RowProduct){__VA_ARGS__})

INLINE void multiply_block(int rows, int vectors, const RowProduct p, Size row, Size column) {
    Vector sums[BLOCK_ROWS][2], x[2];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[r][v] = ALL(0.0f);
            if (p.has_bias) sums[r][v] = AT(p.bias + column + v * LANES);
            if (p.adds) sums[r][v] += AT(ROW(p.plus, row + r) + column + v * LANES);
        }
    const Size down = p.transposed ? 1 : p.a.stride, along = p.transposed ? p.a.stride : 1;
    const float *a = p.a.at + row * down, *b = p.b.at + column;
    _Pragma("GCC unroll 2") for (Size k = 0; k < p.inner; k++, a += along, b += p.b.stride) {
        if (p.prefetches) __builtin_prefetch((void *)(p.ahead->at + k * sizeof(Vector)), 0, 2);
        UNROLLED for (int v = 0; v < vectors; v++) x[v] = AT(b + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += a[r * down] * x[v];
    }
    if (p.prefetches) p.ahead->at = MIN(p.ahead->at + p.inner * sizeof(Vector), p.ahead->end);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            Vector sum = sums[r][v];
            Size at = column + v * LANES;
            if (p.relu) sum = where(sum < 0.0f, ALL(0.0f), sum);
            if (p.gated) sum = where(AT(ROW(p.gate, row + r) + at) <= 0.0f, ALL(0.0f), sum);
            AT(ROW(p.to, row + r) + at) = sum;
        }
}

INLINE void multiply_blocks(int rows, const RowProduct p, Size row) {
    Size column = 0;
    for (; column + 2 * LANES <= p.columns; column += 2 * LANES)
        multiply_block(rows, 2, p, row, column);
    if (p.columns % (2 * LANES)) multiply_block(rows, 1, p, row, column);
}

/* It is inlined, so that each use is compiled for its own strides. */
INLINE void multiply_rows(const RowProduct p) {
    Size row = 0;
    for (; row + BLOCK_ROWS <= p.rows; row += BLOCK_ROWS) multiply_blocks(BLOCK_ROWS, p, row);
    if (row + 4 <= p.rows) multiply_blocks(4, p, row), row += 4;
    if (row + 2 <= p.rows) multiply_blocks(2, p, row), row += 2;
    if (row < p.rows) multiply_blocks(1, p, row);
}

/* Adds the sum of the rows of `from` to `to`. */
static TARGET void add_rows(Rows from, Size rows, Size columns, float *to) {
    for (Size column = 0; column < columns; column += LANES) {
        Vector even = AT(to + column), odd = ALL(0.0f);
        for (Size row = 0; row + 1 < rows; row += 2) {
            even += AT(ROW(from, row) + column);
            odd += AT(ROW(from, row + 1) + column);
        }
        if (rows % 2) even += AT(ROW(from, rows - 1) + column);
        AT(to + column) = even + odd;
    }
}

static TARGET void add_gradient(const Linear *layer, Rows in, Rows delta, Size rows,
                                float *gradient, Span *ahead) {
    Rows weight = ROWS(gradient + layer->at, layer->columns);
    MULTIPLY(layer->inputs, rows, layer->columns, in, delta, weight, PLUS(weight),
             .transposed = true, .prefetches = true, .ahead = ahead);
    add_rows(delta, rows, layer->columns, ROW(weight, layer->inputs));
}

/* For a product with a layer's packed weight and bias, whose sizes are known when compiling. */
#define THROUGH(sets, index, inputs, outputs)                            \
    .inner = inputs, .columns = outputs,                                 \
    .b = ROWS((sets)->packed + (sets)->layers[index].at, outputs),       \
    BIAS((sets)->packed + (sets)->layers[index].at + (inputs) * (outputs))
/* For a product that takes deltas back through that layer, to its first SET_WIDTH inputs. */
#define BACK_THROUGH(sets, index, inputs, outputs) \
    .inner = outputs, .columns = SET_WIDTH, .b = ROWS((sets)->layers[index].weight, inputs)

/* relu(layer(in) + shift), for the `rows` of one set. */
static TARGET void first_layer(const Sets *sets, Size set, Rows in, Size rows, float *out) {
    static const float none[SET_WIDTH];
    const float *shift = sets->shift ? sets->shift + set * SET_WIDTH : none;
    MULTIPLY(rows, THROUGH(sets, 0, sets->layers[0].inputs, SET_WIDTH), .a = in,
             .to = ROWS(out, SET_WIDTH), PLUS(ROWS(shift, 0)), .relu = true);
}

static TARGET void shift_gradient(const Sets *sets, Size set, const float *delta, Size rows) {
    if (!sets->by_shift) return;
    float *to = __builtin_memset(sets->by_shift + set * SET_WIDTH, 0, SET_WIDTH * sizeof(float));
    add_rows(ROWS(delta, SET_WIDTH), rows, SET_WIDTH, to);
}

/* Attention within one set. Its weights are kept as [key][query], so that a softmax runs down the
   columns, and no lane is added to another. */

/* 2 to the power of x, for x up to 0. The polynomial's relative error is 1e-7. NaN passes. */
INLINE Vector power_of_two(Vector x) {
    /* Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits. */
    const float rounder = 0x1.8p23f + 127;
    Vector shifted = x + rounder, r = x - (shifted - rounder);
    Vector p = (0.0013264729f * r + 0.00967151431f) * r + 0.0555073375f;
    p = ((p * r + 0.240222421f) * r + 0.693146978f) * r + 1.0f;
    return where(x < NEGLIGIBLE, ALL(0.0f), p * (Vector)((UnsignedBits)shifted << 23));
}

/* Of a column of vectors. Four at a time do not wait for each other. */
INLINE Vector largest_of(const float *top, Size rows, Size stride) {
    Vector most[4] = {AT(top), AT(top), AT(top), AT(top)};
    for (Size row = 0; row < rows; row += 4)
        UNROLLED for (int k = 0; k < 4; k++)
            most[k] = larger(AT(top + MIN(row + k, rows - 1) * stride), most[k]);
    return larger(larger(most[0], most[1]), larger(most[2], most[3]));
}

/* `to [rows][columns]` gets the dot product of each row of `down` with each of `across`, and zeros
   in the columns after those. `work` holds HEAD_WIDTH rows like it. */
static TARGET void all_pairs(const float *down, Rows across, Size rows, Rows to, float *work) {
    for (Size row = 0; row < rows; row += LANES)
        for (Size column = 0; column < HEAD_WIDTH; column += LANES) {
            float square[LANES][LANES] __attribute__((aligned(sizeof(Vector))));
            UNROLLED for (int r = 0; r < LANES; r++) {
                AT(square[r]) = ALL(0.0f);
                if (row + r < rows) AT(square[r]) = AT(ROW(across, row + r) + column);
            }
            transpose_square((float *)square, LANES, work + column * to.stride + row, to.stride);
        }
    MULTIPLY(rows, HEAD_WIDTH, to.stride, ROWS(down, QKV_WIDTH), ROWS(work, to.stride), to);
}

/* `query` points into the set's rows of queries, keys and values. */
static TARGET void attention_weights(const float *query, Size rows, Rows weights, float *work) {
    all_pairs(query + SET_WIDTH, ROWS(query, QKV_WIDTH), rows, weights, work);
    for (float *top = weights.at; top < weights.at + weights.stride; top += LANES) {
        const float *end = top + rows * weights.stride;
        Vector largest = largest_of(top, rows, weights.stride), sum = ALL(0.0f);
        for (float *x = top; x < end; x += weights.stride)
            sum += AT(x) = power_of_two((AT(x) - largest) * (LOGIT_SCALE * (float)M_LOG2E));
        Vector share = 1.0f / sum;
        for (float *x = top; x < end; x += weights.stride) AT(x) *= share;
    }
}

/* For each query, the sum over keys of `weights` times a key's row of `from`. */
static TARGET void sum_over_keys(Rows weights, Size rows, const float *from, Rows to) {
    MULTIPLY(rows, rows, HEAD_WIDTH, weights, ROWS(from, QKV_WIDTH), to, .transposed = true);
}

static TARGET void sum_over_queries(Rows weights, Size rows, Rows from, float *to) {
    MULTIPLY(rows, rows, HEAD_WIDTH, weights, from, ROWS(to, QKV_WIDTH));
}

static TARGET void attention(const float *qkv, Size rows, float *mixed, float *work) {
    const Size columns = parts(rows, LANES) * LANES;
    const Rows weights = ROWS(work + HEAD_WIDTH * columns, columns);
    for (Size head = 0; head < SET_WIDTH; head += HEAD_WIDTH) {
        attention_weights(qkv + head, rows, weights, work);
        sum_over_keys(weights, rows, qkv + 2 * SET_WIDTH + head, ROWS(mixed + head, BOTH_WIDTH));
    }
}

/* It computes the weights again, as saving them would take memory by the square of the items. */
static TARGET void attention_backward(const float *qkv, Size rows, const float *by_mixed,
                                      float *by_qkv, float *work) {
    const Size columns = parts(rows, LANES) * LANES;
    const Rows weights = ROWS(work + HEAD_WIDTH * columns, columns);
    const Rows by_logits = ROWS(ROW(weights, rows), columns);
    for (Size head = 0; head < SET_WIDTH; head += HEAD_WIDTH) {
        const Size query = head, key = SET_WIDTH + head, value = 2 * SET_WIDTH + head;
        const Rows delta = ROWS(by_mixed + head, BOTH_WIDTH);
        attention_weights(qkv + query, rows, weights, work);
        sum_over_queries(weights, rows, delta, by_qkv + value);
        all_pairs(qkv + value, delta, rows, by_logits, work);
        for (Size column = 0; column < columns; column += LANES) {
            Vector mean = ALL(0.0f);
            for (Size at = column; at < rows * columns; at += columns)
                mean += AT(weights.at + at) * AT(by_logits.at + at);
            for (Size at = column; at < rows * columns; at += columns)
                AT(by_logits.at + at) =
                    (AT(by_logits.at + at) - mean) * AT(weights.at + at) * LOGIT_SCALE;
        }
        sum_over_queries(by_logits, rows, ROWS(qkv + query, QKV_WIDTH), by_qkv + key);
        sum_over_keys(by_logits, rows, qkv + key, ROWS(by_qkv + query, QKV_WIDTH));
    }
}

/* The encoder. */

/* What a chunk saves. Its set `s` has the rows from `start[s]` up to `start[s + 1]`. A row of
   `both` is a layer's input, and then what attention has mixed. The last has only the output. */
typedef struct {
    Size sets, rows, start[CHUNK_ROWS + 1];
    Rows given, embedded, both[SET_LAYERS + 1], qkv[SET_LAYERS], hidden[SET_LAYERS];
} Activations;

INLINE const float *item_of(const Sets *sets, Size set, Size item) {
    return sets->rows + (set * sets->items + item) * (sets->layers[EMBED].inputs + 1);
}

INLINE bool is_present(const Sets *sets, Size set, Size item) {
    return item_of(sets, set, item)[sets->layers[EMBED].inputs] != 0;
}

INLINE Rows take_rows(float **memory, Size rows, Size width) {
    *memory += rows * width;
    return ROWS(*memory - rows * width, width);
}

INLINE void lay_out(const Sets *sets, const Chunk *chunk, Activations *saved) {
    Size rows = saved->start[0] = 0;
    for (Size set = chunk->first; set < chunk->end; set++) {
        for (Size item = 0; item < sets->items; item++) rows += is_present(sets, set, item);
        saved->start[set - chunk->first + 1] = rows;
    }
    saved->sets = chunk->end - chunk->first;
    saved->rows = rows;
    float *memory = chunk->saved;
    saved->embedded = take_rows(&memory, rows, SET_WIDTH);
    for (int layer = 0; layer < SET_LAYERS; layer++) {
        saved->both[layer] = take_rows(&memory, rows, BOTH_WIDTH);
        saved->qkv[layer] = take_rows(&memory, rows, QKV_WIDTH);
        saved->hidden[layer] = take_rows(&memory, rows, SET_WIDTH);
    }
    saved->both[SET_LAYERS] = take_rows(&memory, rows, BOTH_WIDTH);
    saved->given = take_rows(&memory, rows, sets->layers[EMBED].inputs);
}

/* Of the ReLU of a vector's worth of columns. NaN passes. */
INLINE Vector highest(const float *x, Size rows) {
    Vector most = ALL(0.0f);
    for (const float *end = x + rows * BOTH_WIDTH; x < end; x += BOTH_WIDTH)
        most = where((AT(x) > most) | (AT(x) != AT(x)), AT(x), most);
    return most;
}

static TARGET void write_outputs(const Sets *sets, Size set, const float *x, Size rows) {
    float *whole = sets->whole + set * WHOLE_SIZE, sum[SET_WIDTH] = {0};
    add_rows(ROWS(x, BOTH_WIDTH), rows, SET_WIDTH, sum);
    for (Size column = 0; column < SET_WIDTH; column += LANES) {
        AT(whole + column) = AT(sum + column) / (float)MAX(rows, 1);
        AT(whole + SET_WIDTH + column) = highest(x + column, rows);
    }
    whole[2 * SET_WIDTH] = logf(rows + 1);
    float *each = sets->each + set * sets->stride;
    for (Size item = 0; item < sets->items; item++, each += ITEM_SIZE) {
        bool present = is_present(sets, set, item);
        UNROLLED for (Size column = 0; column < SET_WIDTH; column += LANES) {
            AT(each + column) = ALL(0.0f);
            if (present) AT(each + column) = AT(x + column);
        }
        each[SET_WIDTH] = present;
        x += present * BOTH_WIDTH;
    }
}

/* Items that tie for a maximum share its gradient. */
static TARGET void read_deltas(const Sets *sets, Size set, const float *x, Size rows, float *by_x) {
    const float *whole = sets->whole + set * WHOLE_SIZE;
    const float *each = sets->each + set * sets->stride;
    for (Size column = 0; column < SET_WIDTH; column += LANES) {
        Vector most = highest(x + column, rows), ties = ALL(0.0f);
        for (Size at = column; at < rows * BOTH_WIDTH; at += BOTH_WIDTH)
            ties += where(AT(x + at) == most, ALL(1.0f), ALL(0.0f));
        Vector by_mean = AT(whole + column) / (float)MAX(rows, 1);
        Vector by_most = where(most > 0.0f, AT(whole + SET_WIDTH + column) / ties, ALL(0.0f));
        for (Size item = 0, at = column; item < sets->items; item++) {
            if (!is_present(sets, set, item)) continue;
            AT(by_x + at) = AT(each + item * ITEM_SIZE + column) + by_mean +
                            where(AT(x + at) == most, by_most, ALL(0.0f));
            at += BOTH_WIDTH;
        }
    }
}

#define EACH_SET(saved, s, row, rows)                                             \
    for (Size s = 0, row, rows;                                                   \
         s < (saved).sets && (row = (saved).start[s], rows = (saved).start[s + 1] - row, true); s++)

static TARGET void attend(const Sets *sets, const Chunk *chunk) {
    Activations saved;
    lay_out(sets, chunk, &saved);
    const Size features = saved.given.stride;
    EACH_SET(saved, s, row, rows) {
        float *to = ROW(saved.given, row);
        for (Size item = 0; item < sets->items; item++)
            if (is_present(sets, chunk->first + s, item)) {
                __builtin_memcpy(to, item_of(sets, chunk->first + s, item), features * sizeof *to);
                to += features;
            }
        first_layer(sets, chunk->first + s, ROWS(ROW(saved.given, row), features), rows,
                    ROW(saved.embedded, row));
    }
    MULTIPLY(saved.rows, THROUGH(sets, MIX, SET_WIDTH, SET_WIDTH),
             .a = ROWS(saved.embedded.at, SET_WIDTH), .to = ROWS(saved.both[0].at, BOTH_WIDTH));
    for (int layer = 0; layer < SET_LAYERS; layer++) {
        const Rows both = ROWS(saved.both[layer].at, BOTH_WIDTH);
        const Rows qkv = ROWS(saved.qkv[layer].at, QKV_WIDTH);
        const Rows hidden = ROWS(saved.hidden[layer].at, SET_WIDTH);
        MULTIPLY(saved.rows, THROUGH(sets, QKV + 3 * layer, SET_WIDTH, QKV_WIDTH), .a = both,
                 .to = qkv);
        EACH_SET(saved, s, row, rows)
            attention(ROW(qkv, row), rows, ROW(both, row) + SET_WIDTH, chunk->work);
        MULTIPLY(saved.rows, THROUGH(sets, HIDDEN + 3 * layer, BOTH_WIDTH, SET_WIDTH), .a = both,
                 .to = hidden, .relu = true);
        MULTIPLY(saved.rows, THROUGH(sets, OUT_OF_HIDDEN + 3 * layer, SET_WIDTH, SET_WIDTH),
                 .a = hidden, .to = ROWS(saved.both[layer + 1].at, BOTH_WIDTH), PLUS(both));
    }
    EACH_SET(saved, s, row, rows)
        write_outputs(sets, chunk->first + s, ROW(saved.both[SET_LAYERS], row), rows);
}

/* Takes `delta` back through a square layer, and the ReLU that gave its input. */
static TARGET void back_to_hidden(const Sets *sets, const Chunk *chunk, int index, const float *in,
                                  const float *delta, Size rows, float *by_in, Span *ahead) {
    const Rows hidden = ROWS(in, SET_WIDTH), by_out = ROWS(delta, BOTH_WIDTH);
    add_gradient(sets->layers + index, hidden, by_out, rows, chunk->gradient, ahead);
    MULTIPLY(rows, BACK_THROUGH(sets, index, SET_WIDTH, SET_WIDTH), .a = by_out,
             .to = ROWS(by_in, SET_WIDTH), GATE(hidden));
}

static TARGET void attend_backward(const Sets *sets, const Chunk *chunk) {
    Activations saved;
    lay_out(sets, chunk, &saved);
    /* What the next chunk has saved is fetched meanwhile, as it has left the cache. */
    Span next = {(uintptr_t)chunk->saved + sets->saved_size * sizeof(float),
                 (uintptr_t)ROW(saved.given, saved.rows) + sets->saved_size * sizeof(float)};
    float *work = chunk->work;
    const Rows by_both = take_rows(&work, saved.rows, BOTH_WIDTH);
    const Rows by_qkv = take_rows(&work, saved.rows, QKV_WIDTH);
    const Rows by_hidden = take_rows(&work, saved.rows, SET_WIDTH);
    const Rows by_mixed = ROWS(by_both.at + SET_WIDTH, BOTH_WIDTH);
    EACH_SET(saved, s, row, rows)
        read_deltas(sets, chunk->first + s, ROW(saved.both[SET_LAYERS], row), rows,
                    ROW(by_both, row));
    for (int layer = SET_LAYERS - 1; layer >= 0; layer--) {
        const int qkv = QKV + 3 * layer, hidden = HIDDEN + 3 * layer;
        back_to_hidden(sets, chunk, OUT_OF_HIDDEN + 3 * layer, saved.hidden[layer].at, by_both.at,
                       saved.rows, by_hidden.at, &next);
        add_gradient(sets->layers + hidden, saved.both[layer], by_hidden, saved.rows,
                     chunk->gradient, &next);
        MULTIPLY(saved.rows, BACK_THROUGH(sets, hidden, BOTH_WIDTH, SET_WIDTH), .a = by_hidden,
                 .to = by_both, PLUS(by_both));
        MULTIPLY(saved.rows, SET_WIDTH, SET_WIDTH, by_hidden,
                 ROWS(sets->layers[hidden].weight + SET_WIDTH, BOTH_WIDTH), by_mixed);
        EACH_SET(saved, s, row, rows)
            attention_backward(ROW(saved.qkv[layer], row), rows, ROW(by_mixed, row),
                               ROW(by_qkv, row), work);
        add_gradient(sets->layers + qkv, saved.both[layer], by_qkv, saved.rows, chunk->gradient,
                     &next);
        MULTIPLY(saved.rows, BACK_THROUGH(sets, qkv, SET_WIDTH, QKV_WIDTH), .a = by_qkv,
                 .to = by_both, PLUS(by_both));
    }
    back_to_hidden(sets, chunk, MIX, saved.embedded.at, by_both.at, saved.rows, by_hidden.at,
                   &next);
    add_gradient(sets->layers + EMBED, saved.given, by_hidden, saved.rows, chunk->gradient, &next);
    EACH_SET(saved, s, row, rows) shift_gradient(sets, chunk->first + s, ROW(by_hidden, row), rows);
}

/* The scores. Their hidden layer is quicker to compute again than to save. */

INLINE Rows scored_items(const Sets *sets, Size set) {
    return ROWS(sets->rows + set * sets->stride, ITEM_SIZE);
}

static TARGET void score(const Sets *sets, const Chunk *chunk) {
    const Size rows = sets->items, scores = sets->layers[SCORE].outputs;
    float *work = chunk->work;
    const Rows hidden = take_rows(&work, rows, SET_WIDTH);
    const Rows padded = ROWS(work, sets->layers[SCORE].columns);
    for (Size set = chunk->first; set < chunk->end; set++) {
        first_layer(sets, set, scored_items(sets, set), rows, hidden.at);
        MULTIPLY(rows, THROUGH(sets, SCORE, SET_WIDTH, padded.stride), .a = hidden, .to = padded);
        for (Size k = 0; k < scores; k++)
            for (Size row = 0; row < rows; row++)
                sets->each[(set * rows + row) * scores + k] = ROW(padded, row)[k];
    }
}

static TARGET void score_backward(const Sets *sets, const Chunk *chunk) {
    const Linear *key = sets->layers + KEY, *last = sets->layers + SCORE;
    const Size items = sets->items, rows = (chunk->end - chunk->first) * items;
    float *work = chunk->work;
    const Rows hidden = take_rows(&work, rows, SET_WIDTH);
    const Rows by_hidden = take_rows(&work, rows, SET_WIDTH), padded = ROWS(work, last->columns);
    const Rows by_scores = ROWS(sets->each + chunk->first * items * last->outputs, last->outputs);
    const Rows by_items = ROWS(sets->by_rows + chunk->first * items * ITEM_SIZE, ITEM_SIZE);
    for (Size set = chunk->first, row = 0; set < chunk->end; set++, row += items)
        first_layer(sets, set, scored_items(sets, set), items, ROW(hidden, row));
    __builtin_memset(padded.at, 0, rows * padded.stride * sizeof(float));
    for (Size k = 0; k < last->outputs; k++)
        for (Size row = 0; row < rows; row++) ROW(padded, row)[k] = ROW(by_scores, row)[k];
    Span next = {(uintptr_t)ROW(by_items, 0), (uintptr_t)ROW(by_items, rows)};
    add_gradient(last, hidden, padded, rows, chunk->gradient, &next);
    MULTIPLY(rows, BACK_THROUGH(sets, SCORE, SET_WIDTH, last->outputs), .a = by_scores,
             .to = by_hidden, GATE(hidden));
    for (Size set = chunk->first, row = 0; set < chunk->end; set++, row += items) {
        const Rows delta = ROWS(ROW(by_hidden, row), SET_WIDTH);
        add_gradient(key, scored_items(sets, set), delta, items, chunk->gradient, &next);
        shift_gradient(sets, set, delta.at, items);
    }
    MULTIPLY(rows, BACK_THROUGH(sets, KEY, ITEM_SIZE, SET_WIDTH), .a = by_hidden, .to = by_items);
    const float *of_flag = sets->packed + key->at + SET_WIDTH * SET_WIDTH;
    for (Size row = 0; row < rows; row++) {
        Four sum = {0};
        UNROLLED for (Size at = 0; at < SET_WIDTH; at += 4)
            sum += *(Four *)(ROW(by_hidden, row) + at) * *(Four *)(of_flag + at);
        ROW(by_items, row)[SET_WIDTH] = (sum[0] + sum[1]) + (sum[2] + sum[3]);
    }
}

#define JOINED(a, b) a##b
#define PASSES_OF(name) JOINED(name, _sets)

const SetPasses PASSES_OF(NAME) = {attend, attend_backward, score, score_backward};
