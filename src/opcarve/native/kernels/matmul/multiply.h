/* The float32 microkernel, and the loops that cover a product with it.
 *
 * The left operand is rows that may lie anywhere in memory, and the right one is packed in panels of OC_PANEL columns.
 * The microkernel sums one tile in registers; tile_shapes.h has its shapes. A strip is the tiles that share their rows,
 * side by side. */
#ifndef OC_MULTIPLY_H
#define OC_MULTIPLY_H

#include "tile_shapes.h"

/* The operands of a product, and the memory for its sums. */
typedef struct {
    const float *const *rows; /* One row past the last may be read, and a row of `sums` written for it. */
    int64_t offset;           /* It is added to the address of every row. */
    int64_t depth;
    const float *panels;
    int64_t panel_stride;
    float *sums;
    int64_t sums_stride;
    bool accumulate;         /* Whether to add to the sums, instead of replacing them. */
    uintptr_t prefetch;      /* The address of panels that will be needed later. */
    uintptr_t prefetch_step; /* The bytes of them to prefetch in each iteration of the inner loop. */
    int64_t extra_runs, gap; /* A row may go on in further runs of `depth` floats, each after a gap. */
} oc_product;

/* Returns sum + x * weights. Left to itself, GCC reorders an unrolled tile and fills it with moves between registers.
 */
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

/* Adds the products at step `k` of the depth to a tile's sums. */
OC_INLINE void oc_add_step(oc_multiply_add *multiply_add, oc_sums sums, const float *const *left,
                           const float *const *right, int64_t k, const int rows, const int vectors) {
    oc_vector weights[OC_ROW_PANELS * OC_PANEL_VECTORS];
    OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
        weights[vector] =
            oc_load(right[vector / OC_PANEL_VECTORS] + k * OC_PANEL + vector % OC_PANEL_VECTORS * OC_LANES, OC_LANES);
    OC_UNROLLED_FOR (int row = 0; row < rows; row++) {
        const oc_vector x = (oc_vector)oc_splat_word(left[row] + k);
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
            sums[row][vector] = multiply_add(sums[row][vector], x, weights[vector]);
    }
}

/* This is the microkernel. It computes one tile of `rows` by `vectors`, which are constants wherever it is inlined. */
OC_INLINE void oc_microkernel(oc_multiply_add *multiply_add, const oc_product *product, const int rows,
                              const int vectors) {
    const int panels = (vectors + OC_PANEL_VECTORS - 1) / OC_PANEL_VECTORS;
    const int64_t panel_stride = product->panel_stride;
    const int64_t stride = product->sums_stride;
    const float *left[OC_TILE_ROWS], *right[OC_ROW_PANELS];
    OC_UNROLLED_FOR (int panel = 0; panel < panels; panel++) right[panel] = product->panels + panel * panel_stride;
    oc_sums sums;
    OC_UNROLLED_FOR (int row = 0; row < rows; row++) {
        left[row] = product->rows[row] + product->offset;
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) sums[row][vector] = oc_splat(0);
    }

    intptr_t prefetch_distance = (intptr_t)(product->prefetch - (uintptr_t)right[0]);
    for (int64_t runs = product->extra_runs;; runs--) {
        int64_t remaining = product->depth;
        if (rows >= oc_min(4, OC_TILE_ROWS)) {
            /* A small step would prefetch one line again and again, so then only some iterations prefetch. */
            const uintptr_t step = product->prefetch_step;
            const uintptr_t iteration_bytes = OC_DEPTH_UNROLL * OC_LINE_BYTES;
            uintptr_t skip = 0; /* The bits of a panel's address that must be clear for an iteration to prefetch. */
            if (step <= OC_LINE_BYTES / 2) skip = iteration_bytes;
            if (step <= OC_LINE_BYTES / 4) skip = 3 * iteration_bytes;
            if (step == 0) skip = UINTPTR_MAX;
            const intptr_t drift = (intptr_t)step - OC_DEPTH_UNROLL * OC_LINE_BYTES;
            for (const float *end = right[0] + (remaining & -OC_DEPTH_UNROLL) * OC_PANEL; right[0] != end;
                 prefetch_distance += drift) {
                if (((uintptr_t)right[0] & skip) == 0) {
                    OC_UNROLLED_FOR (int panel = 0; panel < panels; panel++)
                        __builtin_prefetch((const void *)((uintptr_t)right[panel] + (uintptr_t)prefetch_distance), 0,
                                           2);
                }
                OC_UNROLLED_FOR (int k = 0; k < OC_DEPTH_UNROLL; k++)
                    oc_add_step(multiply_add, sums, left, right, k, rows, vectors);
                OC_UNROLLED_FOR (int row = 0; row < rows; row++) OC_ADVANCE(left[row], OC_DEPTH_UNROLL);
                OC_UNROLLED_FOR (int panel = 0; panel < panels; panel++)
                    OC_ADVANCE(right[panel], OC_DEPTH_UNROLL * OC_PANEL);
            }
            remaining &= OC_DEPTH_UNROLL - 1;
        }
        for (int64_t k = 0; k < remaining; k++) oc_add_step(multiply_add, sums, left, right, k, rows, vectors);
        if (__builtin_expect(runs == 0, 1)) break;
        OC_UNROLLED_FOR (int row = 0; row < rows; row++) left[row] += remaining + product->gap;
        OC_UNROLLED_FOR (int panel = 0; panel < panels; panel++) right[panel] += remaining * OC_PANEL;
    }

    /* Adding to the earlier sums last keeps each chain of roundings as short as one pass. */
    float *out = product->sums;
    if (product->accumulate) {
        OC_UNROLLED_FOR (int row = 0; row < rows; row++) {
            OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
                sums[row][vector] += oc_load(out + row * stride + vector * OC_LANES, OC_LANES);
        }
    }
    OC_UNROLLED_FOR (int row = 0; row < rows; row++) {
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
            oc_store(out + row * stride + vector * OC_LANES, sums[row][vector], OC_LANES);
    }
}

