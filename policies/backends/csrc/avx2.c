#ifdef __x86_64__
#define NAME avx2
#define SUPPORTED __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define BY_FOURS(f, x) f(x, 0), f(x, 4)
#define TILE_VECTORS 2
#define DOT_OUTPUTS 3
#include "vector.h"
#include "sets_vector.h"
#endif
