/* How the float32 multiply loops read weights that are stored in fewer bits.
 *
 * A format's header defines one function, and then says OC_LOADER(NAME):
 *
 *     oc_vector oc_NAME_weights(const void *panel, int64_t step, int lane);
 *
 * It gives OC_LANES of a panel's sixteen columns, from `lane` on, at one step of the depth. */
#ifndef OC_LOADER_H
#define OC_LOADER_H

#include "multiply.h"

/* Some steps of the depth, of neighbouring panels. */
typedef struct {
    const char *first;
    int64_t panel_bytes, panels, start, steps;
} oc_stored_block;

typedef struct {
    /* For many rows: the block as float32 panels, which all of them then read. */
    void (*widen)(const oc_stored_block *block, float *to);
    /* One row would not repay that, so it is multiplied as the weights are read. Its sums round as the others do. */
    void (*multiply_row)(const oc_stored_block *block, const float *row, float *sums, bool accumulate);
} oc_loader;

typedef oc_vector oc_read_weights(const void *panel, int64_t step, int lane);

OC_INLINE void oc_widen_with(oc_read_weights *read, const oc_stored_block *block, float *restrict to) {
    const oc_stored_block own = *block;
    for (int64_t panel = 0; panel < own.panels; panel++)
        for (int64_t step = own.start; step < own.start + own.steps; step++, to += OC_PANEL) {
            OC_UNROLL for (int lane = 0; lane < OC_PANEL; lane += OC_LANES)
                oc_store(to + lane, read(own.first + panel * own.panel_bytes, step, lane), OC_LANES);
        }
}

OC_INLINE void oc_multiply_row_with(oc_read_weights *read, const oc_stored_block *block, const float *row, float *out,
                                    bool accumulate) {
    const oc_stored_block own = *block;
    for (int64_t first = 0; first < own.panels; first += OC_ROW_PANELS) {
        const char *panels[OC_ROW_PANELS];
        oc_vector sums[OC_ROW_PANELS * OC_PANEL_VECTORS] = {{0}};
        /* Past the last panel, that one is read again. */
        OC_UNROLL for (int each = 0; each < OC_ROW_PANELS; each++)
            panels[each] = own.first + oc_min(first + each, own.panels - 1) * own.panel_bytes;
        for (int64_t step = 0; step < own.steps; step++) {
            const oc_vector x = oc_splat(row[step]);
            OC_UNROLL for (int each = 0; each < OC_ROW_PANELS * OC_PANEL_VECTORS; each++)
                sums[each] = oc_fma(x, read(panels[each / OC_PANEL_VECTORS], own.start + step, each * OC_LANES % OC_PANEL), sums[each]);
        }
        OC_UNROLL for (int each = 0; each < OC_ROW_PANELS * OC_PANEL_VECTORS; each++) {
            float *at = out + first * OC_PANEL + each * OC_LANES;
            oc_store(at, accumulate ? sums[each] + oc_load(at, OC_LANES) : sums[each], OC_LANES);
        }
    }
}

#define OC_LOADER(name)                                                                                                \
    OC_FUNCTION void oc_##name##_widen(const oc_stored_block *block, float *to) {                                      \
        oc_widen_with(oc_##name##_weights, block, to);                                                                 \
    }                                                                                                                  \
    OC_FUNCTION void oc_##name##_multiply_row(const oc_stored_block *block, const float *row, float *sums, bool accumulate) { \
        oc_multiply_row_with(oc_##name##_weights, block, row, sums, accumulate);                                       \
    }                                                                                                                  \
    OC_FUNCTION const oc_loader oc_##name##_loader = {oc_##name##_widen, oc_##name##_multiply_row};

#endif
