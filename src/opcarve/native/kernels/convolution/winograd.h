/* 3x3 convolution by Winograd's minimal filtering, F(4x4, 3x3) and F(2x2, 3x3).
 *
 * A patch of 4x4 outputs takes 36 multiplications for each pair of channels instead of 144, and one of 2x2 takes 16
 * instead of 36. `side` is the outputs along a patch, and `span`, which is two more, its inputs and its points. The
 * interpolation points are 0, 1, -1, 2, -2 and infinity; formats/winograd.py transforms the filters to match.
 *
 * A task transforms a block of patches that fits the L2 cache. At each point it multiplies them by 64 output channels
 * at a time, with the tiles of multiply.h, and then transforms the sums back. The transforms keep Lavin and Gray's
 * letters: inputs d become v, filters g become u, and sums m become outputs y. */
#ifndef OC_WINOGRAD_H
#define OC_WINOGRAD_H

#include "loader.h"

enum {
    OC_MAX_BLOCK_PATCHES = 96,
    OC_PATCH_ROWS = 6, /* A block's patches come in multiples of this, which every OC_TILE_ROWS divides. */
    OC_MAX_PATCH_OUTPUTS = 16,
    OC_MAX_SPAN = 6,
    OC_PROBED_PIXELS = 12,      /* These are enough for a quartile that a few outliers do not move. */
    OC_OUTLIER_ENERGY = 128,    /* At this multiple of the usual energy, a patch rounds 11 times as much as others. */
    OC_WINOGRAD_CHANNELS = 256, /* The channels of a panel that are transformed at once. A row of points takes 98 kB. */
    OC_POINT_STRIDE = 4112,   /* The floats from one of those points to the next: a cache line more than their size. */
    OC_WINOGRAD_COLUMNS = 64, /* The output channels whose sums are transformed back together. */
};

struct oc_winograd_job;
typedef void oc_winograd_multiply(const struct oc_winograd_job *job, oc_product product, int64_t rows,
                                  const char *stored, int64_t columns, int64_t inputs_stride, int64_t sums_stride);

typedef struct oc_winograd_job {
    int64_t batches, rows, columns; /* One batch, the output pixels of all images, and the output channels. */
    int64_t channels;
    int64_t side;
    int64_t patches_per_block; /* The most in a block. It is a multiple of OC_PATCH_ROWS. */
    struct {
        int64_t input, output, before;
    } down, across;
    oc_matrix_at *image, *filters;
    oc_finish *finish;
    const oc_loader *loader; /* For oc_widening_winograd, whose filters are the panels of a direct convolution. */
    int64_t panel_bytes;

    /* The driver sets the rest. */
    int64_t patches, block_patches;
    int64_t column_groups;                        /* The tasks that share the columns of one block. */
    oc_winograd_multiply *multiply_untransformed; /* Null if the filters are stored transformed. */
} oc_winograd_job, oc_widening_winograd_job;

/* A patch, as the position of its first output. */
typedef struct {
    int64_t item, y, x;
} oc_patch;

/* This loader stands for untransformed filters in float32, which need no widening. */
OC_FUNCTION const oc_loader oc_float32_loader = {NULL, NULL};

/* Returns whole panels, or a part of one, as floats. Float32 is read where it lies, and the rest widened to `buffer`.
 */
OC_INLINE const float *oc_as_floats(const oc_winograd_job *job, const oc_stored_block *block, float *buffer) {
    if (!job->loader->widen) return (const float *)(const void *)block->first_panel + block->start * OC_PANEL;
    job->loader->widen(block, buffer);
    return buffer;
}

OC_INLINE oc_patch oc_patch_at(const oc_winograd_job *job, int64_t index, const int side) {
    const int64_t across = oc_ceil_divide(job->across.output, side);
    const int64_t down = oc_ceil_divide(job->down.output, side);
    return (oc_patch){index / across / down, index / across % down * side, index % across * side};
}

/* Finds the address of each of a patch's inputs. The padding points at zeros. */
OC_INLINE void oc_find_patch_inputs(oc_frame *frame, const oc_winograd_job *job, oc_patch patch, const float *zeros,
                                    const float **inputs, const int span) {
    const float *image = job->image(frame, patch.item);
    for (int i = 0; i < span; i++)
        for (int j = 0; j < span; j++) {
            const int64_t y = patch.y - job->down.before + i;
            const int64_t x = patch.x - job->across.before + j;
            const bool inside = (uint64_t)y < (uint64_t)job->down.input && (uint64_t)x < (uint64_t)job->across.input;
            inputs[i * span + j] = inside ? image + (y * job->across.input + x) * job->channels : zeros;
        }
}

