/* Attention for many queries. A task packs the keys and values of one group of heads, and takes the group's queries a
 * few rows at a time, so the matrix of scores never exists in memory. */
#ifndef OC_ATTENTION_ROWS_H
#define OC_ATTENTION_ROWS_H

#include "attention_job.h"
#include "multiply.h"

/* `count` steps of the depth from `at`, of a vector of keys. */
OC_INLINE void oc_pack_square(const void *const *rows, int64_t at, int64_t count, float scale, float *panel, const bool half) {
    oc_vector square[OC_LANES];
    OC_UNROLL for (int row = 0; row < OC_LANES; row++) square[row] = oc_load_cached(rows[row], at, count, half) * scale;
    oc_transpose(square);
    OC_UNROLL for (int row = 0; row < OC_LANES; row++)
        if (row < count) oc_store(panel + (at + row) * OC_PANEL, square[row], OC_LANES);
}

OC_INLINE void oc_pack_keys(oc_frame *frame, const oc_attention_job *job, int64_t group, int64_t start, int64_t end, float *packed,
                            const bool half) {
    const int64_t depth = job->depth;
    for (int64_t first = start; first < oc_padded(end); first += OC_LANES) {
        const void *rows[OC_LANES];
        for (int row = 0; row < OC_LANES; row++) rows[row] = job->key(frame, group, oc_min(first + row, end - 1));
        float *to = packed + first / OC_PANEL * depth * OC_PANEL + first % OC_PANEL;
        int64_t at = 0;
        for (; at + OC_LANES <= depth; at += OC_LANES) oc_pack_square(rows, at, OC_LANES, job->scale, to, half);
        if (at < depth) oc_pack_square(rows, at, (depth - at) & (OC_LANES - 1), job->scale, to, half);
    }
}

OC_INLINE void oc_pack_values(oc_frame *frame, const oc_attention_job *job, int64_t group, int64_t start, int64_t end, float *packed,
                              const bool half) {
    const int64_t columns = job->columns, keys = job->keys;
    for (int64_t key = start; key < end; key++) {
        const void *row = job->value(frame, group, key);
        for (int64_t at = 0; at < oc_padded(columns); at += OC_LANES) {
            const oc_vector part = at < columns ? oc_load_cached(row, at, oc_min(OC_LANES, columns - at), half) : oc_splat(0);
            oc_store(packed + (at / OC_PANEL * keys + key) * OC_PANEL + at % OC_PANEL, part, OC_LANES);
        }
    }
}

/* Up to OC_ATTENTION_ROWS queries of one head, from row `first` on. */
OC_SHARED void oc_attend_block(oc_frame *frame, const oc_attention_job *job, int64_t batch, int64_t first, float *scratch) {
    const int64_t keys = job->keys, depth = job->depth, wide = oc_padded(keys), columns = oc_padded(job->columns);
    float *packed_keys = scratch, *packed_values = packed_keys + wide * depth;
    float *scores = packed_values + wide * columns, *sums = scores + OC_ATTENTION_ROWS * wide;
    const int64_t count = oc_min(OC_ATTENTION_ROWS, job->rows - first);
    const int64_t start = oc_start_of_panel(oc_first_seen(job, first)), stop = oc_end_of_seen(job, first + count - 1);

    const float *rows[OC_ATTENTION_ROWS];
    for (int64_t row = 0; row < count; row++) rows[row] = job->query(frame, batch, first + row);
    oc_pad_rows(rows, count);
    for (int64_t key = start; key < stop; key += OC_ATTENTION_KEYS) {
        const oc_product product = {.rows = rows, .depth = depth, .panels = packed_keys + key * depth,
                                    .panel_stride = depth * OC_PANEL, .sums = scores + key, .sums_stride = wide};
        oc_multiply(&product, count, oc_min(OC_ATTENTION_KEYS, stop - key), NULL);
    }
    if (job->adjust) job->adjust(frame, &(oc_tile){scores + start, wide, batch, first, count, start, oc_min(keys, oc_padded(stop)) - start});

    float totals[OC_ATTENTION_ROWS], largest[OC_ATTENTION_ROWS];
    /* A short row's exponentials would wait for its maximum. */
    for (int64_t row = 0; row < count; row++)
        largest[row] = oc_largest_seen(scores + row * wide, start, oc_first_seen(job, first + row), oc_end_of_seen(job, first + row));
    for (int64_t row = 0; row < count; row++) {
        totals[row] = oc_weigh(scores + row * wide, start, oc_end_of_seen(job, first + row), stop, largest[row]);
        rows[row] = scores + row * wide;
    }
    oc_pad_rows(rows, count);
    for (int64_t key = start; key < stop; key += OC_ATTENTION_KEYS) {
        const oc_product product = {.rows = rows, .offset = key, .depth = oc_min(OC_ATTENTION_KEYS, stop - key),
                                    .panels = packed_values + key * OC_PANEL, .panel_stride = keys * OC_PANEL,
                                    .sums = sums, .sums_stride = columns, .accumulate = key > start};
        oc_multiply(&product, count, columns, NULL);
    }
    if (start == stop) memset(sums, 0, (size_t)(count * columns) * sizeof(float));
    for (int64_t row = 0; row < count; row++) oc_scale_row(sums + row * columns, columns, 0, totals[row] == 0 ? job->fully_masked_value : 1 / totals[row]);
    job->finish(frame, &(oc_tile){sums, columns, batch, first, count, 0, job->columns});
}

OC_INLINE void oc_attend_rows(oc_frame *frame, const oc_attention_job *job, int64_t task, float *scratch, const bool half) {
    const int64_t group = task / job->parts, blocks = oc_ceil_divide(job->rows, OC_ATTENTION_ROWS) * job->group;
    const int64_t start = oc_start_of_panel(oc_first_seen(job, 0)), end = oc_end_of_seen(job, job->rows - 1);
    oc_pack_keys(frame, job, group, start, end, scratch, half);
    oc_pack_values(frame, job, group, start, end, scratch + oc_padded(job->keys) * job->depth, half);
    /* Parts take turns, so that each gets early and late rows of a causal head. */
    for (int64_t block = task % job->parts; block < blocks; block += job->parts)
        oc_attend_block(frame, job, group * job->group + block % job->group, block / job->group * OC_ATTENTION_ROWS, scratch);
}

OC_FUNCTION void oc_share_rows(oc_frame *frame, oc_attention_job *job, oc_task *task) {
    const int64_t groups = job->batches / job->group;
    /* Each part packs the group's keys again, so it must have rows enough to repay that. */
    const int64_t wanted = frame->threads > 1 ? oc_ceil_divide(6 * frame->threads, groups) : 1;
    job->parts = oc_max(1, oc_min(wanted, job->group * job->rows / (2 * OC_ATTENTION_ROWS)));
    const double work = (double)job->batches * (double)(job->rows + 8) * (double)job->keys * (double)job->depth;
    frame->run(frame, task, job, groups * job->parts, work > (double)OC_WORTH_SHARING * OC_LANES);
}

#endif
