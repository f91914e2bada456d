/* What the two ways to compute attention share: the job, and how keys and values are read. */
#ifndef OC_ATTENTION_JOB_H
#define OC_ATTENTION_JOB_H

#include "row_statistics.h"

enum {
    OC_ATTENTION_ROWS = 24,  /* Queries whose scores exist at once: four strips. */
    OC_ATTENTION_KEYS = 256, /* Keys in one pass, which keeps them in cache and each chain of roundings short. */
    OC_SINGLE_TASKS = 16,    /* A single query's keys are cut into parts until there are this many tasks, */
    OC_SINGLE_KEYS = 64,     /* but into none of fewer keys. */
};

typedef struct {
    int64_t batches, rows, columns, keys, depth;
    int64_t group;            /* So many neighbouring batches share their keys and values, which are counted by group. */
    int64_t earliest, latest; /* Row r sees the keys from r + earliest to r + latest. */
    float scale, fully_masked_value; /* The second is the result for a query from which every key is hidden. */
    bool adjacent_rows; /* Each key follows the one before it in memory, and so does each value. */
    oc_row_at *query, *key, *value;
    oc_finish *adjust, *finish; /* `adjust` adds the mask to a tile of scores, and may be null. */
    int64_t parts;              /* Set by the driver: how many tasks share a group. */
} oc_attention_job;

OC_INLINE int64_t oc_first_seen(const oc_attention_job *job, int64_t row) { return oc_min(oc_max(row + job->earliest, 0), job->keys); }

OC_INLINE int64_t oc_end_of_seen(const oc_attention_job *job, int64_t row) {
    return oc_max(oc_min(row + job->latest + 1, job->keys), oc_first_seen(job, row));
}

OC_INLINE int64_t oc_start_of_panel(int64_t key) { return key / OC_PANEL * OC_PANEL; }

/* Part of a key or a value. `half` is a constant wherever this is inlined. */
OC_INLINE oc_vector oc_load_cached(const void *row, int64_t at, int64_t count, const bool half) {
    return half ? oc_load_float16((const uint16_t *)row + at, count) : oc_load((const float *)row + at, count);
}

/* A row has scores from `start`, a multiple of a panel, and sees those from `first` to `end`. The others are hidden. */
OC_INLINE float oc_largest_seen(float *scores, int64_t start, int64_t first, int64_t end) {
    for (int64_t at = start; at < first; at++) scores[at] = -INFINITY;
    return oc_row_maximum(scores + start, end - start);
}

/* After that, the scores become weights relative to the `largest`, with zeros up to `stop`. The result is their sum. */
OC_INLINE float oc_weigh(float *scores, int64_t start, int64_t end, int64_t stop, float largest) {
    /* A query that may attend to nothing has weights of zero. */
    const float sum = oc_row_exp(scores + start, end - start, largest == -INFINITY ? 0 : largest, true);
    for (int64_t at = oc_ceil_divide(end, OC_LANES) * OC_LANES; at < stop; at += OC_LANES) oc_store(scores + at, oc_splat(0), OC_LANES);
    return sum;
}

#endif
