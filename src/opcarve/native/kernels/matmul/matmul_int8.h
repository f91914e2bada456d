/* Multiplies rows from quantize.h by int8 weights. The sums are exact in 32 bits, so every CPU gives the same ones.
 *
 * A task is a block of up to 192 rows by 64 columns. Each instruction set states its own register tile, which runs
 * over the whole depth; smaller tiles of two rows and of one take what is left over.
 *
 * A panel of weights is a line of 16 scales, a line of 16 sums, and then for each word of a row a line of 16 words
 * of four weights. The two weights in either half of a word add up to at most 128 in size (formats/int8.py), so
 * their products fit in 16 bits. */
#ifndef OC_MATMUL_INT8_H
#define OC_MATMUL_INT8_H

#include "microkernels.h"
#include "quantize.h"

enum {
    OC_INT8_BLOCK_ROWS = 192,   /* These rows share one reading of a block's weights. */
    OC_INT8_BLOCK_COLUMNS = 64, /* The width of the widest register tile. */
    OC_INT8_HEADER_LINES = 2,   /* A panel begins with its scales and its sums. */
    OC_COMMON_TILE_ROWS = 12,   /* Every tile's height divides this. */
};

typedef struct {
    int64_t batches, rows, columns, words;
    oc_row_at *left;
    oc_matrix_at *right;
    oc_finish *finish;
    int64_t block_rows, row_blocks; /* The driver sets these. */
} oc_matmul_int8_job;

/* The operands of one register tile: a few rows by the tile's columns, over the whole depth. */
typedef struct {
    const float *const *rows;
    const float *panels;
    int64_t words;
    float *results;
    uintptr_t prefetch, prefetch_step;
} oc_int8_strip;

/* Sums one tile in integers, and then corrects it for each row's zero point and scales it to floats. */
OC_INLINE void oc_int8_microkernel(const oc_int8_isa *isa, oc_int8_strip *strip, int rows, int vectors) {
    const int64_t panel_stride = (strip->words + OC_INT8_HEADER_LINES) * OC_PANEL;
    const float *const panels = strip->panels;
    float *const results = strip->results;
    const float *words[OC_MAX_TILE_ROWS];
    OC_UNROLLED_FOR (int row = 0; row < rows; row++) words[row] = strip->rows[row];
    const oc_int8_operands operands = {.rows = words,
                                       .first_word = OC_PANEL,
                                       .words = strip->words,
                                       .panels = panels + OC_INT8_HEADER_LINES * OC_PANEL,
                                       .panel_stride = panel_stride,
                                       .unsigned_weights = false};
    oc_int32_tile sums = {{{0}}};
    uintptr_t prefetch = strip->prefetch;
    oc_add_int8_products(isa, sums, operands, &prefetch, strip->prefetch_step, rows, vectors);
    strip->prefetch = prefetch;
    OC_UNROLLED_FOR (int row = 0; row < rows; row++) {
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
            oc_store(results + row * OC_INT8_BLOCK_COLUMNS + vector * OC_LANES, (oc_vector)sums[row][vector], OC_LANES);
    }
    for (int row = 0; row < rows; row++) {
        const float scale = strip->rows[row][OC_ROW_SCALE];
        const int zero_point = (int)strip->rows[row][OC_ROW_ZERO_POINT] - isa->bias;
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {
            float *result = results + row * OC_INT8_BLOCK_COLUMNS + vector * OC_LANES;
            const oc_vector weight_scales = (oc_vector)oc_load_columns(panels, panel_stride, vector);
            const oc_int32s weight_sums = oc_load_columns(panels + OC_PANEL, panel_stride, vector);
            const oc_int32s sum = (oc_int32s)oc_load(result, OC_LANES) - zero_point * weight_sums;
            oc_store(result, __builtin_convertvector(sum, oc_vector) * scale * weight_scales, OC_LANES);
        }
    }
}

/* The microkernels of one instruction set. */
typedef struct {
    int height, width;
    void (*tall)(oc_int8_strip *strip), (*two_rows)(oc_int8_strip *strip);
    void (*one_row)(oc_int8_strip *strip); /* It is OC_MAX_TILE_VECTORS wide. */
} oc_int8_kernels;

#define OC_DEFINE_INT8_TILE(isa, name, rows, vectors)                                                                  \
    OC_FUNCTION void oc_int8_##isa##_##name(oc_int8_strip *strip) {                                                    \
        oc_int8_microkernel(&oc_##isa, strip, rows, vectors);                                                          \
    }
