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

double adam_step(AdamStep step, Size count, float *steps, float *skipped, double lr,
                 double weight_decay, double max_norm, double loss, int threads) {
    double squares = 0;
    for (Size at = 0; at < count; at += CHUNK)
        squares += instructions->sum_of_squares(step.gradient + at, MIN(count - at, CHUNK));
    float norm = sqrtf((float)squares);
    if (!isfinite(norm + (float)loss)) {
        *skipped += 1;
        return norm;
    }
    *steps += 1;
    step.gradient_scale = norm > max_norm ? max_norm / norm : 1;
    step.decay = 1 - lr * weight_decay;
    step.step_size = lr / (1 - pow(0.9, *steps));
    step.square_scale = 1 / sqrt(1 - pow(0.999, *steps));
    Job job = {step, count};
    run_tasks(step_chunk, &job, (count + CHUNK - 1) / CHUNK, (int)MIN(threads, count / CHUNK / 2));
    return norm;
}
