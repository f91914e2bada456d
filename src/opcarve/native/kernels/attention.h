/* Attention. A task packs one head's keys and values, and takes its queries a few rows at a time, so the matrix of
 * scores never exists in memory. */
#ifndef OC_ATTENTION_H
#define OC_ATTENTION_H

#include "multiply.h"
#include "row_statistics.h"

enum {
    OC_ATTENTION_ROWS = 24,  /* Queries whose scores exist at once: four strips. */
    OC_ATTENTION_KEYS = 256, /* Values in one pass, which keeps each chain of roundings short. */
};

typedef struct {
    int64_t batches, rows, columns, keys, depth;
    float scale;
    bool causal;
    oc_row_at *query, *key, *value;
    oc_finish *adjust, *finish; /* `adjust` adds the mask to a tile of scores, and may be null. */
    int64_t parts;              /* Set by the driver: how many tasks share a head. */
} oc_attention_job;

OC_FUNCTION void oc_pack_keys(oc_frame *frame, const oc_attention_job *job, int64_t batch, int64_t keys, float *packed) {
    const int64_t depth = job->depth;
    for (int64_t first = 0; first < oc_padded(keys); first += OC_LANES) {
        const float *rows[OC_LANES];
        for (int row = 0; row < OC_LANES; row++) rows[row] = job->key(frame, batch, oc_min(first + row, keys - 1));
        float *to = packed + first / OC_PANEL * depth * OC_PANEL + first % OC_PANEL;
        for (int64_t at = 0; at < depth; at += OC_LANES) {
            const int64_t count = oc_min(OC_LANES, depth - at);
            oc_vector block[OC_LANES];
            for (int row = 0; row < OC_LANES; row++) block[row] = oc_load(rows[row] + at, count) * job->scale;
            oc_transpose(block);
            for (int row = 0; row < count; row++) oc_store(to + (at + row) * OC_PANEL, block[row], OC_LANES);
        }
    }
}

OC_FUNCTION void oc_pack_values(oc_frame *frame, const oc_attention_job *job, int64_t batch, int64_t keys, float *packed) {
    const int64_t columns = job->columns;
    for (int64_t key = 0; key < keys; key++) {
        const float *row = job->value(frame, batch, key);
        for (int64_t at = 0; at < oc_padded(columns); at += OC_LANES) {
            const oc_vector part = at < columns ? oc_load(row + at, oc_min(OC_LANES, columns - at)) : oc_splat(0);
            oc_store(packed + (at / OC_PANEL * keys + key) * OC_PANEL + at % OC_PANEL, part, OC_LANES);
        }
    }
}

/* Scores become weights that do not yet sum to 1, and the result is the factor that makes them. */
OC_INLINE float oc_weigh(float *scores, int64_t visible, int64_t count, float largest) {
    /* A query that may attend to nothing gives zeros. */
    const float sum = oc_row_exp(scores, visible, largest == -INFINITY ? 0 : largest, true);
    for (int64_t at = oc_ceil_divide(visible, OC_LANES) * OC_LANES; at < count; at += OC_LANES)
        oc_store(scores + at, oc_splat(0), OC_LANES);
    return sum == 0 ? 0 : 1 / sum;
}

