/* A row of floats as bytes from 0 to 255, with the scale and the zero that this row alone needs.
 *
 * The result is a panel that holds the scale and the zero, and then one or two planes of 32-bit words. With VNNI a word
 * is four bytes. Without it, the first plane has bytes 0 and 2 as 16-bit numbers, and the second has bytes 1 and 3. */
#ifndef OC_QUANTIZE_H
#define OC_QUANTIZE_H

#include "row_statistics.h"

#if OC_LANES == 16 && !defined(OC_WITHOUT_VNNI)
#define OC_USES_VNNI(frame) ((frame)->has_vnni)
#else
#define OC_USES_VNNI(frame) false
#endif

typedef struct {
    int64_t batches, rows, columns, length;
    oc_row_at *row;
    oc_finish *finish;
} oc_quantize_job;

OC_INLINE void oc_quantize_row(const float *from, int64_t length, float *to, int64_t plane, bool vnni) {
    /* The range holds 0, so the zeros that fill the last vector change nothing. */
    oc_vector least = {0}, most = {0}, poison = {0};
    for (int64_t at = 0; at < length; at += OC_LANES) {
        const oc_vector x = oc_load(from + at, oc_min(OC_LANES, length - at));
        least = oc_smaller(x, least), most = oc_larger(x, most);
        poison = (oc_vector)((oc_mask)poison | (oc_mask)(x - x));
    }
    const float low = oc_minimum_lanes(least), scale = oc_maximum_lanes(most) / 255 - low / 255;
    const float inverse = scale > 0x1p-126f ? 1 / scale : 0, zero = (0x1.8p23f - low * inverse) - 0x1.8p23f;
    /* An infinity or a NaN makes the whole row of results NaN. */
    to[0] = scale + oc_add_lanes(poison), to[1] = zero;
    char *bytes = (char *)(to + OC_PANEL);
    for (int64_t at = 0; at < length; at += OC_LANES) {
        const oc_vector level = oc_fma(oc_load(from + at, oc_min(OC_LANES, length - at)), oc_splat(inverse), oc_splat(zero));
        const oc_bytes narrow = __builtin_convertvector((oc_mask)(oc_clamp(level, 0, 255) + 0x1.8p23f), oc_bytes);
        memcpy(bytes + at, &narrow, sizeof narrow);
    }
    for (int64_t at = 0; !vnni && at < plane; at += OC_LANES) {
        const oc_bits words = (oc_bits)oc_load(to + OC_PANEL + at, OC_LANES);
        oc_store(to + OC_PANEL + at, (oc_vector)(words & 0x00FF00FF), OC_LANES);
        oc_store(to + OC_PANEL + plane + at, (oc_vector)(words >> 8 & 0x00FF00FF), OC_LANES);
    }
}

OC_FUNCTION void oc_quantize_rows(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_quantize_job *job = argument;
    const int64_t step = oc_rows_per_task(job->length);
    for (int64_t row = task * step; row < oc_min(job->rows, (task + 1) * step); row++) {
        oc_quantize_row(job->row(frame, 0, row), job->length, scratch, (job->columns - OC_PANEL) / 2, OC_USES_VNNI(frame));
        const int64_t used = OC_USES_VNNI(frame) ? (job->columns + OC_PANEL) / 2 : job->columns;
        job->finish(frame, &(oc_tile){scratch, 0, 0, row, 1, 0, used});
    }
}

OC_SHARED void oc_quantize(oc_frame *frame, oc_quantize_job *job) {
    frame->run(frame, oc_quantize_rows, job, oc_ceil_divide(job->rows, oc_rows_per_task(job->length)),
               job->rows * job->length > 2 * OC_WORTH_SHARING);
}

#endif
