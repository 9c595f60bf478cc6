/* A pool of threads that claim tasks as they become free.

The caller works too, and never waits for a helper to start. So a helper whose core another program
has taken costs only the task that it holds. Waiting threads spin briefly and then sleep.
*/
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"

enum { SPINS = 3000, MOST_THREADS = 64 };

static struct {
    Task *task;
    void *job;
    fenv_t modes; /* the caller's rounding and handling of denormals */
    /* The unclaimed tasks, from the low half up to the high half. The caller takes them from the
       front and helpers from the back, so that each tends to find its data in its own cache. */
    _Atomic uint64_t unclaimed;
    _Atomic Size unfinished;
    atomic_int wanted, sleeping, caller_sleeps;
    int helpers;
} pool;

static _Thread_local int own_thread; /* 0 for all of Python's, which take turns */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t begun = PTHREAD_COND_INITIALIZER, finished = PTHREAD_COND_INITIALIZER;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool is_empty(uint64_t range) { return (uint32_t)range == range >> 32; }

static bool has_work(int thread) { return !is_empty(pool.unclaimed) && thread < pool.wanted; }

static void wake(pthread_cond_t *condition) {
    pthread_mutex_lock(&lock);
    pthread_cond_broadcast(condition);
    pthread_mutex_unlock(&lock);
}

/* The job is read only after a claim, which keeps it from ending. */
static void work(int thread) {
    uint64_t range = pool.unclaimed;
    while (!is_empty(range)) {
        uint64_t rest = thread ? range - (1ull << 32) : range + 1;
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &range, rest)) continue;
        if (thread) fesetenv(&pool.modes);
        pool.task(pool.job, thread ? rest >> 32 : (uint32_t)range, thread);
        if (--pool.unfinished == 0 && pool.caller_sleeps) wake(&finished);
        range = pool.unclaimed;
    }
}

static void *helper(void *place) {
    int thread = own_thread = (int)(intptr_t)place;
    for (;;) {
        for (int spin = 0; spin < SPINS && !has_work(thread); spin++) relax();
        if (!has_work(thread)) {
            pthread_mutex_lock(&lock);
            pool.sleeping++;
            while (!has_work(thread)) pthread_cond_wait(&begun, &lock);
            pool.sleeping--;
            pthread_mutex_unlock(&lock);
        }
        work(thread);
    }
    return NULL;
}

static void forget_helpers(void) {
    pool.helpers = pool.sleeping = 0;
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&begun, NULL);
}

/* If a thread cannot be started, the others do its share. */
static void start_helpers(int count) {
    static bool knows_of_forks;
    if (!knows_of_forks) knows_of_forks = !pthread_atfork(NULL, NULL, forget_helpers);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before); /* signals must reach Python's threads */
    pthread_t thread;
    while (pool.helpers < count &&
           !pthread_create(&thread, NULL, helper, (void *)(intptr_t)(pool.helpers + 1))) {
        pthread_detach(thread);
        pool.helpers++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int thread_slots(int threads) {
    return threads < 2 ? 1 : MAX(MIN(threads, MOST_THREADS), pool.helpers + 1);
}

void run_tasks(Task *task, void *job, Size count, int threads) {
    threads = (int)MIN(MIN(threads, MOST_THREADS), count);
    if (threads < 2) {
        for (Size index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    if (pool.helpers < threads - 1) start_helpers(threads - 1);
    pool.task = task;
    pool.job = job;
    fegetenv(&pool.modes);
    pool.wanted = threads;
    pool.unfinished = count;
    pool.unclaimed = (uint64_t)count << 32;
    if (pool.sleeping) wake(&begun);
    work(0);
    for (int spin = 0; spin < SPINS && pool.unfinished; spin++) relax();
    if (pool.unfinished) { /* sleeping frees this core for the helper that is held up */
        pthread_mutex_lock(&lock);
        pool.caller_sleeps = true;
        while (pool.unfinished) pthread_cond_wait(&finished, &lock);
        pool.caller_sleeps = false;
        pthread_mutex_unlock(&lock);
    }
}

typedef struct {
    void *memory;
    Size size;
} Arena;

static float *grown(Arena *arena, Size floats) {
#ifdef __SANITIZE_ADDRESS__
    arena->size = 0; /* so that an overrun is not hidden by what an earlier call asked for */
#endif
    if (floats >= arena->size) {
        free(arena->memory);
        if (posix_memalign(&arena->memory, ALIGNMENT * sizeof(float), (floats + 1) * sizeof(float)))
            arena->memory = NULL;
        arena->size = arena->memory ? floats + 1 : 0;
    }
    return arena->memory;
}

float *scratch(Size floats) {
    static Arena arenas[MOST_THREADS];
    return grown(&arenas[own_thread], floats);
}

float *outer_scratch(Size floats) {
    static Arena arenas[MOST_THREADS];
    return grown(&arenas[own_thread], floats);
}
