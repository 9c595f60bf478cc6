#ifdef __x86_64__
#define NAME avx512
#ifdef EMULATE_AVX512 /* for tests: the same code, on whatever vectors the CPU has */
#define SUPPORTED true
#define TARGET
#else
#define SUPPORTED __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#endif
#define LANES 16
#define BY_FOURS(f, x) f(x, 0), f(x, 4), f(x, 8), f(x, 12)
#define TILE_VECTORS 4
#define DOT_OUTPUTS 4
#include "vector.h"
#include "sets_vector.h"
#endif
