/* Attention for a single query, as in decode.
 *
 * One query would not repay packing, so the KV cache is read where it lies, in blocks of 16 keys that stay in the L1
 * cache while all the heads of their group use them.
 *
 * Few groups would leave threads idle. So their keys are split into parts, whose partial sums are merged afterwards, as
 * in flash decoding. The split depends on the sizes alone, which keeps the result the same on any number of threads. */
#ifndef OC_ATTENTION_SINGLE_H
#define OC_ATTENTION_SINGLE_H

#include "attention_job.h"

enum {
    OC_SINGLE_BLOCK = 16,         /* The keys or values in a block. */
    OC_SINGLE_VECTORS = 4,        /* The vectors of a value that are summed in registers. */
    OC_SINGLE_PREFETCH_ROWS = 32, /* How far ahead keys and values are prefetched. */
};

typedef struct {
    const oc_attention_job *attention;
    oc_task *task;
    int64_t start;      /* The start of the panel that holds the first visible key. */
    int64_t first, end; /* The visible keys. */
    int64_t part_keys;
    float *partials; /* The partial sums, by task and then by head. Null if no group is split. */
} oc_single_job;

/* A head's partial sum is its weighted values, followed by these two floats. */
enum { OC_PARTIAL_TOTAL, OC_PARTIAL_MAXIMUM, OC_PARTIAL_EXTRAS };

OC_INLINE int64_t oc_partial_floats(const oc_attention_job *job) { return oc_padded(job->columns + OC_PARTIAL_EXTRAS); }

/* Returns a vector whose lane i is the sum of the lanes of `rows[i]`. */
OC_INLINE oc_vector oc_horizontal_sums(oc_vector rows[OC_LANES]) {
    OC_UNROLLED_FOR (int round = 1; round <= OC_LOG2_LANES; round++) {
        OC_UNROLLED_FOR (int row = 0; row < OC_LANES / 2; row++) {
            const int half = OC_LANES >> round;
            if (row < half)
                rows[row] = OC_ZIP_LOW(rows[row], rows[row + half]) + OC_ZIP_HIGH(rows[row], rows[row + half]);
        }
    }
    return rows[0];
}

/* Finds the addresses of a block of keys or values. Past `end` the last one is repeated. */
OC_INLINE void oc_find_rows(oc_frame *frame, const oc_attention_job *job, oc_row_at *row_at, int64_t group,
                            int64_t first, int64_t end, int64_t row_bytes, const void *rows[OC_SINGLE_BLOCK]) {
    const char *start = row_at(frame, group, first);
    for (int64_t row = 0; row < OC_SINGLE_BLOCK; row++) {
        const int64_t clamped = oc_min(row, end - 1 - first);
        rows[row] = job->adjacent_rows ? start + clamped * row_bytes : row_at(frame, group, first + clamped);
    }
}

/* Prefetches one head's share of a later block, so that memory works while the heads do. */
OC_INLINE void oc_prefetch_share(const oc_attention_job *job, const void *block, int64_t row_bytes, int64_t head,
                                 int64_t share_bytes) {
    if (!job->adjacent_rows) return;
    const uintptr_t from = (uintptr_t)block + (uintptr_t)(OC_SINGLE_PREFETCH_ROWS * row_bytes + head * share_bytes);
    for (int64_t offset = 0; offset < share_bytes; offset += OC_LINE_BYTES)
        __builtin_prefetch((const void *)(from + (uintptr_t)offset));
}

/* Returns the dot products of a query with OC_LANES keys. */
OC_INLINE oc_vector oc_score_keys(const float *query, const void *const *keys, int64_t depth, const bool is_float16) {
    oc_vector sums[OC_LANES];
    OC_UNROLLED_FOR (int key = 0; key < OC_LANES; key++) sums[key] = oc_splat(0);
    int64_t offset = 0;
    for (; offset + OC_LANES <= depth; offset += OC_LANES) {
        const oc_vector x = oc_load(query + offset, OC_LANES);
        OC_UNROLLED_FOR (int key = 0; key < OC_LANES; key++)
            sums[key] = oc_fma(x, oc_load_kv(keys[key], offset, OC_LANES, is_float16), sums[key]);
    }
    oc_vector scores = oc_horizontal_sums(sums);
    for (int key = 0; offset < depth && key < OC_LANES; key++)
        scores[key] += oc_add_lanes(oc_load(query + offset, depth - offset) *
                                    oc_load_kv(keys[key], offset, depth - offset, is_float16));
    return scores;
}

