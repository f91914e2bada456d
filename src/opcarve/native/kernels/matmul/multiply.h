/* The multiply loops: rows of A, anywhere in memory, by panels of B, summed in registers. */
#ifndef OC_MULTIPLY_H
#define OC_MULTIPLY_H

#include "tile_shapes.h"

typedef struct {
    const float *const *rows; /* One more than are used may be read, and a row of `sums` written for it. */
    int64_t offset, depth;
    const float *panels;
    int64_t panel_stride;
    float *sums;
    int64_t sums_stride;
    bool accumulate;
    uintptr_t ahead, ahead_step; /* Panels to prefetch, and by how many bytes to advance every OC_STEPS steps. */
    int64_t more_runs, gap;      /* A row may go on in further runs of `depth` floats, each after a gap. */
} oc_product;

/* sum + x * weights. Left to itself, GCC reorders an unrolled tile and fills it with moves between registers. */
OC_INLINE oc_vector oc_add_product(oc_vector sum, oc_vector x, oc_vector weights) {
#ifdef __FMA__
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
#else
    return oc_fma(x, weights, sum);
#endif
}

typedef oc_vector oc_multiply_add(oc_vector sum, oc_vector x, oc_vector weights);
typedef oc_vector oc_sums[OC_TILE_ROWS][OC_ROW_PANELS * OC_PANEL_VECTORS];

OC_INLINE void oc_step_sums(oc_multiply_add *multiply_add, oc_sums sums, const float *const *a, const float *const *b,
                            int64_t k, const int rows, const int vectors) {
    oc_vector weights[OC_ROW_PANELS * OC_PANEL_VECTORS];
    OC_UNROLL for (int each = 0; each < vectors; each++)
        weights[each] = oc_load(b[each / OC_PANEL_VECTORS] + k * OC_PANEL + each % OC_PANEL_VECTORS * OC_LANES, OC_LANES);
    OC_UNROLL for (int row = 0; row < rows; row++) {
        const oc_vector x = (oc_vector)oc_splat_word(a[row] + k);
        OC_UNROLL for (int each = 0; each < vectors; each++)
            sums[row][each] = multiply_add(sums[row][each], x, weights[each]);
    }
}

OC_INLINE void oc_tile_product(oc_multiply_add *multiply_add, const oc_product *product, const int rows, const int vectors) {
    const int panels = (vectors + OC_PANEL_VECTORS - 1) / OC_PANEL_VECTORS;
    const int64_t panel_stride = product->panel_stride, stride = product->sums_stride;
    const float *a[OC_TILE_ROWS], *b[OC_ROW_PANELS];
    OC_UNROLL for (int panel = 0; panel < panels; panel++) b[panel] = product->panels + panel * panel_stride;
    oc_sums sums;
    OC_UNROLL for (int row = 0; row < rows; row++) {
        a[row] = product->rows[row] + product->offset;
        OC_UNROLL for (int each = 0; each < vectors; each++) sums[row][each] = oc_splat(0);
    }
    intptr_t ahead = (intptr_t)(product->ahead - (uintptr_t)b[0]);
    for (int64_t runs = product->more_runs;; runs--) {
        int64_t left = product->depth;
        if (rows >= oc_min(4, OC_TILE_ROWS)) {
            /* Small steps would ask for one line again and again. */
            const uintptr_t step = product->ahead_step, turn = OC_STEPS * OC_LINE_BYTES;
            uintptr_t skip = 0; /* The bits of a panel's address that must be clear for a turn to prefetch. */
            if (step <= OC_LINE_BYTES / 2) skip = turn;
            if (step <= OC_LINE_BYTES / 4) skip = 3 * turn;
            if (step == 0) skip = UINTPTR_MAX;
            const intptr_t lag = (intptr_t)step - OC_STEPS * OC_LINE_BYTES;
            for (const float *last = b[0] + (left & -OC_STEPS) * OC_PANEL; b[0] != last; ahead += lag) {
                if (((uintptr_t)b[0] & skip) == 0) {
                    OC_UNROLL for (int panel = 0; panel < panels; panel++)
                        __builtin_prefetch((const void *)((uintptr_t)b[panel] + (uintptr_t)ahead), 0, 2);
                }
                OC_UNROLL for (int k = 0; k < OC_STEPS; k++) oc_step_sums(multiply_add, sums, a, b, k, rows, vectors);
                OC_UNROLL for (int row = 0; row < rows; row++) OC_ADVANCE(a[row], OC_STEPS);
                OC_UNROLL for (int panel = 0; panel < panels; panel++) OC_ADVANCE(b[panel], OC_STEPS * OC_PANEL);
            }
            left &= OC_STEPS - 1;
        }
        for (int64_t k = 0; k < left; k++) oc_step_sums(multiply_add, sums, a, b, k, rows, vectors);
        if (__builtin_expect(runs == 0, 1)) break;
        OC_UNROLL for (int row = 0; row < rows; row++) a[row] += left + product->gap;
        OC_UNROLL for (int panel = 0; panel < panels; panel++) b[panel] += left * OC_PANEL;
    }
    /* Adding to the earlier sums last keeps each chain of roundings as short as one pass. */
    float *out = product->sums;
    if (product->accumulate) {
        OC_UNROLL for (int row = 0; row < rows; row++) {
            OC_UNROLL for (int each = 0; each < vectors; each++)
                sums[row][each] += oc_load(out + row * stride + each * OC_LANES, OC_LANES);
        }
    }
    OC_UNROLL for (int row = 0; row < rows; row++) {
        OC_UNROLL for (int each = 0; each < vectors; each++)
            oc_store(out + row * stride + each * OC_LANES, sums[row][each], OC_LANES);
    }
}

