/* Each row shifted to mean 0 and scaled to variance 1. */
#ifndef OC_LAYER_NORM_H
#define OC_LAYER_NORM_H

#include "row_statistics.h"

typedef struct {
    int64_t batches, rows, columns;
    float epsilon;
    oc_row_at *row;
    oc_finish *finish;
} oc_layer_norm_job;

/* Masks put the lowest float in a row, and two of those have no sum in float32. */
OC_SHARED __attribute__((cold)) float oc_mean_in_float64(const float *row, int64_t count) {
    double sum = 0;
    for (int64_t at = 0; at < count; at++) sum += row[at];
    return (float)(sum / (double)count);
}

/* The variance is taken about the mean, so a large offset costs it no precision. A mean taken about the first
 * element is exact for a constant row, which must give zeros and not rounding error over a tiny deviation. */
OC_INLINE void oc_layer_norm_block(const oc_layer_norm_job *job, const oc_tile *tile) {
    float means[OC_BLOCK_OF_ROWS], scales[OC_BLOCK_OF_ROWS];
    OC_ROWS_OF(tile) {
        float *row = oc_row_of(tile, at);
        means[at] = row[0] + oc_row_mean(row, tile->columns, row[0], false);
        if (__builtin_expect(!isfinite(means[at]), 0)) means[at] = oc_mean_in_float64(row, tile->columns);
    }
    OC_ROWS_OF(tile) scales[at] = 1 / sqrtf(oc_row_mean(oc_row_of(tile, at), tile->columns, means[at], true) + job->epsilon);
    OC_ROWS_OF(tile) oc_scale_row(oc_row_of(tile, at), tile->columns, means[at], scales[at]);
}

OC_ROW_DRIVER(layer_norm, oc_layer_norm_block)

#endif
