/* A float32 depthwise convolution, joined with the convolution that expands its input, the one that projects its
 * result, or both. The tensors between them never leave a thread's scratch.
 *
 * A task is a band of output rows, which it computes from the top down. For each, it expands the input rows that the
 * window has newly reached into a ring buffer, convolves them, and projects the result while that is in the L1 cache.
 * Every sum has the order that matmul.h or depthwise.h gives it, so the results are those of the separate drivers. */
#ifndef OC_DEPTHWISE_BLOCK_H
#define OC_DEPTHWISE_BLOCK_H

#include "depthwise.h"
#include "matmul.h"

enum {
    OC_BANDS_PER_THREAD = 4, /* Threads need several tasks each to finish together. */
    OC_MAX_BANDS = 256,
    OC_MIN_PROJECTED_PIXELS = 12, /* Fewer at once would leave the projection with short strips. */
    OC_MAX_STRIP_ROWS = 6,        /* The most that OC_TILE_ROWS is on any instruction set. */
};

/* The product before or after the depthwise convolution. A block that lacks it has no `right` there. */
typedef struct {
    int64_t columns, depth;
    int64_t extra_runs, gap; /* As in oc_product. A product with extra runs takes one pass. */
    oc_row_at *left;         /* The projection has none, since it reads the depthwise convolution's tiles. */
    oc_matrix_at *right;
    oc_finish *finish;
} oc_block_product;

/* The epilogue of the last stage is `finish`, which stores the block's result. Each earlier stage has a `finish` of its
 * own, which changes a tile where it lies. */
typedef struct {
    oc_block_product expand;
    oc_depthwise_job depthwise;
    oc_block_product project;
    oc_finish *finish;

    /* The driver sets the rest. */
    int64_t bands;
    _Atomic(float *) *band_scratch; /* For each band that has begun, the scratch of its thread. */
} oc_depthwise_block_job;

/* What a thread's ring buffer holds. It lies at the start of the scratch, and lasts from one task to the next. */
typedef struct {
    int64_t band;   /* The band that used it last. */
    int64_t next_y; /* The first row of the current image that has not been expanded. */
} oc_ring_state;

/* Computes and finishes the pixels of `result`, a strip at a time. The expansion gives no `source`, and its strips lie
 * one after another in `result.values`. The projection's strips take turns there. */
OC_SHARED void oc_multiply_pixels(oc_frame *frame, const oc_block_product *stage, const oc_tile *source,
                                  oc_tile result) {
    const float *rows[OC_TILE_ROWS];
    const float *panels = stage->right(frame, 0);
    const int64_t pass_depth = oc_pass_depth(stage->depth);
    oc_product product = {.rows = rows,
                          .panel_stride = stage->depth * (stage->extra_runs + 1) * OC_PANEL,
                          .sums = result.values,
                          .sums_stride = result.stride,
                          .extra_runs = stage->extra_runs,
                          .gap = stage->gap};
    oc_tile strip = result;
    for (int64_t done = 0; done < result.rows; done += strip.rows) {
        strip.values = product.sums;
        strip.row = result.row + done;
        strip.rows = oc_strip_rows(result.rows - done);
        for (int64_t row = 0; row < strip.rows; row++)
            rows[row] = source ? (const float *)source->values + (done + row) * source->stride
                               : stage->left(frame, 0, strip.row + row);
        oc_pad_rows(rows, strip.rows);
        for (product.offset = 0; product.offset < stage->depth; product.offset += pass_depth) {
            product.depth = oc_min(pass_depth, stage->depth - product.offset);
            product.panels = panels + product.offset * OC_PANEL;
            product.accumulate = product.offset > 0;
            oc_multiply_strip(oc_float32_tiles, &product, strip.rows, result.columns);
        }
        stage->finish(frame, &strip);
        if (!source) product.sums += strip.rows * result.stride;
    }
}

/* Computes one band. depthwise_block.py counts the parts of the scratch in the order in which they are laid out here.
 */
