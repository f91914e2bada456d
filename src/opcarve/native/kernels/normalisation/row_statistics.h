/* Passes over one row of floats, which the normalisations, attention and the quantisers share.
 *
 * Unless a function says otherwise, the row lies in scratch and is padded to whole vectors. */
#ifndef OC_ROW_STATISTICS_H
#define OC_ROW_STATISTICS_H

#include "tile.h"
#include "vector_math.h"

enum {
    OC_SUM_RUN = 1024, /* Sums restart after this many elements, so that a long row rounds as a short one does. */
    OC_MAX_ROWS_TOGETHER = 16, /* The most rows in a tile. */
    OC_ROW_TILE_FLOATS = 2048, /* The most floats in a tile of several rows. */
};

/* Sets the lanes of the last vector that lie past `count`. */
OC_INLINE void oc_fill_padding(float *row, int64_t count, float value) {
    float *last = row + count / OC_LANES * OC_LANES;
    if (count % OC_LANES)
        oc_store(last, oc_select(oc_first_lanes(count % OC_LANES), oc_load(last, OC_LANES), oc_splat(value)), OC_LANES);
}

/* Loads the vector at `offset` of an unpadded row, with zeros past its `length`. `is_whole` promises that the vector
 * lies inside the row. */
OC_INLINE oc_vector oc_load_within(const float *row, int64_t offset, int64_t length, const bool is_whole) {
    if (is_whole) return oc_load(row + offset, OC_LANES);
    return offset < length ? oc_load(row + offset, oc_min(OC_LANES, length - offset)) : oc_splat(0);
}

/* Copies an unpadded row into scratch. */
OC_INLINE void oc_copy_row(float *to, const float *from, int64_t count) {
    int64_t offset = 0;
    for (; offset + OC_LANES <= count; offset += OC_LANES)
        oc_store(to + offset, oc_load(from + offset, OC_LANES), OC_LANES);
    if (offset < count) oc_store(to + offset, oc_load(from + offset, count - offset), OC_LANES);
}

/* Replaces each x by (x - shift) * scale. */
OC_INLINE void oc_scale_row(float *row, int64_t count, float shift, float scale) {
    for (int64_t offset = 0; offset < count; offset += OC_LANES)
        oc_store(row + offset, (oc_load(row + offset, OC_LANES) - shift) * scale, OC_LANES);
}

/* Returns the largest value that is not NaN. The padding is left at -infinity, which exp turns into 0. */
OC_INLINE float oc_row_maximum(float *row, int64_t count) {
    oc_fill_padding(row, count, -INFINITY);
    oc_vector even = oc_splat(-INFINITY);
    oc_vector odd = even;
    int64_t offset = 0;
    for (; offset + OC_LANES < count; offset += 2 * OC_LANES) {
        even = oc_larger(oc_load(row + offset, OC_LANES), even);
        odd = oc_larger(oc_load(row + offset + OC_LANES, OC_LANES), odd);
    }
    if (offset < count) even = oc_larger(oc_load(row + offset, OC_LANES), even);
    return oc_largest_lane(oc_larger(even, odd));
}

/* Returns the sum of exp(x - maximum). With `in_place`, each term replaces its x. Masked elements at the end of the
 * row change no bit of the sum. */
