/* The multiply loops for bfloat16. Rows and panels hold words of two bfloat16, and a step of the depth is one word.
 *
 * Products of two bfloat16 are exact in float32. So a CPU that has no instruction for them widens both operands and
 * runs the float32 loops, which add the same products in the same order: each word's high half, and then its low. */
#ifndef OC_MULTIPLY_BFLOAT16_H
#define OC_MULTIPLY_BFLOAT16_H

#include "microkernels.h"
#include "multiply.h"

enum { OC_WIDENED_ROWS = 24 }; /* Rows that are widened at once: four strips. */

#define OC_BFLOAT16_TILES(isa) OC_TILES(isa, oc_##isa.dot)
OC_BFLOAT16_ISAS(OC_BFLOAT16_TILES)

OC_INLINE oc_vector oc_high_halves(oc_vector words) { return (oc_vector)((oc_bits)words & 0xFFFF0000); }
OC_INLINE oc_vector oc_low_halves(oc_vector words) { return (oc_vector)((oc_bits)words << 16); }

/* One row would not repay widening the weights, so they are split as they are read. */
OC_SHARED void oc_multiply_bfloat16_row(const oc_product *product, int64_t columns) {
    enum { PANELS = OC_ROW_PANELS, VECTORS = PANELS * OC_PANEL_VECTORS };
    const int64_t panel_count = oc_padded(columns) / OC_PANEL;
    for (int64_t first = 0; first < panel_count; first += PANELS) {
        const float *panels[PANELS], *row = product->rows[0] + product->offset;
        /* Past the last panel, that one is read again. */
        OC_UNROLL for (int panel = 0; panel < PANELS; panel++)
            panels[panel] = product->panels + oc_min(first + panel, panel_count - 1) * product->panel_stride;
        oc_vector sums[VECTORS] = {{0}};
        for (int64_t run = 0, line = 0; run <= product->more_runs; run++, row += product->depth + product->gap) {
            for (int64_t word = 0; word < product->depth; word++, line += OC_PANEL) {
                const oc_vector x = (oc_vector)oc_splat_word(row + word);
                OC_UNROLL for (int vector = 0; vector < VECTORS; vector++) {
                    const float *lanes = panels[vector / OC_PANEL_VECTORS] + vector % OC_PANEL_VECTORS * OC_LANES;
                    const oc_vector weights = oc_load(lanes + line, OC_LANES);
                    sums[vector] = oc_fma(oc_high_halves(x), oc_high_halves(weights), sums[vector]);
                    sums[vector] = oc_fma(oc_low_halves(x), oc_low_halves(weights), sums[vector]);
                }
            }
        }
        OC_UNROLL for (int vector = 0; vector < VECTORS; vector++) {
            float *sum = product->sums + first * OC_PANEL + vector * OC_LANES;
            if (first + vector / OC_PANEL_VECTORS < panel_count)
                oc_store(sum, product->accumulate ? sums[vector] + oc_load(sum, OC_LANES) : sums[vector], OC_LANES);
        }
    }
}

OC_INLINE void oc_widen_panels(const oc_product *product, int64_t words, int64_t columns, float *restrict to) {
    for (int64_t panel = 0; panel < oc_padded(columns) / OC_PANEL; panel++) {
        const float *from = product->panels + panel * product->panel_stride;
        for (int64_t word = 0; word < words; word++, from += OC_PANEL, to += 2 * OC_PANEL) {
            OC_UNROLL for (int lane = 0; lane < OC_PANEL; lane += OC_LANES) {
                oc_store(to + lane, oc_high_halves(oc_load(from + lane, OC_LANES)), OC_LANES);
                oc_store(to + OC_PANEL + lane, oc_low_halves(oc_load(from + lane, OC_LANES)), OC_LANES);
            }
        }
    }
}

/* Joins the row's runs. It may write up to two vectors past their end. */
OC_INLINE void oc_widen_row(const oc_product *product, const float *from, float *to) {
    const int64_t depth = product->depth;
    for (int64_t run = 0; run <= product->more_runs; run++, from += depth + product->gap, to += 2 * depth) {
        for (int64_t word = 0; word < depth; word += OC_LANES) {
            const oc_vector words = oc_load(from + word, oc_min(OC_LANES, depth - word));
            const oc_vector high = oc_high_halves(words), low = oc_low_halves(words);
            oc_store(to + 2 * word, OC_ZIP_LOW(high, low), OC_LANES);
            oc_store(to + 2 * word + OC_LANES, OC_ZIP_HIGH(high, low), OC_LANES);
        }
    }
}

OC_SHARED void oc_multiply_widened(const oc_product *product, int64_t rows, int64_t columns, const oc_handover *then,
                                   float *scratch) {
    if (rows == 1) {
        oc_multiply_bfloat16_row(product, columns);
        if (then) then->finish(then->frame, &then->tile);
        return;
    }
    const int64_t words = product->depth * (product->more_runs + 1);
    float *const widened_rows = scratch + 2 * words * oc_padded(columns);
    oc_widen_panels(product, words, columns, scratch);
    const float *pointers[OC_WIDENED_ROWS];
    oc_product part = {.rows = pointers, .depth = 2 * words, .panels = scratch, .panel_stride = 2 * words * OC_PANEL,
                       .sums = product->sums, .sums_stride = product->sums_stride, .accumulate = product->accumulate};
    oc_handover handover = then ? *then : (oc_handover){0};
    for (int64_t first = 0; first < rows; first += OC_WIDENED_ROWS, handover.tile.row += OC_WIDENED_ROWS) {
        const int64_t count = oc_min(OC_WIDENED_ROWS, rows - first);
        for (int64_t row = 0; row < count; row++) {
            pointers[row] = widened_rows + row * 2 * words;
            oc_widen_row(product, product->rows[first + row] + product->offset, widened_rows + row * 2 * words);
        }
        oc_pad_rows(pointers, count);
        oc_multiply(&part, count, columns, then ? &handover : NULL);
        if (!then || part.accumulate) part.sums += OC_WIDENED_ROWS * part.sums_stride;
    }
}

/* As oc_multiply. For a depth of `words`, `scratch` has 2 * words * (padded columns + OC_WIDENED_ROWS) floats, and two
 * panels more. */
OC_INLINE void oc_multiply_bfloat16(const oc_frame *frame, const oc_product *product, int64_t rows, int64_t columns,
                                    const oc_handover *then, float *scratch) {
#define OC_TRY(isa)                                                                                                    \
    if ((frame->features & oc_##isa.features) == oc_##isa.features) {                                                  \
        oc_multiply_with(oc_##isa##_tiles, product, rows, columns, then);                                              \
        return;                                                                                                        \
    }
    OC_BFLOAT16_ISAS(OC_TRY)
#undef OC_TRY
    (void)frame;
    oc_multiply_widened(product, rows, columns, then, scratch);
}

#endif