/* Adds `count` values, each times its weight, to `sums`. */
OC_INLINE void oc_add_values(float *sums, const float *weights, const void *const *values, int64_t count,
                             int64_t columns, const bool is_float16) {
    int64_t column = 0;
    for (; column + OC_SINGLE_VECTORS * OC_LANES <= columns; column += OC_SINGLE_VECTORS * OC_LANES) {
        oc_vector block[OC_SINGLE_VECTORS] = {{0}};
        for (int64_t key = 0; key < count; key++) {
            OC_UNROLLED_FOR (int vector = 0; vector < OC_SINGLE_VECTORS; vector++) {
                const oc_vector value = oc_load_kv(values[key], column + vector * OC_LANES, OC_LANES, is_float16);
                block[vector] = oc_fma(oc_splat(weights[key]), value, block[vector]);
            }
        }
        OC_UNROLLED_FOR (int vector = 0; vector < OC_SINGLE_VECTORS; vector++) {
            float *sum = sums + column + vector * OC_LANES;
            oc_store(sum, oc_load(sum, OC_LANES) + block[vector], OC_LANES);
        }
    }
    for (; column < columns; column += OC_LANES) {
        oc_vector block = {0};
        for (int64_t key = 0; key < count; key++) {
            const oc_vector value = oc_load_kv(values[key], column, oc_min(OC_LANES, columns - column), is_float16);
            block = oc_fma(oc_splat(weights[key]), value, block);
        }
        oc_store(sums + column, oc_load(sums + column, OC_LANES) + block, OC_LANES);
    }
}

/* Merges one head's partial sums, which lie `stride` floats apart, into the first of them, and finishes it. */
OC_SHARED void oc_finish_single(oc_frame *frame, const oc_attention_job *job, int64_t batch, float *sums,
                                int64_t stride) {
    const int64_t columns = job->columns;
    float maximum = -INFINITY;
    float total = 0;
    float factors[OC_SINGLE_TASKS];
    for (int64_t part = 0; part < job->parts; part++) {
        const float part_maximum = sums[part * stride + columns + OC_PARTIAL_MAXIMUM];
        if (part_maximum > maximum) maximum = part_maximum;
    }
    for (int64_t part = 0; part < job->parts; part++) {
        const float part_maximum = sums[part * stride + columns + OC_PARTIAL_MAXIMUM];
        factors[part] = part_maximum == maximum ? 1 : expf(part_maximum - maximum);
        total += factors[part] * sums[part * stride + columns + OC_PARTIAL_TOTAL];
    }
    for (int64_t column = 0; column < columns; column += OC_LANES) {
        oc_vector sum = {0};
        for (int64_t part = 0; part < job->parts; part++)
            sum = oc_fma(oc_splat(factors[part]), oc_load(sums + part * stride + column, OC_LANES), sum);
        oc_store(sums + column, sum * (total == 0 ? job->fully_masked_value : 1 / total), OC_LANES);
    }
    job->finish(frame, &(oc_tile){.values = sums, .batch = batch, .rows = 1, .columns = columns});
}

