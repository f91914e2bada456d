/* Runs a loop on several threads at once. A rate is the best of several tries, since noise only lowers it. */
#define _GNU_SOURCE
#include "roofline.h"

#include "cpu.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define TRIES 6
#define STEPS 4000000
#define BYTES_A_TRY (256 << 20)

typedef struct {
    pthread_t thread;
    float *data; /* NULL to multiply. */
    int64_t bytes;
    roofline_arithmetic arithmetic;
    int core; /* Its place among those that the process may use, or -1 for wherever Linux puts it. */
    double done;
    volatile float result;
} share;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void bind_to(int place) {
#ifdef __linux__
    cpu_set_t allowed, one;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    place %= CPU_COUNT(&allowed);
    CPU_ZERO(&one);
    for (size_t core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && place-- == 0) CPU_SET(core, &one);
    sched_setaffinity(0, sizeof one, &one);
#endif
}

static void *work(void *argument) {
    share *own = argument;
    if (own->core >= 0) bind_to(own->core);
    own->done = own->data ? roofline_read(own->data, own->bytes, (BYTES_A_TRY - 1) / own->bytes + 1, &own->result)
                          : roofline_multiply(own->arithmetic, oc_cpu_features(), STEPS, &own->result);
    return NULL;
}

/* Zero if the threads cannot be started. */
static double best_rate(int threads, roofline_arithmetic arithmetic, float *data, int64_t bytes_each) {
    share *shares = calloc((size_t)threads, sizeof *shares);
    double best = 0;
    int started = threads;
    for (int attempt = 0; shares && started == threads && attempt < TRIES; attempt++) {
        double start = now(), done = 0;
        for (started = 0; started < threads; started++) {
            shares[started].data = data ? data + started * (bytes_each / (int64_t)sizeof(float)) : NULL;
            shares[started].bytes = bytes_each;
            shares[started].arithmetic = arithmetic;
            /* Linux can leave all threads on one core, and numbered cores can be halves of one, so both are tried. */
            shares[started].core = attempt % 2 ? started : -1;
            if (pthread_create(&shares[started].thread, NULL, work, &shares[started])) break;
        }
        for (int each = 0; each < started; each++) {
            pthread_join(shares[each].thread, NULL);
            done += shares[each].done;
        }
        double rate = done / (now() - start);
        if (rate > best) best = rate;
    }
    free(shares);
    return started == threads ? best : 0;
}

double roofline_flops_per_second(int threads, int arithmetic) { return best_rate(threads, arithmetic, NULL, 0); }

double roofline_bytes_per_second(int threads, int64_t bytes) {
    /* An odd number of blocks keeps the streams out of one another's cache sets. */
    int64_t bytes_each = (bytes / threads / ROOFLINE_BLOCK | 1) * ROOFLINE_BLOCK;
    float *data = aligned_alloc(ROOFLINE_BLOCK, (size_t)(bytes_each * threads));
    if (!data) return 0;
    memset(data, 0x3c, (size_t)(bytes_each * threads)); /* Pages that were never written are all one page of zeros. */
    double rate = best_rate(threads, ROOFLINE_FLOAT32, data, bytes_each);
    free(data);
    return rate;
}