/* Returns a * x + y. */
OC_INLINE oc_vector oc_axpy(float a, oc_vector x, oc_vector y) { return oc_fma(oc_splat(a), x, y); }

OC_INLINE oc_vector oc_load_adding_square(const float *from, oc_vector *energy) {
    const oc_vector x = oc_load(from, OC_LANES);
    *energy = oc_fma(x, x, *energy);
    return x;
}

OC_INLINE void oc_input_transform(const oc_vector *d, oc_vector *v, const int side) {
    if (side == 2) {
        v[0] = d[0] - d[2];
        v[1] = d[1] + d[2];
        v[2] = d[2] - d[1];
        v[3] = d[3] - d[1];
        return;
    }
    const oc_vector even = oc_axpy(-4, d[2], d[4]);
    const oc_vector odd = oc_axpy(-4, d[1], d[3]);
    const oc_vector far_even = d[4] - d[2];
    const oc_vector far_odd = d[3] - d[1];
    v[0] = oc_axpy(4, d[0], oc_axpy(-5, d[2], d[4]));
    v[1] = even + odd;
    v[2] = even - odd;
    v[3] = oc_axpy(2, far_odd, far_even);
    v[4] = oc_axpy(-2, far_odd, far_even);
    v[5] = oc_axpy(4, d[1], oc_axpy(-5, d[3], d[5]));
}

/* This is what formats/winograd.py does to three taps. */
OC_INLINE void oc_filter_transform(const oc_vector *g, oc_vector *u, const int side) {
    const oc_vector ends = g[0] + g[2];
    if (side == 2) {
        u[0] = g[0];
        u[1] = (ends + g[1]) * 0.5f;
        u[2] = (ends - g[1]) * 0.5f;
        u[3] = g[2];
        return;
    }
    const oc_vector far_ends = oc_axpy(1.0f / 24, g[0], g[2] * (1.0f / 6));
    u[0] = g[0] * 0.25f;
    u[1] = (ends + g[1]) * (-1.0f / 6);
    u[2] = (ends - g[1]) * (-1.0f / 6);
    u[3] = oc_axpy(1.0f / 12, g[1], far_ends);
    u[4] = oc_axpy(-1.0f / 12, g[1], far_ends);
    u[5] = g[2];
}

OC_INLINE void oc_output_transform(const oc_vector *m, oc_vector *y, const int side) {
    const oc_vector sum = m[1] + m[2];
    const oc_vector difference = m[1] - m[2];
    if (side == 2) {
        y[0] = m[0] + sum;
        y[1] = difference + m[3];
        return;
    }
    const oc_vector far_sum = m[3] + m[4];
    const oc_vector far_difference = m[3] - m[4];
    y[0] = m[0] + sum + far_sum;
    y[1] = oc_axpy(2, far_difference, difference);
    y[2] = oc_axpy(4, far_sum, sum);
    y[3] = oc_axpy(8, far_difference, difference) + m[5];
}

/* Applies `transform` down the columns of a square of `from` by `from` vectors, and then across its rows, which gives
 * `to` by `to`. `read` is an expression for element (i, j), and `write` stores result[j] as element (i, j). */
#define OC_TRANSFORM_2D(transform, from, to, read, write)                                                              \
    do {                                                                                                               \
        oc_vector halfway[OC_MAX_SPAN][OC_MAX_SPAN], line[OC_MAX_SPAN], result[OC_MAX_SPAN];                           \
        OC_UNROLLED_FOR (int j = 0; j < from; j++) {                                                                   \
            OC_UNROLLED_FOR (int i = 0; i < from; i++) line[i] = read;                                                 \
            transform(line, result, side);                                                                             \
            OC_UNROLLED_FOR (int i = 0; i < to; i++) halfway[i][j] = result[i];                                        \
        }                                                                                                              \
        OC_UNROLLED_FOR (int i = 0; i < to; i++) {                                                                     \
            transform(halfway[i], result, side);                                                                       \
            OC_UNROLLED_FOR (int j = 0; j < to; j++) write;                                                            \
        }                                                                                                              \
    } while (0)

