/* A row of floats as bytes from 0 to 255, with the scale and the zero that this row alone needs.
 *
 * The result is a panel that holds the scale and the zero, and then a panel of 32-bit words for every 64 floats. Word n
 * of a panel has floats n, n + 16, n + 32 and n + 48, so no byte changes its lane. */
#ifndef OC_QUANTIZE_H
#define OC_QUANTIZE_H

#include "row_statistics.h"

typedef struct {
    int64_t batches, rows, columns, length;
    oc_row_at *row;
    oc_finish *finish;
} oc_quantize_job;

OC_INLINE void oc_quantize_row(const float *from, int64_t length, float *to, const bool whole) {
    /* The range holds 0, so the zeros that fill the last panel change nothing. */
    oc_vector least = {0}, most = {0}, poison = {0};
    for (int64_t at = 0; at < length; at += 4 * OC_LANES) {
        oc_vector x[4];
        OC_UNROLL for (int each = 0; each < 4; each++) x[each] = oc_load_within(from, at + each * OC_LANES, length, whole);
        least = oc_smaller(oc_smaller(oc_smaller(x[0], x[1]), oc_smaller(x[2], x[3])), least);
        most = oc_larger(oc_larger(oc_larger(x[0], x[1]), oc_larger(x[2], x[3])), most);
        poison += oc_fma(x[0], oc_splat(0), oc_fma(x[1], oc_splat(0), oc_fma(x[2], oc_splat(0), x[3] * 0)));
    }
    const float low = oc_minimum_lanes(least), scale = oc_maximum_lanes(most) / 255 - low / 255;
    const float inverse = scale > 0x1p-126f ? 1 / scale : 0, zero = (0x1.8p23f - low * inverse) - 0x1.8p23f;
    /* An infinity or a NaN makes the whole row of results NaN. */
    to[0] = scale + oc_add_lanes(poison), to[1] = zero == zero ? zero : 0;
    for (int64_t at = 0; at < length; at += 4 * OC_PANEL) {
        to += OC_PANEL;
        OC_UNROLL for (int lane = 0; lane < OC_PANEL; lane += OC_LANES) {
            oc_bits words = {0};
            OC_UNROLL for (int byte = 3; byte >= 0; byte--) {
                const oc_vector x = oc_load_within(from, at + byte * OC_PANEL + lane, length, whole);
                const oc_vector level = oc_clamp(oc_fma(x, oc_splat(inverse), oc_splat(zero)), 0, 255);
                words = words << 8 | ((oc_bits)(level + 0x1.8p23f) & 0xFF);
            }
            oc_store(to + lane, (oc_vector)words, OC_LANES);
        }
    }
}

OC_FUNCTION void oc_quantize_rows(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_quantize_job *job = argument;
    const int64_t step = oc_rows_per_task(job->length);
    for (int64_t row = task * step; row < oc_min(job->rows, (task + 1) * step); row++) {
        if (job->length % (4 * OC_PANEL)) oc_quantize_row(job->row(frame, 0, row), job->length, scratch, false);
        else oc_quantize_row(job->row(frame, 0, row), job->length, scratch, true);
        job->finish(frame, &(oc_tile){scratch, 0, 0, row, 1, 0, job->columns});
    }
}

OC_SHARED void oc_quantize(oc_frame *frame, oc_quantize_job *job) {
    frame->run(frame, oc_quantize_rows, job, oc_ceil_divide(job->rows, oc_rows_per_task(job->length)),
               job->rows * job->length > 2 * OC_WORTH_SHARING);
}

#endif
