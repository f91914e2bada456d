/* Matrix products and dense convolutions: blocks of rows by blocks of packed columns. */
#ifndef OC_MATMUL_H
#define OC_MATMUL_H

#include "loader.h"

enum {
    OC_BLOCK_ROWS = 192,     /* Rows that share one reading of a block's weights. */
    OC_BLOCK_COLUMNS = 64,   /* The widest register tile. */
    OC_BLOCK_DEPTH = 512,    /* Steps in one pass: a strip's rows then take 12 KiB of the first-level cache. */
    OC_RESIDENT = 65536,     /* Floats of weights that stay in the second-level cache while rows stream past. */
    OC_WIDEST_BLOCK = 1024,  /* A strip of this many sums fits where a block of the usual width does. */
    OC_MOST_DIRECT_ROWS = 2, /* More rows than this repay widening their weights first. */
};

typedef struct {
    int64_t batches, rows, columns, depth;
    struct {
        int64_t count, step;
    } taps[3]; /* A row is `depth` floats at each of these nested offsets. */
    bool side_by_side; /* The batches are groups of channels, which share cache lines: a thread takes all for its rows. */
    oc_row_at *left;
    oc_matrix_at *right;
    oc_finish *finish;
    const oc_loader *loader; /* For oc_widening_matmul: how to read a panel of `right`, and its size. */
    int64_t panel_bytes;
    /* Set by the driver. */
    int64_t block_rows, block_columns, row_blocks, column_blocks, block_depth, total_depth;
    int64_t runs; /* How many of the innermost taps one pass takes. */
} oc_matmul_job, oc_widening_matmul_job;

/* Multiplies panels that are read where they lie. `scratch` is what the task has beyond its sums. */
typedef void oc_multiply_panels(const oc_frame *frame, const oc_product *product, int64_t rows, int64_t columns,
                                const oc_handover *then, float *scratch);

OC_INLINE void oc_multiply_float32(const oc_frame *frame, const oc_product *product, int64_t rows, int64_t columns,
                                   const oc_handover *then, float *scratch) {
    oc_multiply(product, rows, columns, then);
}

/* One pass over stored weights, from step `start`, in place of oc_multiply. `next` is the next task's weights. */
OC_FUNCTION void oc_multiply_stored(const oc_matmul_job *job, oc_product product, const char *first, const char *next, int64_t start,
                                    const oc_handover *then, bool last) {
    const oc_tile *tile = &then->tile;
    const oc_stored_block block = {first, job->panel_bytes, oc_padded(tile->columns) / OC_PANEL, start, product.depth * (product.more_runs + 1)};
    if (tile->rows <= OC_MOST_DIRECT_ROWS && product.more_runs == 0) {
        for (int64_t row = 0; row < tile->rows; row++)
            job->loader->multiply_row(&block, product.rows[row] + product.offset, product.sums + row * product.sums_stride, product.accumulate);
        if (last) then->finish(then->frame, tile);
        return;
    }
    float *widened = product.sums + OC_BLOCK_ROWS * OC_BLOCK_COLUMNS;
    job->loader->widen(&block, widened);
    product.panels = widened;
    product.panel_stride = block.steps * OC_PANEL;
    product.ahead = (uintptr_t)next + (uintptr_t)(block.panels * block.panel_bytes * start / job->total_depth);
    oc_multiply(&product, tile->rows, tile->columns, last ? then : NULL);
}

