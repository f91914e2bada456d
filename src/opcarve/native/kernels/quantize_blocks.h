/* A row of floats as 16-bit integers, in blocks that each have their own scale. An outlier then costs only its own
 * block some of fifteen bits, which is what lets a language model's activations be integers at all.
 *
 * A block becomes sixteen words, its scale and its sum. Word n holds floats n and n + 16, so none changes its lane. */
#ifndef OC_QUANTIZE_BLOCKS_H
#define OC_QUANTIZE_BLOCKS_H

#include "row_statistics.h"

enum { OC_BLOCK = 32, OC_BLOCK_SCALE = 16, OC_BLOCK_SUM = 17, OC_BLOCK_WORDS = 18, OC_BLOCK_TOP = 32767 };

typedef struct {
    int64_t batches, rows, columns, length;
    oc_row_at *row;
    oc_finish *finish;
} oc_quantize_blocks_job;

OC_INLINE void oc_quantize_block(const float *from, int64_t length, float *to, const bool whole) {
    oc_vector x[OC_BLOCK / OC_LANES], largest = {0}, sum = {0};
    OC_UNROLL for (int each = 0; each < OC_BLOCK / OC_LANES; each++) {
        x[each] = oc_load_within(from, each * OC_LANES, length, whole);
        largest = oc_larger(oc_abs(x[each]), largest);
    }
    const float scale = oc_largest_lane(largest) * (1.0f / OC_BLOCK_TOP), inverse = scale > 0x1p-126f ? 1 / scale : 0;
    OC_UNROLL for (int each = 0; each < OC_PANEL / OC_LANES; each++) {
        /* Beside 1.5 * 2^23, a float's low bits are the nearest integer. */
        const oc_vector low = x[each] * inverse + 0x1.8p23f, high = x[each + OC_PANEL / OC_LANES] * inverse + 0x1.8p23f;
        oc_store(to + each * OC_LANES, (oc_vector)(((oc_bits)low & 0xFFFF) | (oc_bits)high << 16), OC_LANES);
        sum += (low - 0x1.8p23f) + (high - 0x1.8p23f);
    }
    /* An infinity or a NaN makes the sum NaN, and with it the whole row of results. */
    to[OC_BLOCK_SCALE] = scale, to[OC_BLOCK_SUM] = oc_add_lanes(sum) * scale;
}

OC_FUNCTION void oc_quantize_blocks_rows(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_quantize_blocks_job *job = argument;
    const int64_t step = oc_rows_per_task(job->length);
    for (int64_t row = task * step; row < oc_min(job->rows, (task + 1) * step); row++) {
        const float *from = job->row(frame, 0, row);
        for (int64_t word = 0, at = 0; word < job->columns; word += OC_BLOCK_WORDS, at += OC_BLOCK) {
            if (at + OC_BLOCK <= job->length) oc_quantize_block(from + at, OC_BLOCK, scratch + word, true);
            else oc_quantize_block(from + oc_min(at, job->length), job->length - at, scratch + word, false);
        }
        job->finish(frame, &(oc_tile){scratch, 0, 0, row, 1, 0, job->columns});
    }
}

OC_SHARED void oc_quantize_blocks(oc_frame *frame, oc_quantize_blocks_job *job) {
    frame->run(frame, oc_quantize_blocks_rows, job, oc_ceil_divide(job->rows, oc_rows_per_task(job->length)),
               job->rows * job->length > OC_WORTH_SHARING);
}

#endif