/* Returns the energy, or sum of squares over the channels, of a pixel that is neither an outlier nor blank. That is the
 * upper quartile of a few pixels, spread over the image, or infinity if all those are blank. */
OC_SHARED float oc_usual_energy(const oc_winograd_job *job, const float *image) {
    /* Steps of the golden ratio, here in units of 2^-16 of the image, fall on no one row or column. */
    enum { GOLDEN_STEP = 40503 };
    const int64_t pixels = job->down.input * job->across.input;
    float sorted[OC_PROBED_PIXELS];
    int count = 0;
    for (int probe = 0; probe < OC_PROBED_PIXELS && pixels > 0; probe++) {
        const uint16_t fraction = (uint16_t)(probe * GOLDEN_STEP + GOLDEN_STEP / 2);
        const float *pixel = image + (int64_t)((uint64_t)fraction * (uint64_t)pixels >> 16) * job->channels;
        oc_vector sum = {0};
        for (int64_t channel = 0; channel < job->channels; channel += OC_LANES)
            sum = oc_fma(oc_load(pixel + channel, OC_LANES), oc_load(pixel + channel, OC_LANES), sum);
        const float energy = oc_add_lanes(sum);
        if (!(energy > 0)) continue;
        int position = count++;
        for (; position > 0 && sorted[position - 1] > energy; position--) sorted[position] = sorted[position - 1];
        sorted[position] = energy;
    }
    return count ? sorted[(count - 1) * 3 / 4] : INFINITY;
}

/* Gets one tap's untransformed weights, for sixteen channels from `start` on and a vector of columns from `column` on.
 * `weights` must start as zeros. */
OC_INLINE void oc_tap_weights(const oc_winograd_job *job, const float *filters, int64_t column, int64_t start, int tap,
                              oc_vector *weights) {
    if (job->loader) {
        const oc_stored_block block = {.first_panel = (const char *)filters + column / OC_PANEL * job->panel_bytes,
                                       .panels = 1,
                                       .start = tap * job->channels + start,
                                       .steps = OC_PANEL};
        float buffer[OC_PANEL * OC_PANEL];
        const float *panel = oc_as_floats(job, &block, buffer);
        for (int channel = 0; channel < OC_PANEL; channel++)
            weights[channel] = oc_load(panel + channel * OC_PANEL + column % OC_PANEL, OC_LANES);
        return;
    }
    /* The filters are stored transformed, and `inverse` undoes that along one axis. */
    const int64_t side = job->side;
    const int64_t span = side + 2;
    const int64_t point_stride = oc_padded(job->columns) * job->channels;
    const float first = side == 4 ? 4 : 1;
    const float middle = side == 4 ? -3 : 1;
    const float inverse[3][OC_MAX_SPAN] = {{first}, {0, middle, -middle}, {0, 0, 0, side == 2, 0, side == 4}};
    filters += (column / OC_PANEL * job->channels + start) * OC_PANEL + column % OC_PANEL;
    for (int64_t i = 0; i < span; i++)
        for (int64_t j = 0; j < span; j++) {
            const float factor = inverse[tap / 3][i] * inverse[tap % 3][j];
            for (int channel = 0; factor != 0 && channel < OC_PANEL; channel++)
                weights[channel] +=
                    factor * oc_load(filters + (i * span + j) * point_stride + channel * OC_PANEL, OC_LANES);
        }
}

/* Computes a vector of one patch's columns by direct convolution. The transforms would spread an infinity, a NaN, or
 * the rounding error of an outlier over the whole patch. */
OC_SHARED void oc_direct_patch(const oc_winograd_job *job, const float *const *inputs, const float *filters,
                               int64_t column, float *out) {
    const int64_t side = job->side;
    const int64_t span = side + 2;
    for (int64_t pixel = 0; pixel < side * side; pixel++)
        oc_store(out + pixel * OC_WINOGRAD_COLUMNS, oc_splat(0), OC_LANES);
    for (int64_t start = 0; start < job->channels; start += OC_PANEL)
        for (int tap = 0; tap < 9; tap++) {
            oc_vector weights[OC_PANEL] = {{0}};
            oc_tap_weights(job, filters, column, start, tap, weights);
            for (int64_t y = 0; y < side; y++)
                for (int64_t x = 0; x < side; x++) {
                    const float *pixel = inputs[(y + tap / 3) * span + x + tap % 3] + start;
                    float *to = out + (y * side + x) * OC_WINOGRAD_COLUMNS;
                    oc_vector sum = {0};
                    for (int channel = 0; channel < OC_PANEL; channel++)
                        sum = oc_axpy(pixel[channel], weights[channel], sum);
                    oc_store(to, oc_load(to, OC_LANES) + sum, OC_LANES);
                }
        }
}

