/* Attention for a single query, as in text generation. That would not repay packing, so keys and values are read where
 * they lie, each once for its whole group of heads.
 *
 * Few groups would leave threads idle. So their keys are cut into parts, and the parts' sums are joined afterwards. The
 * cuts depend on the sizes alone, which keeps the result the same on any number of threads. */
#ifndef OC_ATTENTION_SINGLE_H
#define OC_ATTENTION_SINGLE_H

#include "attention_job.h"

enum {
    OC_SINGLE_BLOCK = 16,  /* Keys or values that stay in the first-level cache while the heads take turns. */
    OC_SINGLE_VECTORS = 4, /* Of a value, summed in registers. */
    OC_SINGLE_AHEAD = 32,  /* Memory is asked for the row so many further on. */
};

typedef struct {
    const oc_attention_job *attention;
    oc_task *task;
    int64_t start, first, end; /* The keys that are seen, and the start of the first one's panel. */
    int64_t part_keys;
    float *partials; /* For each task, each of its heads' sums. Null if no group is cut. */
} oc_single_job;

/* A head's weighted values are followed by the sum of the weights, and the score that they are relative to. */
OC_INLINE int64_t oc_partial_floats(const oc_attention_job *job) { return oc_padded(job->columns + 2); }

/* Lane i of the result is the sum of the lanes of `rows[i]`. */
OC_INLINE oc_vector oc_add_each(oc_vector rows[OC_LANES]) {
    OC_UNROLL for (int round = 1; round <= OC_HALVINGS; round++) {
        OC_UNROLL for (int row = 0; row < OC_LANES / 2; row++) {
            const int left = OC_LANES >> round;
            if (row < left) rows[row] = OC_ZIP_LOW(rows[row], rows[row + left]) + OC_ZIP_HIGH(rows[row], rows[row + left]);
        }
    }
    return rows[0];
}

/* The addresses of a block of rows. Past `end` the last one is repeated. */
OC_INLINE void oc_find_rows(oc_frame *frame, const oc_attention_job *job, oc_row_at *row_at, int64_t group, int64_t first, int64_t end,
                            int64_t row_bytes, const void *rows[OC_SINGLE_BLOCK]) {
    const char *start = row_at(frame, group, first);
    for (int64_t row = 0; row < OC_SINGLE_BLOCK; row++) {
        const int64_t own = oc_min(row, end - 1 - first);
        rows[row] = job->adjacent_rows ? start + own * row_bytes : row_at(frame, group, first + own);
    }
}

/* Asks for one head's share of a later block, so that memory works while the heads do. */
OC_INLINE void oc_prefetch_share(const oc_attention_job *job, const void *block, int64_t row_bytes, int64_t head, int64_t share) {
    if (!job->adjacent_rows) return;
    const uintptr_t from = (uintptr_t)block + (uintptr_t)(OC_SINGLE_AHEAD * row_bytes + head * share);
    for (int64_t at = 0; at < share; at += OC_LINE_BYTES) __builtin_prefetch((const void *)(from + (uintptr_t)at));
}

OC_INLINE oc_vector oc_score_keys(const float *query, const void *const *keys, int64_t depth, const bool half) {
    oc_vector sums[OC_LANES];
    OC_UNROLL for (int key = 0; key < OC_LANES; key++) sums[key] = oc_splat(0);
    int64_t at = 0;
    for (; at + OC_LANES <= depth; at += OC_LANES) {
        const oc_vector x = oc_load(query + at, OC_LANES);
        OC_UNROLL for (int key = 0; key < OC_LANES; key++) sums[key] = oc_fma(x, oc_load_cached(keys[key], at, OC_LANES, half), sums[key]);
    }
    oc_vector scores = oc_add_each(sums);
    for (int key = 0; at < depth && key < OC_LANES; key++)
        scores[key] += oc_add_lanes(oc_load(query + at, depth - at) * oc_load_cached(keys[key], at, depth - at, half));
    return scores;
}

OC_INLINE void oc_add_values(float *sums, const float *weights, const void *const *values, int64_t count, int64_t columns, const bool half) {
    int64_t at = 0;
    for (; at + OC_SINGLE_VECTORS * OC_LANES <= columns; at += OC_SINGLE_VECTORS * OC_LANES) {
        oc_vector block[OC_SINGLE_VECTORS] = {{0}};
        for (int64_t key = 0; key < count; key++) {
            OC_UNROLL for (int each = 0; each < OC_SINGLE_VECTORS; each++)
                block[each] = oc_fma(oc_splat(weights[key]), oc_load_cached(values[key], at + each * OC_LANES, OC_LANES, half), block[each]);
        }
        OC_UNROLL for (int each = 0; each < OC_SINGLE_VECTORS; each++)
            oc_store(sums + at + each * OC_LANES, oc_load(sums + at + each * OC_LANES, OC_LANES) + block[each], OC_LANES);
    }
    for (; at < columns; at += OC_LANES) {
        oc_vector block = {0};
        for (int64_t key = 0; key < count; key++)
            block = oc_fma(oc_splat(weights[key]), oc_load_cached(values[key], at, oc_min(OC_LANES, columns - at), half), block);
        oc_store(sums + at, oc_load(sums + at, OC_LANES) + block, OC_LANES);
    }
}

