/* Depthwise convolution, channels last, and convolution in groups of a few `members`, which lie side by side in a
 * vector. A task is one output row, taken four pixels at a time. */
#ifndef OC_DEPTHWISE_H
#define OC_DEPTHWISE_H

#include "tile.h"

enum {
    OC_PIXELS = 4,            /* Times two vectors, these are the eight sums that hide a multiply-add's latency. */
    OC_DEPTHWISE_TILE = 4096, /* Floats that are handed over at once: half of the first-level cache. */
};

typedef struct {
    int64_t batches, rows, columns;
    int64_t members; /* The channels of a group, in and out: 1, 2, 4 or 8. */
    oc_sweep down, across;
    oc_matrix_at *image, *filters;
    oc_finish *finish;
} oc_depthwise_job;

/* For `count` channels from `channel` on, the input that each has from one member of its group. */
OC_INLINE oc_vector oc_load_member(const float *pixel, int64_t channel, int64_t count, const int members, const int member) {
    if (members == 1) return oc_load(pixel + channel, count);
    if (members >= OC_LANES) return oc_splat(pixel[(channel & -members) + member]);
    return oc_lane_of_each_group(oc_load(pixel + channel, count), members, member);
}

/* `vectors` of one panel's channels, each with `count` of them. With `taps`, `stride` and `dilation` constant,
 * neighbouring pixels share their loads. */
OC_INLINE void oc_depthwise_pixels(const float *const *table, int64_t width, int64_t lines, const float *filter,
                                   int64_t channel, int64_t count, float *out, int64_t out_stride, const int vectors,
                                   const int members, const int64_t taps, const int64_t stride, const int64_t dilation) {
    oc_vector sums[2][OC_PIXELS];
#define OC_EACH_SUM OC_UNROLL for (int each = 0; each < vectors; each++) OC_UNROLL for (int pixel = 0; pixel < OC_PIXELS; pixel++)
    OC_UNROLL for (int pixel = 0; pixel < OC_PIXELS; pixel++) sums[0][pixel] = sums[1][pixel] = oc_splat(0);
    for (int64_t line = 0; line < lines; line++, table += width, filter += taps * members * OC_PANEL) {
        OC_UNROLL for (int member = 0; member < members; member++) OC_UNROLL for (int each = 0; each < vectors; each++) {
            _Pragma("GCC unroll 7")
            for (int64_t tap = 0; tap < taps; tap++) {
                const oc_vector weight = oc_load(filter + (tap * members + member) * OC_PANEL + each * OC_LANES, OC_LANES);
                OC_UNROLL for (int pixel = 0; pixel < OC_PIXELS; pixel++) {
                    const oc_vector x = oc_load_member(table[pixel * stride + tap * dilation], channel + each * OC_LANES, count, members, member);
                    const int chain = vectors == 1 ? member % 2 : each; /* One vector's members make up the eight sums. */
                    sums[chain][pixel] = oc_fma(x, weight, sums[chain][pixel]);
                }
            }
        }
    }
    if (vectors == 1 && members > 1) {
        OC_EACH_SUM sums[0][pixel] += sums[1][pixel];
    }
    OC_EACH_SUM oc_store(out + pixel * out_stride + channel + each * OC_LANES, sums[each][pixel], OC_LANES);
#undef OC_EACH_SUM
}

