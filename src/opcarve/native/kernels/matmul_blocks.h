/* Rows of 16-bit integers (quantize_blocks.h) by weights of 4 to 8 bits (formats/blocks.py), block by block.
 *
 * Levels are widened to 16 bits and summed in 32, where a block's 32 products of at most 32767 * 255 cannot overflow.
 * On x86 that takes as many multiplications as 8-bit products do, whose sums in 16 bits would saturate. */
#ifndef OC_MATMUL_BLOCKS_H
#define OC_MATMUL_BLOCKS_H

#include "integers.h"
#include "quantize_blocks.h"
#include "tile_shapes.h"

enum {
    OC_BLOCKS_ROWS = 192,        /* Rows that share one unpacking of their weights. */
    OC_BLOCKS_MOST_COLUMNS = 64, /* In a task, on the CPU with the widest tile. */
    OC_BLOCKS_AT_ONCE = 8,       /* Unpacked, this many of a task's blocks take 18 KiB of the first-level cache on AVX2. */
    OC_BLOCKS_DIRECT_ROWS = 2,   /* More rows than this repay unpacking their weights first. */
    OC_BLOCKS_DIRECT_VECTORS = 4 /* Their sums and their packed words leave registers for the unpacking. */
};
/* Narrow, so that the threads of a small layer finish together. */
#define OC_BLOCKS_COLUMNS (OC_LANES == 16 ? OC_BLOCKS_MOST_COLUMNS : OC_BLOCKS_MOST_COLUMNS / 2)
#define OC_UNPACKED_PANEL (OC_BLOCKS_AT_ONCE * OC_BLOCK_WORDS * OC_PANEL)

/* What depends on the number of bits. A job names one of these, so a library holds only those that it uses. */
typedef struct {
    /* Some blocks of one panel, laid out as a row's are: sixteen lines of levels, one of scales and one of offsets. */
    void (*unpack)(const float *panel, int64_t first, int64_t blocks, float *to);
    /* One row by OC_BLOCKS_DIRECT_VECTORS of columns, unpacked as they are read. It rounds as the tiles do. */
    void (*multiply_row)(const float *panels, int64_t panel_floats, const float *row, int64_t blocks, float *sums);
} oc_block_reader;

typedef struct {
    int64_t batches, rows, columns, blocks, panel_floats;
    const oc_block_reader *reader;
    oc_row_at *left;
    oc_matrix_at *right;
    oc_finish *finish;
    int64_t block_rows, row_blocks; /* Set by the driver. */
} oc_matmul_blocks_job;

/* Where the line of scales and zeros of a block's pair lies, and where its own lines of levels do. */
OC_INLINE const float *oc_pair_of(const float *panel, int64_t block, const int bits) { return panel + (1 + (block >> 1) * (1 + 2 * bits)) * OC_PANEL; }
OC_INLINE const float *oc_levels_of(const float *panel, int64_t block, const int bits) { return oc_pair_of(panel, block, bits) + (1 + (block & 1) * bits) * OC_PANEL; }

/* Levels `number` and `number` + 16 of each column, in the halves of its word. */
OC_INLINE oc_mask oc_unpack_levels(const float *lines, const int number, const int bits) {
    const int line = number * bits / 16, shift = number * bits % 16;
    oc_unsigned_shorts levels = (oc_unsigned_shorts)oc_load(lines + line * OC_PANEL, OC_LANES) >> shift;
    if (shift + bits > 16) levels |= (oc_unsigned_shorts)oc_load(lines + (line + 1) * OC_PANEL, OC_LANES) << (16 - shift);
    return (oc_mask)(shift + bits == 16 ? levels : levels & (uint16_t)((1 << bits) - 1));
}

OC_INLINE oc_vector oc_range_byte(const float *pair, int64_t block, const int byte) {
    return __builtin_convertvector((oc_mask)oc_load(pair, OC_LANES) >> (int)(16 * (block & 1) + 8 * byte) & 0xFF, oc_vector);
}
OC_INLINE oc_vector oc_block_scales(const float *pair, int64_t block) { return oc_range_byte(pair, block, 0); }
/* What a level of 0 stands for. */
OC_INLINE oc_vector oc_block_offsets(const float *pair, int64_t block, const int bits) {
    return oc_range_byte(pair, block, 1) * oc_block_scales(pair, block) * (-1.0f / (1 << (8 - bits)));
}

