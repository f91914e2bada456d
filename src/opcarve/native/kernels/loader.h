/* Loaders, through which the float32 multiply loops read weights that are stored in fewer bits.
 *
 * A format's header defines one function, and then says OC_LOADER(NAME):
 *
 *     oc_vector oc_NAME_weights(const void *panel, int64_t step, int lane);
 *
 * It returns OC_LANES of a panel's sixteen columns, from `lane` on, at one step of the depth. */
#ifndef OC_LOADER_H
#define OC_LOADER_H

#include "multiply.h"

/* A block of stored weights: `steps` steps of the depth from `start` on, in each of some neighbouring panels. */
typedef struct {
    const char *first_panel;
    int64_t panel_bytes, panels;
    int64_t start, steps;
} oc_stored_block;

typedef struct {
    /* Widens a block to float32 panels, which many rows then read. */
    void (*widen)(const oc_stored_block *block, float *to);
    /* Multiplies one row, which would not repay widening, as the weights are read. Its sums round as the others do. */
    void (*multiply_row)(const oc_stored_block *block, const float *row, float *sums, bool accumulate);
} oc_loader;

typedef oc_vector oc_read_weights(const void *panel, int64_t step, int lane);

OC_INLINE void oc_widen_with(oc_read_weights *read, const oc_stored_block *stored, float *restrict to) {
    const oc_stored_block block = *stored;
    for (int64_t panel = 0; panel < block.panels; panel++)
        for (int64_t step = block.start; step < block.start + block.steps; step++, to += OC_PANEL) {
            OC_UNROLLED_FOR (int lane = 0; lane < OC_PANEL; lane += OC_LANES)
                oc_store(to + lane, read(block.first_panel + panel * block.panel_bytes, step, lane), OC_LANES);
        }
}

OC_INLINE void oc_multiply_row_with(oc_read_weights *read, const oc_stored_block *stored, const float *row, float *out,
                                    bool accumulate) {
    enum { VECTORS = OC_ROW_PANELS * OC_PANEL_VECTORS };
    const oc_stored_block block = *stored;
    for (int64_t first = 0; first < block.panels; first += OC_ROW_PANELS) {
        const char *panels[OC_ROW_PANELS];
        oc_vector sums[VECTORS] = {{0}};
        /* Past the last panel, that one is read again. */
        OC_UNROLLED_FOR (int panel = 0; panel < OC_ROW_PANELS; panel++)
            panels[panel] = block.first_panel + oc_min(first + panel, block.panels - 1) * block.panel_bytes;
        for (int64_t step = 0; step < block.steps; step++) {
            const oc_vector x = oc_splat(row[step]);
            OC_UNROLLED_FOR (int vector = 0; vector < VECTORS; vector++) {
                const int lane = vector * OC_LANES % OC_PANEL;
                sums[vector] =
                    oc_fma(x, read(panels[vector / OC_PANEL_VECTORS], block.start + step, lane), sums[vector]);
            }
        }
        OC_UNROLLED_FOR (int vector = 0; vector < VECTORS; vector++) {
            float *sum = out + first * OC_PANEL + vector * OC_LANES;
            oc_store(sum, accumulate ? sums[vector] + oc_load(sum, OC_LANES) : sums[vector], OC_LANES);
        }
    }
}

/* Defines oc_NAME_loader from oc_NAME_weights. */
#define OC_LOADER(name)                                                                                                \
    OC_FUNCTION void oc_##name##_widen(const oc_stored_block *block, float *to) {                                      \
        oc_widen_with(oc_##name##_weights, block, to);                                                                 \
    }                                                                                                                  \
    OC_FUNCTION void oc_##name##_multiply_row(const oc_stored_block *block, const float *row, float *sums,             \
                                              bool accumulate) {                                                       \
        oc_multiply_row_with(oc_##name##_weights, block, row, sums, accumulate);                                       \
    }                                                                                                                  \
    OC_FUNCTION const oc_loader oc_##name##_loader = {oc_##name##_widen, oc_##name##_multiply_row};

#endif
