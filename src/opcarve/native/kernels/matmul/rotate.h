/* The Hadamard rotation that lets a language model's activations be 8-bit integers (formats/rotation.py).
 *
 * Each channel is multiplied by its own factor, and each block of 64 channels by Hadamard's matrix. That spreads an
 * outlier over its block. The matrix is its own inverse but for a constant, which the factors include. */
#ifndef OC_ROTATE_H
#define OC_ROTATE_H

#include "row_statistics.h"

enum { OC_BLOCK = 64, OC_LOG2_BLOCK = 6 };
#define OC_BLOCK_VECTORS (OC_BLOCK / OC_LANES)

typedef struct {
    int64_t batches, rows, columns, length;
    int64_t rotated;       /* How many channels are in rotated blocks. The rest of a row is only scaled. */
    oc_matrix_at *factors; /* They are in bfloat16, and padded to whole blocks. */
    oc_row_at *row;
    oc_finish *finish;
} oc_rotate_job, oc_unrotate_job;

/* Of two lanes whose numbers differ in `bit`, the first gets their sum and the second their difference. */
#define OC_BUTTERFLY(x, bit)                                                                                           \
    oc_fma(x, oc_select((oc_lane_numbers() & (bit)) == 0, oc_splat(1), oc_splat(-1)), OC_SWAP(x, (bit) % OC_LANES))

/* Transforms one block in registers. The stages come in one order for every vector width, so every CPU rounds alike. */
OC_INLINE void oc_hadamard(oc_vector x[OC_BLOCK_VECTORS]) {
    OC_UNROLLED_FOR (int vector = 0; vector < OC_BLOCK_VECTORS; vector++) {
        oc_vector lanes = x[vector];
        lanes = OC_BUTTERFLY(lanes, 1);
        lanes = OC_BUTTERFLY(lanes, 2);
        if (OC_LANES > 4) lanes = OC_BUTTERFLY(lanes, 4);
        if (OC_LANES > 8) lanes = OC_BUTTERFLY(lanes, 8);
        x[vector] = lanes;
    }
    OC_UNROLLED_FOR (int stage = 0; stage < OC_LOG2_BLOCK - OC_LOG2_LANES; stage++) {
        OC_UNROLLED_FOR (int vector = 0; vector < OC_BLOCK_VECTORS; vector++) {
            if (vector >> stage & 1) continue;
            const int partner = vector | 1 << stage;
            const oc_vector sum = x[vector] + x[partner];
            x[partner] = x[vector] - x[partner];
            x[vector] = sum;
        }
    }
}

OC_INLINE void oc_apply_factors(oc_vector x[OC_BLOCK_VECTORS], const uint16_t *factors) {
    OC_UNROLLED_FOR (int vector = 0; vector < OC_BLOCK_VECTORS; vector++)
        x[vector] *= oc_load_bfloat16(factors + vector * OC_LANES, OC_LANES);
}

/* Takes one row of a weight, which is whole blocks, back to the model's basis. */
OC_FUNCTION void oc_unrotate_task(oc_frame *frame, const void *argument, int64_t row, float *scratch) {
    const oc_unrotate_job *job = argument;
    const float *from = job->row(frame, 0, row);
    const uint16_t *factors = job->factors(frame, 0);
    for (int64_t first = 0; first < job->length; first += OC_BLOCK) {
        oc_vector x[OC_BLOCK_VECTORS];
        OC_UNROLLED_FOR (int vector = 0; vector < OC_BLOCK_VECTORS; vector++)
            x[vector] = oc_load(from + first + vector * OC_LANES, OC_LANES);
        if (first < job->rotated) oc_hadamard(x);
        oc_apply_factors(x, factors + first);
        OC_UNROLLED_FOR (int vector = 0; vector < OC_BLOCK_VECTORS; vector++)
            oc_store(scratch + first + vector * OC_LANES, x[vector], OC_LANES);
    }
    job->finish(frame, &(oc_tile){.values = scratch, .row = row, .rows = 1, .columns = job->columns});
}

OC_FUNCTION void oc_unrotate(oc_frame *frame, oc_unrotate_job *job) {
    frame->run(frame, oc_unrotate_task, job, job->rows, job->rows * job->length > 2 * OC_WORTH_SHARING);
}

#endif