/* Computes the partial sums of one part of the keys, for every head of a group. */
OC_INLINE void oc_attend_single(oc_frame *frame, const oc_single_job *single, int64_t task, float *scratch,
                                const bool is_float16) {
    const oc_attention_job *job = single->attention;
    const int64_t heads = job->group;
    const int64_t group = task / job->parts;
    const int64_t depth = job->depth;
    const int64_t columns = job->columns;
    const int64_t start = single->start + task % job->parts * single->part_keys;
    const int64_t end = oc_min(single->end, start + single->part_keys);
    const int64_t stride = oc_padded(job->keys);
    const int64_t partial_floats = oc_partial_floats(job);
    const int64_t element_bytes = is_float16 ? 2 : 4;
    float *scores = scratch;
    float *sums = single->partials ? single->partials + task * heads * partial_floats : scores + heads * stride;
    const void *rows[OC_SINGLE_BLOCK];

    const int64_t key_bytes = depth * element_bytes;
    const int64_t key_share = oc_ceil_divide(OC_SINGLE_BLOCK * key_bytes, heads);
    for (int64_t first = start; first < end; first += OC_SINGLE_BLOCK) {
        oc_find_rows(frame, job, job->key, group, first, end, key_bytes, rows);
        for (int64_t head = 0; head < heads; head++) {
            const float *query = job->query(frame, group * heads + head, 0);
            oc_prefetch_share(job, rows[0], key_bytes, head, key_share);
            for (int64_t key = 0; key < OC_SINGLE_BLOCK; key += OC_LANES)
                oc_store(scores + head * stride + first + key,
                         oc_score_keys(query, rows + key, depth, is_float16) * job->scale, OC_LANES);
        }
    }

    const int64_t value_bytes = columns * element_bytes;
    const int64_t value_share = oc_ceil_divide(OC_SINGLE_BLOCK * value_bytes, heads);
    for (int64_t head = 0; head < heads; head++) {
        float *head_scores = scores + head * stride;
        if (job->adjust) {
            const int64_t masked_keys = oc_min(job->keys, oc_padded(end)) - start;
            job->adjust(frame, &(oc_tile){.values = head_scores + start,
                                          .batch = group * heads + head,
                                          .rows = 1,
                                          .column = start,
                                          .columns = masked_keys});
        }
        memset(sums + head * partial_floats, 0, (size_t)partial_floats * sizeof(float));
        const float maximum = oc_visible_maximum(head_scores, start, single->first, end);
        sums[head * partial_floats + columns + OC_PARTIAL_MAXIMUM] = maximum;
        sums[head * partial_floats + columns + OC_PARTIAL_TOTAL] =
            oc_scores_to_weights(head_scores, start, end, end, maximum);
    }

    for (int64_t first = start; first < end; first += OC_SINGLE_BLOCK) {
        oc_find_rows(frame, job, job->value, group, first, end, value_bytes, rows);
        for (int64_t head = 0; head < heads; head++) {
            oc_prefetch_share(job, rows[0], value_bytes, head, value_share);
            oc_add_values(sums + head * partial_floats, scores + head * stride + first, rows,
                          oc_min(OC_SINGLE_BLOCK, end - first), columns, is_float16);
        }
    }
    for (int64_t head = 0; !single->partials && head < heads; head++)
        oc_finish_single(frame, job, group * heads + head, sums + head * partial_floats, 0);
}

/* Runs the parts and merges them. This is itself a task on the calling thread, because only a task is given scratch:
 * all parts leave their partial sums in that thread's, past what a part needs there. */
OC_FUNCTION void oc_split_and_merge(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    oc_single_job single = *(const oc_single_job *)argument;
    const oc_attention_job *job = single.attention;
    const int64_t heads = job->group;
    const int64_t partial_floats = oc_partial_floats(job);
    if (job->parts > 1) single.partials = scratch + heads * (oc_padded(job->keys) + partial_floats);
    const double work =
        (double)job->batches * (double)(single.end - single.start) * (double)(job->depth + job->columns);
    /* Waiting for memory takes several times as long as the arithmetic. */
    frame->run(frame, single.task, &single, job->batches / heads * job->parts,
               4 * work > (double)OC_WORTH_SHARING * OC_LANES);
    for (int64_t batch = 0; single.partials && batch < job->batches; batch++) {
        const int64_t first_partial = batch / heads * job->parts * heads + batch % heads;
        oc_finish_single(frame, job, batch, single.partials + first_partial * partial_floats, heads * partial_floats);
    }
}

/* Splits each group's visible keys into parts, and runs `task` on each part. */
OC_FUNCTION void oc_run_single(oc_frame *frame, oc_attention_job *job, oc_task *task) {
    oc_single_job single = {
        .attention = job, .task = task, .first = oc_first_visible(job, 0), .end = oc_end_of_visible(job, 0)};
    single.start = oc_start_of_panel(single.first);
    const int64_t keys = oc_max(single.end - single.start, 1);
    const int64_t wanted =
        oc_min(oc_ceil_divide(OC_SINGLE_TASKS, job->batches / job->group), oc_ceil_divide(keys, OC_SINGLE_KEYS));
    single.part_keys = oc_padded(oc_ceil_divide(keys, wanted));
    job->parts = oc_ceil_divide(keys, single.part_keys);
    frame->run(frame, oc_split_and_merge, &single, 1, false);
}

#endif
