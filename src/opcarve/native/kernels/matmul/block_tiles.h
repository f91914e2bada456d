/* The microkernels for weights in blocks (formats/blocks.py), and rows from quantize_blocks.h.
 *
 * Several rows use the instruction set's register tile, on weights that were unpacked to 8 bits once for all of
 * them. A single row, as in decode, is bound by memory, so it streams one packed panel at a time.
 *
 * A block's 64 products are summed exactly in integers, and the blocks are added in float32, first to last. So a
 * row's result is the same in every microkernel, whichever rows are beside it. */
#ifndef OC_BLOCK_TILES_H
#define OC_BLOCK_TILES_H

#include "microkernels.h"
#include "quantize_blocks.h"
#include "tile_shapes.h"

enum {
    OC_BLOCKS_COLUMNS = 64,       /* The width of the widest tile, and the stride of the rows of sums. */
    OC_ROW_PREFETCH_WORDS = 2048, /* How many words ahead of itself a single row prefetches. */
};

/* The operands of one tile: some rows by some neighbouring panels, over a range of blocks that begins with an even
 * one. */
typedef struct {
    const float *const *rows;
    int64_t first_block, blocks;
    const float *panels; /* They start at the first block. */
    int64_t panel_stride;
    int zero_point; /* The code of a weight of 0. */
    float *sums;    /* The products are added to these. */
    uintptr_t prefetch, prefetch_step;
} oc_blocks_strip;

/* These give offsets in a panel. A pair of blocks is a line of scales, and then 2 * bits lines of codes for either
 * block. */
OC_INLINE int64_t oc_scales_offset(int64_t block, int bits) { return (block >> 1) * (1 + 4 * bits) * OC_PANEL; }
OC_INLINE int64_t oc_codes_offset(int64_t block, int bits) {
    return oc_scales_offset(block, bits) + (1 + (block & 1) * 2 * bits) * OC_PANEL;
}

/* Returns word number `word` of a block, with a code in each byte. Each byte of the lines is a stream of sixteen
 * codes. */
OC_INLINE oc_int32s oc_unpack_word(const float *lines, int vector, int word, int bits) {
    const int line = word * bits / 8;
    const int shift = word * bits % 8;
    const int low_bits = 8 - shift < bits ? 8 - shift : bits;
    const uint32_t low_mask = ((1u << low_bits) - 1) * 0x01010101;
    const uint32_t mask = ((1u << bits) - 1) * 0x01010101;
    oc_bits codes = (oc_bits)oc_load_columns(lines + line * OC_PANEL, 0, vector) >> shift & low_mask;
    if (low_bits < bits)
        codes |= (oc_bits)oc_load_columns(lines + (line + 1) * OC_PANEL, 0, vector) << low_bits & (mask - low_mask);
    return (oc_int32s)codes;
}

/* Copies some blocks of one panel into the layout that 8 bits have. The codes keep their values. */
OC_INLINE void oc_unpack_blocks(const float *from, int64_t blocks, float *restrict to, int bits) {
    for (int64_t block = 0; block < blocks; block++) {
        memcpy(to + oc_scales_offset(block, 8), from + oc_scales_offset(block, bits), OC_LINE_BYTES);
        for (int lane = 0; lane < OC_PANEL; lane += OC_LANES) {
            const float *packed = from + oc_codes_offset(block, bits) + lane;
            float *unpacked = to + oc_codes_offset(block, 8) + lane;
            OC_UNROLLED_FOR (int word = 0; word < OC_PANEL; word++)
                oc_store(unpacked + word * OC_PANEL, (oc_vector)oc_unpack_word(packed, 0, word, bits), OC_LANES);
        }
    }
}

/* Returns what a block's sums start from, so that they end as those of the weights less their zero point. */
OC_INLINE oc_int32s oc_initial_block_sum(const float *row_block, int zero_point) {
    int32_t row_sum;
    memcpy(&row_sum, row_block + OC_BLOCK_SUM, sizeof row_sum);
    return (oc_int32s){0} - zero_point * row_sum;
}

