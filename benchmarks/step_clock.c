/* An observer that adds up the time of each step of a build. One in Python would take longer than the small steps. */
#include <time.h>

enum { MAX_STEPS = 1 << 16 };

double step_seconds[MAX_STEPS];
static double last;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* The first step is not timed, since all that the caller does between two runs comes before it. */
void observe_step(void *user, int step, void *const *buffers) {
    (void)user, (void)buffers;
    const double end = now();
    if (step > 0 && step < MAX_STEPS) step_seconds[step] += end - last;
    last = end;
}
