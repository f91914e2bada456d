/* Hands over, row by row, matrices that lie in memory column by column. */
#ifndef OC_TRANSPOSE_H
#define OC_TRANSPOSE_H

#include "tile.h"

enum {
    OC_TRANSPOSED_COLUMNS = 256, /* The most in a tile, */
    OC_TRANSPOSED_FLOATS = 4096, /* which fills half of the first-level cache. */
};

typedef struct {
    int64_t batches, rows, columns;
    int64_t step; /* From one column to the next. */
    oc_matrix_at *source;
    oc_finish *finish;
    int64_t tile_rows, tile_columns; /* Set by the driver. */
} oc_transposed_job;

OC_INLINE void oc_transpose_square(const float *from, int64_t step, int64_t rows, int64_t columns, float *to, int64_t stride) {
    oc_vector square[OC_LANES];
    OC_UNROLL for (int each = 0; each < OC_LANES; each++) square[each] = oc_load(from + oc_min(each, columns - 1) * step, rows);
    oc_transpose(square);
    OC_UNROLL for (int each = 0; each < OC_LANES; each++) oc_store(to + each * stride, square[each], OC_LANES);
}

OC_FUNCTION void oc_transposed_tile(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_transposed_job *job = argument;
    const int64_t down = oc_ceil_divide(job->rows, job->tile_rows), across = oc_ceil_divide(job->columns, job->tile_columns);
    oc_tile tile = {scratch, job->tile_columns, task / down / across, task % down * job->tile_rows, 0, task / down % across * job->tile_columns, 0};
    tile.rows = oc_min(job->tile_rows, job->rows - tile.row);
    tile.columns = oc_min(job->tile_columns, job->columns - tile.column);
    const int64_t step = job->step;
    const float *source = (const float *)job->source(frame, tile.batch) + tile.column * step + tile.row;
    for (int64_t column = 0; column < tile.columns; column += OC_LANES)
        for (int64_t row = 0; row < tile.rows; row += OC_LANES) {
            const float *from = source + column * step + row;
            float *to = scratch + row * tile.stride + column;
            if (row + OC_LANES <= tile.rows && column + OC_LANES <= tile.columns) oc_transpose_square(from, step, OC_LANES, OC_LANES, to, tile.stride);
            else oc_transpose_square(from, step, oc_min(OC_LANES, tile.rows - row), tile.columns - column, to, tile.stride);
        }
    job->finish(frame, &tile);
}

OC_SHARED void oc_transposed(oc_frame *frame, oc_transposed_job *job) {
    if (job->rows <= 0 || job->columns <= 0) return;
    job->tile_columns = oc_min(OC_TRANSPOSED_COLUMNS, oc_padded(job->columns));
    job->tile_rows = OC_TRANSPOSED_FLOATS / job->tile_columns & -OC_PANEL;
    const int64_t tiles = oc_ceil_divide(job->rows, job->tile_rows) * oc_ceil_divide(job->columns, job->tile_columns);
    frame->run(frame, oc_transposed_tile, job, job->batches * tiles, job->batches * job->rows * job->columns > 2 * OC_WORTH_SHARING);
}

#endif