/* Loads a block's scales. A word holds the bfloat16 scales of both blocks of a pair, the first in its high half. */
OC_INLINE oc_vector oc_block_scales(const float *panels, int64_t panel_stride, int vector, int64_t block, int bits) {
    const oc_bits pair = (oc_bits)oc_load_columns(panels + oc_scales_offset(block, bits), panel_stride, vector);
    return (oc_vector)(pair << (int)(16 * (block & 1)) & 0xFFFF0000);
}

OC_INLINE oc_vector oc_add_block(oc_vector total, oc_int32s sum, oc_vector scales, const float *row_block) {
    return oc_fma(__builtin_convertvector(sum, oc_vector) * scales, oc_splat(row_block[OC_BLOCK_SCALE]), total);
}

/* This is the microkernel for several rows. The panels are in the layout of 8 bits. */
OC_INLINE void oc_blocks_tile(const oc_int8_isa *isa, oc_blocks_strip *strip, int rows, int vectors) {
    const int64_t panel_stride = strip->panel_stride;
    const int zero_point = strip->zero_point - isa->bias;
    const uintptr_t prefetch_step = strip->prefetch_step;
    uintptr_t prefetch = strip->prefetch;
    const float *words[OC_MAX_TILE_ROWS];
    OC_UNROLLED_FOR (int row = 0; row < rows; row++)
        words[row] = strip->rows[row] + strip->first_block * OC_BLOCK_WORDS;
    for (int64_t block = 0; block < strip->blocks; block++) {
        oc_int32_tile sums;
        OC_UNROLLED_FOR (int row = 0; row < rows; row++) {
            OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
                sums[row][vector] = oc_initial_block_sum(words[row], zero_point);
        }
        const float *codes = strip->panels + oc_codes_offset(block, 8);
        const oc_int8_operands operands = {.rows = words,
                                           .first_word = 0,
                                           .words = OC_PANEL,
                                           .panels = codes,
                                           .panel_stride = panel_stride,
                                           .unsigned_weights = true};
        oc_add_int8_products(isa, sums, operands, &prefetch, prefetch_step, rows, vectors);
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {
            const oc_vector scales = oc_block_scales(strip->panels, panel_stride, vector, block, 8);
            OC_UNROLLED_FOR (int row = 0; row < rows; row++) {
                float *total = strip->sums + row * OC_BLOCKS_COLUMNS + vector * OC_LANES;
                oc_store(total, oc_add_block(oc_load(total, OC_LANES), sums[row][vector], scales, words[row]),
                         OC_LANES);
            }
        }
        OC_UNROLLED_FOR (int row = 0; row < rows; row++) words[row] += OC_BLOCK_WORDS;
    }
    strip->prefetch = prefetch;
}

/* This is the microkernel for one row by one panel, unpacked as it is read. Memory gives most to a single stream. */
OC_INLINE void oc_blocks_row(const oc_int8_isa *isa, const oc_blocks_strip *strip, int bits) {
    enum { CHAINS = 4 / OC_PANEL_VECTORS }; /* Four sums in flight hide the latency of a dot product. */
    const float *words = strip->rows[0];
    const float *const panel = strip->panels;
    oc_vector totals[OC_PANEL_VECTORS] = {{0}};
    for (int64_t block = 0; block < strip->blocks; block++, words += OC_BLOCK_WORDS) {
        const float *codes = panel + oc_codes_offset(block, bits);
        OC_UNROLLED_FOR (int line = -1; line < 2 * bits; line++)
            oc_prefetch(codes, OC_ROW_PREFETCH_WORDS + line * OC_PANEL);
        oc_int32s sums[CHAINS][OC_PANEL_VECTORS] = {{{0}}};
        OC_UNROLLED_FOR (int word = 0; word < OC_PANEL; word++) {
            const oc_int32s x = oc_splat_word(words + word);
            OC_UNROLLED_FOR (int vector = 0; vector < OC_PANEL_VECTORS; vector++) {
                oc_int32s *sum = &sums[word % CHAINS][vector];
                *sum = isa->dot(*sum, oc_unpack_word(codes, vector, word, bits), x);
            }
        }
        OC_UNROLLED_FOR (int vector = 0; vector < OC_PANEL_VECTORS; vector++) {
            oc_int32s sum = oc_initial_block_sum(words, (1 << (bits - 1)) - isa->bias);
            OC_UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++) sum += sums[chain][vector];
            totals[vector] = oc_add_block(totals[vector], sum, oc_block_scales(panel, 0, vector, block, bits), words);
        }
    }
    memcpy(strip->sums, totals, sizeof totals);
}

