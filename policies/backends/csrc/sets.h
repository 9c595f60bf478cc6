/* The passes of `SetEncoder.attend` and `ItemMLP.score_items`.

A few sets at a time, a chunk, go through all layers while they are in the cache. Attention takes
only the items that are present, one row each, and vectors run along a row.
*/
#pragma once

#include "kernels.h"

enum {
    SET_WIDTH = 32,
    SET_HEADS = 2,
    SET_LAYERS = 2,
    HEAD_WIDTH = SET_WIDTH / SET_HEADS,
    ITEM_SIZE = SET_WIDTH + 1,
    WHOLE_SIZE = 2 * SET_WIDTH + 1,
    SAVED_WIDTH = (3 + 6 * SET_LAYERS) * SET_WIDTH, /* of an item, beside its own features */
    DELTAS_WIDTH = 6 * SET_WIDTH,
    CHUNK_ROWS = 96
};

/* The places in `Sets.layers`. Each layer of attention has its own QKV, HIDDEN and OUT. */
enum { EMBED, MIX, QKV, HIDDEN, OUT_OF_HIDDEN, SET_LINEARS = QKV + 3 * SET_LAYERS };
enum { KEY, SCORE, SCORING_LINEARS };

/* A linear layer's packed form begins at `at`: its weight as [inputs][columns], and then its bias.
   `columns` are the outputs, rounded up to whole vectors. Gradients are summed in that form too. */
typedef struct {
    Size inputs, outputs, columns, at;
    float *weight, *bias;
} Linear;

/* `count` sets of `items` rows, and what is added to each set's first layer, or NULL.

To attend, a row is an item's features and a flag. It gives `whole [count][WHOLE_SIZE]` and
`each [count][items][ITEM_SIZE]`. To score, a row has ITEM_SIZE entries, and `each` has the scores.
Going backward, `whole` and `each` are the gradients by those.
*/
typedef struct {
    Size count, items;
    Size stride;     /* from set to set, of the array whose rows have ITEM_SIZE entries */
    Size saved_size; /* of a chunk */
    const float *rows, *shift;
    float *whole, *each, *by_rows, *by_shift;
    int linears;
    Linear layers[SET_LINEARS];
    const float *packed;
} Sets;

/* The sets from `first` up to `end`. A backward pass adds to `gradient`. */
typedef struct {
    Size first, end;
    float *saved, *work, *gradient;
} Chunk;

typedef void ChunkPass(const Sets *sets, const Chunk *chunk);

typedef struct {
    ChunkPass *attend, *attend_backward, *score, *score_backward;
} SetPasses;

extern const SetPasses avx512_sets, avx2_sets, portable_sets;

static inline Size whole_vectors(Size floats) { return parts(floats, ALIGNMENT) * ALIGNMENT; }
