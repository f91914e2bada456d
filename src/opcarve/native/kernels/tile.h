/* The contract between a driver's C and the code that is generated for one call of it.
 *
 * The generated code fills in the driver's job: the sizes, functions that give the operands' addresses, and `finish`,
 * which is the fused epilogue. A driver computes its result in scratch, a tile at a time, and hands each tile to
 * `finish`, which stores it. The result has the axes (batches, rows, columns), with which every job begins. */
#ifndef OC_TILE_H
#define OC_TILE_H

#include "simd.h"

enum {
    OC_PANEL = 16, /* The columns of a packed panel. That many floats are one cache line. */
    OC_LINE_BYTES = 64,
    OC_WORTH_SHARING = 8192, /* This many vector operations take longer than handing them to another thread. */
    OC_TASK_ELEMENTS = 4096, /* A kernel that works row by row gives each task about this many elements. */
};

/* A tile is a block of results. Its first column is a multiple of OC_PANEL, and its rows are padded to whole vectors.
 */
typedef struct {
    void *values;
    int64_t stride; /* The elements from one row of `values` to the next. */
    int64_t batch;
    int64_t row, rows;
    int64_t column, columns;
} oc_tile;

/* One axis of a sliding window. */
typedef struct {
    int64_t input, output; /* The lengths of the image and of the result. */
    int64_t taps, stride;
    int64_t before; /* The padding before the image. */
    int64_t dilation;
} oc_window_axis;

typedef void oc_finish(oc_frame *frame, const oc_tile *tile);
typedef const void *oc_matrix_at(oc_frame *frame, int64_t batch);
typedef const void *oc_row_at(oc_frame *frame, int64_t batch, int64_t row);

/* Rounds a count up to whole panels. */
OC_INLINE int64_t oc_padded(int64_t count) { return oc_ceil_divide(count, OC_PANEL) * OC_PANEL; }

/* Broadcasts a word, which is four bytes, to every lane. No arithmetic touches it, since it need not be a float. */
OC_INLINE oc_mask oc_splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (oc_mask){0} + word;
}

/* Prefetches the line that lies `floats` past `from`, which may be past the end of its array. */
OC_INLINE void oc_prefetch(const float *from, int64_t floats) {
    __builtin_prefetch((const void *)((uintptr_t)from + (uintptr_t)floats * sizeof(float)), 0, 2);
}

OC_INLINE int64_t oc_rows_per_task(int64_t columns) { return oc_max(1, OC_TASK_ELEMENTS / oc_max(columns, 1)); }

#endif
