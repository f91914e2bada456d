/* Runs a loop on several threads at once. A rate is the best of several tries, since noise only lowers it. */
#define _POSIX_C_SOURCE 200809L
#include "roofline.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define TRIES 5
#define STEPS 4000000
#define BYTES_A_TRY (256 << 20)

typedef struct {
    pthread_t thread;
    float *data; /* NULL to multiply. */
    int64_t bytes;
    double done;
    volatile float result;
} share;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void *work(void *argument) {
    share *own = argument;
    own->done = own->data ? roofline_read(own->data, own->bytes, (BYTES_A_TRY - 1) / own->bytes + 1, &own->result)
                          : roofline_multiply(STEPS, 0.5f, &own->result);
    return NULL;
}

/* Zero if the threads cannot be started. */
static double best_rate(int threads, float *data, int64_t bytes_each) {
    share *shares = calloc((size_t)threads, sizeof *shares);
    double best = 0;
    int started = threads;
    for (int attempt = 0; shares && started == threads && attempt < TRIES; attempt++) {
        double start = now(), done = 0;
        for (started = 0; started < threads; started++) {
            shares[started].data = data ? data + started * (bytes_each / (int64_t)sizeof(float)) : NULL;
            shares[started].bytes = bytes_each;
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

double roofline_flops_per_second(int threads) { return best_rate(threads, NULL, 0); }

double roofline_bytes_per_second(int threads, int64_t bytes) {
    /* An odd number of blocks keeps the streams out of one another's cache sets. */
    int64_t bytes_each = (bytes / threads / ROOFLINE_BLOCK | 1) * ROOFLINE_BLOCK;
    float *data = aligned_alloc(ROOFLINE_BLOCK, (size_t)(bytes_each * threads));
    if (!data) return 0;
    memset(data, 0x3c, (size_t)(bytes_each * threads)); /* Pages that were never written are all one page of zeros. */
    double rate = best_rate(threads, data, bytes_each);
    free(data);
    return rate;
}
