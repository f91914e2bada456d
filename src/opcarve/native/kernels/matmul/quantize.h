/* Quantises each row of floats to uint8 at run time, with a scale and a zero point of its own, for matmul_int8.h.
 *
 * A quantised row is a line of 16 words that holds the scale and the zero point, and then a line for every 64 floats.
 * Word n of a line has floats n, n + 16, n + 32 and n + 48, so no byte changes its lane. */
#ifndef OC_QUANTIZE_H
#define OC_QUANTIZE_H

#include "row_statistics.h"

enum { OC_ROW_SCALE, OC_ROW_ZERO_POINT }; /* These are floats in the first line. */

typedef struct {
    int64_t batches, rows, columns; /* The columns are the words of a quantised row. */
    int64_t length;                 /* The floats in a row. */
    oc_row_at *row;
    oc_finish *finish;
} oc_quantize_job;

/* `whole_lines` says that the length is a multiple of 64, so that no load needs a mask. */
OC_INLINE void oc_quantize_row(const float *from, int64_t length, float *to, const bool whole_lines) {
    /* The range always holds 0, so the zeros that fill the last line change nothing. */
    oc_vector minima = {0};
    oc_vector maxima = {0};
    oc_vector poison = {0}; /* The sum of x * 0, which an infinity or a NaN makes NaN. */
    for (int64_t offset = 0; offset < length; offset += 4 * OC_LANES) {
        oc_vector x[4];
        OC_UNROLLED_FOR (int vector = 0; vector < 4; vector++)
            x[vector] = oc_load_within(from, offset + vector * OC_LANES, length, whole_lines);
        minima = oc_smaller(oc_smaller(oc_smaller(x[0], x[1]), oc_smaller(x[2], x[3])), minima);
        maxima = oc_larger(oc_larger(oc_larger(x[0], x[1]), oc_larger(x[2], x[3])), maxima);
        poison += oc_fma(x[0], oc_splat(0), oc_fma(x[1], oc_splat(0), oc_fma(x[2], oc_splat(0), x[3] * 0)));
    }
    const float low = oc_minimum_lanes(minima);
    const float scale = oc_maximum_lanes(maxima) / 255 - low / 255;
    const float inverse = scale > 0x1p-126f ? 1 / scale : 0;
    const float zero_point = (OC_ROUNDING_SHIFT - low * inverse) - OC_ROUNDING_SHIFT;
    to[OC_ROW_SCALE] = scale + oc_add_lanes(poison); /* A NaN here makes the whole row of results NaN. */
    to[OC_ROW_ZERO_POINT] = zero_point == zero_point ? zero_point : 0;

    for (int64_t offset = 0; offset < length; offset += 4 * OC_PANEL) {
        to += OC_PANEL;
        OC_UNROLLED_FOR (int lane = 0; lane < OC_PANEL; lane += OC_LANES) {
            oc_bits words = {0};
            OC_UNROLLED_FOR (int byte = 3; byte >= 0; byte--) {
                const oc_vector x = oc_load_within(from, offset + byte * OC_PANEL + lane, length, whole_lines);
                const oc_vector code = oc_clamp(oc_fma(x, oc_splat(inverse), oc_splat(zero_point)), 0, 255);
                words = words << 8 | ((oc_bits)(code + OC_ROUNDING_SHIFT) & 0xFF);
            }
            oc_store(to + lane, (oc_vector)words, OC_LANES);
        }
    }
}

OC_FUNCTION void oc_quantize_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_quantize_job *job = argument;
    const int64_t rows_per_task = oc_rows_per_task(job->length);
    for (int64_t row = task * rows_per_task; row < oc_min(job->rows, (task + 1) * rows_per_task); row++) {
        if (job->length % (4 * OC_PANEL)) oc_quantize_row(job->row(frame, 0, row), job->length, scratch, false);
        else oc_quantize_row(job->row(frame, 0, row), job->length, scratch, true);
        job->finish(frame, &(oc_tile){.values = scratch, .row = row, .rows = 1, .columns = job->columns});
    }
}

OC_SHARED void oc_quantize(oc_frame *frame, oc_quantize_job *job) {
    frame->run(frame, oc_quantize_task, job, oc_ceil_divide(job->rows, oc_rows_per_task(job->length)),
               job->rows * job->length > 2 * OC_WORTH_SHARING);
}

#endif
