/* How a template's driver and the code generated for one use of it talk to each other. */
#ifndef OC_TILE_H
#define OC_TILE_H

#include "simd.h"

enum {
    OC_PANEL = 16,           /* Floats in a cache line, and in a row of a packed panel. */
    OC_LINE_BYTES = 64,
    OC_WORTH_SHARING = 8192, /* Vector operations that take longer than handing them to another thread. */
};

/* A block of results. Its first column is a multiple of OC_PANEL, and its rows are padded to whole vectors. */
typedef struct {
    void *values;
    int64_t stride, batch, row, rows, column, columns;
} oc_tile;

/* A sliding window along one axis. */
typedef struct {
    int64_t input, output, taps, stride, before, dilation;
} oc_sweep;

typedef void oc_finish(oc_frame *frame, const oc_tile *tile);
typedef const void *oc_matrix_at(oc_frame *frame, int64_t batch);
typedef const void *oc_row_at(oc_frame *frame, int64_t batch, int64_t row);

OC_INLINE int64_t oc_padded(int64_t count) { return oc_ceil_divide(count, OC_PANEL) * OC_PANEL; }

/* The four bytes at `from` in every lane. No arithmetic touches them, since they need not be a float. */
OC_INLINE oc_mask oc_splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (oc_mask){0} + word;
}

/* The line `floats` past `from`, which may lie past the end of its array. */
OC_INLINE void oc_prefetch(const float *from, int64_t floats) { __builtin_prefetch((const void *)((uintptr_t)from + (uintptr_t)floats * sizeof(float)), 0, 2); }

/* How many rows of `columns` make a task. */
OC_INLINE int64_t oc_rows_per_task(int64_t columns) { return oc_max(1, 4096 / oc_max(columns, 1)); }

#endif