#define OC_DEFINE_INT8_KERNELS(isa)                                                                                    \
    OC_DEFINE_INT8_TILE(isa, tall, oc_##isa.rows, oc_##isa.vectors)                                                    \
    OC_DEFINE_INT8_TILE(isa, two_rows, 2, oc_##isa.vectors)                                                            \
    OC_DEFINE_INT8_TILE(isa, one_row, 1, OC_MAX_TILE_VECTORS)
OC_INT8_ISAS(OC_DEFINE_INT8_KERNELS)

OC_INLINE oc_int8_kernels oc_choose_int8_kernels(const oc_frame *frame) {
#define OC_TRY(isa)                                                                                                    \
    if (oc_int8_isa_suits(&oc_##isa, frame, OC_INT16_PAIRS))                                                           \
        return (oc_int8_kernels){oc_##isa.rows, oc_##isa.vectors * OC_LANES, oc_int8_##isa##_tall,                     \
                                 oc_int8_##isa##_two_rows, oc_int8_##isa##_one_row};
    OC_INT8_ISAS(OC_TRY)
#undef OC_TRY
    __builtin_unreachable();
}

OC_FUNCTION void oc_matmul_int8_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_matmul_int8_job *job = argument;
    const oc_int8_kernels kernels = oc_choose_int8_kernels(frame);
    oc_tile tile = {.values = scratch, .stride = OC_INT8_BLOCK_COLUMNS};
    tile.row = task % job->row_blocks * job->block_rows;
    tile.rows = oc_min(job->block_rows, job->rows - tile.row);
    tile.column = task / job->row_blocks * OC_INT8_BLOCK_COLUMNS;
    tile.columns = oc_min(OC_INT8_BLOCK_COLUMNS, job->columns - tile.column);
    const float *rows[OC_INT8_BLOCK_ROWS + OC_MAX_TILE_ROWS];
    for (int64_t row = 0; row < tile.rows + OC_MAX_TILE_ROWS; row++)
        rows[row] = row < tile.rows ? job->left(frame, 0, tile.row + row) : rows[row - 1];
    const int64_t column_floats = job->words + OC_INT8_HEADER_LINES;
    const float *panels = (const float *)job->right(frame, 0) + tile.column * column_floats;

    /* The tiles of all row blocks share out the prefetching of the next columns' weights. */
    oc_int8_strip strip = {.rows = rows, .words = job->words};
    const int64_t iteration_bytes = kernels.width * 4 * OC_WORDS_PER_ITERATION;
    strip.prefetch_step = (uintptr_t)oc_min(OC_LINE_BYTES, oc_ceil_divide(iteration_bytes * kernels.height, job->rows));
    const int64_t earlier_tiles = tile.row / kernels.height * (OC_INT8_BLOCK_COLUMNS / kernels.width);
    strip.prefetch = (uintptr_t)(panels + OC_INT8_BLOCK_COLUMNS * column_floats) +
                     strip.prefetch_step * (uintptr_t)(earlier_tiles * job->words / OC_WORDS_PER_ITERATION);

    for (const int64_t end = tile.row + tile.rows; tile.row < end; tile.row += tile.rows, strip.rows += tile.rows) {
        const int64_t remaining = end - tile.row;
        const bool is_tall = remaining > kernels.height * 2 / 3;
        void (*multiply)(oc_int8_strip *) = is_tall ? kernels.tall : kernels.two_rows;
        if (remaining == 1) multiply = kernels.one_row;
        const int width = remaining == 1 ? OC_MAX_TILE_VECTORS * OC_LANES : kernels.width;
        for (int64_t column = 0; column < tile.columns; column += width) {
            strip.panels = panels + column * column_floats;
            strip.results = scratch + column;
            multiply(&strip);
        }
        tile.rows = oc_min(is_tall ? kernels.height : 2, remaining);
        job->finish(frame, &tile);
    }
}

OC_SHARED void oc_matmul_int8(oc_frame *frame, oc_matmul_int8_job *job) {
    if (job->rows <= 0) return;
    const int64_t column_blocks = oc_ceil_divide(job->columns, OC_INT8_BLOCK_COLUMNS);
    const int64_t even_rows = oc_ceil_divide(job->rows, oc_ceil_divide(job->rows, OC_INT8_BLOCK_ROWS));
    job->block_rows = oc_ceil_divide(even_rows, OC_COMMON_TILE_ROWS) * OC_COMMON_TILE_ROWS;
    job->row_blocks = oc_ceil_divide(job->rows, job->block_rows);
    const double work = (double)oc_max(job->rows, 8) * (double)job->columns * (double)job->words;
    frame->run(frame, oc_matmul_int8_task, job, job->row_blocks * column_blocks,
               work > 2.0 * OC_WORTH_SHARING * OC_LANES);
}

#endif
