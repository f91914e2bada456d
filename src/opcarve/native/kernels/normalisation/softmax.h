/* Softmax, or its logarithm, of each row. */
#ifndef OC_SOFTMAX_H
#define OC_SOFTMAX_H

#include "row_statistics.h"

typedef struct {
    int64_t batches, rows, columns;
    bool logarithm;
    oc_row_at *row;
    oc_finish *finish;
} oc_softmax_job;

OC_INLINE void oc_softmax_block(const oc_softmax_job *job, const oc_tile *tile) {
    float largest[OC_BLOCK_OF_ROWS], sums[OC_BLOCK_OF_ROWS];
    OC_ROWS_OF(tile) largest[at] = oc_row_maximum(oc_row_of(tile, at), tile->columns);
    OC_ROWS_OF(tile) sums[at] = oc_row_exp(oc_row_of(tile, at), tile->columns, largest[at], !job->logarithm);
    OC_ROWS_OF(tile) {
        float *row = oc_row_of(tile, at);
        /* The two shifts stay apart: added first, a large maximum would swallow the logarithm. */
        if (job->logarithm) oc_scale_row(row, tile->columns, largest[at], 1);
        oc_scale_row(row, tile->columns, job->logarithm ? logf(sums[at]) : 0, job->logarithm ? 1 : 1 / sums[at]);
    }
}

OC_ROW_DRIVER(softmax, oc_softmax_block)

#endif