/* The register tiles of one instruction set. Number `panels - 1` of each row is that many panels wide. */
typedef void oc_tile_function(const oc_product *product);
typedef oc_tile_function *const oc_tiles[OC_TILE_ROWS + 1][4];

#define OC_TILE(isa, multiply_add, rows, panels)                                                                       \
    OC_FUNCTION void oc_##isa##_tile_##rows##x##panels(const oc_product *product) {                                    \
        oc_tile_product(multiply_add, product, rows < OC_TILE_ROWS ? rows : OC_TILE_ROWS,                              \
                        (panels < OC_ROW_PANELS ? panels : OC_ROW_PANELS) * OC_PANEL_VECTORS);                         \
    }
#define OC_TILE_ROW(isa, multiply_add, rows)                                                                           \
    OC_TILE(isa, multiply_add, rows, 1)                                                                                \
    OC_TILE(isa, multiply_add, rows, 2)                                                                                \
    OC_TILE(isa, multiply_add, rows, 3)                                                                                \
    OC_TILE(isa, multiply_add, rows, 4)
#define OC_TILES_UP_TO(widest, isa, rows)                                                                              \
    {oc_##isa##_tile_##rows##x1, widest >= 2 ? oc_##isa##_tile_##rows##x2 : NULL,                                      \
     widest >= 4 ? oc_##isa##_tile_##rows##x3 : NULL, widest >= 4 ? oc_##isa##_tile_##rows##x4 : NULL}
/* Three rows are multiplied as four. */
#if OC_TILE_ROWS == 6
#define OC_TALLER_TILES(isa)                                                                                           \
    OC_TILES_UP_TO(OC_TILE_PANELS, isa, 4), OC_TILES_UP_TO(OC_TILE_PANELS, isa, 4),                                    \
        OC_TILES_UP_TO(OC_TILE_PANELS, isa, 5), OC_TILES_UP_TO(OC_TILE_PANELS, isa, 6)
#else
#define OC_TALLER_TILES(isa)
#endif
/* In place of a tile of no rows stands one of full height, for a last panel that is at most half full. */
#define OC_TILES(isa, multiply_add)                                                                                    \
    OC_TILE_ROW(isa, multiply_add, 1)                                                                                  \
    OC_TILE_ROW(isa, multiply_add, 2)                                                                                  \
    OC_TILE_ROW(isa, multiply_add, 4)                                                                                  \
    OC_TILE_ROW(isa, multiply_add, 5)                                                                                  \
    OC_TILE_ROW(isa, multiply_add, 6)                                                                                  \
    OC_FUNCTION void oc_##isa##_half_tile(const oc_product *product) {                                                 \
        oc_tile_product(multiply_add, product, OC_TILE_ROWS, (OC_PANEL_VECTORS + 1) / 2);                              \
    }                                                                                                                  \
    OC_FUNCTION oc_tiles oc_##isa##_tiles = {{OC_LANES < OC_PANEL ? oc_##isa##_half_tile : NULL},                      \
                                             OC_TILES_UP_TO(OC_ROW_PANELS, isa, 1),                                    \
                                             OC_TILES_UP_TO(OC_TILE_PANELS, isa, 2),                                   \
                                             OC_TALLER_TILES(isa)};