OC_INLINE oc_vector oc_add_block(oc_vector total, oc_mask sums, oc_vector scales, oc_vector offsets, const float *row) {
    total = oc_fma(offsets, oc_splat(row[OC_BLOCK_SUM]), total);
    return oc_fma(__builtin_convertvector(sums, oc_vector) * scales, oc_splat(row[OC_BLOCK_SCALE]), total);
}

OC_INLINE void oc_unpack_blocks(const float *panel, int64_t first, int64_t blocks, float *to, const int bits) {
    for (int64_t block = first; block < first + blocks; block++, to += OC_BLOCK_WORDS * OC_PANEL)
        for (int lane = 0; lane < OC_PANEL; lane += OC_LANES) {
            const float *pair = oc_pair_of(panel, block, bits) + lane, *lines = oc_levels_of(panel, block, bits) + lane;
            OC_UNROLL for (int number = 0; number < OC_PANEL; number++)
                oc_store(to + number * OC_PANEL + lane, (oc_vector)oc_unpack_levels(lines, number, bits), OC_LANES);
            oc_store(to + OC_BLOCK_SCALE * OC_PANEL + lane, oc_block_scales(pair, block), OC_LANES);
            oc_store(to + OC_BLOCK_SUM * OC_PANEL + lane, oc_block_offsets(pair, block, bits), OC_LANES);
        }
}

OC_INLINE void oc_multiply_blocks_row(const float *panels, int64_t panel_floats, const float *row, int64_t blocks, float *out, const int bits) {
#define OC_EACH_VECTOR OC_UNROLL for (int each = 0; each < OC_BLOCKS_DIRECT_VECTORS; each++)
#define OC_OF_VECTOR(address) ((address) + each / OC_PANEL_VECTORS * panel_floats + each % OC_PANEL_VECTORS * OC_LANES)
    const int64_t to_next_columns = OC_BLOCKS_DIRECT_VECTORS / OC_PANEL_VECTORS * panel_floats;
    OC_EACH_VECTOR oc_store(out + each * OC_LANES, oc_splat(0), OC_LANES);
    for (int64_t block = 0; block < blocks; block++, row += OC_BLOCK_WORDS) {
        const float *pair = oc_pair_of(panels, block, bits), *lines = oc_levels_of(panels, block, bits);
        /* Memory is the limit, and the next columns begin new streams that the CPU has not yet learnt to fetch. */
        OC_UNROLL for (int panel = 0; panel < OC_BLOCKS_DIRECT_VECTORS / OC_PANEL_VECTORS; panel++) {
            OC_UNROLL for (int line = -1; line < bits; line++) oc_prefetch(lines, to_next_columns + panel * panel_floats + line * OC_PANEL);
        }
        oc_mask sums[OC_BLOCKS_DIRECT_VECTORS] = {{0}};
        OC_UNROLL for (int number = 0; number < OC_PANEL; number++) {
            const oc_mask x = oc_splat_word(row + number);
            OC_EACH_VECTOR sums[each] = oc_add_short_products(sums[each], x, oc_unpack_levels(OC_OF_VECTOR(lines), number, bits), false);
        }
        OC_EACH_VECTOR {
            const oc_vector scales = oc_block_scales(OC_OF_VECTOR(pair), block), offsets = oc_block_offsets(OC_OF_VECTOR(pair), block, bits);
            oc_store(out + each * OC_LANES, oc_add_block(oc_load(out + each * OC_LANES, OC_LANES), sums[each], scales, offsets, row), OC_LANES);
        }
    }
#undef OC_OF_VECTOR
#undef OC_EACH_VECTOR
}

