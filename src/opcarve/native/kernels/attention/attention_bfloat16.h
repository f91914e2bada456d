/* Attention over queries, keys and values in bfloat16. The softmax is in float32, and its weights are rounded to
 * bfloat16 before they meet the values. The blocks and tasks are those of attention_rows.h. */
#ifndef OC_ATTENTION_BFLOAT16_H
#define OC_ATTENTION_BFLOAT16_H

#include "attention_rows.h"
#include "multiply_bfloat16.h"

/* Keys go in runs of this many. Word n of a run holds its keys n and n + 16, so no weight changes its lane. */
enum { OC_KEY_RUN = 32 };

typedef oc_attention_job oc_bfloat16_attention_job;

/* The layout of a task's scratch. */
typedef struct {
    int64_t keys;    /* The number of keys, padded to whole runs. */
    int64_t words;   /* The length of a key, in words of two bfloat16. */
    int64_t columns; /* The length of a value, padded to whole panels. */
    float *packed_keys, *packed_values, *scores, *sums;
    float *widening; /* The scratch of oc_multiply_bfloat16. */
} oc_bfloat16_scratch;

OC_INLINE int64_t oc_whole_runs(int64_t keys) { return oc_ceil_divide(keys, OC_KEY_RUN) * OC_KEY_RUN; }
OC_INLINE int64_t oc_start_of_run(int64_t key) { return key / OC_KEY_RUN * OC_KEY_RUN; }

/* Packs the keys as the columns of panels. The last key is repeated to fill its panel. */
OC_INLINE void oc_pack_key_words(oc_frame *frame, const oc_attention_job *job, const oc_bfloat16_scratch *layout,
                                 int64_t group, int64_t start, int64_t end) {
    for (int64_t first = start; first < oc_padded(end); first += OC_LANES) {
        const float *keys[OC_LANES];
        for (int key = 0; key < OC_LANES; key++) keys[key] = job->key(frame, group, oc_min(first + key, end - 1));
        float *panel = layout->packed_keys + first / OC_PANEL * layout->words * OC_PANEL + first % OC_PANEL;
        for (int64_t word = 0; word < layout->words; word += OC_LANES) {
            const int64_t count = oc_min(OC_LANES, layout->words - word);
            oc_vector square[OC_LANES];
            OC_UNROLLED_FOR (int key = 0; key < OC_LANES; key++) square[key] = oc_load(keys[key] + word, count);
            oc_transpose(square);
            OC_UNROLLED_FOR (int line = 0; line < OC_LANES; line++)
                if (line < count) oc_store(panel + (word + line) * OC_PANEL, square[line], OC_LANES);
        }
    }
}

/* Loads part of a value into the high halves of words, or zeros where there is no value or no such column. */
OC_INLINE oc_bits oc_load_value_bits(const uint16_t *value, int64_t column, int64_t columns) {
    if (!value || column >= columns) return (oc_bits){0};
    return (oc_bits)oc_load_bfloat16(value + column, oc_min(OC_LANES, columns - column));
}

/* Packs the values as panels whose depth is the keys, two to a word. */
OC_INLINE void oc_pack_value_words(oc_frame *frame, const oc_attention_job *job, const oc_bfloat16_scratch *layout,
                                   int64_t group, int64_t start, int64_t end) {
    for (int64_t word = start / 2; word < oc_whole_runs(end) / 2; word++) {
        const int64_t key = word / OC_PANEL * OC_KEY_RUN + word % OC_PANEL;
        const uint16_t *high = key < end ? job->value(frame, group, key) : NULL;
        const uint16_t *low = key + OC_PANEL < end ? job->value(frame, group, key + OC_PANEL) : NULL;
        for (int64_t column = 0; column < layout->columns; column += OC_LANES) {
            const oc_bits words =
                oc_load_value_bits(high, column, job->columns) | oc_load_value_bits(low, column, job->columns) >> 16;
            float *line = layout->packed_values + (column / OC_PANEL * layout->keys / 2 + word) * OC_PANEL;
            oc_store(line + column % OC_PANEL, (oc_vector)words, OC_LANES);
        }
    }
}

/* Turns the scores of `count` keys, in whole runs, into words of weights in their place. Returns the weights' sum. */
OC_INLINE float oc_scores_to_weight_words(float *scores, int64_t count, float maximum, float scale) {
    enum { VECTORS = OC_KEY_RUN / OC_LANES, AT_ONCE = VECTORS < 4 ? VECTORS : 4 };
    oc_vector sum = {0};
    for (int64_t first = 0; first < count; first += OC_KEY_RUN) {
        oc_vector weights[VECTORS];
        OC_UNROLLED_FOR (int vector = 0; vector < VECTORS; vector++)
            weights[vector] = (oc_load(scores + first + vector * OC_LANES, OC_LANES) - maximum) * scale;
        OC_UNROLLED_FOR (int vector = 0; vector < VECTORS; vector += AT_ONCE)
            oc_exp_negative(weights + vector, AT_ONCE);
        OC_UNROLLED_FOR (int vector = 0; vector < VECTORS / 2; vector++) {
            const oc_vector high = weights[vector];
            const oc_vector low = weights[vector + VECTORS / 2];
            /* Ties round up. A NaN that this spoils is still in the sum. */
            const oc_bits words = (((oc_bits)high + 0x8000) & 0xFFFF0000) | ((oc_bits)low + 0x8000) >> 16;
            oc_store(scores + first / 2 + vector * OC_LANES, (oc_vector)words, OC_LANES);
            sum += high + low;
        }
    }
    return oc_add_lanes(sum);
}

