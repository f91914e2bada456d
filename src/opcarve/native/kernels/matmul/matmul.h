/* Float32 matrix products, and direct convolutions, whose rows are read at several taps.
 *
 * A task is a block of up to 192 rows by 64 columns, which multiply.h covers with register tiles. The depth is taken in
 * passes, so that a strip's rows stay in the L1 cache and the block's weights in the L2 cache. */
#ifndef OC_MATMUL_H
#define OC_MATMUL_H

#include "loader.h"

enum {
    OC_BLOCK_ROWS = 192,         /* These rows share one reading of a block's weights. */
    OC_BLOCK_COLUMNS = 64,       /* The width of the widest register tile. */
    OC_BLOCK_DEPTH = 512,        /* The steps in one pass. A strip's rows then take 12 KiB of the L1 cache. */
    OC_L2_FLOATS = 65536,        /* This many weights stay in the L2 cache while rows stream past. */
    OC_MAX_BLOCK_COLUMNS = 1024, /* One strip this wide fits in the scratch of a block of the usual width. */
    OC_MAX_DIRECT_ROWS = 2,      /* More rows than this repay widening their weights first. */
};

typedef struct {
    int64_t batches, rows, columns, depth;
    /* A row is `depth` floats at each of these nested offsets. */
    struct {
        int64_t count, step;
    } taps[3];
    /* The batches are groups of channels, which share cache lines, so a thread takes all of them for its rows. */
    bool interleaved_batches;
    /* The depth's passes are cut at fixed places, so that zeros at its end, as of masked keys, change no bit. */
    bool fixed_passes;
    oc_row_at *left;
    oc_matrix_at *right;
    oc_finish *finish;
    /* For oc_widening_matmul, these say how to read a panel of `right`, and its size. */
    const oc_loader *loader;
    int64_t panel_bytes;

    /* The driver sets the rest. */
    int64_t block_rows, block_columns, row_blocks, column_blocks, block_depth, total_depth;
    int64_t runs; /* How many of the innermost taps one pass takes. */
} oc_matmul_job, oc_widening_matmul_job;

/* A function of this type multiplies by panels where they lie. `scratch` is what the task has beyond its sums. */
typedef void oc_multiply_panels(const oc_frame *frame, const oc_product *product, int64_t rows, int64_t columns,
                                const oc_epilogue *epilogue, float *scratch);

OC_INLINE void oc_multiply_float32(const oc_frame *frame, const oc_product *product, int64_t rows, int64_t columns,
                                   const oc_epilogue *epilogue, float *scratch) {
    oc_multiply(product, rows, columns, epilogue);
}

/* Makes one pass, from step `start`, over panels that need the job's loader. `next_panels` are the next task's. */
OC_FUNCTION void oc_multiply_stored(const oc_matmul_job *job, oc_product product, const char *panels,
                                    const char *next_panels, int64_t start, const oc_epilogue *epilogue, bool is_last) {
    const oc_tile *tile = &epilogue->tile;
    const oc_stored_block block = {.first_panel = panels,
                                   .panel_bytes = job->panel_bytes,
                                   .panels = oc_padded(tile->columns) / OC_PANEL,
                                   .start = start,
                                   .steps = product.depth * (product.extra_runs + 1)};
    if (tile->rows <= OC_MAX_DIRECT_ROWS && product.extra_runs == 0) {
        for (int64_t row = 0; row < tile->rows; row++)
            job->loader->multiply_row(&block, product.rows[row] + product.offset,
                                      product.sums + row * product.sums_stride, product.accumulate);
        if (is_last) epilogue->finish(epilogue->frame, tile);
        return;
    }
    float *widened = product.sums + OC_BLOCK_ROWS * OC_BLOCK_COLUMNS;
    job->loader->widen(&block, widened);
    product.panels = widened;
    product.panel_stride = block.steps * OC_PANEL;
    product.prefetch =
        (uintptr_t)next_panels + (uintptr_t)(block.panels * block.panel_bytes * start / job->total_depth);
    oc_multiply(&product, tile->rows, tile->columns, is_last ? epilogue : NULL);
}