OC_FUNCTION void oc_depthwise_block_task(oc_frame *frame, const void *argument, int64_t band, float *scratch) {
    const oc_depthwise_block_job *job = argument;
    const oc_depthwise_job *depthwise = &job->depthwise;
    const oc_window_axis down = depthwise->down;
    const oc_window_axis across = depthwise->across;
    const int64_t channels = depthwise->columns;
    const int64_t stride = oc_padded(channels);
    const int64_t projected_stride = oc_padded(job->project.columns);
    const int64_t window_rows = (down.taps - 1) * down.dilation + 1;
    /* The microkernel may write one pixel past the end of a row. */
    const int64_t ring_stride = job->expand.right ? (across.input + 1) * stride : 0;
    const int64_t tiles = oc_max(1, across.output / oc_max(OC_MIN_PROJECTED_PIXELS, OC_DEPTHWISE_TILE / stride));
    const int64_t tile_pixels = oc_ceil_divide(across.output, tiles * OC_DEPTHWISE_PIXELS) * OC_DEPTHWISE_PIXELS;

    oc_ring_state *state = (oc_ring_state *)(void *)scratch;
    float *zeros = scratch + OC_PANEL;
    float *ring = zeros + stride;
    float *projected = ring + window_rows * ring_stride;
    float *sums = projected + OC_MAX_STRIP_ROWS * projected_stride;
    const float **table = (const float **)(void *)(sums + tile_pixels * stride);
    const float *filters = depthwise->filters(frame, 0);
    memset(zeros, 0, (size_t)stride * sizeof(float));

    /* A thread that has just computed the band above still has the rows that the two share, so it repeats no work. */
    if (band == 0 || job->band_scratch[band - 1] != scratch || state->band != band - 1) state->next_y = 0;
    job->band_scratch[band] = scratch;
    state->band = band;

    const int64_t output_rows = depthwise->rows / across.output;
    for (int64_t row = output_rows * band / job->bands; row < output_rows * (band + 1) / job->bands; row++) {
        const int64_t item = row / down.output;
        const int64_t output_y = row % down.output;
        oc_image_rows image = {ring, window_rows, ring_stride, stride};
        if (job->expand.right) {
            const int64_t top = output_y * down.stride - down.before;
            int64_t y = oc_max(top, output_y == 0 ? 0 : state->next_y);
            for (; y < oc_min(top + window_rows, down.input); y++) {
                float *slot = ring + y % window_rows * ring_stride;
                const int64_t first_pixel = (item * down.input + y) * across.input;
                oc_multiply_pixels(frame, &job->expand, NULL,
                                   (oc_tile){slot, stride, 0, first_pixel, across.input, 0, channels});
            }
            state->next_y = y;
        } else {
            image = oc_whole_image(frame, depthwise, item);
        }
        oc_fill_table(depthwise, &image, output_y, zeros, table);
        for (int64_t x = 0; x < across.output; x += tile_pixels) {
            const int64_t pixels = oc_min(tile_pixels, across.output - x);
            const oc_tile tile = {sums, stride, 0, row * across.output + x, pixels, 0, channels};
            depthwise->convolve(depthwise, table + x * across.stride, filters, sums, pixels);
            depthwise->finish(frame, &tile);
            if (job->project.right)
                oc_multiply_pixels(
                    frame, &job->project, &tile,
                    (oc_tile){projected, projected_stride, 0, tile.row, pixels, 0, job->project.columns});
        }
    }
}

OC_SHARED void oc_run_depthwise_block(oc_frame *frame, oc_depthwise_block_job *job) {
    if (job->depthwise.rows <= 0) return;
    if (job->project.right) job->project.finish = job->finish;
    else job->depthwise.finish = job->finish;
    const int64_t output_rows = job->depthwise.rows / job->depthwise.across.output;
    job->bands = oc_min(output_rows, oc_min(OC_MAX_BANDS, OC_BANDS_PER_THREAD * frame->threads));
    _Atomic(float *) band_scratch[OC_MAX_BANDS];
    for (int64_t band = 0; band < job->bands; band++) atomic_init(&band_scratch[band], NULL);
    job->band_scratch = band_scratch;
    frame->run(frame, oc_depthwise_block_task, job, job->bands,
               job->depthwise.rows * job->depthwise.columns > OC_WORTH_SHARING);
}

OC_INLINE void oc_depthwise_block(oc_frame *frame, oc_depthwise_block_job *job) {
    job->depthwise.convolve = oc_choose_depthwise(&job->depthwise);
    oc_run_depthwise_block(frame, job);
}

#endif
