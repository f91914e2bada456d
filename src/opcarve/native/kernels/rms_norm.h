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

OC_INLINE void oc_rms_norm_row(const oc_rms_norm_job *job, float *row) {
    oc_scale_row(row, job->columns, 0, 1 / sqrtf(oc_row_mean(row, job->columns, 0, true) + job->epsilon));
}

OC_ROW_DRIVER(rms_norm, oc_rms_norm_row)

#endif
