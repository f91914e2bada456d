/* The microkernel of cached attention, which multiplies rows by a page of keys or values where it lies.
 *
 * Every sum is one chain of multiply-adds, in the order of the depth. So it is the same in a tile of any height, and
 * the same if the chain is cut into several calls. */
#ifndef OC_CACHED_TILES_H
#define OC_CACHED_TILES_H

#include "attention_job.h"
#include "tile_shapes.h"

enum { OC_CACHED_VECTORS = 4 }; /* The width of a tile. */

typedef struct {
    const float *const *rows;
    int64_t offset; /* It is added to the address of every row. */
    int64_t depth;
    const char *right;
    int64_t step_bytes;         /* The distance in `right` from one step of the depth to the next. */
    intptr_t prefetch_distance; /* The distance from `right` to what will be read next. */
    float *sums;                /* The products are added to these. */
    int64_t sums_stride;
} oc_cached_product;

/* Computes `height` rows by `vectors` of the tile's vectors, from `first_vector` on. */
OC_INLINE void oc_cached_microkernel(const oc_cached_product *product, int first_vector, const int height,
                                     const int vectors, const bool is_float16) {
    const int vector_bytes = OC_LANES * (is_float16 ? 2 : 4);
    const int64_t step_bytes = product->step_bytes;
    const intptr_t prefetch_distance = product->prefetch_distance;
    const char *right = product->right + first_vector * vector_bytes;
    float *const first_sum = product->sums + first_vector * OC_LANES;
    const float *left[OC_TILE_ROWS];
    oc_vector sums[OC_TILE_ROWS][OC_CACHED_VECTORS];
    OC_UNROLLED_FOR (int row = 0; row < height; row++) {
        left[row] = product->rows[row] + product->offset;
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
            sums[row][vector] = oc_load(first_sum + row * product->sums_stride + vector * OC_LANES, OC_LANES);
    }
    for (int64_t step = 0; step < product->depth; step++, right += step_bytes) {
        OC_UNROLLED_FOR (int line = 0; line < vectors * vector_bytes; line += OC_LINE_BYTES)
            __builtin_prefetch((const void *)((uintptr_t)right + (uintptr_t)(prefetch_distance + line)));
        oc_vector columns[OC_CACHED_VECTORS];
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
            columns[vector] = oc_load_kv(right, vector * OC_LANES, OC_LANES, is_float16);
        OC_UNROLLED_FOR (int row = 0; row < height; row++) {
            const oc_vector x = oc_splat(left[row][step]);
            OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
                sums[row][vector] = oc_fma(x, columns[vector], sums[row][vector]);
        }
    }
    OC_UNROLLED_FOR (int row = 0; row < height; row++) {
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
            oc_store(first_sum + row * product->sums_stride + vector * OC_LANES, sums[row][vector], OC_LANES);
    }
}

/* With 16 registers, a tile of more than two rows is computed in two halves. */
OC_INLINE void oc_cached_tile(const oc_cached_product *product, const int height, const bool is_float16) {
    if (height > OC_TILE_ROWS) return;
    const int vectors = OC_REGISTERS == 32 || height <= 2 ? OC_CACHED_VECTORS : OC_CACHED_VECTORS / 2;
    for (int first_vector = 0; first_vector < OC_CACHED_VECTORS; first_vector += vectors)
        oc_cached_microkernel(product, first_vector, height, vectors, is_float16);
}

/* Returns the height of the next tile, when `remaining` rows are left. There is no tile of five. */
OC_INLINE int64_t oc_cached_tile_height(int64_t remaining) {
    if (OC_TILE_ROWS == 6 && (remaining == 5 || remaining == 7 || remaining == 8)) return (remaining + 1) / 2;
    return oc_min(remaining, OC_TILE_ROWS);
}

typedef void oc_cached_tiles(const oc_cached_product *product, int64_t height);

#define OC_DEFINE_CACHED_TILES(name, is_float16)                                                                       \
    OC_FUNCTION void oc_##name##_tiles(const oc_cached_product *product, int64_t height) {                             \
        if (height == 1) oc_cached_tile(product, 1, is_float16);                                                       \
        else if (height == 2) oc_cached_tile(product, 2, is_float16);                                                  \
        else if (height == 3) oc_cached_tile(product, 3, is_float16);                                                  \
        else if (height == 4) oc_cached_tile(product, 4, is_float16);                                                  \
        else oc_cached_tile(product, 6, is_float16);                                                                   \
    }
OC_DEFINE_CACHED_TILES(cached_float32, false)
OC_DEFINE_CACHED_TILES(cached_float16, true)

#endif
