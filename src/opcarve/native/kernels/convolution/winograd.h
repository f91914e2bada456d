/* 3x3 convolution by Winograd's minimal filtering: a patch of 4x4 outputs takes 36 multiplications for each pair of
 * channels instead of 144, and one of 2x2 takes 16 instead of 36. The interpolation points are 0, 1, -1, 2, -2 and
 * infinity; formats/winograd.py transforms the filters to match. */
#ifndef OC_WINOGRAD_H
#define OC_WINOGRAD_H

#include "loader.h"

enum {
    OC_MOST_PATCHES = 96,     /* In a block. */
    OC_PATCH_ROWS = 6,        /* A block's patches come in multiples of this, which every OC_TILE_ROWS divides. */
    OC_LARGEST_PATCH = 16,    /* Outputs. */
    OC_PROBED_PIXELS = 12,    /* Enough for a quartile that a few outliers do not move. */
    OC_OUTLIER_ENERGY = 128,  /* Past this multiple of the usual energy, a patch rounds some 11 times as much as others. */
    OC_WINOGRAD_CHANNELS = 256, /* Of one panel of filters, transformed at once: a row of points takes 98 kB. */
    OC_POINT_STEP = 4112,     /* Floats from one of those points to the next: a line more than their size. */
    OC_WINOGRAD_COLUMNS = 64, /* Output channels whose sums are gathered together. */
};

struct oc_winograd_job;
typedef void oc_transforming(const struct oc_winograd_job *job, oc_product product, int64_t rows, const char *stored, int64_t columns,
                             int64_t spread_step, int64_t sums_step);

typedef struct oc_winograd_job {
    int64_t batches, rows, columns, channels;
    int64_t patch, patches_per_block; /* Outputs along a patch's side; a multiple of OC_PATCH_ROWS. */
    struct {
        int64_t input, output, before;
    } down, across;
    oc_matrix_at *image, *filters;
    oc_finish *finish;
    const oc_loader *loader; /* For oc_widening_winograd, whose filters are the panels of a direct convolution. */
    int64_t panel_bytes;
    /* Set by the driver. */
    int64_t patches, block, groups;
    oc_transforming *transforming; /* Null if the filters are stored transformed. */
} oc_winograd_job, oc_widening_winograd_job;

typedef struct {
    int64_t item, y, x; /* Of the first output. */
} oc_patch;

OC_FUNCTION const oc_loader oc_float32_loader = {NULL, NULL};

/* Whole panels, or a part of one. Float32 is read where it lies, and the rest widened into `room`. */
OC_INLINE const float *oc_as_floats(const oc_winograd_job *job, const oc_stored_block *block, float *room) {
    if (!job->loader->widen) return (const float *)(const void *)block->first + block->start * OC_PANEL;
    job->loader->widen(block, room);
    return room;
}

OC_INLINE oc_patch oc_patch_at(const oc_winograd_job *job, int64_t number, const int side) {
    const int64_t wide = oc_ceil_divide(job->across.output, side), tall = oc_ceil_divide(job->down.output, side);
    return (oc_patch){number / wide / tall, number / wide % tall * side, number % wide * side};
}

/* Where each of the patch's inputs is, with the padding pointing at zeros. */
OC_INLINE void oc_patch_inputs(oc_frame *frame, const oc_winograd_job *job, oc_patch patch, const float *zeros,
                               const float **inputs, const int span) {
    const float *image = job->image(frame, patch.item);
    for (int i = 0; i < span; i++)
        for (int j = 0; j < span; j++) {
            const int64_t y = patch.y - job->down.before + i, x = patch.x - job->across.before + j;
            const bool inside = (uint64_t)y < (uint64_t)job->down.input && (uint64_t)x < (uint64_t)job->across.input;
            inputs[i * span + j] = inside ? image + (y * job->across.input + x) * job->channels : zeros;
        }
}

OC_INLINE oc_vector oc_times_plus(float a, oc_vector b, oc_vector c) { return oc_fma(oc_splat(a), b, c); }

OC_INLINE oc_vector oc_load_adding_square(const float *from, oc_vector *energy) {
    const oc_vector x = oc_load(from, OC_LANES);
    *energy = oc_fma(x, x, *energy);
    return x;
}

