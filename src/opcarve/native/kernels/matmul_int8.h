/* Quantised rows by int8 weights. The sums are exact in 32 bits, so every CPU gives the same ones.
 *
 * A panel of weights is 16 scales, 16 sums, and then for each word of a row 16 words of four weights. The two weights
 * in either half of a word add up to at most 128 in size (formats/int8.py), so their products fit in 16 bits. */
#ifndef OC_MATMUL_INT8_H
#define OC_MATMUL_INT8_H

#include "integers.h"
#include "quantize.h"

enum {
    OC_INT8_BLOCK_ROWS = 192,   /* Rows that share one reading of a block's weights. */
    OC_INT8_BLOCK_COLUMNS = 64, /* The widest register tile. */
    OC_INT8_MOST_ROWS = 6,      /* The tallest one. */
    OC_INT8_STEPS = 4,          /* Words between two prefetches. */
};

typedef struct {
    int64_t batches, rows, columns, words;
    oc_row_at *left;
    oc_matrix_at *right;
    oc_finish *finish;
    int64_t block_rows, row_blocks; /* Set by the driver. */
} oc_matmul_int8_job;

OC_INLINE void oc_int8_tile(const oc_matmul_int8_job *job, const float *const *left, const float *right, float *out, uintptr_t ahead,
                            uintptr_t ahead_step, const int rows, const int vectors, const bool dots) {
    const int64_t words = job->words, panel_stride = (words + 2) * OC_PANEL;
#define OC_WEIGHTS(line, each) oc_load(right + each * OC_LANES / OC_PANEL * panel_stride + (line) * OC_PANEL + each * OC_LANES % OC_PANEL, OC_LANES)
    oc_mask sums[OC_INT8_MOST_ROWS][8];
    const float *a[OC_INT8_MOST_ROWS];
    OC_UNROLL for (int row = 0; row < rows; row++) {
        a[row] = left[row] + OC_PANEL;
        OC_UNROLL for (int each = 0; each < vectors; each++) sums[row][each] = (oc_mask){0};
    }
    for (int64_t first = 0; first < words; first += OC_INT8_STEPS, ahead += ahead_step) {
        if (rows > 1) __builtin_prefetch((const void *)ahead, 0, 2);
        OC_UNROLL for (int step = 0; step < OC_INT8_STEPS; step++) {
            oc_mask weights[8];
            OC_UNROLL for (int each = 0; each < vectors; each++) weights[each] = (oc_mask)OC_WEIGHTS(first + step + 2, each);
            OC_UNROLL for (int row = 0; row < rows; row++) {
                const oc_mask x = oc_splat_word(a[row] + first + step);
                OC_UNROLL for (int each = 0; each < vectors; each++) sums[row][each] = oc_add_byte_products(sums[row][each], x, weights[each], dots);
            }
        }
    }
    OC_UNROLL for (int row = 0; row < rows; row++) {
        OC_UNROLL for (int each = 0; each < vectors; each++)
            oc_store(out + row * OC_INT8_BLOCK_COLUMNS + each * OC_LANES, (oc_vector)sums[row][each], OC_LANES);
    }
    for (int row = 0; row < rows; row++) {
        const float scale = left[row][0], zero = left[row][1] - OC_BYTE_BIAS(dots);
        OC_UNROLL for (int each = 0; each < vectors; each++) {
            float *at = out + row * OC_INT8_BLOCK_COLUMNS + each * OC_LANES;
            const oc_vector sum = __builtin_convertvector((oc_mask)oc_load(at, OC_LANES), oc_vector);
            oc_store(at, oc_fma(oc_splat(-zero), OC_WEIGHTS(1, each), sum) * scale * OC_WEIGHTS(0, each), OC_LANES);
        }
    }
#undef OC_WEIGHTS
}

typedef void oc_int8_tile_function(const oc_matmul_int8_job *job, const float *const *left, const float *right, float *out,
                                   uintptr_t ahead, uintptr_t step);
#define OC_INT8_TILE(name, rows, vectors, dots)                                                                        \
    OC_SHARED void oc_int8_##name(const oc_matmul_int8_job *job, const float *const *left, const float *right, float *out, \
                                  uintptr_t ahead, uintptr_t step) {                                                   \
        oc_int8_tile(job, left, right, out, ahead, step, rows, vectors, dots);                                         \
    }
