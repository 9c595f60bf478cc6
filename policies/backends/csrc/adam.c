/* `learner.optimizer.Adam.step`: the clip, then AdamW, or nothing if anything is not finite. */
#include <math.h>

#include "kernels.h"

enum { CHUNK = 1 << 14 };

typedef struct {
    AdamStep step;
    Size count;
} Job;

static void step_chunk(void *given, Size chunk, int thread) {
    const Job *job = given;
    instructions->adam(&job->step, chunk * CHUNK, MIN((chunk + 1) * CHUNK, job->count));
}

double adam_step(const Adam *adam, double loss, int threads) {
    const Size count = adam->count;
    AdamStep step = adam->step;
    double squares = 0;
    for (Size at = 0; at < count; at += CHUNK)
        squares += instructions->sum_of_squares(step.gradient + at, MIN(count - at, CHUNK));
    float norm = sqrtf((float)squares);
    if (!isfinite(norm + (float)loss)) {
        *adam->skipped += 1;
        return norm;
    }
    *adam->steps += 1;
    step.gradient_scale = norm > adam->max_norm ? adam->max_norm / norm : 1;
    step.decay = 1 - adam->lr * adam->weight_decay;
    step.step_size = adam->lr / (1 - pow(0.9, *adam->steps));
    step.square_scale = 1 / sqrt(1 - pow(0.999, *adam->steps));
    Job job = {step, count};
    run_tasks(step_chunk, &job, (count + CHUNK - 1) / CHUNK, (int)MIN(threads, count / CHUNK / 2));
    return norm;
}
