/* Rotates a row of floats (rotate.h), and quantises it to signed bytes with a scale for each block of 64.
 *
 * A block becomes sixteen words, its scale, and the sum of its bytes. Word n holds channels n, n + 16, n + 32 and
 * n + 48, so no byte changes its lane. */
#ifndef OC_QUANTIZE_BLOCKS_H
#define OC_QUANTIZE_BLOCKS_H

#include "rotate.h"

enum {
    OC_BLOCK_SCALE = 16, /* The word of a quantised block that holds its scale, as a float. */
    OC_BLOCK_SUM = 17,   /* The word that holds the sum of its codes, as an integer. */
    OC_BLOCK_WORDS = 18,
    OC_BLOCK_MAX_CODE = 127,
};

typedef oc_rotate_job oc_quantize_blocks_job;

OC_INLINE void oc_quantize_block(const oc_vector x[OC_BLOCK_VECTORS], float *to) {
    oc_vector magnitudes = {0};
    OC_UNROLLED_FOR (int vector = 0; vector < OC_BLOCK_VECTORS; vector++)
        magnitudes = oc_larger(oc_abs(x[vector]), magnitudes);
    const float scale = oc_largest_lane(magnitudes) * (1.0f / OC_BLOCK_MAX_CODE);
    const float inverse = scale > 0x1p-126f ? 1 / scale : 0;
    oc_vector sums = {0};
    OC_UNROLLED_FOR (int vector = 0; vector < OC_PANEL / OC_LANES; vector++) {
        oc_bits words = {0};
        OC_UNROLLED_FOR (int byte = 0; byte < 4; byte++) {
            const oc_vector shifted = x[byte * OC_PANEL / OC_LANES + vector] * inverse + OC_ROUNDING_SHIFT;
            words |= ((oc_bits)shifted & 0xFF) << 8 * byte;
            sums += shifted - OC_ROUNDING_SHIFT;
        }
        oc_store(to + vector * OC_LANES, (oc_vector)words, OC_LANES);
    }
    /* An infinity or a NaN makes the sum NaN. The scale takes that on, and passes it to the whole row of results. */
    const float sum = oc_add_lanes(sums);
    const int32_t integer_sum = sum == sum ? (int32_t)sum : 0;
    to[OC_BLOCK_SCALE] = scale + sum * 0;
    memcpy(to + OC_BLOCK_SUM, &integer_sum, sizeof integer_sum);
}

OC_FUNCTION void oc_quantize_blocks_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_quantize_blocks_job *job = argument;
    const uint16_t *factors = job->factors(frame, 0);
    const int64_t rows_per_task = oc_rows_per_task(job->length);
    const int64_t length = job->length;
    const int64_t rotated = job->rotated;
    for (int64_t row = task * rows_per_task; row < oc_min(job->rows, (task + 1) * rows_per_task); row++) {
        const float *from = job->row(frame, 0, row);
        for (int64_t first = 0; first < length; first += OC_BLOCK) {
            oc_vector x[OC_BLOCK_VECTORS];
            OC_UNROLLED_FOR (int vector = 0; vector < OC_BLOCK_VECTORS; vector++)
                x[vector] = oc_load_within(from, first + vector * OC_LANES, length, first + OC_BLOCK <= length);
            oc_apply_factors(x, factors + first);
            if (first < rotated) oc_hadamard(x);
            oc_quantize_block(x, scratch + first / OC_BLOCK * OC_BLOCK_WORDS);
        }
        job->finish(frame, &(oc_tile){.values = scratch, .row = row, .rows = 1, .columns = job->columns});
    }
}

OC_SHARED void oc_quantize_blocks(oc_frame *frame, oc_quantize_blocks_job *job) {
    const int64_t tasks = oc_ceil_divide(job->rows, oc_rows_per_task(job->length));
    frame->run(frame, oc_quantize_blocks_task, job, tasks, job->rows * job->length > OC_WORTH_SHARING);
}

#endif
