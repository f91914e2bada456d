/* Passes over one row, in a buffer padded to whole vectors. */
#ifndef OC_ROW_STATISTICS_H
#define OC_ROW_STATISTICS_H

#include "tile.h"
#include "vector_math.h"

enum {
    OC_SUM_RUN = 1024,     /* Sums restart after this many elements, which keeps a long row's rounding near a short one's. */
    OC_BLOCK_OF_ROWS = 16, /* The most that are worked on together, */
    OC_ROW_FLOATS = 2048,  /* as long as they take no more than this. */
};

OC_INLINE void oc_fill_tail(float *row, int64_t count, float value) {
    float *last = row + count / OC_LANES * OC_LANES;
    if (count % OC_LANES)
        oc_store(last, oc_select(oc_first_lanes(count % OC_LANES), oc_load(last, OC_LANES), oc_splat(value)), OC_LANES);
}

/* Vector `at` of a row that ends at `length`, with zeros past the end. */
OC_INLINE oc_vector oc_load_within(const float *row, int64_t at, int64_t length, const bool whole) {
    return whole ? oc_load(row + at, OC_LANES) : at < length ? oc_load(row + at, oc_min(OC_LANES, length - at)) : oc_splat(0);
}

OC_INLINE void oc_copy_row(float *to, const float *from, int64_t count) {
    int64_t at = 0;
    for (; at + OC_LANES <= count; at += OC_LANES) oc_store(to + at, oc_load(from + at, OC_LANES), OC_LANES);
    if (at < count) oc_store(to + at, oc_load(from + at, count - at), OC_LANES);
}

OC_INLINE void oc_scale_row(float *row, int64_t count, float shift, float scale) {
    for (int64_t at = 0; at < count; at += OC_LANES) oc_store(row + at, (oc_load(row + at, OC_LANES) - shift) * scale, OC_LANES);
}

/* The largest value that is not NaN. The tail is left at -infinity, which exp turns into 0. */
OC_INLINE float oc_row_maximum(float *row, int64_t count) {
    oc_fill_tail(row, count, -INFINITY);
    oc_vector even = oc_splat(-INFINITY), odd = even;
    int64_t at = 0;
    for (; at + OC_LANES < count; at += 2 * OC_LANES) {
        even = oc_larger(oc_load(row + at, OC_LANES), even);
        odd = oc_larger(oc_load(row + at + OC_LANES, OC_LANES), odd);
    }
    if (at < count) even = oc_larger(oc_load(row + at, OC_LANES), even);
    return oc_largest_lane(oc_larger(even, odd));
}

/* The sum of exp(x - largest). With `keep`, each term replaces its x. */
OC_INLINE float oc_row_exp(float *row, int64_t count, float largest, bool keep) {
    oc_vector total = oc_splat(0);
    for (int64_t start = 0; start < count; start += OC_SUM_RUN) {
        oc_vector sum = oc_splat(0);
        const int64_t end = oc_min(count, start + OC_SUM_RUN);
        int64_t at = start;
        /* Each term is one long chain of operations, so several are interleaved to keep the units busy. */
        for (; at + 3 * OC_LANES < end; at += 4 * OC_LANES) {
            oc_vector terms[4];
            OC_UNROLL for (int each = 0; each < 4; each++) terms[each] = oc_load(row + at + each * OC_LANES, OC_LANES) - largest;
            oc_exp_negative(terms, 4);
            OC_UNROLL for (int each = 0; each < 4; each++)
                if (keep) oc_store(row + at + each * OC_LANES, terms[each], OC_LANES);
            sum += (terms[0] + terms[1]) + (terms[2] + terms[3]);
        }
        for (; at < end; at += OC_LANES) {
            oc_vector term = oc_load(row + at, OC_LANES) - largest;
            oc_exp_negative(&term, 1);
            if (keep) oc_store(row + at, term, OC_LANES);
            sum += term;
        }
        total += sum;
    }
    return oc_add_lanes(total);
}

/* The mean of x - centre, or of its square. */
OC_INLINE float oc_row_mean(float *row, int64_t count, float centre, bool squared) {
    oc_fill_tail(row, count, centre);
    oc_vector total = oc_splat(0);
    for (int64_t start = 0; start < count; start += OC_SUM_RUN) {
        oc_vector sums[2] = {{0}, {0}};
        const int64_t end = oc_min(count, start + OC_SUM_RUN);
        for (int64_t at = start; at < end; at += 2 * OC_LANES) {
            OC_UNROLL
            for (int each = 0; each < 2; each++) {
                if (at + each * OC_LANES >= end) break;
                const oc_vector x = oc_load(row + at + each * OC_LANES, OC_LANES) - centre;
                sums[each] = squared ? oc_fma(x, x, sums[each]) : sums[each] + x;
            }
        }
        total += sums[0] + sums[1];
    }
    return oc_add_lanes(total) / (float)count;
}

/* A block of rows in scratch. Each pass over a short row waits for the one before it, so every row of a block has one
 * pass before any has the next. */
#define OC_ROWS_OF(tile) for (int64_t at = 0; at < (tile)->rows; at++)
OC_INLINE float *oc_row_of(const oc_tile *tile, int64_t at) { return (float *)tile->values + at * tile->stride; }

OC_INLINE int64_t oc_rows_per_block(int64_t columns) { return oc_min(OC_BLOCK_OF_ROWS, oc_max(1, OC_ROW_FLOATS / oc_padded(columns))); }

/* Defines oc_NAME, which copies each block of rows to scratch, lets `change` work on it there, and finishes it. */
#define OC_ROW_DRIVER(name, change)                                                                                    \
    OC_FUNCTION void oc_##name##_rows(oc_frame *frame, const void *argument, int64_t task, float *scratch) {           \
        const oc_##name##_job *job = argument;                                                                         \
        const int64_t step = oc_rows_per_task(job->columns), end = oc_min(job->rows, (task + 1) * step);               \
        const int64_t most = oc_rows_per_block(job->columns);                                                          \
        for (int64_t row = task * step; row < end; row += most) {                                                      \
            const oc_tile tile = {scratch, oc_padded(job->columns), 0, row, oc_min(most, end - row), 0, job->columns}; \
            OC_ROWS_OF(&tile) oc_copy_row(oc_row_of(&tile, at), job->row(frame, 0, row + at), job->columns);           \
            change(job, &tile);                                                                                        \
            job->finish(frame, &tile);                                                                                 \
        }                                                                                                              \
    }                                                                                                                  \
    OC_SHARED void oc_##name(oc_frame *frame, oc_##name##_job *job) {                                                  \
        if (job->columns <= 0) return;                                                                                 \
        frame->run(frame, oc_##name##_rows, job, oc_ceil_divide(job->rows, oc_rows_per_task(job->columns)),            \
                   job->rows * job->columns > 2 * OC_WORTH_SHARING);                                                   \
    }

#endif