/* Computes one block. If `multiply` is null, the job's loader widens the panels. */
OC_INLINE void oc_matmul_block(oc_frame *frame, const oc_matmul_job *job, int64_t task, float *scratch,
                               oc_multiply_panels *multiply) {
    const bool widening = !multiply;
    const int64_t blocks = job->row_blocks * job->column_blocks;
    const int64_t width = job->block_columns;
    const int64_t batch = job->interleaved_batches ? task % job->batches : task / blocks;
    const int64_t block = job->interleaved_batches ? task / job->batches : task % blocks;
    /* Neighbouring tasks share the larger operand, which is then read from memory once. */
    const bool is_tall = job->rows > job->columns;
    const int64_t row_block = is_tall ? block / job->column_blocks : block % job->row_blocks;
    const int64_t column_block = is_tall ? block % job->column_blocks : block / job->row_blocks;
    oc_tile tile = {scratch, width, batch, row_block * job->block_rows, 0, column_block * width, 0};
    tile.rows = oc_min(job->block_rows, job->rows - tile.row);
    tile.columns = oc_min(width, job->columns - tile.column);

    const float *rows[OC_BLOCK_ROWS];
    for (int64_t row = 0; row < tile.rows; row++) rows[row] = job->left(frame, tile.batch, tile.row + row);
    oc_pad_rows(rows, tile.rows);
    const int64_t panel_bytes = widening ? job->panel_bytes : job->total_depth * OC_PANEL * (int64_t)sizeof(float);
    const char *right = job->right(frame, tile.batch);
    const char *panels = right + tile.column / OC_PANEL * panel_bytes;

    /* The next task's weights are prefetched. Past the last columns lie the weights of the next layer. */
    const char *next_panels = panels + oc_padded(tile.columns) / OC_PANEL * panel_bytes;
    if (job->interleaved_batches) next_panels = batch + 1 < job->batches ? next_panels : job->right(frame, 0);
    else if (row_block + 1 < job->row_blocks && !is_tall) next_panels = panels;
    else if (row_block + 1 < job->row_blocks && is_tall && column_block + 1 == job->column_blocks) next_panels = right;

    const oc_epilogue epilogue = {frame, job->finish, tile};
    oc_product product = {.rows = rows,
                          .panel_stride = job->total_depth * OC_PANEL,
                          .sums = scratch,
                          .sums_stride = width,
                          .gap = job->taps[2].step - job->depth};
    int64_t steps_done = 0;
    for (int64_t outer = 0; outer < job->taps[0].count; outer++)
        for (int64_t middle = 0; middle < job->taps[1].count; middle++)
            for (int64_t inner = 0; inner < job->taps[2].count; inner += job->runs)
                for (int64_t start = 0; start < job->depth; start += job->block_depth) {
                    product.offset =
                        outer * job->taps[0].step + middle * job->taps[1].step + inner * job->taps[2].step + start;
                    product.depth = oc_min(job->block_depth, job->depth - start);
                    product.accumulate = steps_done > 0;
                    product.extra_runs = oc_min(job->runs, job->taps[2].count - inner) - 1;
                    const int64_t first_step = steps_done;
                    steps_done += product.depth * (product.extra_runs + 1);
                    const bool is_last = steps_done == job->total_depth;
                    if (widening) {
                        oc_multiply_stored(job, product, panels, next_panels, first_step, &epilogue, is_last);
                        continue;
                    }
                    const float *floats = (const float *)(const void *)panels;
                    product.panels = floats + first_step * OC_PANEL;
                    product.prefetch = is_last ? (uintptr_t)next_panels : (uintptr_t)(floats + steps_done * OC_PANEL);
                    multiply(frame, &product, tile.rows, tile.columns, is_last ? &epilogue : NULL,
                             scratch + OC_BLOCK_ROWS * OC_BLOCK_COLUMNS);
                }
    if (steps_done == 0) { /* With no depth, every row is the same row of zeros. */
        memset(scratch, 0, (size_t)width * sizeof(float));
        tile.stride = 0;
        job->finish(frame, &tile);
    }
}

