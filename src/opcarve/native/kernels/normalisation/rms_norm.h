/* RMSNorm: scales each row to a mean square of 1, in the tiles of row_statistics.h. */
#ifndef OC_RMS_NORM_H
#define OC_RMS_NORM_H

#include "row_statistics.h"

typedef struct {
    int64_t batches, rows, columns;
    float epsilon;
    oc_row_at *row;
    oc_finish *finish;
} oc_rms_norm_job;

OC_INLINE void oc_rms_norm_tile(const oc_rms_norm_job *job, const oc_tile *tile) {
    float scales[OC_MAX_ROWS_TOGETHER];
    for (int64_t row = 0; row < tile->rows; row++)
        scales[row] = 1 / sqrtf(oc_row_mean(oc_tile_row(tile, row), tile->columns, 0, true) + job->epsilon);
    for (int64_t row = 0; row < tile->rows; row++) oc_scale_row(oc_tile_row(tile, row), tile->columns, 0, scales[row]);
}

OC_DEFINE_ROW_DRIVER(rms_norm, oc_rms_norm_tile)

#endif
