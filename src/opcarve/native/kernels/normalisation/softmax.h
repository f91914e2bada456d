/* Computes the softmax of each row, or its logarithm, in the tiles of row_statistics.h. */
#ifndef OC_SOFTMAX_H
#define OC_SOFTMAX_H

#include "row_statistics.h"

typedef struct {
    int64_t batches, rows, columns;
    bool logarithm;
    oc_row_at *row;
    oc_finish *finish;
} oc_softmax_job;

OC_INLINE void oc_softmax_tile(const oc_softmax_job *job, const oc_tile *tile) {
    float maxima[OC_MAX_ROWS_TOGETHER], sums[OC_MAX_ROWS_TOGETHER];
    for (int64_t row = 0; row < tile->rows; row++) maxima[row] = oc_row_maximum(oc_tile_row(tile, row), tile->columns);
    for (int64_t row = 0; row < tile->rows; row++)
        sums[row] = oc_row_exp(oc_tile_row(tile, row), tile->columns, maxima[row], !job->logarithm);
    for (int64_t row = 0; row < tile->rows; row++) {
        float *values = oc_tile_row(tile, row);
        /* The two shifts stay apart: added first, a large maximum would swallow the logarithm. */
        if (job->logarithm) oc_scale_row(values, tile->columns, maxima[row], 1);
        oc_scale_row(values, tile->columns, job->logarithm ? logf(sums[row]) : 0, job->logarithm ? 1 : 1 / sums[row]);
    }
}

OC_DEFINE_ROW_DRIVER(softmax, oc_softmax_tile)

#endif
