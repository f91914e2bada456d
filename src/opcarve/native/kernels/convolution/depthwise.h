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

typedef struct oc_depthwise_job oc_depthwise_job;

/* A function of this type computes the sums of `pixels` neighbouring pixels, rounded up to whole register tiles.
 * `table` begins at the first pixel's window. */
typedef void oc_depthwise_function(const oc_depthwise_job *job, const float *const *table, const float *filters,
                                   float *sums, int64_t pixels);

struct oc_depthwise_job {
    int64_t batches, rows, columns; /* One batch, the output pixels of all images, and the channels. */
    int64_t members;                /* The channels of a group, in and out: 1, 2, 4 or 8. */
    oc_window_axis down, across;
    oc_matrix_at *image, *filters;
    oc_finish *finish;
    oc_depthwise_function *convolve; /* The driver sets this. */
};

/* The rows of an image that are in memory. Row `y` begins at `first + y % count * row_stride`, so they may be a ring
 * buffer, or all of the image. */
typedef struct {
    const float *first;
    int64_t count, row_stride, pixel_stride;
} oc_image_rows;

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

/* Returns how many addresses the indirection table has for each line of the window. */
OC_INLINE int64_t oc_table_width(const oc_window_axis *across) {
    return (across->output + OC_DEPTHWISE_PIXELS) * across->stride + across->taps * across->dilation;
}

/* Computes some pixels in all their channels, for a window whose shape is constant wherever this is inlined. */
OC_INLINE void oc_depthwise_pixels(const oc_depthwise_job *job, const float *const *table, const float *filters,
                                   float *sums, int64_t pixels, const int members, const int64_t taps,
                                   const int64_t stride, const int64_t dilation) {
    const int64_t channels = job->columns;
    const int64_t lines = job->down.taps;
    const int64_t sums_stride = oc_padded(channels);
    const int64_t width = oc_table_width(&job->across);
    for (int64_t pixel = 0; pixel < pixels; pixel += OC_DEPTHWISE_PIXELS) {
#define OC_CHANNELS(vectors, count)                                                                                    \
    oc_depthwise_microkernel(table + pixel * stride, width, lines,                                                     \
                             filters + (channel & -OC_PANEL) * lines * taps * members + (channel & (OC_PANEL - 1)),    \
                             channel, count, sums + pixel * sums_stride, sums_stride, vectors, members, taps, stride,  \
                             dilation)
        int64_t channel = 0;
        for (; OC_LANES < OC_PANEL && channel + 2 * OC_LANES <= channels; channel += 2 * OC_LANES)
            OC_CHANNELS(2, OC_LANES);
        for (; channel + OC_LANES <= channels; channel += OC_LANES) OC_CHANNELS(1, OC_LANES);
        if (channel < channels) OC_CHANNELS(1, (channels - channel) & (OC_LANES - 1));
#undef OC_CHANNELS
    }
}

/* The common windows have functions of their own, named as TAPS_by_STRIDE_of_MEMBERS. */
#define OC_DEFINE_DEPTHWISE(name, members, taps, stride, dilation)                                                     \
    OC_FUNCTION void oc_depthwise_##name(const oc_depthwise_job *job, const float *const *table, const float *filters, \
                                         float *sums, int64_t pixels) {                                                \
        oc_depthwise_pixels(job, table, filters, sums, pixels, members, taps, stride, dilation);                       \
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

/* This is inlined where the job is constant, so the library keeps only the functions that the model uses. */
OC_INLINE oc_depthwise_function *oc_choose_depthwise(const oc_depthwise_job *job) {
    const int64_t taps = job->across.dilation == 1 ? job->across.taps : 0;
    const int64_t stride = job->across.stride;
    oc_depthwise_function *chosen = NULL;
#define OC_CHOOSE(count)                                                                                               \
    if (job->members == count) chosen = oc_depthwise_any_of_##count;                                                   \
    if (job->members == count && taps == 3 && stride == 1) chosen = oc_depthwise_3_by_1_of_##count;                    \
    if (job->members == count && taps == 3 && stride == 2) chosen = oc_depthwise_3_by_2_of_##count
    OC_CHOOSE(1);
    OC_CHOOSE(2);
    OC_CHOOSE(4);
    OC_CHOOSE(8);
#undef OC_CHOOSE
    if (job->members == 1 && taps == 5 && stride == 1) chosen = oc_depthwise_5_by_1;
    if (job->members == 1 && taps == 5 && stride == 2) chosen = oc_depthwise_5_by_2;
    if (job->members == 1 && taps == 7 && stride == 1) chosen = oc_depthwise_7_by_1;
    return chosen;
}

/* Fills the indirection table with the address of each input pixel that an output row reads. The padding points at
 * `zeros`, so the microkernel has no edges. */
OC_SHARED void oc_fill_table(const oc_depthwise_job *job, const oc_image_rows *image, int64_t output_y,
                             const float *zeros, const float **table) {
    const oc_window_axis down = job->down;
    const oc_window_axis across = job->across;
    const int64_t width = oc_table_width(&across);
    const int64_t pixel_stride = image->pixel_stride;
    for (int64_t line = 0; line < down.taps; line++, table += width) {
        const int64_t y = output_y * down.stride - down.before + line * down.dilation;
        int64_t x = 0;
        if (y >= 0 && y < down.input) {
            const float *row = image->first + y % image->count * image->row_stride;
            const int64_t end = oc_min(width, across.before + across.input);
            for (; x < oc_min(across.before, end); x++) table[x] = zeros;
            for (; x < end; x++) table[x] = row + (x - across.before) * pixel_stride;
        }
        for (; x < width; x++) table[x] = zeros;
    }
}

/* Returns the rows of an image that lies in memory whole. */
OC_INLINE oc_image_rows oc_whole_image(oc_frame *frame, const oc_depthwise_job *job, int64_t item) {
    return (oc_image_rows){job->image(frame, item), job->down.input, job->across.input * job->columns, job->columns};
}

/* Computes one output row. The scratch holds a pixel of zeros, the sums of one tile, and the indirection table. */
OC_FUNCTION void oc_depthwise_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_depthwise_job *job = argument;
    const int64_t width = job->across.output;
    const int64_t stride = oc_padded(job->columns);
    const int64_t tile_pixels = oc_max(1, OC_DEPTHWISE_TILE / (stride * OC_DEPTHWISE_PIXELS)) * OC_DEPTHWISE_PIXELS;
    float *zeros = scratch;
    float *sums = zeros + stride;
    const float **table = (const float **)(void *)(sums + tile_pixels * stride);
    const oc_image_rows image = oc_whole_image(frame, job, task / job->down.output);
    const float *filters = job->filters(frame, 0);
    memset(zeros, 0, (size_t)stride * sizeof(float));
    oc_fill_table(job, &image, task % job->down.output, zeros, table);
    for (int64_t x = 0; x < width; x += tile_pixels) {
        const oc_tile tile = {sums, stride, 0, task * width + x, oc_min(tile_pixels, width - x), 0, job->columns};
        job->convolve(job, table + x * job->across.stride, filters, sums, tile.rows);
        job->finish(frame, &tile);
    }
}

OC_INLINE void oc_depthwise(oc_frame *frame, oc_depthwise_job *job) {
    job->convolve = oc_choose_depthwise(job);
    if (job->rows <= 0) return;
    frame->run(frame, oc_depthwise_task, job, job->rows / job->across.output,
               job->rows * job->columns * job->members > OC_WORTH_SHARING);
}

#endif
