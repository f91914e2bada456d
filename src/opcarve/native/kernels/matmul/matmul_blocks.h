/* Multiplies rows from quantize_blocks.h by weights of 4 to 8 bits, with the microkernels of block_tiles.h.
 *
 * A task is up to 192 rows by 64 columns, so that many rows share each unpacking of the weights. */
#ifndef OC_MATMUL_BLOCKS_H
#define OC_MATMUL_BLOCKS_H

#include "block_tiles.h"

enum {
    OC_BLOCKS_ROWS = 192,    /* These rows share one unpacking of their weights. */
    OC_UNPACKED_BLOCKS = 16, /* The blocks that a task unpacks for one pass. They take 66 KiB. */
    OC_ROW_COLUMNS = 32,     /* The width of a task of a single row. */
};

typedef struct {
    int64_t batches, rows, columns, blocks, panel_stride;
    int bits;
    oc_row_at *left;
    oc_matrix_at *right;
    oc_finish *finish;
    /* The driver sets the rest. */
    oc_blocks_kernels kernels;
    int64_t rows_per_task, row_tasks;
} oc_matmul_blocks_job;

/* A task of a single row is narrower, so that the threads of a small layer finish together. */
OC_FUNCTION void oc_blocks_row_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_matmul_blocks_job *job = argument;
    const int64_t first = task * OC_ROW_COLUMNS;
    const int64_t columns = oc_min(OC_ROW_COLUMNS, job->columns - first);
    const float *row = job->left(frame, 0, 0);
    const float *panels = job->right(frame, 0);
    for (int64_t column = 0; column < columns; column += OC_PANEL) {
        const float *panel = panels + (first + column) / OC_PANEL * job->panel_stride;
        job->kernels.one_row(
            &(oc_blocks_strip){.rows = &row, .blocks = job->blocks, .panels = panel, .sums = scratch + column});
    }
    job->finish(frame, &(oc_tile){.values = scratch, .rows = 1, .column = first, .columns = columns});
}

/* Multiplies every row of the task by the blocks of one pass. In the last pass, each strip is finished while in
 * cache. */
OC_INLINE void oc_blocks_strips(oc_frame *frame, const oc_matmul_blocks_job *job, oc_blocks_strip *strip, oc_tile tile,
                                const float *const *rows, bool is_last) {
    const oc_blocks_kernels *kernels = &job->kernels;
    const float *const panels = strip->panels;
    for (const int64_t end = tile.row + tile.rows; tile.row < end; tile.row += tile.rows) {
        tile.rows = oc_min(kernels->max_rows, end - tile.row);
        const int64_t pairs = (tile.rows + 1) / 2;
        if (strip->first_block == 0) memset(tile.values, 0, (size_t)pairs * 2 * OC_BLOCKS_COLUMNS * sizeof(float));
        strip->rows = rows;
        for (int column = 0; column < tile.columns; column += kernels->columns) {
            strip->panels = panels + column / OC_PANEL * strip->panel_stride;
            strip->sums = (float *)tile.values + column;
            kernels->tiles[pairs - 1](strip);
        }
        if (is_last) job->finish(frame, &tile);
        rows += tile.rows;
        /* A strip that is finished in one pass leaves its memory to the next. */
        if (!is_last || strip->first_block > 0) tile.values = (float *)tile.values + tile.rows * OC_BLOCKS_COLUMNS;
    }
}