/* Joins the sums of one head's parts, which lie `stride` floats apart, in the first of them. */
OC_SHARED void oc_finish_single(oc_frame *frame, const oc_attention_job *job, int64_t batch, float *sums, int64_t stride) {
    const int64_t columns = job->columns;
    float largest = -INFINITY, total = 0, factors[OC_SINGLE_TASKS];
    for (int64_t part = 0; part < job->parts; part++)
        if (sums[part * stride + columns + 1] > largest) largest = sums[part * stride + columns + 1];
    for (int64_t part = 0; part < job->parts; part++) {
        const float own = sums[part * stride + columns + 1];
        factors[part] = own == largest ? 1 : expf(own - largest);
        total += factors[part] * sums[part * stride + columns];
    }
    for (int64_t at = 0; at < columns; at += OC_LANES) {
        oc_vector sum = {0};
        for (int64_t part = 0; part < job->parts; part++) sum = oc_fma(oc_splat(factors[part]), oc_load(sums + part * stride + at, OC_LANES), sum);
        oc_store(sums + at, sum * (total == 0 ? job->fully_masked_value : 1 / total), OC_LANES);
    }
    job->finish(frame, &(oc_tile){sums, 0, batch, 0, 1, 0, columns});
}

OC_INLINE void oc_attend_single(oc_frame *frame, const oc_single_job *single, int64_t task, float *scratch, const bool half) {
    const oc_attention_job *job = single->attention;
    const int64_t heads = job->group, group = task / job->parts, depth = job->depth, columns = job->columns;
    const int64_t start = single->start + task % job->parts * single->part_keys, end = oc_min(single->end, start + single->part_keys);
    const int64_t wide = oc_padded(job->keys), partial = oc_partial_floats(job), element_bytes = half ? 2 : 4;
    float *scores = scratch, *sums = single->partials ? single->partials + task * heads * partial : scores + heads * wide;
    const void *rows[OC_SINGLE_BLOCK];

    int64_t row_bytes = depth * element_bytes, share = oc_ceil_divide(OC_SINGLE_BLOCK * row_bytes, heads);
    for (int64_t first = start; first < end; first += OC_SINGLE_BLOCK) {
        oc_find_rows(frame, job, job->key, group, first, end, row_bytes, rows);
        for (int64_t head = 0; head < heads; head++) {
            const float *query = job->query(frame, group * heads + head, 0);
            oc_prefetch_share(job, rows[0], row_bytes, head, share);
            for (int64_t key = 0; key < OC_SINGLE_BLOCK; key += OC_LANES)
                oc_store(scores + head * wide + first + key, oc_score_keys(query, rows + key, depth, half) * job->scale, OC_LANES);
        }
    }

    row_bytes = columns * element_bytes, share = oc_ceil_divide(OC_SINGLE_BLOCK * row_bytes, heads);
    for (int64_t head = 0; head < heads; head++) {
        float *own = scores + head * wide;
        if (job->adjust) job->adjust(frame, &(oc_tile){own + start, 0, group * heads + head, 0, 1, start, oc_min(job->keys, oc_padded(end)) - start});
        memset(sums + head * partial, 0, (size_t)partial * sizeof(float));
        const float largest = sums[head * partial + columns + 1] = oc_largest_seen(own, start, single->first, end);
        sums[head * partial + columns] = oc_weigh(own, start, end, end, largest);
    }
    for (int64_t first = start; first < end; first += OC_SINGLE_BLOCK) {
        oc_find_rows(frame, job, job->value, group, first, end, row_bytes, rows);
        for (int64_t head = 0; head < heads; head++) {
            oc_prefetch_share(job, rows[0], row_bytes, head, share);
            oc_add_values(sums + head * partial, scores + head * wide + first, rows, oc_min(OC_SINGLE_BLOCK, end - first), columns, half);
        }
    }
    for (int64_t head = 0; !single->partials && head < heads; head++) oc_finish_single(frame, job, group * heads + head, sums + head * partial, 0);
}

/* Runs on the caller's thread, for the sake of its scratch: past what a task needs there, all tasks leave their sums. */
OC_FUNCTION void oc_lead_single(oc_frame *frame, const void *argument, int64_t only, float *scratch) {
    oc_single_job single = *(const oc_single_job *)argument;
    const oc_attention_job *job = single.attention;
    const int64_t heads = job->group, partial = oc_partial_floats(job);
    if (job->parts > 1) single.partials = scratch + heads * (oc_padded(job->keys) + partial);
    const double work = (double)job->batches * (double)(single.end - single.start) * (double)(job->depth + job->columns);
    /* Waiting for memory takes several times as long as the arithmetic. */
    frame->run(frame, single.task, &single, job->batches / heads * job->parts, 4 * work > (double)OC_WORTH_SHARING * OC_LANES);
    for (int64_t batch = 0; single.partials && batch < job->batches; batch++)
        oc_finish_single(frame, job, batch, single.partials + (batch / heads * job->parts * heads + batch % heads) * partial, heads * partial);
}

OC_FUNCTION void oc_share_single(oc_frame *frame, oc_attention_job *job, oc_task *task) {
    oc_single_job single = {.attention = job, .task = task, .first = oc_first_seen(job, 0), .end = oc_end_of_seen(job, 0)};
    single.start = oc_start_of_panel(single.first);
    const int64_t keys = oc_max(single.end - single.start, 1);
    const int64_t wanted = oc_min(oc_ceil_divide(OC_SINGLE_TASKS, job->batches / job->group), oc_ceil_divide(keys, OC_SINGLE_KEYS));
    single.part_keys = oc_padded(oc_ceil_divide(keys, wanted));
    job->parts = oc_ceil_divide(keys, single.part_keys);
    frame->run(frame, oc_lead_single, &single, 1, false);
}

#endif