OC_FUNCTION void oc_matmul_task(oc_frame *frame, const void *job, int64_t task, float *scratch) {
    oc_matmul_block(frame, job, task, scratch, oc_multiply_float32);
}

OC_FUNCTION void oc_widening_matmul_task(oc_frame *frame, const void *job, int64_t task, float *scratch) {
    oc_matmul_block(frame, job, task, scratch, NULL);
}

/* Returns the steps of the depth that one pass takes. It decides how the sums round. */
OC_INLINE int64_t oc_pass_depth(int64_t depth) {
    const int64_t passes = oc_max(1, oc_ceil_divide(depth, OC_BLOCK_DEPTH));
    return oc_ceil_divide(depth, passes * OC_PANEL) * OC_PANEL;
}

/* Cuts the product into blocks, and runs `task` on each of them. */
OC_SHARED void oc_run_matmul(oc_frame *frame, oc_matmul_job *job, oc_task *task) {
    if (job->rows <= 0 || job->columns <= 0) return;
    job->total_depth = job->depth * job->taps[0].count * job->taps[1].count * job->taps[2].count;
    job->block_depth = job->fixed_passes ? OC_BLOCK_DEPTH : oc_pass_depth(job->depth);
    job->runs = oc_max(1, OC_BLOCK_DEPTH / oc_max(job->depth, 1));

    /* Where few weights meet many rows, wide blocks write whole rows of results in order, which memory likes best. They
     * fit the scratch only if each strip is finished in one pass. */
    int64_t max_width = OC_BLOCK_COLUMNS;
    if (job->taps[0].count * job->taps[1].count == 1 && job->total_depth <= OC_BLOCK_DEPTH &&
        job->rows >= 2 * OC_BLOCK_COLUMNS) {
        const int64_t cached_columns = (OC_L2_FLOATS / oc_max(job->total_depth, 1)) & -OC_BLOCK_COLUMNS;
        max_width = oc_max(max_width, oc_min(OC_MAX_BLOCK_COLUMNS, cached_columns));
    }
    job->column_blocks = oc_ceil_divide(job->columns, max_width);
    job->block_columns = oc_ceil_divide(job->columns, job->column_blocks * OC_BLOCK_COLUMNS) * OC_BLOCK_COLUMNS;
    job->column_blocks = oc_ceil_divide(job->columns, job->block_columns);

    /* Threads need several tasks each to finish together, but a block needs rows enough to repay its weights. */
    enum { TASKS_PER_THREAD = 4, MIN_ROWS = 4 * OC_TILE_ROWS };
    int64_t row_blocks = oc_ceil_divide(job->rows, OC_BLOCK_ROWS);
    if (frame->threads > 1) {
        const int64_t wanted = oc_ceil_divide(TASKS_PER_THREAD * frame->threads, job->batches * job->column_blocks);
        row_blocks = oc_max(row_blocks, oc_min(job->interleaved_batches ? oc_max(wanted, frame->threads) : wanted,
                                               job->rows / MIN_ROWS));
    }
    job->block_rows = oc_ceil_divide(oc_ceil_divide(job->rows, row_blocks), OC_TILE_ROWS) * OC_TILE_ROWS;
    job->row_blocks = oc_ceil_divide(job->rows, job->block_rows);

    const double work =
        (double)job->batches * (double)oc_max(job->rows, 4) * (double)job->columns * (double)job->total_depth;
    frame->run(frame, task, job, job->batches * job->row_blocks * job->column_blocks,
               work > 2.0 * OC_WORTH_SHARING * OC_LANES);
}

OC_SHARED void oc_matmul(oc_frame *frame, oc_matmul_job *job) { oc_run_matmul(frame, job, oc_matmul_task); }

OC_SHARED void oc_widening_matmul(oc_frame *frame, oc_matmul_job *job) {
    oc_run_matmul(frame, job, oc_widening_matmul_task);
}

#endif
