/* Float32 depthwise convolution, channels last. It also takes small groups, whose members lie side by side in a vector.
 *
 * A task is one output row. The register tile is four pixels by two vectors of channels, which are the eight sums that
 * hide a multiply-add's latency. */
#ifndef OC_DEPTHWISE_H
#define OC_DEPTHWISE_H

#include "tile.h"

enum {
    OC_DEPTHWISE_PIXELS = 4,  /* The pixels of the register tile. */
    OC_DEPTHWISE_TILE = 4096, /* The floats that go to the epilogue at once, which fill half of the L1 cache. */
};

typedef struct {
    int64_t batches, rows, columns; /* One batch, the output pixels of all images, and the channels. */
    int64_t members;                /* The channels of a group, in and out: 1, 2, 4 or 8. */
    oc_window_axis down, across;
    oc_matrix_at *image, *filters;
    oc_finish *finish;
} oc_depthwise_job;

/* For `count` channels from `channel` on, loads the input that each takes from one member of its group. */
OC_INLINE oc_vector oc_load_member(const float *pixel, int64_t channel, int64_t count, const int members,
                                   const int member) {
    if (members == 1) return oc_load(pixel + channel, count);
    if (members >= OC_LANES) return oc_splat(pixel[(channel & -members) + member]);
    return oc_broadcast_in_groups(oc_load(pixel + channel, count), members, member);
}

/* This is the microkernel, for one or two `vectors` of a panel's channels, with `count` channels in each. `table` has
 * `width` addresses for each of the window's `lines`. Where `taps`, `stride` and `dilation` are constants, neighbouring
 * pixels share their loads. */
OC_INLINE void oc_depthwise_microkernel(const float *const *table, int64_t width, int64_t lines, const float *filter,
                                        int64_t channel, int64_t count, float *out, int64_t out_stride,
                                        const int vectors, const int members, const int64_t taps, const int64_t stride,
                                        const int64_t dilation) {
    oc_vector sums[2][OC_DEPTHWISE_PIXELS];
    OC_UNROLLED_FOR (int pixel = 0; pixel < OC_DEPTHWISE_PIXELS; pixel++) sums[0][pixel] = sums[1][pixel] = oc_splat(0);
    for (int64_t line = 0; line < lines; line++, table += width, filter += taps * members * OC_PANEL) {
        OC_UNROLLED_FOR (int member = 0; member < members; member++) {
            OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {
                _Pragma("GCC unroll 7") for (int64_t tap = 0; tap < taps; tap++) {
                    const oc_vector weight =
                        oc_load(filter + (tap * members + member) * OC_PANEL + vector * OC_LANES, OC_LANES);
                    OC_UNROLLED_FOR (int pixel = 0; pixel < OC_DEPTHWISE_PIXELS; pixel++) {
                        const float *input = table[pixel * stride + tap * dilation];
                        const oc_vector x = oc_load_member(input, channel + vector * OC_LANES, count, members, member);
                        /* With one vector, its members make up the eight sums. */
                        const int chain = vectors == 1 ? member % 2 : vector;
                        sums[chain][pixel] = oc_fma(x, weight, sums[chain][pixel]);
                    }
                }
            }
        }
    }
    if (vectors == 1 && members > 1) {
        OC_UNROLLED_FOR (int pixel = 0; pixel < OC_DEPTHWISE_PIXELS; pixel++) sums[0][pixel] += sums[1][pixel];
    }
    OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
        OC_UNROLLED_FOR (int pixel = 0; pixel < OC_DEPTHWISE_PIXELS; pixel++)
            oc_store(out + pixel * out_stride + channel + vector * OC_LANES, sums[vector][pixel], OC_LANES);
}

