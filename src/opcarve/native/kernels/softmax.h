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

OC_INLINE void oc_softmax_row(const oc_softmax_job *job, float *row) {
    const float largest = oc_row_maximum(row, job->columns);
    const float sum = oc_row_exp(row, job->columns, largest, !job->logarithm);
    /* The two shifts stay apart: added first, a large maximum would swallow the logarithm. */
    if (job->logarithm) oc_scale_row(row, job->columns, largest, 1);
    oc_scale_row(row, job->columns, job->logarithm ? logf(sum) : 0, job->logarithm ? 1 : 1 / sum);
}

OC_ROW_DRIVER(softmax, oc_softmax_row)

#endif