OC_INLINE void oc_spread(const oc_vector *d, oc_vector *v, const int side) {
    if (side == 2) {
        v[0] = d[0] - d[2], v[1] = d[1] + d[2], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
        return;
    }
    const oc_vector even = oc_times_plus(-4, d[2], d[4]), odd = oc_times_plus(-4, d[1], d[3]);
    const oc_vector far_even = d[4] - d[2], far_odd = d[3] - d[1];
    v[0] = oc_times_plus(4, d[0], oc_times_plus(-5, d[2], d[4]));
    v[1] = even + odd, v[2] = even - odd;
    v[3] = oc_times_plus(2, far_odd, far_even), v[4] = oc_times_plus(-2, far_odd, far_even);
    v[5] = oc_times_plus(4, d[1], oc_times_plus(-5, d[3], d[5]));
}

/* What formats/winograd.py does to three taps. */
OC_INLINE void oc_spread_taps(const oc_vector *g, oc_vector *u, const int side) {
    const oc_vector ends = g[0] + g[2];
    if (side == 2) {
        u[0] = g[0], u[1] = (ends + g[1]) * 0.5f, u[2] = (ends - g[1]) * 0.5f, u[3] = g[2];
        return;
    }
    const oc_vector far_ends = oc_times_plus(1.0f / 24, g[0], g[2] * (1.0f / 6));
    u[0] = g[0] * 0.25f, u[1] = (ends + g[1]) * (-1.0f / 6), u[2] = (ends - g[1]) * (-1.0f / 6);
    u[3] = oc_times_plus(1.0f / 12, g[1], far_ends), u[4] = oc_times_plus(-1.0f / 12, g[1], far_ends), u[5] = g[2];
}

OC_INLINE void oc_gather(const oc_vector *m, oc_vector *y, const int side) {
    const oc_vector sum = m[1] + m[2], difference = m[1] - m[2];
    if (side == 2) {
        y[0] = m[0] + sum, y[1] = difference + m[3];
        return;
    }
    const oc_vector far_sum = m[3] + m[4], far_difference = m[3] - m[4];
    y[0] = m[0] + sum + far_sum, y[1] = oc_times_plus(2, far_difference, difference);
    y[2] = oc_times_plus(4, far_sum, sum), y[3] = oc_times_plus(8, far_difference, difference) + m[5];
}

/* Applies `along` down the columns of a square of vectors, and then across its rows. */
#define OC_BOTH_WAYS(along, from, to, read, write)                                                                     \
    do {                                                                                                               \
        oc_vector half[6][6], line[6], done[6];                                                                        \
        OC_UNROLL for (int j = 0; j < from; j++) {                                                                     \
            OC_UNROLL for (int i = 0; i < from; i++) line[i] = read;                                                   \
            along(line, done, side);                                                                                   \
            OC_UNROLL for (int i = 0; i < to; i++) half[i][j] = done[i];                                               \
        }                                                                                                              \
        OC_UNROLL for (int i = 0; i < to; i++) {                                                                       \
            along(half[i], done, side);                                                                                \
            OC_UNROLL for (int j = 0; j < to; j++) write;                                                              \
        }                                                                                                              \
    } while (0)

/* The sum of squares over the channels of a pixel that is neither an outlier nor blank: the upper quartile of a
 * few, spread over the image. Infinite if all those are blank. */
OC_SHARED float oc_usual_energy(const oc_winograd_job *job, const float *image) {
    const int64_t pixels = job->down.input * job->across.input;
    float sorted[OC_PROBED_PIXELS];
    int found = 0;
    for (int probe = 0; probe < OC_PROBED_PIXELS && pixels > 0; probe++) {
        /* Steps of the golden ratio fall on no one row or column. */
        const float *pixel = image + (int64_t)((uint64_t)(uint16_t)(probe * 40503 + 20251) * (uint64_t)pixels >> 16) * job->channels;
        oc_vector sum = {0};
        for (int64_t at = 0; at < job->channels; at += OC_LANES) sum = oc_fma(oc_load(pixel + at, OC_LANES), oc_load(pixel + at, OC_LANES), sum);
        const float energy = oc_add_lanes(sum);
        if (!(energy > 0)) continue;
        int place = found++;
        for (; place > 0 && sorted[place - 1] > energy; place--) sorted[place] = sorted[place - 1];
        sorted[place] = energy;
    }
    return found ? sorted[(found - 1) * 3 / 4] : INFINITY;
}