OC_FUNCTION void oc_matmul_blocks_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_matmul_blocks_job *job = argument;
    const oc_blocks_kernels *kernels = &job->kernels;
    oc_tile tile = {.values = scratch, .stride = OC_BLOCKS_COLUMNS};
    tile.row = task % job->row_tasks * job->rows_per_task;
    tile.rows = oc_min(job->rows_per_task, job->rows - tile.row);
    tile.column = task / job->row_tasks * OC_BLOCKS_COLUMNS;
    tile.columns = oc_min(OC_BLOCKS_COLUMNS, job->columns - tile.column);
    /* A tile has an even number of rows, so the last may be multiplied twice. */
    const float *rows[OC_BLOCKS_ROWS + 1];
    for (int64_t row = 0; row < tile.rows; row++) rows[row] = rows[row + 1] = job->left(frame, 0, tile.row + row);
    const float *stored = (const float *)job->right(frame, 0) + tile.column / OC_PANEL * job->panel_stride;
    oc_blocks_strip strip = {.rows = rows,
                             .panels = stored,
                             .panel_stride = job->panel_stride,
                             .zero_point = 1 << (kernels->bits - 1),
                             .sums = scratch};

    /* The tiles share out the prefetching of the next columns' weights. */
    const int64_t stored_bytes = OC_BLOCKS_COLUMNS / OC_PANEL * job->panel_stride * (int64_t)sizeof(float);
    const int64_t tiles = oc_ceil_divide(tile.rows, kernels->max_rows) * (OC_BLOCKS_COLUMNS / kernels->columns);
    strip.prefetch = (uintptr_t)stored + (uintptr_t)stored_bytes;
    strip.prefetch_step =
        (uintptr_t)oc_ceil_divide(stored_bytes, tiles * job->blocks * (OC_PANEL / OC_WORDS_PER_ITERATION));

    float *unpacked = scratch + OC_BLOCKS_ROWS * OC_BLOCKS_COLUMNS;
    const int64_t pass_blocks = kernels->unpack ? OC_UNPACKED_BLOCKS : job->blocks;
    for (; strip.first_block < job->blocks; strip.first_block += pass_blocks) {
        strip.blocks = oc_min(pass_blocks, job->blocks - strip.first_block);
        if (kernels->unpack) {
            const float *from = stored + oc_scales_offset(strip.first_block, kernels->bits);
            strip.panels = unpacked;
            strip.panel_stride = oc_codes_offset(strip.blocks, 8);
            for (int panel = 0; panel < OC_BLOCKS_COLUMNS / OC_PANEL; panel++)
                kernels->unpack(from + panel * job->panel_stride, strip.blocks, unpacked + panel * strip.panel_stride);
        }
        oc_blocks_strips(frame, job, &strip, tile, rows, strip.first_block + strip.blocks == job->blocks);
    }
}

OC_SHARED void oc_run_matmul_blocks(oc_frame *frame, oc_matmul_blocks_job *job) {
    if (job->rows <= 0) return;
    const double work = (double)oc_max(job->rows, 4) * (double)job->columns * (double)(job->blocks * OC_BLOCK);
    const bool shared = work > 2.0 * OC_WORTH_SHARING * OC_LANES;
    if (job->rows == 1) {
        frame->run(frame, oc_blocks_row_task, job, oc_ceil_divide(job->columns, OC_ROW_COLUMNS), shared);
        return;
    }
    const int64_t column_tasks = oc_ceil_divide(job->columns, OC_BLOCKS_COLUMNS);
    /* Threads need several tasks each to finish together, but each task needs enough rows to amortise unpacking. */
    enum { TASKS_PER_THREAD = 8, MIN_ROWS = 32 };
    const int64_t wanted = frame->threads > 1 ? oc_ceil_divide(TASKS_PER_THREAD * frame->threads, column_tasks) : 1;
    const int64_t row_tasks = oc_max(oc_ceil_divide(job->rows, OC_BLOCKS_ROWS), oc_min(wanted, job->rows / MIN_ROWS));
    job->rows_per_task = oc_ceil_divide(job->rows, row_tasks * job->kernels.max_rows) * job->kernels.max_rows;
    job->row_tasks = oc_ceil_divide(job->rows, job->rows_per_task);
    frame->run(frame, oc_matmul_blocks_task, job, job->row_tasks * column_tasks, shared);
}

OC_INLINE void oc_matmul_blocks(oc_frame *frame, oc_matmul_blocks_job *job) {
    job->kernels = oc_choose_blocks_kernels(frame, job->bits);
    oc_run_matmul_blocks(frame, job);
}

#endif
