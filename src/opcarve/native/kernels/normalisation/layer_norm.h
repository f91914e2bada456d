/* LayerNorm: shifts each row to mean 0 and scales it to variance 1, in the tiles of row_statistics.h. */
#ifndef OC_LAYER_NORM_H
#define OC_LAYER_NORM_H

#include "row_statistics.h"

typedef struct {
    int64_t batches, rows, columns;
    float epsilon;
    oc_row_at *row;
    oc_finish *finish;
} oc_layer_norm_job;

/* Masks put the lowest float in a row, and the sum of two of those overflows float32. */
OC_SHARED __attribute__((cold)) float oc_mean_in_float64(const float *row, int64_t count) {
    double sum = 0;
    for (int64_t column = 0; column < count; column++) sum += row[column];
    return (float)(sum / (double)count);
}

/* The variance is taken about the mean, so a large offset costs it no precision. A mean taken about the first
 * element is exact for a constant row, which must give zeros and not rounding error over a tiny deviation. */
OC_INLINE void oc_layer_norm_tile(const oc_layer_norm_job *job, const oc_tile *tile) {
    float means[OC_MAX_ROWS_TOGETHER], scales[OC_MAX_ROWS_TOGETHER];
    for (int64_t row = 0; row < tile->rows; row++) {
        float *values = oc_tile_row(tile, row);
        means[row] = values[0] + oc_row_mean(values, tile->columns, values[0], false);
        if (__builtin_expect(!isfinite(means[row]), 0)) means[row] = oc_mean_in_float64(values, tile->columns);
    }
    for (int64_t row = 0; row < tile->rows; row++)
        scales[row] = 1 / sqrtf(oc_row_mean(oc_tile_row(tile, row), tile->columns, means[row], true) + job->epsilon);
    for (int64_t row = 0; row < tile->rows; row++)
        oc_scale_row(oc_tile_row(tile, row), tile->columns, means[row], scales[row]);
}

OC_DEFINE_ROW_DRIVER(layer_norm, oc_layer_norm_tile)

#endif