/* Transforms `floats` of each of nine taps into one row of points. */
OC_INLINE void oc_transform_taps(const float *taps, int64_t tap_stride, float *points, int64_t floats, const int row,
                                 const int side) {
    for (int64_t offset = 0; offset < floats; offset += OC_LANES) {
        oc_vector column[3], line[3], result[OC_MAX_SPAN];
        OC_UNROLLED_FOR (int j = 0; j < 3; j++) {
            OC_UNROLLED_FOR (int i = 0; i < 3; i++)
                column[i] = oc_load(taps + (i * 3 + j) * tap_stride + offset, OC_LANES);
            oc_filter_transform(column, result, side);
            line[j] = result[row];
        }
        oc_filter_transform(line, result, side);
        OC_UNROLLED_FOR (int j = 0; j < side + 2; j++)
            oc_store(points + j * OC_POINT_STRIDE + offset, result[j], OC_LANES);
    }
}

/* Calls oc_transform_taps with `row` and `side` as constants. */
OC_SHARED void oc_transform_row(const float *taps, int64_t tap_stride, float *points, int64_t floats, int row,
                                int side) {
    OC_UNROLLED_FOR (int i = 0; i < OC_MAX_SPAN; i++) {
        if (side == 4 && row == i) oc_transform_taps(taps, tap_stride, points, floats, i, 4);
        if (side == 2 && row == i && i < 4) oc_transform_taps(taps, tap_stride, points, floats, i, 2);
    }
}

/* Transforms up to OC_TILE_PANELS panels of filters into one row of `points`, and multiplies at each of those. */
OC_INLINE void oc_multiply_row_of_points(const oc_winograd_job *job, oc_product *product, int64_t rows,
                                         const float *taps, int64_t panels, int row, float *points,
                                         int64_t inputs_stride, int64_t sums_stride) {
    const int span = (int)job->side + 2;
    const int64_t max_depth = OC_WINOGRAD_CHANNELS / OC_TILE_PANELS;
    const int64_t tap_stride = job->channels * OC_PANEL;
    for (int64_t start = 0; start < job->channels; start += max_depth) {
        oc_product part = *product;
        part.depth = oc_min(max_depth, job->channels - start);
        part.panel_stride = part.depth * OC_PANEL;
        part.accumulate = start > 0;
        for (int64_t panel = 0; panel < panels; panel++)
            oc_transform_row(taps + panel * 9 * tap_stride + start * OC_PANEL, tap_stride,
                             points + panel * part.panel_stride, part.panel_stride, row, span - 2);
        for (int point = row * span; point < (row + 1) * span; point++) {
            /* The points share out the prefetching of the next columns' filters. */
            part.prefetch = product->prefetch;
            product->prefetch += (uintptr_t)(panels * job->panel_bytes * part.depth / (job->channels * span * span));
            part.offset = point * inputs_stride + start;
            part.panels = points + (point - row * span) * OC_POINT_STRIDE;
            part.sums = product->sums + point * sums_stride;
            oc_multiply(&part, rows, panels * OC_PANEL, NULL);
        }
    }
}

/* Multiplies at every point by some columns of filters, which it transforms on the way. Float32 filters are read once
 * for each row of points, whose inputs then stay in the L2 cache. Widened filters take that place themselves, a tile at
 * a time. */
