/* Vectors of 16 bytes, which the compiler maps to SSE2, NEON or plain arithmetic. */
#define NAME portable
#define SUPPORTED true
#define TARGET
#define LANES 4
#define BY_FOURS(f, x) f(x, 0)
#define TILE_VECTORS 2
#define DOT_OUTPUTS 2
#include "vector.h"
#include "sets_vector.h"
