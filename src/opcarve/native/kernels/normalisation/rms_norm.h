/* Each row scaled to a mean square of 1. */
#ifndef OC_RMS_NORM_H
#define OC_RMS_NORM_H

#include "row_statistics.h"

typedef struct {
    int64_t batches, rows, columns;
    float epsilon;
    oc_row_at *row;
    oc_finish *finish;
} oc_rms_norm_job;

OC_INLINE void oc_rms_norm_block(const oc_rms_norm_job *job, const oc_tile *tile) {
    float scales[OC_BLOCK_OF_ROWS];
    OC_ROWS_OF(tile) scales[at] = 1 / sqrtf(oc_row_mean(oc_row_of(tile, at), tile->columns, 0, true) + job->epsilon);
    OC_ROWS_OF(tile) oc_scale_row(oc_row_of(tile, at), tile->columns, 0, scales[at]);
}

OC_ROW_DRIVER(rms_norm, oc_rms_norm_block)

#endif