#define OC_BLOCK_READER(bits)                                                                                          \
    OC_FUNCTION void oc_unpack_##bits(const float *panel, int64_t first, int64_t blocks, float *to) {                  \
        oc_unpack_blocks(panel, first, blocks, to, bits);                                                              \
    }                                                                                                                  \
    OC_FUNCTION void oc_blocks_row_##bits(const float *panels, int64_t panel_floats, const float *row, int64_t blocks, float *sums) { \
        oc_multiply_blocks_row(panels, panel_floats, row, blocks, sums, bits);                                         \
    }                                                                                                                  \
    OC_FUNCTION const oc_block_reader oc_blocks_of_##bits = {oc_unpack_##bits, oc_blocks_row_##bits};
OC_BLOCK_READER(4) OC_BLOCK_READER(5) OC_BLOCK_READER(6) OC_BLOCK_READER(8)

/* A register tile, of the float32 loops' shape, over unpacked blocks. `offset` is where they begin in each row. */
OC_INLINE void oc_blocks_tile(const float *const *left, int64_t offset, const float *unpacked, int64_t blocks, float *out, const int rows,
                              const bool vnni) {
    enum { VECTORS = OC_TILE_PANELS * OC_PANEL_VECTORS };
#define OC_UNPACKED(line) oc_load(unpacked + each / OC_PANEL_VECTORS * OC_UNPACKED_PANEL + (line) * OC_PANEL + each % OC_PANEL_VECTORS * OC_LANES, OC_LANES)
    const float *a[OC_TILE_ROWS];
    OC_UNROLL for (int row = 0; row < rows; row++) a[row] = left[row] + offset;
    for (; blocks > 0; blocks--, unpacked += OC_BLOCK_WORDS * OC_PANEL) {
        oc_mask sums[OC_TILE_ROWS][VECTORS] = {{{0}}};
        OC_UNROLL for (int number = 0; number < OC_PANEL; number++) {
            oc_mask levels[VECTORS];
            OC_UNROLL for (int each = 0; each < VECTORS; each++) levels[each] = (oc_mask)OC_UNPACKED(number);
            OC_UNROLL for (int row = 0; row < rows; row++) {
                const oc_mask x = oc_splat_word(a[row] + number);
                OC_UNROLL for (int each = 0; each < VECTORS; each++) sums[row][each] = oc_add_short_products(sums[row][each], x, levels[each], vnni);
            }
        }
        OC_UNROLL for (int row = 0; row < rows; row++) {
            OC_UNROLL for (int each = 0; each < VECTORS; each++) {
                float *at = out + row * OC_BLOCKS_COLUMNS + each * OC_LANES;
                oc_store(at, oc_add_block(oc_load(at, OC_LANES), sums[row][each], OC_UNPACKED(OC_BLOCK_SCALE), OC_UNPACKED(OC_BLOCK_SUM), a[row]), OC_LANES);
            }
            OC_ADVANCE(a[row], OC_BLOCK_WORDS);
        }
    }
#undef OC_UNPACKED
}

typedef void oc_blocks_tile_function(const float *const *left, int64_t offset, const float *unpacked, int64_t blocks, float *out);
#define OC_BLOCKS_TILE(name, rows, vnni)                                                                               \
    OC_SHARED void oc_blocks_##name(const float *const *left, int64_t offset, const float *unpacked, int64_t blocks, float *out) { \
        oc_blocks_tile(left, offset, unpacked, blocks, out, rows, vnni);                                               \
    }
OC_BLOCKS_TILE(tall, OC_TILE_ROWS, false)
OC_BLOCKS_TILE(tall_vnni, OC_TILE_ROWS, true)
OC_BLOCKS_TILE(short, 2, false)