/* One tap's weights for sixteen channels from `start`, and a vector of columns from `column`. */
OC_INLINE void oc_tap_weights(const oc_winograd_job *job, const float *filters, int64_t column, int64_t start, int tap, oc_vector *weights) {
    if (job->loader) {
        const oc_stored_block block = {(const char *)filters + column / OC_PANEL * job->panel_bytes, 0, 1, tap * job->channels + start, OC_PANEL};
        float room[OC_PANEL * OC_PANEL];
        const float *panel = oc_as_floats(job, &block, room);
        for (int channel = 0; channel < OC_PANEL; channel++) weights[channel] = oc_load(panel + channel * OC_PANEL + column % OC_PANEL, OC_LANES);
        return;
    }
    /* Taken back from their transforms. */
    const int64_t side = job->patch, span = side + 2, step = oc_padded(job->columns) * job->channels;
    const float first = side == 4 ? 4 : 1, middle = side == 4 ? -3 : 1;
    const float back[3][6] = {{first}, {0, middle, -middle}, {0, 0, 0, side == 2, 0, side == 4}};
    filters += (column / OC_PANEL * job->channels + start) * OC_PANEL + column % OC_PANEL;
    for (int64_t i = 0; i < span; i++)
        for (int64_t j = 0; j < span; j++) {
            const float share = back[tap / 3][i] * back[tap % 3][j];
            for (int channel = 0; share != 0 && channel < OC_PANEL; channel++)
                weights[channel] += share * oc_load(filters + (i * span + j) * step + channel * OC_PANEL, OC_LANES);
        }
}

/* The transforms would spread an infinity, a NaN, or the rounding of an outlier over a whole patch. So such a patch is
 * summed plainly instead. */
OC_SHARED void oc_plain_patch(const oc_winograd_job *job, const float *const *inputs, const float *filters, int64_t column, float *out) {
    const int64_t side = job->patch, span = side + 2;
    for (int64_t pixel = 0; pixel < side * side; pixel++) oc_store(out + pixel * OC_WINOGRAD_COLUMNS, oc_splat(0), OC_LANES);
    for (int64_t start = 0; start < job->channels; start += OC_PANEL)
        for (int tap = 0; tap < 9; tap++) {
            oc_vector weights[OC_PANEL] = {{0}};
            oc_tap_weights(job, filters, column, start, tap, weights);
            for (int64_t y = 0; y < side; y++)
                for (int64_t x = 0; x < side; x++) {
                    const float *pixel = inputs[(y + tap / 3) * span + x + tap % 3] + start;
                    float *to = out + (y * side + x) * OC_WINOGRAD_COLUMNS;
                    oc_vector sum = {0};
                    for (int channel = 0; channel < OC_PANEL; channel++) sum = oc_times_plus(pixel[channel], weights[channel], sum);
                    oc_store(to, oc_load(to, OC_LANES) + sum, OC_LANES);
                }
        }
}

/* One row of a patch's points, from `floats` of each of nine taps. */
OC_INLINE void oc_transform_taps(const float *taps, int64_t tap_step, float *points, int64_t floats, const int row, const int side) {
    for (int64_t at = 0; at < floats; at += OC_LANES) {
        oc_vector column[3], line[3], done[6];
        OC_UNROLL for (int j = 0; j < 3; j++) {
            OC_UNROLL for (int i = 0; i < 3; i++) column[i] = oc_load(taps + (i * 3 + j) * tap_step + at, OC_LANES);
            oc_spread_taps(column, done, side);
            line[j] = done[row];
        }
        oc_spread_taps(line, done, side);
        OC_UNROLL for (int j = 0; j < side + 2; j++) oc_store(points + j * OC_POINT_STEP + at, done[j], OC_LANES);
    }
}

OC_SHARED void oc_transform_row(const float *taps, int64_t tap_step, float *points, int64_t floats, int row, int side) {
    OC_UNROLL for (int each = 0; each < 6; each++) {
        if (side == 4 && row == each) oc_transform_taps(taps, tap_step, points, floats, each, 4);
        if (side == 2 && row == each && each < 4) oc_transform_taps(taps, tap_step, points, floats, each, 2);
    }
}

