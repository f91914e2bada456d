/* The multiply loops for bfloat16, with the tiles of multiply.h. Rows and panels hold words of two bfloat16, and a step
 * of the depth is one word.
 *
 * Products of two bfloat16 are exact in float32. So a CPU that has no instruction for them widens both operands and
 * runs the float32 loops, which add the same products in the same order: each word's high half, and then its low. */
#ifndef OC_MULTIPLY_BFLOAT16_H
#define OC_MULTIPLY_BFLOAT16_H

#include "microkernels.h"
#include "multiply.h"

enum { OC_WIDENED_ROWS = 24 }; /* The rows that are widened at once, which are four strips. */

#define OC_DEFINE_BFLOAT16_TILES(isa) OC_DEFINE_TILES(isa, oc_##isa.dot)
OC_BFLOAT16_ISAS(OC_DEFINE_BFLOAT16_TILES)

OC_INLINE oc_vector oc_high_halves(oc_vector words) { return (oc_vector)((oc_bits)words & 0xFFFF0000); }
OC_INLINE oc_vector oc_low_halves(oc_vector words) { return (oc_vector)((oc_bits)words << 16); }

/* Multiplies one row. That would not repay widening the weights, so they are split as they are read. */
OC_SHARED void oc_multiply_bfloat16_row(const oc_product *product, int64_t columns) {
    enum { PANELS = OC_ROW_PANELS, VECTORS = PANELS * OC_PANEL_VECTORS };
    const int64_t panel_count = oc_padded(columns) / OC_PANEL;
    for (int64_t first = 0; first < panel_count; first += PANELS) {
        const float *panels[PANELS];
        const float *row = product->rows[0] + product->offset;
        /* Past the last panel, that one is read again. */
        OC_UNROLLED_FOR (int panel = 0; panel < PANELS; panel++)
            panels[panel] = product->panels + oc_min(first + panel, panel_count - 1) * product->panel_stride;
        oc_vector sums[VECTORS] = {{0}};
        for (int64_t run = 0, line = 0; run <= product->extra_runs; run++, row += product->depth + product->gap) {
            for (int64_t word = 0; word < product->depth; word++, line += OC_PANEL) {
                const oc_vector x = (oc_vector)oc_splat_word(row + word);
                OC_UNROLLED_FOR (int vector = 0; vector < VECTORS; vector++) {
                    const float *lanes = panels[vector / OC_PANEL_VECTORS] + vector % OC_PANEL_VECTORS * OC_LANES;
                    const oc_vector weights = oc_load(lanes + line, OC_LANES);
                    sums[vector] = oc_fma(oc_high_halves(x), oc_high_halves(weights), sums[vector]);
                    sums[vector] = oc_fma(oc_low_halves(x), oc_low_halves(weights), sums[vector]);
                }
            }
        }
        OC_UNROLLED_FOR (int vector = 0; vector < VECTORS; vector++) {
            float *sum = product->sums + first * OC_PANEL + vector * OC_LANES;
            if (first + vector / OC_PANEL_VECTORS < panel_count)
                oc_store(sum, product->accumulate ? sums[vector] + oc_load(sum, OC_LANES) : sums[vector], OC_LANES);
        }
    }
}

/* Writes the product's panels as float32 panels of twice the depth. */
OC_INLINE void oc_widen_panels(const oc_product *product, int64_t words, int64_t columns, float *restrict to) {
    for (int64_t panel = 0; panel < oc_padded(columns) / OC_PANEL; panel++) {
        const float *from = product->panels + panel * product->panel_stride;
        for (int64_t word = 0; word < words; word++, from += OC_PANEL, to += 2 * OC_PANEL) {
            OC_UNROLLED_FOR (int lane = 0; lane < OC_PANEL; lane += OC_LANES) {
                oc_store(to + lane, oc_high_halves(oc_load(from + lane, OC_LANES)), OC_LANES);
                oc_store(to + OC_PANEL + lane, oc_low_halves(oc_load(from + lane, OC_LANES)), OC_LANES);
            }
        }
    }
}

/* Writes a row as float32, with its runs joined. It may write up to two vectors past their end. */
OC_INLINE void oc_widen_row(const oc_product *product, const float *from, float *to) {
    const int64_t depth = product->depth;
    for (int64_t run = 0; run <= product->extra_runs; run++, from += depth + product->gap, to += 2 * depth) {
        for (int64_t word = 0; word < depth; word += OC_LANES) {
            const oc_vector words = oc_load(from + word, oc_min(OC_LANES, depth - word));
            const oc_vector high = oc_high_halves(words);
            const oc_vector low = oc_low_halves(words);
            oc_store(to + 2 * word, OC_ZIP_LOW(high, low), OC_LANES);
            oc_store(to + 2 * word + OC_LANES, OC_ZIP_HIGH(high, low), OC_LANES);
        }
    }
}

/* Multiplies on a CPU that has no bfloat16 instruction. The scratch takes the panels, and then some rows. */
OC_SHARED void oc_multiply_widened(const oc_product *product, int64_t rows, int64_t columns,
                                   const oc_epilogue *epilogue, float *scratch) {
    if (rows == 1) {
        oc_multiply_bfloat16_row(product, columns);
        if (epilogue) epilogue->finish(epilogue->frame, &epilogue->tile);
        return;
    }
    const int64_t words = product->depth * (product->extra_runs + 1);
    float *const widened_rows = scratch + 2 * words * oc_padded(columns);
    oc_widen_panels(product, words, columns, scratch);
    const float *pointers[OC_WIDENED_ROWS];
    oc_product part = {.rows = pointers,
                       .depth = 2 * words,
                       .panels = scratch,
                       .panel_stride = 2 * words * OC_PANEL,
                       .sums = product->sums,
                       .sums_stride = product->sums_stride,
                       .accumulate = product->accumulate};
    oc_epilogue part_epilogue = epilogue ? *epilogue : (oc_epilogue){0};
    for (int64_t first = 0; first < rows; first += OC_WIDENED_ROWS, part_epilogue.tile.row += OC_WIDENED_ROWS) {
        const int64_t count = oc_min(OC_WIDENED_ROWS, rows - first);
        for (int64_t row = 0; row < count; row++) {
            pointers[row] = widened_rows + row * 2 * words;
            oc_widen_row(product, product->rows[first + row] + product->offset, widened_rows + row * 2 * words);
        }
        oc_pad_rows(pointers, count);
        oc_multiply(&part, count, columns, epilogue ? &part_epilogue : NULL);
        if (!epilogue || part.accumulate) part.sums += OC_WIDENED_ROWS * part.sums_stride;
    }
}

/* Does what oc_multiply does. For a depth of `words`, `scratch` must have 2 * words * (padded columns +
 * OC_WIDENED_ROWS) floats, and two panels more. */
OC_INLINE void oc_multiply_bfloat16(const oc_frame *frame, const oc_product *product, int64_t rows, int64_t columns,
                                    const oc_epilogue *epilogue, float *scratch) {
#define OC_TRY(isa)                                                                                                    \
    if ((frame->features & oc_##isa.features) == oc_##isa.features) {                                                  \
        oc_multiply_with(oc_##isa##_tiles, product, rows, columns, epilogue);                                          \
        return;                                                                                                        \
    }
    OC_BFLOAT16_ISAS(OC_TRY)
#undef OC_TRY
    (void)frame;
    oc_multiply_widened(product, rows, columns, epilogue, scratch);
}

#endif