OC_INLINE void oc_depthwise_row(oc_frame *frame, const oc_depthwise_job *job, int64_t task, float *scratch, const int members,
                                const int64_t taps, const int64_t stride, const int64_t dilation) {
    const oc_sweep down = job->down, across = job->across;
    const int64_t channels = job->columns, wide = oc_padded(channels);
    const int64_t width = (across.output + OC_PIXELS) * stride + taps * dilation;
    const int64_t tile_pixels = oc_max(1, OC_DEPTHWISE_TILE / (wide * OC_PIXELS)) * OC_PIXELS;
    const float *image = job->image(frame, task / down.output), *filters = job->filters(frame, 0);
    float *zeros = scratch, *sums = zeros + wide;
    memset(zeros, 0, (size_t)wide * sizeof(float));

    /* Where each input pixel is, with the padding pointing at zeros, so that the loops have no edges. */
    const float **table = (const float **)(void *)(sums + tile_pixels * wide);
    for (int64_t line = 0; line < down.taps; line++) {
        const int64_t y = task % down.output * down.stride - down.before + line * down.dilation;
        const int64_t end = y >= 0 && y < down.input ? oc_min(width, across.before + across.input) : 0;
        const float **entries = table + line * width;
        int64_t at = 0;
        for (; at < oc_min(across.before, end); at++) entries[at] = zeros;
        for (int64_t place = (y * across.input + at - across.before) * channels; at < end; at++, place += channels) entries[at] = image + place;
        for (; at < width; at++) entries[at] = zeros;
    }
    for (int64_t first = 0; first < across.output; first += tile_pixels) {
        const int64_t pixels = oc_min(tile_pixels, across.output - first);
        for (int64_t pixel = 0; pixel < pixels; pixel += OC_PIXELS) {
#define OC_CHANNELS(vectors, count)                                                                                    \
    oc_depthwise_pixels(table + (first + pixel) * stride, width, down.taps,                                            \
                        filters + (channel & -OC_PANEL) * down.taps * taps * members + (channel & (OC_PANEL - 1)),     \
                        channel, count, sums + pixel * wide, wide, vectors, members, taps, stride, dilation)
            int64_t channel = 0;
            /* Eight sums in flight hide the latency of a multiply-add. */
            for (; OC_LANES < OC_PANEL && channel + 2 * OC_LANES <= channels; channel += 2 * OC_LANES) OC_CHANNELS(2, OC_LANES);
            for (; channel + OC_LANES <= channels; channel += OC_LANES) OC_CHANNELS(1, OC_LANES);
            if (channel < channels) OC_CHANNELS(1, (channels - channel) & (OC_LANES - 1));
#undef OC_CHANNELS
        }
        job->finish(frame, &(oc_tile){sums, wide, 0, task * across.output + first, pixels, 0, channels});
    }
}

#define OC_DEPTHWISE(name, members, taps, stride, dilation)                                                            \
    OC_FUNCTION void oc_depthwise_##name(oc_frame *frame, const void *argument, int64_t task, float *scratch) {        \
        const oc_depthwise_job *job = argument;                                                                        \
        oc_depthwise_row(frame, job, task, scratch, members, taps, stride, dilation);                                  \
    }
#define OC_GROUPS_OF(members)                                                                                          \
    OC_DEPTHWISE(3_by_1_of_##members, members, 3, 1, 1)                                                                \
    OC_DEPTHWISE(3_by_2_of_##members, members, 3, 2, 1)                                                                \
    OC_DEPTHWISE(any_of_##members, members, job->across.taps, job->across.stride, job->across.dilation)
OC_GROUPS_OF(1) OC_GROUPS_OF(2) OC_GROUPS_OF(4) OC_GROUPS_OF(8)
OC_DEPTHWISE(5_by_1, 1, 5, 1, 1)
OC_DEPTHWISE(5_by_2, 1, 5, 2, 1)
OC_DEPTHWISE(7_by_1, 1, 7, 1, 1)

/* Inlined where the job is constant, so the library keeps only the variants that the model uses. */
OC_INLINE void oc_depthwise(oc_frame *frame, oc_depthwise_job *job) {
    const int64_t taps = job->across.dilation == 1 ? job->across.taps : 0, stride = job->across.stride;
    oc_task *row = NULL;
#define OC_CHOOSE(count)                                                                                               \
    if (job->members == count) row = oc_depthwise_any_of_##count;                                                      \
    if (job->members == count && taps == 3 && stride == 1) row = oc_depthwise_3_by_1_of_##count;                       \
    if (job->members == count && taps == 3 && stride == 2) row = oc_depthwise_3_by_2_of_##count;
    OC_CHOOSE(1) OC_CHOOSE(2) OC_CHOOSE(4) OC_CHOOSE(8)
#undef OC_CHOOSE
    if (job->members == 1 && taps == 5 && stride == 1) row = oc_depthwise_5_by_1;
    if (job->members == 1 && taps == 5 && stride == 2) row = oc_depthwise_5_by_2;
    if (job->members == 1 && taps == 7 && stride == 1) row = oc_depthwise_7_by_1;
    if (job->rows > 0) frame->run(frame, row, job, job->rows / job->across.output, job->rows * job->columns * job->members > OC_WORTH_SHARING);
}

#endif