/* For one row of a patch's points, `product` by up to OC_TILE_PANELS panels of filters, transformed into `points`. */
OC_INLINE void oc_multiply_row_of_points(const oc_winograd_job *job, oc_product *product, int64_t rows, const float *taps, int64_t panels,
                                         int row, float *points, int64_t spread_step, int64_t sums_step) {
    const int span = (int)job->patch + 2;
    const int64_t most_depth = OC_WINOGRAD_CHANNELS / OC_TILE_PANELS, tap_step = job->channels * OC_PANEL;
    for (int64_t start = 0; start < job->channels; start += most_depth) {
        oc_product part = *product;
        part.depth = oc_min(most_depth, job->channels - start);
        part.panel_stride = part.depth * OC_PANEL;
        part.accumulate = start > 0;
        for (int64_t panel = 0; panel < panels; panel++)
            oc_transform_row(taps + panel * 9 * tap_step + start * OC_PANEL, tap_step, points + panel * part.panel_stride, part.panel_stride, row, span - 2);
        for (int point = row * span; point < (row + 1) * span; point++) {
            /* The points share out the prefetching of the next columns' filters. */
            part.ahead = product->ahead;
            product->ahead += (uintptr_t)(panels * job->panel_bytes * part.depth / (job->channels * span * span));
            part.offset = point * spread_step + start;
            part.panels = points + (point - row * span) * OC_POINT_STEP;
            part.sums = product->sums + point * sums_step;
            oc_multiply(&part, rows, panels * OC_PANEL, NULL);
        }
    }
}

/* For every point of a patch, `product` by some columns of filters. Float32 filters are read once for each row of
 * points, whose inputs then stay in the second-level cache. Widened ones take that place themselves, a tile at a time. */
OC_FUNCTION void oc_multiply_transforming(const oc_winograd_job *job, oc_product product, int64_t rows, const char *stored, int64_t columns,
                                          int64_t spread_step, int64_t sums_step) {
    const int span = (int)job->patch + 2;
    const int64_t panels = oc_padded(columns) / OC_PANEL, together = job->loader->widen ? OC_TILE_PANELS : panels, steps = 9 * job->channels;
    float *const sums = product.sums, *points = sums + span * span * sums_step;
    product.ahead = (uintptr_t)stored + (uintptr_t)(together * job->panel_bytes);
    for (int64_t first = 0; first < panels; first += together) {
        const oc_stored_block block = {stored + first * job->panel_bytes, job->panel_bytes, oc_min(together, panels - first), 0, steps};
        const float *taps = oc_as_floats(job, &block, points + span * OC_POINT_STEP);
        for (int row = 0; row < span; row++)
            for (int64_t panel = 0; panel < block.panels; panel += OC_TILE_PANELS) {
                product.sums = sums + (first + panel) * OC_PANEL;
                oc_multiply_row_of_points(job, &product, rows, taps + panel * steps * OC_PANEL, oc_min(OC_TILE_PANELS, block.panels - panel),
                                          row, points, spread_step, sums_step);
            }
    }
}

