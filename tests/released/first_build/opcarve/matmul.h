/* Matrix products and dense convolutions: blocks of rows by blocks of packed columns. */
#ifndef OC_MATMUL_H
#define OC_MATMUL_H

#include "multiply.h"

#define OC_BLOCK_ROWS 192
#define OC_BLOCK_DEPTH 512
#define OC_RESIDENT 65536 /* Floats of weights that stay in the second-level cache while rows stream past. */
#define OC_BLOCK_COLUMNS 64
#define OC_WIDEST_BLOCK 1024

typedef struct {
    int64_t batches, rows, columns, depth;
    struct {
        int64_t count, step;
    } taps[3]; /* A row is `depth` floats at each of these nested offsets. */
    oc_row_at *left;
    oc_matrix_at *right;
    oc_finish *finish;
    /* Set by the driver. */
    int64_t block_rows, block_columns, row_blocks, column_blocks, block_depth, total_depth;
    int64_t runs; /* How many of the innermost taps one pass takes. */
} oc_matmul_job;

OC_FUNCTION void oc_matmul_block(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_matmul_job *job = argument;
    const int64_t blocks = job->row_blocks * job->column_blocks, block = task % blocks, width = job->block_columns;
    /* Neighbouring tasks share the larger operand, which is then read from memory once. */
    const bool tall = job->rows > job->columns;
    const int64_t down = tall ? block / job->column_blocks : block % job->row_blocks;
    const int64_t across = tall ? block % job->column_blocks : block / job->row_blocks;
    oc_tile tile = {scratch, width, task / blocks, down * job->block_rows, 0, across * width, 0};
    tile.rows = oc_min(job->block_rows, job->rows - tile.row);
    tile.columns = oc_min(width, job->columns - tile.column);

    const float *rows[OC_BLOCK_ROWS];
    for (int64_t row = 0; row < tile.rows; row++) rows[row] = job->left(frame, tile.batch, tile.row + row);
    oc_pad_rows(rows, tile.rows);
    const float *right = job->right(frame, tile.batch), *panels = right + tile.column * job->total_depth;
    /* Past the last columns lie the weights of the next layer. */
    const bool same_columns_next = !tall && down + 1 < job->row_blocks;
    const bool wraps = tall && across + 1 == job->column_blocks && down + 1 < job->row_blocks;
    const float *next = same_columns_next ? panels : wraps ? right : panels + oc_padded(tile.columns) * job->total_depth;
    const oc_handover handover = {frame, job->finish, tile};
    oc_product product = {.rows = rows, .panel_stride = job->total_depth * OC_PANEL, .sums = scratch, .sums_stride = width,
                          .gap = job->taps[2].step - job->depth};

    int64_t done = 0;
    for (int64_t i = 0; i < job->taps[0].count; i++)
        for (int64_t j = 0; j < job->taps[1].count; j++)
            for (int64_t k = 0; k < job->taps[2].count; k += job->runs)
                for (int64_t start = 0; start < job->depth; start += job->block_depth) {
                    product.offset = i * job->taps[0].step + j * job->taps[1].step + k * job->taps[2].step + start;
                    product.depth = oc_min(job->block_depth, job->depth - start);
                    product.panels = panels + done * OC_PANEL;
                    product.accumulate = done > 0;
                    product.more_runs = oc_min(job->runs, job->taps[2].count - k) - 1;
                    done += product.depth * (product.more_runs + 1);
                    const bool last = done == job->total_depth;
                    product.ahead = (uintptr_t)(last ? next : panels + done * OC_PANEL);
                    oc_multiply(&product, tile.rows, tile.columns, last ? &handover : NULL);
                }
    if (done == 0) {
        memset(scratch, 0, (size_t)width * sizeof(float));
        tile.stride = 0;
        job->finish(frame, &tile);
    }
}

OC_SHARED void oc_matmul(oc_frame *frame, oc_matmul_job *job) {
    if (job->rows <= 0 || job->columns <= 0) return;
    job->total_depth = job->depth * job->taps[0].count * job->taps[1].count * job->taps[2].count;
    const int64_t passes = oc_max(1, oc_ceil_divide(job->depth, OC_BLOCK_DEPTH));
    job->block_depth = oc_ceil_divide(job->depth, passes * OC_PANEL) * OC_PANEL;
    job->runs = oc_max(1, OC_BLOCK_DEPTH / oc_max(job->depth, 1));
    /* Where few weights meet many rows, whole rows of results are written in order, which memory likes best. */
    int64_t widest = OC_BLOCK_COLUMNS;
    /* A wide block fits the scratch space only when each strip is finished in one pass. */
    if (job->taps[0].count * job->taps[1].count == 1 && job->total_depth <= OC_BLOCK_DEPTH && job->rows >= 2 * OC_BLOCK_COLUMNS)
        widest = oc_max(widest, oc_min(OC_WIDEST_BLOCK, OC_RESIDENT / oc_max(job->total_depth, 1) & -OC_BLOCK_COLUMNS));
    job->column_blocks = oc_ceil_divide(job->columns, widest);
    job->block_columns = oc_ceil_divide(job->columns, job->column_blocks * OC_BLOCK_COLUMNS) * OC_BLOCK_COLUMNS;
    job->column_blocks = oc_ceil_divide(job->columns, job->block_columns);
    int64_t row_blocks = oc_ceil_divide(job->rows, OC_BLOCK_ROWS);
    /* Threads need several tasks each to finish together, but a block needs rows enough to repay its weights. */
    if (frame->threads > 1) {
        const int64_t wanted = oc_ceil_divide(4 * frame->threads, job->batches * job->column_blocks);
        row_blocks = oc_max(row_blocks, oc_min(wanted, job->rows / (4 * OC_TILE_ROWS)));
    }
    job->block_rows = oc_ceil_divide(oc_ceil_divide(job->rows, row_blocks), OC_TILE_ROWS) * OC_TILE_ROWS;
    job->row_blocks = oc_ceil_divide(job->rows, job->block_rows);
    const double work = (double)job->batches * (double)oc_max(job->rows, 4) * (double)job->columns * (double)job->total_depth;
    frame->run(frame, oc_matmul_block, job, job->batches * job->row_blocks * job->column_blocks,
               work > 2.0 * OC_WORTH_SHARING * OC_LANES);
}

#endif