/* Without `multiply`, the job's loader widens the panels. */
OC_INLINE void oc_matmul_block(oc_frame *frame, const oc_matmul_job *job, int64_t task, float *scratch,
                               oc_multiply_panels *multiply) {
    const bool widening = !multiply;
    const int64_t blocks = job->row_blocks * job->column_blocks, width = job->block_columns;
    const int64_t batch = job->side_by_side ? task % job->batches : task / blocks, block = job->side_by_side ? task / job->batches : task % blocks;
    /* Neighbouring tasks share the larger operand, which is then read from memory once. */
    const bool tall = job->rows > job->columns;
    const int64_t down = tall ? block / job->column_blocks : block % job->row_blocks;
    const int64_t across = tall ? block % job->column_blocks : block / job->row_blocks;
    oc_tile tile = {scratch, width, batch, down * job->block_rows, 0, across * width, 0};
    tile.rows = oc_min(job->block_rows, job->rows - tile.row);
    tile.columns = oc_min(width, job->columns - tile.column);

    const float *rows[OC_BLOCK_ROWS];
    for (int64_t row = 0; row < tile.rows; row++) rows[row] = job->left(frame, tile.batch, tile.row + row);
    oc_pad_rows(rows, tile.rows);
    const int64_t panel_bytes = widening ? job->panel_bytes : job->total_depth * OC_PANEL * (int64_t)sizeof(float);
    const char *right = job->right(frame, tile.batch), *panels = right + tile.column / OC_PANEL * panel_bytes;
    /* Past the last columns lie the weights of the next layer. */
    const char *next = panels + oc_padded(tile.columns) / OC_PANEL * panel_bytes;
    if (job->side_by_side) next = batch + 1 < job->batches ? next : job->right(frame, 0);
    else if (down + 1 < job->row_blocks && !tall) next = panels;
    else if (down + 1 < job->row_blocks && tall && across + 1 == job->column_blocks) next = right;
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
                    product.accumulate = done > 0;
                    product.more_runs = oc_min(job->runs, job->taps[2].count - k) - 1;
                    const int64_t before = done;
                    done += product.depth * (product.more_runs + 1);
                    const bool last = done == job->total_depth;
                    if (widening) {
                        oc_multiply_stored(job, product, panels, next, before, &handover, last);
                        continue;
                    }
                    const float *floats = (const float *)(const void *)panels;
                    product.panels = floats + before * OC_PANEL;
                    product.ahead = last ? (uintptr_t)next : (uintptr_t)(floats + done * OC_PANEL);
                    multiply(frame, &product, tile.rows, tile.columns, last ? &handover : NULL,
                             scratch + OC_BLOCK_ROWS * OC_BLOCK_COLUMNS);
                }
    if (done == 0) {
        memset(scratch, 0, (size_t)width * sizeof(float));
        tile.stride = 0;
        job->finish(frame, &tile);
    }
}

OC_FUNCTION void oc_float_block(oc_frame *frame, const void *job, int64_t task, float *scratch) { oc_matmul_block(frame, job, task, scratch, oc_multiply_float32); }
OC_FUNCTION void oc_widening_block(oc_frame *frame, const void *job, int64_t task, float *scratch) { oc_matmul_block(frame, job, task, scratch, NULL); }

OC_SHARED void oc_run_blocks(oc_frame *frame, oc_matmul_job *job, oc_task *block) {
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
        row_blocks = oc_max(row_blocks, oc_min(job->side_by_side ? oc_max(wanted, frame->threads) : wanted, job->rows / (4 * OC_TILE_ROWS)));
    }
    job->block_rows = oc_ceil_divide(oc_ceil_divide(job->rows, row_blocks), OC_TILE_ROWS) * OC_TILE_ROWS;
    job->row_blocks = oc_ceil_divide(job->rows, job->block_rows);
    const double work = (double)job->batches * (double)oc_max(job->rows, 4) * (double)job->columns * (double)job->total_depth;
    frame->run(frame, block, job, job->batches * job->row_blocks * job->column_blocks,
               work > 2.0 * OC_WORTH_SHARING * OC_LANES);
}

OC_SHARED void oc_matmul(oc_frame *frame, oc_matmul_job *job) { oc_run_blocks(frame, job, oc_float_block); }
OC_SHARED void oc_widening_matmul(oc_frame *frame, oc_matmul_job *job) { oc_run_blocks(frame, job, oc_widening_block); }

#endif