/* A table of the microkernels of one instruction set, indexed by [rows][panels - 1]. Index 0 holds the microkernel
 * of full height and half a panel, for a last panel that is at most half full. */
typedef void oc_tile_function(const oc_product *product);
typedef oc_tile_function *const oc_tile_table[OC_TILE_ROWS + 1][4];
enum { OC_HALF_TILE = 0 };

#define OC_DEFINE_TILE(isa, multiply_add, rows, panels)                                                                \
    OC_FUNCTION void oc_##isa##_tile_##rows##x##panels(const oc_product *product) {                                    \
        oc_microkernel(multiply_add, product, rows < OC_TILE_ROWS ? rows : OC_TILE_ROWS,                               \
                       (panels < OC_ROW_PANELS ? panels : OC_ROW_PANELS) * OC_PANEL_VECTORS);                          \
    }
#define OC_DEFINE_TILE_WIDTHS(isa, multiply_add, rows)                                                                 \
    OC_DEFINE_TILE(isa, multiply_add, rows, 1)                                                                         \
    OC_DEFINE_TILE(isa, multiply_add, rows, 2)                                                                         \
    OC_DEFINE_TILE(isa, multiply_add, rows, 3)                                                                         \
    OC_DEFINE_TILE(isa, multiply_add, rows, 4)
#define OC_TILES_UP_TO(max_panels, isa, rows)                                                                          \
    {oc_##isa##_tile_##rows##x1, max_panels >= 2 ? oc_##isa##_tile_##rows##x2 : NULL,                                  \
     max_panels >= 4 ? oc_##isa##_tile_##rows##x3 : NULL, max_panels >= 4 ? oc_##isa##_tile_##rows##x4 : NULL}
/* Three rows are multiplied as four. */
#if OC_TILE_ROWS == 6
#define OC_TALLER_TILES(isa)                                                                                           \
    OC_TILES_UP_TO(OC_TILE_PANELS, isa, 4), OC_TILES_UP_TO(OC_TILE_PANELS, isa, 4),                                    \
        OC_TILES_UP_TO(OC_TILE_PANELS, isa, 5), OC_TILES_UP_TO(OC_TILE_PANELS, isa, 6)
#else
#define OC_TALLER_TILES(isa)
#endif

/* Defines the microkernel in every shape for one multiply-add instruction, and their table, oc_ISA_tiles. */
#define OC_DEFINE_TILES(isa, multiply_add)                                                                             \
    OC_DEFINE_TILE_WIDTHS(isa, multiply_add, 1)                                                                        \
    OC_DEFINE_TILE_WIDTHS(isa, multiply_add, 2)                                                                        \
    OC_DEFINE_TILE_WIDTHS(isa, multiply_add, 4)                                                                        \
    OC_DEFINE_TILE_WIDTHS(isa, multiply_add, 5)                                                                        \
    OC_DEFINE_TILE_WIDTHS(isa, multiply_add, 6)                                                                        \
    OC_FUNCTION void oc_##isa##_half_tile(const oc_product *product) {                                                 \
        oc_microkernel(multiply_add, product, OC_TILE_ROWS, (OC_PANEL_VECTORS + 1) / 2);                               \
    }                                                                                                                  \
    OC_FUNCTION oc_tile_table oc_##isa##_tiles = {{OC_LANES < OC_PANEL ? oc_##isa##_half_tile : NULL},                 \
                                                  OC_TILES_UP_TO(OC_ROW_PANELS, isa, 1),                               \
                                                  OC_TILES_UP_TO(OC_TILE_PANELS, isa, 2),                              \
                                                  OC_TALLER_TILES(isa)};