/* Computes one output row. The scratch holds a pixel of zeros, the sums of one tile, and the indirection table. */
OC_INLINE void oc_depthwise_row(oc_frame *frame, const oc_depthwise_job *job, int64_t task, float *scratch,
                                const int members, const int64_t taps, const int64_t stride, const int64_t dilation) {
    const oc_window_axis down = job->down;
    const oc_window_axis across = job->across;
    const int64_t channels = job->columns;
    const int64_t sums_stride = oc_padded(channels);
    const int64_t width = (across.output + OC_DEPTHWISE_PIXELS) * stride + taps * dilation;
    const int64_t tile_pixels =
        oc_max(1, OC_DEPTHWISE_TILE / (sums_stride * OC_DEPTHWISE_PIXELS)) * OC_DEPTHWISE_PIXELS;
    const float *image = job->image(frame, task / down.output);
    const float *filters = job->filters(frame, 0);
    float *zeros = scratch;
    float *sums = zeros + sums_stride;
    memset(zeros, 0, (size_t)sums_stride * sizeof(float));

    /* The table has the address of each input pixel. The padding points at zeros, so the microkernel has no edges. */
    const float **table = (const float **)(void *)(sums + tile_pixels * sums_stride);
    for (int64_t line = 0; line < down.taps; line++) {
        const int64_t y = task % down.output * down.stride - down.before + line * down.dilation;
        const int64_t end = y >= 0 && y < down.input ? oc_min(width, across.before + across.input) : 0;
        const float **entries = table + line * width;
        int64_t x = 0;
        for (; x < oc_min(across.before, end); x++) entries[x] = zeros;
        for (int64_t offset = (y * across.input + x - across.before) * channels; x < end; x++, offset += channels)
            entries[x] = image + offset;
        for (; x < width; x++) entries[x] = zeros;
    }

    for (int64_t first = 0; first < across.output; first += tile_pixels) {
        const int64_t pixels = oc_min(tile_pixels, across.output - first);
        for (int64_t pixel = 0; pixel < pixels; pixel += OC_DEPTHWISE_PIXELS) {
#define OC_CHANNELS(vectors, count)                                                                                    \
    oc_depthwise_microkernel(                                                                                          \
        table + (first + pixel) * stride, width, down.taps,                                                            \
        filters + (channel & -OC_PANEL) * down.taps * taps * members + (channel & (OC_PANEL - 1)), channel, count,     \
        sums + pixel * sums_stride, sums_stride, vectors, members, taps, stride, dilation)
            int64_t channel = 0;
            for (; OC_LANES < OC_PANEL && channel + 2 * OC_LANES <= channels; channel += 2 * OC_LANES)
                OC_CHANNELS(2, OC_LANES);
            for (; channel + OC_LANES <= channels; channel += OC_LANES) OC_CHANNELS(1, OC_LANES);
            if (channel < channels) OC_CHANNELS(1, (channels - channel) & (OC_LANES - 1));
#undef OC_CHANNELS
        }
        job->finish(frame, &(oc_tile){.values = sums,
                                      .stride = sums_stride,
                                      .row = task * across.output + first,
                                      .rows = pixels,
                                      .columns = channels});
    }
}

/* The common windows have tasks of their own, named as TAPS_by_STRIDE_of_MEMBERS. */
#define OC_DEFINE_DEPTHWISE(name, members, taps, stride, dilation)                                                     \
    OC_FUNCTION void oc_depthwise_##name(oc_frame *frame, const void *argument, int64_t task, float *scratch) {        \
        const oc_depthwise_job *job = argument;                                                                        \
        oc_depthwise_row(frame, job, task, scratch, members, taps, stride, dilation);                                  \
    }
#define OC_DEFINE_GROUPS_OF(members)                                                                                   \
    OC_DEFINE_DEPTHWISE(3_by_1_of_##members, members, 3, 1, 1)                                                         \
    OC_DEFINE_DEPTHWISE(3_by_2_of_##members, members, 3, 2, 1)                                                         \
    OC_DEFINE_DEPTHWISE(any_of_##members, members, job->across.taps, job->across.stride, job->across.dilation)
OC_DEFINE_GROUPS_OF(1)
OC_DEFINE_GROUPS_OF(2)
OC_DEFINE_GROUPS_OF(4)
OC_DEFINE_GROUPS_OF(8)
OC_DEFINE_DEPTHWISE(5_by_1, 1, 5, 1, 1)
OC_DEFINE_DEPTHWISE(5_by_2, 1, 5, 2, 1)
OC_DEFINE_DEPTHWISE(7_by_1, 1, 7, 1, 1)

/* This is inlined where the job is constant, so the library keeps only the tasks that the model uses. */
OC_INLINE void oc_depthwise(oc_frame *frame, oc_depthwise_job *job) {
    const int64_t taps = job->across.dilation == 1 ? job->across.taps : 0;
    const int64_t stride = job->across.stride;
    oc_task *task = NULL;
#define OC_CHOOSE(count)                                                                                               \
    if (job->members == count) task = oc_depthwise_any_of_##count;                                                     \
    if (job->members == count && taps == 3 && stride == 1) task = oc_depthwise_3_by_1_of_##count;                      \
    if (job->members == count && taps == 3 && stride == 2) task = oc_depthwise_3_by_2_of_##count
    OC_CHOOSE(1);
    OC_CHOOSE(2);
    OC_CHOOSE(4);
    OC_CHOOSE(8);
#undef OC_CHOOSE
    if (job->members == 1 && taps == 5 && stride == 1) task = oc_depthwise_5_by_1;
    if (job->members == 1 && taps == 5 && stride == 2) task = oc_depthwise_5_by_2;
    if (job->members == 1 && taps == 7 && stride == 1) task = oc_depthwise_7_by_1;
    if (job->rows <= 0) return;
    frame->run(frame, task, job, job->rows / job->across.output,
               job->rows * job->columns * job->members > OC_WORTH_SHARING);
}

#endif