OC_INLINE void oc_winograd_block(oc_frame *frame, const oc_winograd_job *job, int64_t task, float *scratch, const int side) {
    const int span = side + 2;
    const int64_t channels = job->channels, first = task / job->groups * job->block;
    const int64_t count = oc_min(job->block, job->patches - first), point_step = oc_padded(job->columns) * channels;
    /* A line more than their size apart, so that the points of a patch fall in different cache sets. */
    const int64_t spread_step = job->block * channels + OC_PANEL, sums_step = job->block * OC_WINOGRAD_COLUMNS + OC_PANEL;
    float *zeros = scratch, *pixels = zeros + channels, *spread = pixels + OC_LARGEST_PATCH * OC_WINOGRAD_COLUMNS;
    float *sums = spread + span * span * spread_step;
    const float *filters = job->filters(frame, 0), *inputs[36], *rows[OC_MOST_PATCHES];
    memset(zeros, 0, (size_t)channels * sizeof(float));

    bool has_outlier[OC_MOST_PATCHES];
    float most_energy = 0;
    for (int64_t number = 0, item = -1; number < count; number++) {
        const oc_patch patch = oc_patch_at(job, first + number, side);
        if (patch.item != item) most_energy = oc_usual_energy(job, job->image(frame, item = patch.item)) * (OC_OUTLIER_ENERGY * span * span);
        oc_patch_inputs(frame, job, patch, zeros, inputs, span);
        rows[number] = spread + number * channels;
        oc_vector energies[2] = {{0}};
        for (int64_t at = 0; at < channels; at += OC_LANES)
            OC_BOTH_WAYS(oc_spread, span, span, oc_load_adding_square(inputs[i * span + j] + at, &energies[i % 2]),
                         oc_store(spread + (i * span + j) * spread_step + number * channels + at, done[j], OC_LANES));
        has_outlier[number] = oc_add_lanes(energies[0] + energies[1]) > most_energy;
    }
    oc_pad_rows(rows, count);

    const int64_t blocks = oc_ceil_divide(job->columns, OC_WINOGRAD_COLUMNS), group = task % job->groups;
    for (int64_t block = blocks * group / job->groups; block < blocks * (group + 1) / job->groups; block++) {
        const int64_t column = block * OC_WINOGRAD_COLUMNS, columns = oc_min(OC_WINOGRAD_COLUMNS, job->columns - column);
        oc_product product = {.rows = rows, .depth = channels, .panel_stride = channels * OC_PANEL, .sums = sums, .sums_stride = OC_WINOGRAD_COLUMNS};
        if (job->transforming) {
            const char *stored = (const char *)filters + column / OC_PANEL * job->panel_bytes;
            job->transforming(job, product, count, stored, columns, spread_step, sums_step);
        } else {
            const float *next = block + 1 < blocks ? filters + (column + OC_WINOGRAD_COLUMNS) * channels : filters;
            for (int point = 0; point < span * span; point++, product.offset += spread_step, product.sums += sums_step) {
                product.panels = filters + column * channels + point * point_step;
                product.ahead = (uintptr_t)(point + 1 < span * span ? product.panels + point_step : next);
                oc_multiply(&product, count, columns, NULL);
            }
        }
        for (int64_t number = 0; number < count; number++) {
            const oc_patch patch = oc_patch_at(job, first + number, side);
            for (int64_t at = 0; at < columns; at += OC_LANES) {
                oc_vector all = {0};
                OC_BOTH_WAYS(oc_gather, span, side, oc_load(sums + (i * span + j) * sums_step + number * OC_WINOGRAD_COLUMNS + at, OC_LANES),
                             (oc_store(pixels + (i * side + j) * OC_WINOGRAD_COLUMNS + at, done[j], OC_LANES), all += done[j]));
                if (__builtin_expect(isfinite(oc_add_lanes(all)) && !has_outlier[number], 1)) continue;
                oc_patch_inputs(frame, job, patch, zeros, inputs, span);
                oc_plain_patch(job, inputs, filters, column + at, pixels + at);
            }
            for (int64_t i = 0; i < oc_min(side, job->down.output - patch.y); i++) {
                const int64_t row = (patch.item * job->down.output + patch.y + i) * job->across.output + patch.x;
                job->finish(frame, &(oc_tile){pixels + i * side * OC_WINOGRAD_COLUMNS, OC_WINOGRAD_COLUMNS, 0, row,
                                              oc_min(side, job->across.output - patch.x), column, columns});
            }
        }
    }
}

OC_FUNCTION void oc_winograd_2(oc_frame *frame, const void *job, int64_t task, float *scratch) { oc_winograd_block(frame, job, task, scratch, 2); }
OC_FUNCTION void oc_winograd_4(oc_frame *frame, const void *job, int64_t task, float *scratch) { oc_winograd_block(frame, job, task, scratch, 4); }

OC_SHARED int64_t oc_winograd_tasks(oc_winograd_job *job, int threads) {
    if (job->rows <= 0) return 0;
    job->patches = job->rows / (job->down.output * job->across.output) * oc_ceil_divide(job->down.output, job->patch) *
                   oc_ceil_divide(job->across.output, job->patch);
    /* Threads divide the columns first, since each block of patches reads all the filters of its columns. */
    const int64_t columns = oc_ceil_divide(job->columns, OC_WINOGRAD_COLUMNS);
    int64_t blocks = oc_ceil_divide(job->patches, job->patches_per_block);
    job->groups = blocks >= 4 * threads ? 1 : oc_min(columns, threads);
    const int64_t sharing = oc_ceil_divide(threads, job->groups);
    blocks = oc_ceil_divide(blocks, sharing) * sharing;
    job->block = oc_ceil_divide(oc_ceil_divide(job->patches, blocks), OC_TILE_ROWS) * OC_TILE_ROWS;
    return oc_ceil_divide(job->patches, job->block) * job->groups;
}

/* Inlined where the job is constant, so the library keeps only the patch sizes that the model uses. */
OC_INLINE void oc_winograd(oc_frame *frame, oc_winograd_job *job) {
    oc_task *task = job->patch == 4 ? oc_winograd_4 : oc_winograd_2;
    frame->run(frame, task, job, oc_winograd_tasks(job, frame->threads), true);
}

OC_INLINE void oc_widening_winograd(oc_frame *frame, oc_winograd_job *job) {
    job->transforming = oc_multiply_transforming;
    oc_winograd(frame, job);
}

#endif
