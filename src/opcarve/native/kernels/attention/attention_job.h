/* What the attention kernels share: the job, the window of visible keys, and the softmax over one row of scores. */
#ifndef OC_ATTENTION_JOB_H
#define OC_ATTENTION_JOB_H

#include "row_statistics.h"

enum {
    OC_ATTENTION_ROWS = 24,  /* The queries whose scores exist at once, which are four strips. */
    OC_ATTENTION_KEYS = 256, /* The keys in one pass. It keeps them in cache, and each chain of roundings short. */
    OC_SINGLE_TASKS = 16,    /* A single query's keys are split until there are this many tasks. */
    OC_SINGLE_KEYS = 64,     /* They are split into at most one part for each this many keys. */
};

typedef struct {
    int64_t batches, rows, columns; /* Query heads, queries, and the length of a value. */
    int64_t keys, depth;            /* The number of keys, and the length of one. */
    int64_t group; /* This many neighbouring heads share their keys and values, which are indexed by group. */
    int64_t earliest, latest; /* Row r sees the keys from r + earliest to r + latest. */
    float scale;
    float fully_masked_value; /* The result for a query from which every key is hidden. */
    bool adjacent_rows;       /* Each key follows the one before it in memory, and so does each value. */
    bool is_batch_invariant;  /* A single query is computed as one of several is, which is slower. */
    oc_row_at *query, *key, *value;
    oc_finish *adjust; /* It adds the mask to a tile of scores, and may be null. */
    oc_finish *finish;
    int64_t parts; /* The driver sets this to the number of tasks that share a group. */
} oc_attention_job;

OC_INLINE int64_t oc_first_visible(const oc_attention_job *job, int64_t row) {
    return oc_min(oc_max(row + job->earliest, 0), job->keys);
}

OC_INLINE int64_t oc_end_of_visible(const oc_attention_job *job, int64_t row) {
    return oc_max(oc_min(row + job->latest + 1, job->keys), oc_first_visible(job, row));
}

OC_INLINE int64_t oc_start_of_panel(int64_t key) { return key / OC_PANEL * OC_PANEL; }

/* Loads part of a key or a value. `is_float16` is a constant wherever this is inlined. */
OC_INLINE oc_vector oc_load_kv(const void *row, int64_t offset, int64_t count, const bool is_float16) {
    return is_float16 ? oc_load_float16((const uint16_t *)row + offset, count)
                      : oc_load((const float *)row + offset, count);
}

/* Returns the largest of the visible scores, which are those from `first` to `end`. The row has scores from `start` on,
 * which is the start of a panel, and those before `first` become -infinity. */
OC_INLINE float oc_visible_maximum(float *scores, int64_t start, int64_t first, int64_t end) {
    for (int64_t key = start; key < first; key++) scores[key] = -INFINITY;
    return oc_row_maximum(scores + start, end - start);
}

/* Turns such a row into the weights exp(score - maximum), with zeros from `end` to `stop`, and returns their sum. */
OC_INLINE float oc_scores_to_weights(float *scores, int64_t start, int64_t end, int64_t stop, float maximum) {
    /* A query that may attend to nothing has weights of zero. */
    const float sum = oc_row_exp(scores + start, end - start, maximum == -INFINITY ? 0 : maximum, true);
    for (int64_t key = oc_ceil_divide(end, OC_LANES) * OC_LANES; key < stop; key += OC_LANES)
        oc_store(scores + key, oc_splat(0), OC_LANES);
    return sum;
}

#endif