/* Without dot products the products pass through registers of their own, which leaves room for fewer sums. */
#define OC_PAIRS_ROWS (OC_LANES == 4 ? 2 : 4)
#define OC_PAIRS_VECTORS (OC_LANES == 8 ? 2 : 4)
OC_INT8_TILE(dots_6, 6, 4, true)
OC_INT8_TILE(dots_2, 2, 4, true)
OC_INT8_TILE(dots_1, 1, 4, true)
OC_INT8_TILE(pairs, OC_PAIRS_ROWS, OC_PAIRS_VECTORS, false)
OC_INT8_TILE(pairs_1, 1, 4, false)

OC_FUNCTION void oc_matmul_int8_block(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_matmul_int8_job *job = argument;
    oc_tile tile = {scratch, OC_INT8_BLOCK_COLUMNS, 0, task % job->row_blocks * job->block_rows, 0, task / job->row_blocks * OC_INT8_BLOCK_COLUMNS, 0};
    tile.rows = oc_min(job->block_rows, job->rows - tile.row);
    tile.columns = oc_min(OC_INT8_BLOCK_COLUMNS, job->columns - tile.column);
    const float *rows[OC_INT8_BLOCK_ROWS + OC_INT8_MOST_ROWS];
    for (int64_t row = 0; row < tile.rows + OC_INT8_MOST_ROWS; row++) rows[row] = row < tile.rows ? job->left(frame, 0, tile.row + row) : rows[row - 1];
    const int64_t column_floats = job->words + 2;
    const float *right = (const float *)job->right(frame, 0) + tile.column * column_floats;
    /* The tiles share out the prefetching of the next columns' weights. */
    uintptr_t ahead = (uintptr_t)(right + OC_INT8_BLOCK_COLUMNS * column_floats);
    const bool dots = OC_HAS_DOT_PRODUCTS(frame);
    const int64_t height = dots ? 6 : OC_PAIRS_ROWS, width = (dots ? 4 : OC_PAIRS_VECTORS) * OC_LANES;
    const uintptr_t step = (uintptr_t)oc_min(64, oc_ceil_divide(width * 4 * OC_INT8_STEPS * height, job->rows));
    const uintptr_t share = step * (uintptr_t)(job->words / OC_INT8_STEPS);
    ahead += share * (uintptr_t)(tile.row / height * (OC_INT8_BLOCK_COLUMNS / width));
    const int64_t end = tile.row + tile.rows;
    for (const float *const *strip = rows; tile.row < end; tile.row += tile.rows, strip += tile.rows) {
        const int64_t left = end - tile.row;
        int64_t taken = height;
        oc_int8_tile_function *multiply = dots ? oc_int8_dots_6 : oc_int8_pairs;
        if (dots && left <= 4) taken = 2, multiply = oc_int8_dots_2;
        if (left == 1) taken = 1, multiply = dots ? oc_int8_dots_1 : oc_int8_pairs_1;
        for (int64_t column = 0; column < tile.columns; column += taken == 1 ? 4 * OC_LANES : width, ahead += share)
            multiply(job, strip, right + column * column_floats, scratch + column, ahead, step);
        tile.rows = oc_min(taken, left);
        job->finish(frame, &tile);
    }
}

OC_SHARED void oc_matmul_int8(oc_frame *frame, oc_matmul_int8_job *job) {
    if (job->rows <= 0) return;
    const int64_t column_blocks = oc_ceil_divide(job->columns, OC_INT8_BLOCK_COLUMNS);
    job->block_rows = oc_ceil_divide(oc_ceil_divide(job->rows, oc_ceil_divide(job->rows, OC_INT8_BLOCK_ROWS)), 12) * 12;
    job->row_blocks = oc_ceil_divide(job->rows, job->block_rows);
    const double work = (double)oc_max(job->rows, 8) * (double)job->columns * (double)job->words;
    frame->run(frame, oc_matmul_int8_block, job, job->row_blocks * column_blocks, work > 2.0 * OC_WORTH_SHARING * OC_LANES);
}

#endif
