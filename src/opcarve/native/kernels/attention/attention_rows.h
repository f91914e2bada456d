/* Attention for many queries, as in prefill.
 *
 * A task packs the keys and values of one group of heads into panels. It then takes the group's queries 24 rows at a
 * time, through the register tiles of multiply.h, so the whole matrix of scores never exists in memory. Its scratch
 * holds the packed keys, the packed values, one block's scores, and that block's sums.
 *
 * A query's sums are cut at places that depend on its own keys alone, so it rounds alike in any block. */
#ifndef OC_ATTENTION_ROWS_H
#define OC_ATTENTION_ROWS_H

#include "attention_job.h"
#include "multiply.h"

/* Scales `count` steps of the depth, from `offset` on, of OC_LANES keys, and transposes them into a panel. */
OC_INLINE void oc_pack_square(const void *const *rows, int64_t offset, int64_t count, float scale, float *panel,
                              const bool is_float16) {
    oc_vector square[OC_LANES];
    OC_UNROLLED_FOR (int row = 0; row < OC_LANES; row++)
        square[row] = oc_load_kv(rows[row], offset, count, is_float16) * scale;
    oc_transpose(square);
    OC_UNROLLED_FOR (int row = 0; row < OC_LANES; row++)
        if (row < count) oc_store(panel + (offset + row) * OC_PANEL, square[row], OC_LANES);
}

/* Packs the scaled keys as the columns of panels. The last key is repeated to fill its panel. */
OC_INLINE void oc_pack_keys(oc_frame *frame, const oc_attention_job *job, int64_t group, int64_t start, int64_t end,
                            float *packed, const bool is_float16) {
    const int64_t depth = job->depth;
    for (int64_t first = start; first < oc_padded(end); first += OC_LANES) {
        const void *rows[OC_LANES];
        for (int row = 0; row < OC_LANES; row++) rows[row] = job->key(frame, group, oc_min(first + row, end - 1));
        float *panel = packed + first / OC_PANEL * depth * OC_PANEL + first % OC_PANEL;
        int64_t offset = 0;
        for (; offset + OC_LANES <= depth; offset += OC_LANES)
            oc_pack_square(rows, offset, OC_LANES, job->scale, panel, is_float16);
        if (offset < depth)
            oc_pack_square(rows, offset, (depth - offset) & (OC_LANES - 1), job->scale, panel, is_float16);
    }
}

/* Packs the values as panels whose depth is the keys. */
OC_INLINE void oc_pack_values(oc_frame *frame, const oc_attention_job *job, int64_t group, int64_t start, int64_t end,
                              float *packed, const bool is_float16) {
    const int64_t columns = job->columns;
    const int64_t keys = job->keys;
    for (int64_t key = start; key < end; key++) {
        const void *row = job->value(frame, group, key);
        for (int64_t column = 0; column < oc_padded(columns); column += OC_LANES) {
            const oc_vector part = column < columns
                                       ? oc_load_kv(row, column, oc_min(OC_LANES, columns - column), is_float16)
                                       : oc_splat(0);
            oc_store(packed + (column / OC_PANEL * keys + key) * OC_PANEL + column % OC_PANEL, part, OC_LANES);
        }
    }
}