OC_INLINE float oc_row_exp(float *row, int64_t count, float maximum, bool in_place) {
    oc_vector total = oc_splat(0);
    for (int64_t start = 0; start < count; start += OC_SUM_RUN) {
        oc_vector sum = oc_splat(0);
        const int64_t end = oc_min(count, start + OC_SUM_RUN);
        int64_t offset = start;
        /* Each term is one long chain of operations, so four are interleaved to keep the units busy. */
        for (; offset + 3 * OC_LANES < end; offset += 4 * OC_LANES) {
            oc_vector terms[4];
            OC_UNROLLED_FOR (int vector = 0; vector < 4; vector++)
                terms[vector] = oc_load(row + offset + vector * OC_LANES, OC_LANES) - maximum;
            oc_exp_negative(terms, 4);
            OC_UNROLLED_FOR (int vector = 0; vector < 4; vector++)
                if (in_place) oc_store(row + offset + vector * OC_LANES, terms[vector], OC_LANES);
            sum += (terms[0] + terms[1]) + (terms[2] + terms[3]);
        }
        oc_vector tail = oc_splat(0); /* Up to three terms add up as they would with zeros after them. */
        for (; offset < end; offset += OC_LANES) {
            oc_vector term = oc_load(row + offset, OC_LANES) - maximum;
            oc_exp_negative(&term, 1);
            if (in_place) oc_store(row + offset, term, OC_LANES);
            tail += term;
        }
        total += sum + tail;
    }
    return oc_add_lanes(total);
}

/* Returns the mean of x - centre, or of its square. */
OC_INLINE float oc_row_mean(float *row, int64_t count, float centre, bool squared) {
    oc_fill_padding(row, count, centre);
    oc_vector total = oc_splat(0);
    for (int64_t start = 0; start < count; start += OC_SUM_RUN) {
        oc_vector sums[2] = {{0}, {0}};
        const int64_t end = oc_min(count, start + OC_SUM_RUN);
        for (int64_t offset = start; offset < end; offset += 2 * OC_LANES) {
            OC_UNROLLED_FOR (int vector = 0; vector < 2; vector++) {
                if (offset + vector * OC_LANES >= end) break;
                const oc_vector x = oc_load(row + offset + vector * OC_LANES, OC_LANES) - centre;
                sums[vector] = squared ? oc_fma(x, x, sums[vector]) : sums[vector] + x;
            }
        }
        total += sums[0] + sums[1];
    }
    return oc_add_lanes(total) / (float)count;
}

OC_INLINE float *oc_tile_row(const oc_tile *tile, int64_t row) { return (float *)tile->values + row * tile->stride; }

OC_INLINE int64_t oc_rows_per_tile(int64_t columns) {
    return oc_min(OC_MAX_ROWS_TOGETHER, oc_max(1, OC_ROW_TILE_FLOATS / oc_padded(columns)));
}

/* Defines the driver oc_NAME, which copies a tile of rows to scratch, calls `normalise` on it, and finishes it.
 *
 * A tile has several rows because each pass over a short row waits for the pass before it. So `normalise` should give
 * every row one pass before it gives any the next. */
#define OC_DEFINE_ROW_DRIVER(name, normalise)                                                                          \
    OC_FUNCTION void oc_##name##_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {           \
        const oc_##name##_job *job = argument;                                                                         \
        const int64_t rows_per_task = oc_rows_per_task(job->columns);                                                  \
        const int64_t end = oc_min(job->rows, (task + 1) * rows_per_task);                                             \
        const int64_t height = oc_rows_per_tile(job->columns);                                                         \
        for (int64_t first = task * rows_per_task; first < end; first += height) {                                     \
            const oc_tile tile = {scratch,     oc_padded(job->columns), 0, first, oc_min(height, end - first), 0,      \
                                  job->columns};                                                                       \
            for (int64_t row = 0; row < tile.rows; row++)                                                              \
                oc_copy_row(oc_tile_row(&tile, row), job->row(frame, 0, first + row), job->columns);                   \
            normalise(job, &tile);                                                                                     \
            job->finish(frame, &tile);                                                                                 \
        }                                                                                                              \
    }                                                                                                                  \
    OC_SHARED void oc_##name(oc_frame *frame, oc_##name##_job *job) {                                                  \
        if (job->columns <= 0) return;                                                                                 \
        frame->run(frame, oc_##name##_task, job, oc_ceil_divide(job->rows, oc_rows_per_task(job->columns)),            \
                   job->rows * job->columns > 2 * OC_WORTH_SHARING);                                                   \
    }

#endif