OC_FUNCTION void oc_attend(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_attention_job *job = argument;
    const int64_t batch = task / job->parts, blocks = oc_ceil_divide(job->rows, OC_ATTENTION_ROWS);
    const int64_t keys = job->keys, wide = oc_padded(keys), columns = oc_padded(job->columns);
    float *packed_keys = scratch, *packed_values = packed_keys + wide * job->depth;
    float *scores = packed_values + wide * columns, *sums = scores + OC_ATTENTION_ROWS * wide;
    oc_pack_keys(frame, job, batch, keys, packed_keys);
    oc_pack_values(frame, job, batch, keys, packed_values);

    /* Parts take turns, so that each gets early and late rows of a causal head. */
    for (int64_t block = task % job->parts; block < blocks; block += job->parts) {
        const int64_t first = block * OC_ATTENTION_ROWS, count = oc_min(OC_ATTENTION_ROWS, job->rows - first);
        const int64_t seen = job->causal ? oc_min(keys, first + count) : keys;
        const float *rows[OC_ATTENTION_ROWS];
        float largest[OC_ATTENTION_ROWS], factors[OC_ATTENTION_ROWS];
        for (int64_t row = 0; row < count; row++) rows[row] = job->query(frame, batch, first + row);
        oc_pad_rows(rows, count);
        oc_multiply(&(oc_product){rows, 0, job->depth, packed_keys, job->depth * OC_PANEL, scores, wide, false, 0, 0, 0, 0}, count, seen, NULL);
        if (job->adjust) job->adjust(frame, &(oc_tile){scores, wide, batch, first, count, 0, keys});
        const int64_t first_sees = job->causal ? first + 1 : seen;
        for (int64_t row = 0; row < count; row++) largest[row] = oc_row_maximum(scores + row * wide, oc_min(seen, first_sees + row));
        for (int64_t row = 0; row < count; row++) {
            factors[row] = oc_weigh(scores + row * wide, oc_min(seen, first_sees + row), seen, largest[row]);
            rows[row] = scores + row * wide;
        }
        oc_pad_rows(rows, count);
        for (int64_t start = 0; start < seen; start += OC_ATTENTION_KEYS) {
            const oc_product product = {rows, start, oc_min(OC_ATTENTION_KEYS, seen - start), packed_values + start * OC_PANEL,
                                        keys * OC_PANEL, sums, columns, start > 0, 0, 0, 0, 0};
            oc_multiply(&product, count, columns, NULL);
        }
        for (int64_t row = 0; row < count; row++) oc_scale_row(sums + row * columns, columns, 0, factors[row]);
        if (seen == 0) memset(sums, 0, (size_t)(count * columns) * sizeof(float));
        job->finish(frame, &(oc_tile){sums, columns, batch, first, count, 0, job->columns});
    }
}

/* A single query, as in text generation, would not repay the packing, so it reads keys and values where they lie. */
OC_FUNCTION void oc_attend_once(oc_frame *frame, const void *argument, int64_t batch, float *scratch) {
    const oc_attention_job *job = argument;
    const int64_t depth = job->depth, columns = job->columns, keys = job->keys;
    const float *query = job->query(frame, batch, 0);
    float *scores = scratch, *sums = scores + oc_padded(keys), *part = sums + oc_padded(columns);
    memset(scratch, 0, (size_t)(oc_padded(keys) + oc_padded(columns)) * sizeof(float));
    for (int64_t key = 0; key < keys; key++) {
        const float *row = job->key(frame, batch, key);
        oc_vector sum = {0};
        int64_t at = 0;
        for (; at + OC_LANES <= depth; at += OC_LANES) sum = oc_fma(oc_load(row + at, OC_LANES), oc_load(query + at, OC_LANES), sum);
        if (at < depth) sum = oc_fma(oc_load(row + at, depth - at), oc_load(query + at, depth - at), sum);
        scores[key] = oc_add_lanes(sum) * job->scale;
    }
    if (job->adjust) job->adjust(frame, &(oc_tile){scores, 0, batch, 0, 1, 0, keys});
    const float factor = oc_weigh(scores, keys, keys, oc_row_maximum(scores, keys));
    for (int64_t start = 0; start < keys; start += OC_ATTENTION_KEYS) {
        memset(part, 0, (size_t)oc_padded(columns) * sizeof(float));
        for (int64_t key = start; key < oc_min(keys, start + OC_ATTENTION_KEYS); key++) {
            const float *row = job->value(frame, batch, key);
            const oc_vector weight = oc_splat(scores[key]);
            for (int64_t at = 0; at < columns; at += OC_LANES)
                oc_store(part + at, oc_fma(weight, oc_load(row + at, oc_min(OC_LANES, columns - at)), oc_load(part + at, OC_LANES)), OC_LANES);
        }
        for (int64_t at = 0; at < columns; at += OC_LANES)
            oc_store(sums + at, oc_fma(oc_splat(factor), oc_load(part + at, OC_LANES), oc_load(sums + at, OC_LANES)), OC_LANES);
    }
    job->finish(frame, &(oc_tile){sums, 0, batch, 0, 1, 0, columns});
}

OC_SHARED void oc_attention(oc_frame *frame, oc_attention_job *job) {
    if (job->batches <= 0) return;
    /* Each part packs the head again, so it must have rows enough to repay that. */
    const int64_t wanted = frame->threads > 1 ? oc_ceil_divide(6 * frame->threads, job->batches) : 1;
    job->parts = oc_max(1, oc_min(wanted, job->rows / (2 * OC_ATTENTION_ROWS)));
    const double work = (double)job->batches * (double)(job->rows + 8) * (double)job->keys * (double)job->depth;
    oc_task *task = job->rows == 1 && !job->causal ? oc_attend_once : oc_attend;
    frame->run(frame, task, job, job->batches * job->parts, work > (double)OC_WORTH_SHARING * OC_LANES);
}

#endif