typedef void oc_blocks_tile_function(oc_blocks_strip *strip);

/* The microkernels for one instruction set and one number of bits. Several rows share one unpacking into 8 bits. */
typedef struct {
    int bits, max_rows, columns;
    void (*unpack)(const float *from, int64_t blocks, float *to);
    oc_blocks_tile_function *one_row;  /* It is one panel wide, and takes the whole depth. */
    oc_blocks_tile_function *tiles[3]; /* They take two, four and six rows, up to `max_rows`. */
} oc_blocks_kernels;

#define OC_DEFINE_UNPACKER(bits)                                                                                       \
    OC_FUNCTION void oc_unpack_int##bits(const float *from, int64_t blocks, float *to) {                               \
        oc_unpack_blocks(from, blocks, to, bits);                                                                      \
    }
OC_DEFINE_UNPACKER(4)
OC_DEFINE_UNPACKER(5)
OC_DEFINE_UNPACKER(6)

#define OC_DEFINE_BLOCKS_TILE(isa, height)                                                                             \
    OC_FUNCTION void oc_blocks_##isa##_##height##_rows(oc_blocks_strip *strip) {                                       \
        if (height <= oc_##isa.rows) oc_blocks_tile(&oc_##isa, strip, height, oc_##isa.vectors);                       \
    }
#define OC_DEFINE_BLOCKS_WIDTH(isa, width, unpacker)                                                                   \
    OC_FUNCTION void oc_blocks_##isa##_int##width##_row(oc_blocks_strip *strip) {                                      \
        oc_blocks_row(&oc_##isa, strip, width);                                                                        \
    }                                                                                                                  \
    OC_INLINE oc_blocks_kernels oc_blocks_##isa##_int##width(void) {                                                   \
        return (oc_blocks_kernels){width,                                                                              \
                                   oc_##isa.rows,                                                                      \
                                   oc_##isa.vectors * OC_LANES,                                                        \
                                   unpacker,                                                                           \
                                   oc_blocks_##isa##_int##width##_row,                                                 \
                                   {oc_blocks_##isa##_2_rows, oc_blocks_##isa##_4_rows, oc_blocks_##isa##_6_rows}};    \
    }
#define OC_DEFINE_BLOCKS_KERNELS(isa)                                                                                  \
    OC_DEFINE_BLOCKS_TILE(isa, 2)                                                                                      \
    OC_DEFINE_BLOCKS_TILE(isa, 4)                                                                                      \
    OC_DEFINE_BLOCKS_TILE(isa, 6)                                                                                      \
    OC_DEFINE_BLOCKS_WIDTH(isa, 4, oc_unpack_int4)                                                                     \
    OC_DEFINE_BLOCKS_WIDTH(isa, 5, oc_unpack_int5)                                                                     \
    OC_DEFINE_BLOCKS_WIDTH(isa, 6, oc_unpack_int6)                                                                     \
    OC_DEFINE_BLOCKS_WIDTH(isa, 8, NULL)
OC_INT8_ISAS(OC_DEFINE_BLOCKS_KERNELS)

/* This is inlined where `bits` is a constant, so a library holds only the microkernels that its weights need. */
OC_INLINE oc_blocks_kernels oc_choose_blocks_kernels(const oc_frame *frame, int bits) {
    const oc_int8_range range = bits < 8 ? OC_INT16_PAIRS : OC_SYMMETRIC_INT8;
#define OC_TRY(isa)                                                                                                    \
    if (oc_int8_isa_suits(&oc_##isa, frame, range)) {                                                                  \
        if (bits == 4) return oc_blocks_##isa##_int4();                                                                \
        if (bits == 5) return oc_blocks_##isa##_int5();                                                                \
        if (bits == 6) return oc_blocks_##isa##_int6();                                                                \
        return oc_blocks_##isa##_int8();                                                                               \
    }
    OC_INT8_ISAS(OC_TRY)
#undef OC_TRY
    __builtin_unreachable();
}

#endif