OC_FUNCTION void oc_multiply_untransformed(const oc_winograd_job *job, oc_product product, int64_t rows,
                                           const char *stored, int64_t columns, int64_t inputs_stride,
                                           int64_t sums_stride) {
    const int span = (int)job->side + 2;
    const int64_t panels = oc_padded(columns) / OC_PANEL;
    const int64_t pass_panels = job->loader->widen ? OC_TILE_PANELS : panels;
    const int64_t steps = 9 * job->channels;
    float *const sums = product.sums;
    float *points = sums + span * span * sums_stride;
    product.prefetch = (uintptr_t)stored + (uintptr_t)(pass_panels * job->panel_bytes);
    for (int64_t first = 0; first < panels; first += pass_panels) {
        const oc_stored_block block = {stored + first * job->panel_bytes, job->panel_bytes,
                                       oc_min(pass_panels, panels - first), 0, steps};
        const float *taps = oc_as_floats(job, &block, points + span * OC_POINT_STRIDE);
        for (int row = 0; row < span; row++)
            for (int64_t panel = 0; panel < block.panels; panel += OC_TILE_PANELS) {
                product.sums = sums + (first + panel) * OC_PANEL;
                oc_multiply_row_of_points(job, &product, rows, taps + panel * steps * OC_PANEL,
                                          oc_min(OC_TILE_PANELS, block.panels - panel), row, points, inputs_stride,
                                          sums_stride);
            }
    }
}

/* Computes one block of patches, for one group of columns. The scratch holds a pixel of zeros, one patch's outputs, the
 * transformed inputs, the sums, and what oc_multiply_untransformed needs. */
OC_INLINE void oc_winograd_block(oc_frame *frame, const oc_winograd_job *job, int64_t task, float *scratch,
                                 const int side) {
    const int span = side + 2;
    const int64_t channels = job->channels;
    const int64_t first = task / job->column_groups * job->block_patches;
    const int64_t count = oc_min(job->block_patches, job->patches - first);
    const int64_t filters_stride = oc_padded(job->columns) * channels;
    /* The points lie a cache line more than their size apart, so that those of a patch fall in different cache sets. */
    const int64_t inputs_stride = job->block_patches * channels + OC_PANEL;
    const int64_t sums_stride = job->block_patches * OC_WINOGRAD_COLUMNS + OC_PANEL;
    float *zeros = scratch;
    float *outputs = zeros + channels;
    float *transformed = outputs + OC_MAX_PATCH_OUTPUTS * OC_WINOGRAD_COLUMNS;
    float *sums = transformed + span * span * inputs_stride;
    const float *filters = job->filters(frame, 0);
    const float *inputs[OC_MAX_SPAN * OC_MAX_SPAN];
    const float *rows[OC_MAX_BLOCK_PATCHES];
    memset(zeros, 0, (size_t)channels * sizeof(float));

    /* The inputs are transformed first, and each patch is checked for outliers on the way. */
    bool has_outlier[OC_MAX_BLOCK_PATCHES];
    float max_energy = 0;
    for (int64_t index = 0, item = -1; index < count; index++) {
        const oc_patch patch = oc_patch_at(job, first + index, side);
        if (patch.item != item) {
            item = patch.item;
            max_energy = oc_usual_energy(job, job->image(frame, item)) * (OC_OUTLIER_ENERGY * span * span);
        }
        oc_find_patch_inputs(frame, job, patch, zeros, inputs, span);
        rows[index] = transformed + index * channels;
        oc_vector energies[2] = {{0}};
        for (int64_t channel = 0; channel < channels; channel += OC_LANES)
            OC_TRANSFORM_2D(oc_input_transform, span, span,
                            oc_load_adding_square(inputs[i * span + j] + channel, &energies[i % 2]),
                            oc_store(transformed + (i * span + j) * inputs_stride + index * channels + channel,
                                     result[j], OC_LANES));
        has_outlier[index] = oc_add_lanes(energies[0] + energies[1]) > max_energy;
    }
    oc_pad_rows(rows, count);

    const int64_t blocks = oc_ceil_divide(job->columns, OC_WINOGRAD_COLUMNS);
    const int64_t group = task % job->column_groups;
    for (int64_t block = blocks * group / job->column_groups; block < blocks * (group + 1) / job->column_groups;
         block++) {
        /* Each point is one product of all the patches by these columns. */
        const int64_t column = block * OC_WINOGRAD_COLUMNS;
        const int64_t columns = oc_min(OC_WINOGRAD_COLUMNS, job->columns - column);
        oc_product product = {.rows = rows,
                              .depth = channels,
                              .panel_stride = channels * OC_PANEL,
                              .sums = sums,
                              .sums_stride = OC_WINOGRAD_COLUMNS};
        if (job->multiply_untransformed) {
            const char *stored = (const char *)filters + column / OC_PANEL * job->panel_bytes;
            job->multiply_untransformed(job, product, count, stored, columns, inputs_stride, sums_stride);
        } else {
            const float *next_columns =
                block + 1 < blocks ? filters + (column + OC_WINOGRAD_COLUMNS) * channels : filters;
            for (int point = 0; point < span * span;
                 point++, product.offset += inputs_stride, product.sums += sums_stride) {
                product.panels = filters + column * channels + point * filters_stride;
                product.prefetch =
                    (uintptr_t)(point + 1 < span * span ? product.panels + filters_stride : next_columns);
                oc_multiply(&product, count, columns, NULL);
            }
        }

        /* Each patch's sums are transformed back, and finished a line at a time. */
        for (int64_t index = 0; index < count; index++) {
            const oc_patch patch = oc_patch_at(job, first + index, side);
            for (int64_t lane = 0; lane < columns; lane += OC_LANES) {
                oc_vector total = {0}; /* It is finite only if all the outputs are. */
                OC_TRANSFORM_2D(
                    oc_output_transform, span, side,
                    oc_load(sums + (i * span + j) * sums_stride + index * OC_WINOGRAD_COLUMNS + lane, OC_LANES),
                    (oc_store(outputs + (i * side + j) * OC_WINOGRAD_COLUMNS + lane, result[j], OC_LANES),
                     total += result[j]));
                if (__builtin_expect(isfinite(oc_add_lanes(total)) && !has_outlier[index], 1)) continue;
                oc_find_patch_inputs(frame, job, patch, zeros, inputs, span);
                oc_direct_patch(job, inputs, filters, column + lane, outputs + lane);
            }
            for (int64_t i = 0; i < oc_min(side, job->down.output - patch.y); i++) {
                const int64_t row = (patch.item * job->down.output + patch.y + i) * job->across.output + patch.x;
                job->finish(frame, &(oc_tile){.values = outputs + i * side * OC_WINOGRAD_COLUMNS,
                                              .stride = OC_WINOGRAD_COLUMNS,
                                              .row = row,
                                              .rows = oc_min(side, job->across.output - patch.x),
                                              .column = column,
                                              .columns = columns});
            }
        }
    }
}

