/* A grouped convolution whose groups are at most one panel wide, as in RegNet and ResNeXt.
 *
 * A tile of matmul.h would hold too few sums to hide the latency of a multiply-add, and a pass would be over before it
 * had repaid its start. Here a tile is taller, and takes all the taps at once. A task takes many groups of a few rows,
 * so it reads neighbouring cache lines, and finds the addresses of its rows once. */
#ifndef OC_NARROW_GROUPS_H
#define OC_NARROW_GROUPS_H

#include "matmul.h"

/* More rows than ten would leave x86-64 no registers for their addresses. */
#define OC_NARROW_TILE_ROWS (OC_PANEL_VECTORS == 1 ? 10 : OC_TILE_ROWS)
enum { OC_NARROW_BLOCK_ROWS = 60 };

/* The batches are the groups. Their rows lie side by side, `depth` floats apart. Here `column_blocks` and
 * `block_columns` count groups. */
typedef oc_matmul_job oc_narrow_groups_job;

/* Computes one tile of the group that begins `first_channel` floats into each row. `offsets` has the place of each step
 * in a row. Inlined, or with a loop for each axis of the taps, it would spill the rows' addresses. */
OC_SHARED void oc_narrow_tile(const float *const *rows, int64_t first_channel, const int64_t *offsets, int64_t steps,
                              const float *panel, float *out) {
    const float *left[OC_NARROW_TILE_ROWS];
    oc_vector sums[OC_NARROW_TILE_ROWS][OC_PANEL_VECTORS];
    OC_UNROLLED_FOR (int row = 0; row < OC_NARROW_TILE_ROWS; row++) {
        left[row] = rows[row] + first_channel;
        OC_ADVANCE(left[row], 0);
        OC_UNROLLED_FOR (int vector = 0; vector < OC_PANEL_VECTORS; vector++) sums[row][vector] = oc_splat(0);
    }
    for (const int64_t *const end = offsets + steps; offsets != end; offsets++, panel += OC_PANEL) {
        oc_vector weights[OC_PANEL_VECTORS];
        OC_UNROLLED_FOR (int vector = 0; vector < OC_PANEL_VECTORS; vector++)
            weights[vector] = oc_load(panel + vector * OC_LANES, OC_LANES);
        OC_UNROLLED_FOR (int row = 0; row < OC_NARROW_TILE_ROWS; row++) {
            const oc_vector x = (oc_vector)oc_splat_word(left[row] + *offsets);
            OC_UNROLLED_FOR (int vector = 0; vector < OC_PANEL_VECTORS; vector++)
                sums[row][vector] = oc_add_product(sums[row][vector], x, weights[vector]);
        }
    }
    OC_UNROLLED_FOR (int row = 0; row < OC_NARROW_TILE_ROWS; row++) {
        OC_UNROLLED_FOR (int vector = 0; vector < OC_PANEL_VECTORS; vector++)
            oc_store(out + row * OC_PANEL + vector * OC_LANES, sums[row][vector], OC_LANES);
    }
}

OC_INLINE void oc_list_offsets(const oc_matmul_job *job, int64_t *offsets) {
    for (int64_t outer = 0; outer < job->taps[0].count; outer++)
        for (int64_t middle = 0; middle < job->taps[1].count; middle++)
            for (int64_t inner = 0; inner < job->taps[2].count; inner++)
                for (int64_t channel = 0; channel < job->depth; channel++)
                    *offsets++ =
                        outer * job->taps[0].step + middle * job->taps[1].step + inner * job->taps[2].step + channel;
}

OC_FUNCTION void oc_narrow_groups_task(oc_frame *frame, const void *shared_job, int64_t task, float *scratch) {
    const oc_matmul_job *job = shared_job;
    const int64_t first_row = task / job->column_blocks * job->block_rows;
    const int64_t first_group = task % job->column_blocks * job->block_columns;
    const int64_t end_group = oc_min(first_group + job->block_columns, job->batches);
    oc_tile tile = {scratch, OC_PANEL, 0, first_row, oc_min(job->block_rows, job->rows - first_row), 0, job->columns};
    const int64_t tiles = oc_ceil_divide(tile.rows, OC_NARROW_TILE_ROWS);

    int64_t offsets[OC_BLOCK_DEPTH];
    oc_list_offsets(job, offsets);
    const float *rows[OC_NARROW_BLOCK_ROWS];
    for (int64_t row = 0; row < tiles * OC_NARROW_TILE_ROWS; row++)
        rows[row] = job->left(frame, 0, first_row + oc_min(row, tile.rows - 1));
    /* The tiles share out the prefetching of what the next block adds, which is about as much as these rows span. */
    const float *const last_read = rows[tile.rows - 1] + offsets[job->total_depth - 1];
    const int64_t span = oc_min(rows[tile.rows - 1] - rows[0], OC_L2_FLOATS);
    const int64_t share = job->column_blocks == 1 ? span / (tiles * job->batches) : 0;
    int64_t prefetched = 0;
    for (tile.batch = first_group; tile.batch < end_group; tile.batch++) {
        const float *panel = job->right(frame, tile.batch);
        for (int64_t number = 0; number < tiles; number++) {
            for (const int64_t end = prefetched + share; prefetched < end; prefetched += OC_PANEL)
                oc_prefetch(last_read, prefetched);
            const int64_t row = number * OC_NARROW_TILE_ROWS;
            oc_narrow_tile(rows + row, tile.batch * job->depth, offsets, job->total_depth, panel,
                           scratch + row * OC_PANEL);
        }
        job->finish(frame, &tile);
    }
}

OC_SHARED void oc_narrow_groups(oc_frame *frame, oc_narrow_groups_job *job) {
    enum { TASKS_PER_THREAD = 4 };
    if (job->rows <= 0) return;
    job->total_depth = job->depth * job->taps[0].count * job->taps[1].count * job->taps[2].count;
    job->block_rows = OC_NARROW_BLOCK_ROWS;
    job->row_blocks = oc_ceil_divide(job->rows, job->block_rows);
    const int64_t wanted = frame->threads > 1 ? oc_ceil_divide(TASKS_PER_THREAD * frame->threads, job->row_blocks) : 1;
    job->block_columns = oc_ceil_divide(job->batches, wanted);
    job->column_blocks = oc_ceil_divide(job->batches, job->block_columns);
    const double work = (double)job->batches * (double)job->rows * (double)job->total_depth;
    frame->run(frame, oc_narrow_groups_task, job, job->row_blocks * job->column_blocks, work > 2.0 * OC_WORTH_SHARING);
}

#endif