OC_FUNCTION void oc_multiply_unpacked(oc_frame *frame, const oc_matmul_blocks_job *job, const float *const *rows, int64_t count,
                                      const float *panels, float *sums) {
    float *unpacked = sums + OC_BLOCKS_ROWS * OC_BLOCKS_MOST_COLUMNS;
    oc_blocks_tile_function *tall = OC_LANES == 16 && OC_HAS_DOT_PRODUCTS(frame) ? oc_blocks_tall_vnni : oc_blocks_tall;
    memset(sums, 0, (size_t)((count + 1) / 2 * 2 * OC_BLOCKS_COLUMNS) * sizeof(float));
    for (int64_t first = 0; first < job->blocks; first += OC_BLOCKS_AT_ONCE) {
        const int64_t blocks = oc_min(OC_BLOCKS_AT_ONCE, job->blocks - first);
        for (int panel = 0; panel < OC_BLOCKS_COLUMNS / OC_PANEL; panel++)
            job->reader->unpack(panels + panel * job->panel_floats, first, blocks, unpacked + panel * OC_UNPACKED_PANEL);
        for (int64_t row = 0, height; row < count; row += height) {
            height = count - row >= OC_TILE_ROWS - 1 ? OC_TILE_ROWS : 2;
            for (int panel = 0; panel < OC_BLOCKS_COLUMNS / OC_PANEL; panel += OC_TILE_PANELS)
                (height == OC_TILE_ROWS ? tall : oc_blocks_short)(rows + row, first * OC_BLOCK_WORDS, unpacked + panel * OC_UNPACKED_PANEL, blocks,
                                                                  sums + row * OC_BLOCKS_COLUMNS + panel * OC_PANEL);
        }
    }
}

OC_FUNCTION void oc_matmul_blocks_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_matmul_blocks_job *job = argument;
    oc_tile tile = {scratch, OC_BLOCKS_COLUMNS, 0, task % job->row_blocks * job->block_rows, 0, task / job->row_blocks * OC_BLOCKS_COLUMNS, 0};
    tile.rows = oc_min(job->block_rows, job->rows - tile.row);
    tile.columns = oc_min(OC_BLOCKS_COLUMNS, job->columns - tile.column);
    const float *panels = (const float *)job->right(frame, 0) + tile.column / OC_PANEL * job->panel_floats, *rows[OC_BLOCKS_ROWS + 1];
    for (int64_t row = 0; row < tile.rows; row++) rows[row] = rows[row + 1] = job->left(frame, 0, tile.row + row);
    if (tile.rows > OC_BLOCKS_DIRECT_ROWS) {
        oc_multiply_unpacked(frame, job, rows, tile.rows, panels, scratch);
    } else {
        for (int64_t row = 0; row < tile.rows; row++)
            for (int column = 0; column < OC_BLOCKS_COLUMNS; column += OC_BLOCKS_DIRECT_VECTORS * OC_LANES)
                job->reader->multiply_row(panels + column / OC_PANEL * job->panel_floats, job->panel_floats, rows[row], job->blocks,
                                          scratch + row * OC_BLOCKS_COLUMNS + column);
    }
    for (int column = 0; column < OC_BLOCKS_COLUMNS; column += OC_LANES) {
        const oc_vector units = oc_load(panels + column / OC_PANEL * job->panel_floats + column % OC_PANEL, OC_LANES);
        for (float *at = scratch + column; at < scratch + tile.rows * OC_BLOCKS_COLUMNS; at += OC_BLOCKS_COLUMNS)
            oc_store(at, oc_load(at, OC_LANES) * units, OC_LANES);
    }
    job->finish(frame, &tile);
}

OC_SHARED void oc_matmul_blocks(oc_frame *frame, oc_matmul_blocks_job *job) {
    if (job->rows <= 0) return;
    const int64_t even_rows = oc_ceil_divide(job->rows, oc_ceil_divide(job->rows, OC_BLOCKS_ROWS));
    job->block_rows = oc_ceil_divide(even_rows, OC_TILE_ROWS) * OC_TILE_ROWS;
    job->row_blocks = oc_ceil_divide(job->rows, job->block_rows);
    const double work = (double)oc_max(job->rows, 4) * (double)job->columns * (double)(job->blocks * OC_BLOCK);
    frame->run(frame, oc_matmul_blocks_task, job, job->row_blocks * oc_ceil_divide(job->columns, OC_BLOCKS_COLUMNS),
               work > 4.0 * OC_WORTH_SHARING * OC_LANES);
}

#endif