/* Computes up to OC_ATTENTION_ROWS queries of one head, from row `first` on. */
OC_SHARED void oc_attend_bfloat16_block(oc_frame *frame, const oc_attention_job *job, const oc_bfloat16_scratch *layout,
                                        int64_t batch, int64_t first) {
    const int64_t count = oc_min(OC_ATTENTION_ROWS, job->rows - first);
    const int64_t stride = layout->keys;
    const int64_t start = oc_start_of_run(oc_first_visible(job, first));
    const int64_t stop = oc_end_of_visible(job, first + count - 1);
    const int64_t run_keys = oc_whole_runs(stop) - start;

    const float *rows[OC_ATTENTION_ROWS];
    for (int64_t row = 0; row < count; row++) rows[row] = job->query(frame, batch, first + row);
    oc_pad_rows(rows, count);
    for (int64_t key = start; key < stop; key += OC_ATTENTION_KEYS) {
        const oc_product product = {.rows = rows,
                                    .depth = layout->words,
                                    .panels = layout->packed_keys + key * layout->words,
                                    .panel_stride = layout->words * OC_PANEL,
                                    .sums = layout->scores + key,
                                    .sums_stride = stride};
        oc_multiply_bfloat16(frame, &product, count, oc_min(OC_ATTENTION_KEYS, stop - key), NULL, layout->widening);
    }
    if (job->adjust) {
        const int64_t columns = oc_min(job->keys, oc_padded(stop)) - start;
        job->adjust(frame, &(oc_tile){.values = layout->scores + start,
                                      .stride = stride,
                                      .batch = batch,
                                      .row = first,
                                      .rows = count,
                                      .column = start,
                                      .columns = columns});
    }

    float maxima[OC_ATTENTION_ROWS], totals[OC_ATTENTION_ROWS];
    for (int64_t row = 0; row < count; row++) {
        float *scores = layout->scores + row * stride;
        const int64_t end = oc_end_of_visible(job, first + row);
        maxima[row] = oc_visible_maximum(scores, start, oc_first_visible(job, first + row), end);
        for (int64_t key = oc_ceil_divide(end, OC_LANES) * OC_LANES; key < start + run_keys; key += OC_LANES)
            oc_store(scores + key, oc_splat(-INFINITY), OC_LANES);
    }
    for (int64_t row = 0; row < count; row++) {
        float *scores = layout->scores + row * stride + start;
        /* A query that may attend to nothing has weights of zero. */
        totals[row] =
            oc_scores_to_weight_words(scores, run_keys, maxima[row] == -INFINITY ? 0 : maxima[row], job->scale);
        rows[row] = scores;
    }
    oc_pad_rows(rows, count);
    for (int64_t word = 0; word < run_keys / 2; word += OC_ATTENTION_KEYS) {
        const oc_product product = {.rows = rows,
                                    .offset = word,
                                    .depth = oc_min(OC_ATTENTION_KEYS, run_keys / 2 - word),
                                    .panels = layout->packed_values + (start / 2 + word) * OC_PANEL,
                                    .panel_stride = layout->keys / 2 * OC_PANEL,
                                    .sums = layout->sums,
                                    .sums_stride = layout->columns,
                                    .accumulate = word > 0};
        oc_multiply_bfloat16(frame, &product, count, layout->columns, NULL, layout->widening);
    }
    if (run_keys == 0) memset(layout->sums, 0, (size_t)(count * layout->columns) * sizeof(float));
    for (int64_t row = 0; row < count; row++) {
        const float factor = totals[row] == 0 ? job->fully_masked_value : 1 / totals[row];
        oc_scale_row(layout->sums + row * layout->columns, layout->columns, 0, factor);
    }
    job->finish(frame, &(oc_tile){.values = layout->sums,
                                  .stride = layout->columns,
                                  .batch = batch,
                                  .row = first,
                                  .rows = count,
                                  .columns = job->columns});
}

OC_FUNCTION void oc_bfloat16_attention_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_attention_job *job = argument;
    oc_bfloat16_scratch layout = {.keys = oc_whole_runs(job->keys),
                                  .words = job->depth / 2,
                                  .columns = oc_padded(job->columns),
                                  .packed_keys = scratch};
    layout.packed_values = layout.packed_keys + layout.keys * layout.words;
    layout.scores = layout.packed_values + layout.keys / 2 * layout.columns;
    layout.sums = layout.scores + OC_ATTENTION_ROWS * layout.keys;
    layout.widening = layout.sums + OC_ATTENTION_ROWS * layout.columns;
    const int64_t group = task / job->parts;
    const int64_t blocks = oc_ceil_divide(job->rows, OC_ATTENTION_ROWS) * job->group;
    const int64_t start = oc_start_of_run(oc_first_visible(job, 0));
    const int64_t end = oc_end_of_visible(job, job->rows - 1);
    oc_pack_key_words(frame, job, &layout, group, start, end);
    oc_pack_value_words(frame, job, &layout, group, start, end);
    for (int64_t block = task % job->parts; block < blocks; block += job->parts) {
        const int64_t batch = group * job->group + block % job->group;
        oc_attend_bfloat16_block(frame, job, &layout, batch, block / job->group * OC_ATTENTION_ROWS);
    }
}

OC_FUNCTION void oc_bfloat16_attention(oc_frame *frame, oc_attention_job *job) {
    if (job->batches > 0 && job->rows > 0) oc_run_rows(frame, job, oc_bfloat16_attention_task);
}

#endif
