/* The multiply loops: rows of A, anywhere in memory, by panels of B, summed in registers. */
#ifndef OC_MULTIPLY_H
#define OC_MULTIPLY_H

#include "tile.h"

/* AVX-512: 6 rows x 4 vectors use 24 of 32 registers, leaving four for weights and one for the broadcast.
 * AVX2:    6 rows x 2 vectors use 12 of 16.   NEON: 6 rows x 4 vectors.   SSE and WASM: 2 rows x 4 vectors. */
#define OC_PANEL_VECTORS (OC_PANEL / OC_LANES)
#define OC_TILE_PANELS (OC_LANES == 16 ? 4 : 1)
#define OC_TILE_ROWS (OC_LANES == 4 && OC_REGISTERS == 16 ? 2 : 6)
/* One row alone has registers to spare, and needs more sums in flight to hide the latency. */
#define OC_ROW_PANELS (OC_LANES == 4 ? 2 : 4)

typedef struct {
    const float *const *rows; /* Padded to a multiple of OC_TILE_ROWS, as `sums` is. */
    int64_t offset, depth;
    const float *panels;
    int64_t panel_stride;
    float *sums;
    int64_t sums_stride;
    bool accumulate;
    uintptr_t ahead, ahead_step; /* Memory to prefetch, a little at each step. */
} oc_product;

OC_INLINE void oc_tile_product(const oc_product *product, const int rows, const int panels) {
    const int vectors = panels * OC_PANEL_VECTORS;
    const int64_t depth = product->depth, panel_stride = product->panel_stride, stride = product->sums_stride;
    const uintptr_t ahead_step = product->ahead_step;
    uintptr_t ahead = product->ahead;
    const float *a[OC_TILE_ROWS], *b = product->panels;
    float *out = product->sums;
    oc_vector sums[OC_TILE_ROWS][OC_ROW_PANELS * OC_PANEL_VECTORS];
    OC_UNROLL
    for (int row = 0; row < rows; row++) {
        a[row] = product->rows[row] + product->offset;
        OC_UNROLL
        for (int each = 0; each < vectors; each++) sums[row][each] = oc_splat(0);
    }
    for (int64_t k = 0; k < depth; k++, b += OC_PANEL, ahead += ahead_step) {
        oc_vector weights[OC_ROW_PANELS * OC_PANEL_VECTORS];
        if (rows > 2) __builtin_prefetch((const void *)ahead, 0, 2);
        OC_UNROLL
        for (int each = 0; each < vectors; each++)
            weights[each] = oc_load(b + each / OC_PANEL_VECTORS * panel_stride + each % OC_PANEL_VECTORS * OC_LANES, OC_LANES);
        OC_UNROLL
        for (int row = 0; row < rows; row++) {
            const oc_vector x = oc_splat(a[row][k]);
            OC_UNROLL
            for (int each = 0; each < vectors; each++) sums[row][each] = oc_fma(x, weights[each], sums[row][each]);
        }
    }
    /* Adding to the earlier sums last keeps each chain of roundings as short as one pass. */
    if (product->accumulate) {
        OC_UNROLL
        for (int row = 0; row < rows; row++) {
            OC_UNROLL
            for (int each = 0; each < vectors; each++) sums[row][each] += oc_load(out + row * stride + each * OC_LANES, OC_LANES);
        }
    }
    OC_UNROLL
    for (int row = 0; row < rows; row++) {
        OC_UNROLL
        for (int each = 0; each < vectors; each++) oc_store(out + row * stride + each * OC_LANES, sums[row][each], OC_LANES);
    }
}

#define OC_TILE(rows, panels)                                                                                          \
    OC_SHARED void oc_tile_##rows##x##panels(const oc_product *product) {                                              \
        oc_tile_product(product, rows < OC_TILE_ROWS ? rows : OC_TILE_ROWS, panels < OC_ROW_PANELS ? panels : OC_ROW_PANELS); \
    }
OC_TILE(1, 1) OC_TILE(2, 1) OC_TILE(4, 1) OC_TILE(6, 1)
OC_TILE(1, 2) OC_TILE(2, 2) OC_TILE(4, 2) OC_TILE(6, 2)
OC_TILE(1, 4) OC_TILE(2, 4) OC_TILE(4, 4) OC_TILE(6, 4)

OC_INLINE void oc_any_tile(const oc_product *product, int64_t rows, int64_t panels) {
#define OC_BY_PANELS(rows, most)                                                                                       \
    (most >= 4 && panels == 4 ? oc_tile_##rows##x4 : most >= 2 && panels == 2 ? oc_tile_##rows##x2 : oc_tile_##rows##x1)(product)
    if (OC_TILE_ROWS > 4 && rows > 4) OC_BY_PANELS(6, OC_TILE_PANELS);
    else if (OC_TILE_ROWS > 2 && rows > 2) OC_BY_PANELS(4, OC_TILE_PANELS);
    else if (rows > 1) OC_BY_PANELS(2, OC_TILE_PANELS);
    else OC_BY_PANELS(1, OC_ROW_PANELS);
#undef OC_BY_PANELS
}

/* The whole of `rows` by `columns`. `whole.ahead`, unless 0, is where the next call's panels begin. */
OC_SHARED void oc_multiply(const oc_product *whole, int64_t rows, int64_t columns) {
    const int64_t panels = oc_ceil_divide(columns, OC_PANEL), tiles = oc_ceil_divide(rows, OC_TILE_ROWS);
    const int64_t widest = rows == 1 ? OC_ROW_PANELS : OC_TILE_PANELS;
    oc_product tile = *whole;
    for (int64_t panel = 0, width; panel < panels; panel += width) {
        width = oc_min(widest, panels - panel >= 4 ? 4 : panels - panel >= 2 ? 2 : 1);
        tile.panels = whole->panels + panel * whole->panel_stride;
        /* The tiles share out the prefetching, so that it never asks for more than memory can give. */
        const int64_t parts = tiles >= 4 * width ? 4 : tiles >= 2 * width ? 2 : 1, step = 64 / parts;
        for (int64_t each = 0, part = 0, target = 0; each < tiles; each++) {
            const bool fetches = whole->ahead && part < parts;
            tile.ahead = fetches ? whole->ahead + (uintptr_t)((panel + target) * whole->panel_stride * 4 + part * step * whole->depth)
                                 : (uintptr_t)tile.panels;
            tile.ahead_step = fetches ? (uintptr_t)step : 0;
            if (++target == width) target = 0, part++;
            tile.rows = whole->rows + each * OC_TILE_ROWS;
            tile.sums = whole->sums + each * OC_TILE_ROWS * whole->sums_stride + panel * OC_PANEL;
            oc_any_tile(&tile, rows - each * OC_TILE_ROWS, width);
        }
    }
}

OC_INLINE void oc_pad_rows(const float **rows, int64_t count) {
    for (; count % OC_TILE_ROWS; count++) rows[count] = rows[count - 1];
}

#endif