OC_DEFINE_TILES(float32, oc_add_product)

/* Multiplies up to OC_TILE_ROWS rows by all of `columns`, a tile at a time. `strip` is left as it was given. */
OC_INLINE void oc_multiply_strip(oc_tile_table tiles, oc_product *strip, int64_t rows, int64_t columns) {
    const float *const first_panel = strip->panels;
    float *const first_sum = strip->sums;
    const uintptr_t first_prefetch = strip->prefetch;
    const int64_t max_width = rows == 1 ? OC_ROW_PANELS : OC_TILE_PANELS;
    const bool last_panel_at_most_half_full = ((columns - 1) & OC_PANEL / 2) == 0;
    const bool ends_in_half = OC_LANES < OC_PANEL && rows == OC_TILE_ROWS && last_panel_at_most_half_full;
    int64_t remaining = (int64_t)((uint64_t)(columns + OC_PANEL - 1) / OC_PANEL);
    for (int64_t width; remaining > 0; remaining -= width) {
        /* Split 5 panels as 3 + 2, 6 as 3 + 3 and 9 as 3 + 3 + 3, which beats a wide tile and a narrow one. */
        width =
            max_width == 4 && (remaining == 5 || remaining == 6 || remaining == 9) ? 3 : oc_min(max_width, remaining);
        tiles[ends_in_half && remaining == 1 ? OC_HALF_TILE : rows][width - 1](strip);
        strip->panels += width * strip->panel_stride;
        strip->prefetch += (uintptr_t)(width * strip->panel_stride) * sizeof(float);
        strip->sums += width * OC_PANEL;
    }
    strip->panels = first_panel;
    strip->sums = first_sum;
    strip->prefetch = first_prefetch;
}

/* Returns the height of the next strip. The last few give up a row each, so that none is too short to be fast. */
OC_INLINE int64_t oc_strip_rows(int64_t remaining) {
    const int64_t strips = (remaining + OC_TILE_ROWS - 1) / OC_TILE_ROWS;
    if (OC_TILE_ROWS < 6 || strips == 1) return oc_min(remaining, OC_TILE_ROWS);
    if (remaining > 5 * strips) return 6;
    return remaining > 4 * strips ? 5 : 4;
}

/* An epilogue to run on each strip's sums as soon as they are complete. `tile` places the whole product. */
typedef struct {
    oc_frame *frame;
    oc_finish *finish;
    oc_tile tile;
} oc_epilogue;

/* Multiplies all of `rows` by `columns`, a strip at a time. `product->prefetch`, unless it is 0, is where the next
 * call's panels begin. `epilogue` may be null. */
OC_SHARED void oc_multiply_with(oc_tile_table tiles, const oc_product *product, int64_t rows, int64_t columns,
                                const oc_epilogue *epilogue) {
    oc_product strip = *product;
    /* The strips share out the prefetching, so that it never asks for more than memory can give. */
    const uint32_t strips = (uint32_t)(rows + OC_TILE_ROWS - 1) / OC_TILE_ROWS;
    strip.prefetch_step = product->prefetch ? (OC_DEPTH_UNROLL * OC_LINE_BYTES + strips - 1) / strips : 0;
    strip.prefetch = product->prefetch ? product->prefetch : (uintptr_t)product->panels;
    for (int64_t row = 0, count; row < rows; row += count) {
        count = oc_strip_rows(rows - row);
        oc_multiply_strip(tiles, &strip, count, columns);
        if (epilogue) {
            oc_tile tile = epilogue->tile;
            tile.values = strip.sums;
            tile.row += row;
            tile.rows = count;
            epilogue->finish(epilogue->frame, &tile);
        }
        strip.rows += count;
        strip.prefetch += strip.prefetch_step * (uintptr_t)(strip.depth / OC_DEPTH_UNROLL * (strip.extra_runs + 1));
        /* A strip that is finished in one pass leaves its memory, which is in cache, to the next. */
        if (!epilogue || strip.accumulate) strip.sums += count * strip.sums_stride;
    }
}

OC_INLINE void oc_multiply(const oc_product *product, int64_t rows, int64_t columns, const oc_epilogue *epilogue) {
    oc_multiply_with(oc_float32_tiles, product, rows, columns, epilogue);
}

/* Repeats the last row, for a tile that is taller than its strip. */
OC_INLINE void oc_pad_rows(const float **rows, int64_t count) {
    if (count % OC_TILE_ROWS) rows[count] = rows[count - 1];
}

#endif
