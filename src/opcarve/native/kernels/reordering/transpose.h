/* Hands to the epilogue, row by row, matrices that lie in memory column by column.
 *
 * Squares of OC_LANES by OC_LANES are transposed in registers, into a tile that stays in the L1 cache. */
#ifndef OC_TRANSPOSE_H
#define OC_TRANSPOSE_H

#include "tile.h"

enum {
    OC_TRANSPOSED_COLUMNS = 256, /* The most columns in a tile. */
    OC_TRANSPOSED_FLOATS = 4096, /* The floats in a tile, which fill half of the L1 cache. */
};

typedef struct {
    int64_t batches, rows, columns;
    int64_t step; /* The floats from one column to the next. */
    oc_matrix_at *source;
    oc_finish *finish;
    int64_t tile_rows, tile_columns; /* The driver sets these. */
} oc_transposed_job;

OC_INLINE void oc_transpose_square(const float *from, int64_t step, int64_t rows, int64_t columns, float *to,
                                   int64_t stride) {
    oc_vector square[OC_LANES];
    OC_UNROLLED_FOR (int line = 0; line < OC_LANES; line++)
        square[line] = oc_load(from + oc_min(line, columns - 1) * step, rows);
    oc_transpose(square);
    OC_UNROLLED_FOR (int line = 0; line < OC_LANES; line++) oc_store(to + line * stride, square[line], OC_LANES);
}

OC_FUNCTION void oc_transposed_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_transposed_job *job = argument;
    const int64_t row_tiles = oc_ceil_divide(job->rows, job->tile_rows);
    const int64_t column_tiles = oc_ceil_divide(job->columns, job->tile_columns);
    oc_tile tile = {.values = scratch,
                    .stride = job->tile_columns,
                    .batch = task / row_tiles / column_tiles,
                    .row = task % row_tiles * job->tile_rows,
                    .column = task / row_tiles % column_tiles * job->tile_columns};
    tile.rows = oc_min(job->tile_rows, job->rows - tile.row);
    tile.columns = oc_min(job->tile_columns, job->columns - tile.column);
    const int64_t step = job->step;
    const float *source = (const float *)job->source(frame, tile.batch) + tile.column * step + tile.row;
    for (int64_t column = 0; column < tile.columns; column += OC_LANES)
        for (int64_t row = 0; row < tile.rows; row += OC_LANES) {
            const float *from = source + column * step + row;
            float *to = scratch + row * tile.stride + column;
            if (row + OC_LANES <= tile.rows && column + OC_LANES <= tile.columns)
                oc_transpose_square(from, step, OC_LANES, OC_LANES, to, tile.stride);
            else
                oc_transpose_square(from, step, oc_min(OC_LANES, tile.rows - row), tile.columns - column, to,
                                    tile.stride);
        }
    job->finish(frame, &tile);
}

OC_SHARED void oc_transposed(oc_frame *frame, oc_transposed_job *job) {
    if (job->rows <= 0 || job->columns <= 0) return;
    job->tile_columns = oc_min(OC_TRANSPOSED_COLUMNS, oc_padded(job->columns));
    job->tile_rows = (OC_TRANSPOSED_FLOATS / job->tile_columns) & -OC_PANEL;
    const int64_t tiles = oc_ceil_divide(job->rows, job->tile_rows) * oc_ceil_divide(job->columns, job->tile_columns);
    frame->run(frame, oc_transposed_task, job, job->batches * tiles,
               job->batches * job->rows * job->columns > 2 * OC_WORTH_SHARING);
}

#endif
