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
#define BYTES_PER_TRY (256 << 20)

/* One thread's part of a measurement. */
typedef struct {
    pthread_t thread;
    float *data; /* The memory to read, or null to multiply instead. */
    int64_t bytes;
    roofline_arithmetic arithmetic;
    int core;    /* An index into the cores that the process may use, or -1 for wherever Linux puts the thread. */
    double done; /* The operations or the bytes that it got through. */
    volatile float result;
} thread_share;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void bind_to(int core_index) {
#ifdef __linux__
    cpu_set_t allowed, chosen;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    core_index %= CPU_COUNT(&allowed);
    CPU_ZERO(&chosen);
    for (size_t core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && core_index-- == 0) CPU_SET(core, &chosen);
    sched_setaffinity(0, sizeof chosen, &chosen);
#endif
}

static void *work(void *argument) {
    thread_share *share = argument;
    if (share->core >= 0) bind_to(share->core);
    if (share->data) {
        const int64_t passes = (BYTES_PER_TRY - 1) / share->bytes + 1;
        share->done = roofline_read(share->data, share->bytes, passes, &share->result);
    } else {
        share->done = roofline_multiply(share->arithmetic, oc_cpu_features(), STEPS, &share->result);
    }
    return NULL;
}

/* Returns the best rate of all the threads together, or 0 if they cannot be started. */
static double best_rate(int threads, roofline_arithmetic arithmetic, float *data, int64_t thread_bytes) {
    thread_share *shares = calloc((size_t)threads, sizeof *shares);
    double best = 0;
    int started = threads;
    for (int attempt = 0; shares && started == threads && attempt < TRIES; attempt++) {
        double start = now();
        double done = 0;
        for (started = 0; started < threads; started++) {
            shares[started].data = data ? data + started * (thread_bytes / (int64_t)sizeof(float)) : NULL;
            shares[started].bytes = thread_bytes;
            shares[started].arithmetic = arithmetic;
            /* Linux can leave all threads on one core, and numbered cores can be halves of one, so both are tried. */
            shares[started].core = attempt % 2 ? started : -1;
            if (pthread_create(&shares[started].thread, NULL, work, &shares[started])) break;
        }
        for (int thread = 0; thread < started; thread++) {
            pthread_join(shares[thread].thread, NULL);
            done += shares[thread].done;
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
    int64_t thread_bytes = (bytes / threads / ROOFLINE_BLOCK | 1) * ROOFLINE_BLOCK;
    float *data = aligned_alloc(ROOFLINE_BLOCK, (size_t)(thread_bytes * threads));
    if (!data) return 0;
    memset(data, 0x3c, (size_t)(thread_bytes * threads)); /* Pages that were never written are all one page of zeros. */
    double rate = best_rate(threads, ROOFLINE_FLOAT32, data, thread_bytes);
    free(data);
    return rate;
}