OC_TILES(float32, oc_add_product)

/* Up to OC_TILE_ROWS rows by all of `columns`. */
OC_INLINE void oc_multiply_strip(oc_tiles tiles, oc_product *tile, int64_t rows, int64_t columns) {
    const float *const first_panel = tile->panels;
    float *const first_sum = tile->sums;
    const uintptr_t first_ahead = tile->ahead;
    const int64_t widest = rows == 1 ? OC_ROW_PANELS : OC_TILE_PANELS;
    const bool half_last = OC_LANES < OC_PANEL && rows == OC_TILE_ROWS && ((columns - 1) & OC_PANEL / 2) == 0;
    for (int64_t left = (int64_t)((uint64_t)(columns + OC_PANEL - 1) / OC_PANEL), width; left > 0; left -= width) {
        /* Two tiles of middle width beat a wide and a narrow one. */
        width = widest == 4 && (left == 5 || left == 6 || left == 9) ? 3 : oc_min(widest, left);
        tiles[half_last && left == 1 ? 0 : rows][width - 1](tile);
        tile->panels += width * tile->panel_stride;
        tile->ahead += (uintptr_t)(width * tile->panel_stride) * sizeof(float);
        tile->sums += width * OC_PANEL;
    }
    tile->panels = first_panel, tile->sums = first_sum, tile->ahead = first_ahead;
}

/* The rows of the next strip. The last few give up a row each, so that none is left with too few to be fast. */
OC_INLINE int64_t oc_strip_rows(int64_t left) {
    const int64_t strips = (left + OC_TILE_ROWS - 1) / OC_TILE_ROWS;
    if (OC_TILE_ROWS < 6 || strips == 1) return oc_min(left, OC_TILE_ROWS);
    if (left > 5 * strips) return 6;
    return left > 4 * strips ? 5 : 4;
}

/* What to do with each strip's sums as soon as they are complete. */
typedef struct {
    oc_frame *frame;
    oc_finish *finish;
    oc_tile tile;
} oc_handover;

/* The whole of `rows` by `columns`. `whole.ahead`, unless 0, is where the next call's panels begin. */
OC_SHARED void oc_multiply_with(oc_tiles tiles, const oc_product *whole, int64_t rows, int64_t columns,
                                const oc_handover *then) {
    oc_product strip = *whole;
    /* The strips share out the prefetching, so that it never asks for more than memory can give. */
    const uint32_t strips = (uint32_t)(rows + OC_TILE_ROWS - 1) / OC_TILE_ROWS;
    strip.ahead_step = whole->ahead ? (OC_STEPS * OC_LINE_BYTES + strips - 1) / strips : 0;
    strip.ahead = whole->ahead ? whole->ahead : (uintptr_t)whole->panels;
    for (int64_t row = 0, count; row < rows; row += count) {
        count = oc_strip_rows(rows - row);
        oc_multiply_strip(tiles, &strip, count, columns);
        if (then) {
            oc_tile tile = then->tile;
            tile.values = strip.sums, tile.row += row, tile.rows = count;
            then->finish(then->frame, &tile);
        }
        strip.rows += count;
        strip.ahead += strip.ahead_step * (uintptr_t)(strip.depth / OC_STEPS * (strip.more_runs + 1));
        if (!then || strip.accumulate) strip.sums += count * strip.sums_stride;
    }
}

OC_INLINE void oc_multiply(const oc_product *whole, int64_t rows, int64_t columns, const oc_handover *then) {
    oc_multiply_with(oc_float32_tiles, whole, rows, columns, then);
}

/* Repeats the last row, for a tile that is taller than its strip. */
OC_INLINE void oc_pad_rows(const float **rows, int64_t count) {
    if (count % OC_TILE_ROWS) rows[count] = rows[count - 1];
}

#endif