OC_FUNCTION void oc_winograd_2_task(oc_frame *frame, const void *job, int64_t task, float *scratch) {
    oc_winograd_block(frame, job, task, scratch, 2);
}

OC_FUNCTION void oc_winograd_4_task(oc_frame *frame, const void *job, int64_t task, float *scratch) {
    oc_winograd_block(frame, job, task, scratch, 4);
}

/* Divides the job among the threads, and returns the number of tasks. */
OC_SHARED int64_t oc_plan_winograd(oc_winograd_job *job, int threads) {
    if (job->rows <= 0) return 0;
    const int64_t images = job->rows / (job->down.output * job->across.output);
    job->patches = images * oc_ceil_divide(job->down.output, job->side) * oc_ceil_divide(job->across.output, job->side);
    /* Threads divide the columns first, since each block of patches reads all the filters of its columns. */
    const int64_t column_blocks = oc_ceil_divide(job->columns, OC_WINOGRAD_COLUMNS);
    int64_t blocks = oc_ceil_divide(job->patches, job->patches_per_block);
    job->column_groups = blocks >= 4 * threads ? 1 : oc_min(column_blocks, threads);
    const int64_t threads_per_group = oc_ceil_divide(threads, job->column_groups);
    blocks = oc_ceil_divide(blocks, threads_per_group) * threads_per_group;
    job->block_patches = oc_ceil_divide(oc_ceil_divide(job->patches, blocks), OC_TILE_ROWS) * OC_TILE_ROWS;
    return oc_ceil_divide(job->patches, job->block_patches) * job->column_groups;
}

/* This is inlined where the job is constant, so the library keeps only the patch sizes that the model uses. */
OC_INLINE void oc_winograd(oc_frame *frame, oc_winograd_job *job) {
    oc_task *task = job->side == 4 ? oc_winograd_4_task : oc_winograd_2_task;
    frame->run(frame, task, job, oc_plan_winograd(job, frame->threads), true);
}

OC_INLINE void oc_widening_winograd(oc_frame *frame, oc_winograd_job *job) {
    job->multiply_untransformed = oc_multiply_untransformed;
    oc_winograd(frame, job);
}

#endif