/* Computes up to OC_ATTENTION_ROWS queries of one head, from row `first` on. */
OC_SHARED void oc_attend_block(oc_frame *frame, const oc_attention_job *job, int64_t batch, int64_t first,
                               float *scratch) {
    const int64_t keys = job->keys;
    const int64_t depth = job->depth;
    const int64_t stride = oc_padded(keys);
    const int64_t columns = oc_padded(job->columns);
    float *packed_keys = scratch;
    float *packed_values = packed_keys + stride * depth;
    float *scores = packed_values + stride * columns;
    float *sums = scores + OC_ATTENTION_ROWS * stride;
    const int64_t count = oc_min(OC_ATTENTION_ROWS, job->rows - first);
    const int64_t start = oc_start_of_panel(oc_first_visible(job, first));
    const int64_t stop = oc_end_of_visible(job, first + count - 1);

    /* The scores are the queries times the keys, plus the mask. */
    const float *rows[OC_ATTENTION_ROWS];
    for (int64_t row = 0; row < count; row++) rows[row] = job->query(frame, batch, first + row);
    oc_pad_rows(rows, count);
    for (int64_t key = start; key < stop; key += OC_ATTENTION_KEYS) {
        const oc_product product = {.rows = rows,
                                    .depth = depth,
                                    .panels = packed_keys + key * depth,
                                    .panel_stride = depth * OC_PANEL,
                                    .sums = scores + key,
                                    .sums_stride = stride};
        oc_multiply(&product, count, oc_min(OC_ATTENTION_KEYS, stop - key), NULL);
    }
    if (job->adjust) {
        const int64_t masked_keys = oc_min(keys, oc_padded(stop)) - start;
        job->adjust(frame, &(oc_tile){.values = scores + start,
                                      .stride = stride,
                                      .batch = batch,
                                      .row = first,
                                      .rows = count,
                                      .column = start,
                                      .columns = masked_keys});
    }

    /* The softmax takes all the maxima first, since a short row's exponentials would wait for its maximum. */
    float totals[OC_ATTENTION_ROWS], maxima[OC_ATTENTION_ROWS];
    for (int64_t row = 0; row < count; row++)
        maxima[row] = oc_visible_maximum(scores + row * stride, start, oc_first_visible(job, first + row),
                                         oc_end_of_visible(job, first + row));
    for (int64_t row = 0; row < count; row++) {
        float *weights = scores + row * stride;
        const int64_t own_start = oc_start_of_panel(oc_first_visible(job, first + row));
        for (int64_t key = start; key < own_start; key += OC_LANES) oc_store(weights + key, oc_splat(0), OC_LANES);
        totals[row] = oc_scores_to_weights(weights, own_start, oc_end_of_visible(job, first + row), stop, maxima[row]);
        rows[row] = weights;
    }

    /* The results are the weights times the values, divided by the weights' total. */
    oc_pad_rows(rows, count);
    for (int64_t key = start, end; key < stop; key = end) {
        end = oc_min((key / OC_ATTENTION_KEYS + 1) * OC_ATTENTION_KEYS, stop);
        const oc_product product = {.rows = rows,
                                    .offset = key,
                                    .depth = end - key,
                                    .panels = packed_values + key * OC_PANEL,
                                    .panel_stride = keys * OC_PANEL,
                                    .sums = sums,
                                    .sums_stride = columns,
                                    .accumulate = key > start};
        oc_multiply(&product, count, columns, NULL);
    }
    if (start == stop) memset(sums, 0, (size_t)(count * columns) * sizeof(float));
    for (int64_t row = 0; row < count; row++) {
        const float factor = totals[row] == 0 ? job->fully_masked_value : 1 / totals[row];
        oc_scale_row(sums + row * columns, columns, 0, factor);
    }
    job->finish(
        frame,
        &(oc_tile){
            .values = sums, .stride = columns, .batch = batch, .row = first, .rows = count, .columns = job->columns});
}

OC_INLINE void oc_attend_rows(oc_frame *frame, const oc_attention_job *job, int64_t task, float *scratch,
                              const bool is_float16) {
    const int64_t group = task / job->parts;
    const int64_t blocks = oc_ceil_divide(job->rows, OC_ATTENTION_ROWS) * job->group;
    const int64_t start = oc_start_of_panel(oc_first_visible(job, 0));
    const int64_t end = oc_end_of_visible(job, job->rows - 1);
    oc_pack_keys(frame, job, group, start, end, scratch, is_float16);
    oc_pack_values(frame, job, group, start, end, scratch + oc_padded(job->keys) * job->depth, is_float16);
    /* The parts take the blocks in turn, so that each gets both early and late rows of a causal head. */
    for (int64_t block = task % job->parts; block < blocks; block += job->parts)
        oc_attend_block(frame, job, group * job->group + block % job->group, block / job->group * OC_ATTENTION_ROWS,
                        scratch);
}

/* Splits each group's queries into parts, and runs `task` on each part. */
OC_FUNCTION void oc_run_rows(oc_frame *frame, oc_attention_job *job, oc_task *task) {
    /* Each part packs the group's keys again, so it must have rows enough to repay that. */
    enum { TASKS_PER_THREAD = 6, MIN_ROWS = 2 * OC_ATTENTION_ROWS, PACKING_COST_IN_ROWS = 8 };
    const int64_t groups = job->batches / job->group;
    const int64_t wanted = frame->threads > 1 ? oc_ceil_divide(TASKS_PER_THREAD * frame->threads, groups) : 1;
    job->parts = oc_max(1, oc_min(wanted, job->group * job->rows / MIN_ROWS));
    const double work =
        (double)job->batches * (double)(job->rows + PACKING_COST_IN_ROWS) * (double)job->keys * (double)job->depth;
    frame->run(frame, task, job, groups * job->parts, work > (double)OC_WORTH_SHARING * OC_LANES);
}

#endif
