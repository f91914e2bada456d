/* Dense convolution of a uint8 image by int8 filters.
 *
 * The image is read where it lies, through an indirection table that holds an address for each pixel of a strip and
 * each tap. The register tile is the instruction set's, up to 6 pixels by 4 vectors of output channels. Narrower tiles
 * of 2 and 1 vectors take the last channels, and tiles of one row the last pixels. */
#ifndef OC_CONVOLUTION_INT8_H
#define OC_CONVOLUTION_INT8_H

#include "requantize.h"

enum {
    OC_CONV_TILE_ROWS = 6,       /* The height of the tallest register tile. */
    OC_CONV_TILE_COLUMNS = 64,   /* The width of the widest. */
    OC_CONV_BLOCK_ROWS = 96,     /* The pixels in a task, where the filters are small. */
    OC_CONV_SHARING_TILES = 8,   /* This many tiles of small groups share a strip's indirection table. */
    OC_L2_FILTER_BYTES = 196608, /* This much of the filters stays in the L2 cache while pixels stream past. */
};

typedef oc_quantized_job oc_convolution_int8_job;

/* One task's view of the job, at the columns of one register tile. */
typedef struct {
    oc_destination to;
    oc_int32s initial_sums[4];
    const oc_quantized_job *job;
    int64_t group, column, columns;
    int64_t words, lines; /* The lines of a panel of filters at one tap, and at all taps. */
    int64_t outputs;      /* The output channels of all groups. */
    int log2_vectors;     /* The tile is 1, 2 or 4 vectors wide. */
    const uint8_t *image;
    const uint8_t *padding;        /* A pixel that holds the zero point. */
    int64_t first_channel;         /* The group's first channel in the image. */
    const float *filters, *params; /* They start at `column`. */
    float *tile;
    const uint8_t **indirection;       /* For each tap, the address that each row of a strip reads. */
    uintptr_t prefetch, prefetch_step; /* The strips share out the prefetching of the next columns' filters. */
} oc_conv_block;

/* Adds the products of one tap to `sums`, and leaves `filters` and `prefetch` at the next tap. `pixel` is an expression
 * of `row`, and each panel reads `panel_channels` further into it than the panel before. */
#define OC_ADD_TAP(pixel, panel_channels)                                                                              \
    for (int64_t word = 0;;) {                                                                                         \
        oc_int32s weights[4];                                                                                          \
        __builtin_prefetch((const void *)prefetch, 0, 2);                                                              \
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)                                                   \
            weights[vector] = (oc_int32s)oc_load(filters + oc_column_offset(vector * OC_LANES, lines), OC_LANES);      \
        OC_UNROLLED_FOR (int row = 0; row < rows; row++) {                                                             \
            OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {                                             \
                const int panel = vector * OC_LANES / OC_PANEL;                                                        \
                const oc_int32s codes = oc_splat_word((pixel) + panel * (panel_channels) + 4 * word);                  \
                sums[row][vector] = isa->dot(sums[row][vector], codes, weights[vector]);                               \
            }                                                                                                          \
        }                                                                                                              \
        filters += OC_PANEL;                                                                                           \
        prefetch += prefetch_step;                                                                                     \
        if (++word == words) break;                                                                                    \
    }

/* This is the general microkernel, which leaves its sums in the block's tile. Nothing else is in this function, since
 * GCC would spill the sums to make room for it. */
OC_INLINE void oc_window_microkernel(oc_conv_block *block, int64_t panel_channels, const int rows, const int vectors,
                                     const oc_int8_isa *isa) {
    const int64_t words = block->words;
    const int64_t lines = block->lines;
    const int64_t first_channel = block->first_channel;
    const uintptr_t prefetch_step = block->prefetch_step;
    uintptr_t prefetch = block->prefetch;
    const float *filters = block->filters;
    const float *const end = filters + lines * OC_PANEL;
    const uint8_t *const *table = block->indirection;
    const uint8_t *pixels[OC_CONV_TILE_ROWS];
    oc_int32s sums[OC_CONV_TILE_ROWS][4];
    OC_UNROLLED_FOR (int row = 0; row < rows; row++)
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) sums[row][vector] = block->initial_sums[vector];
    do {
        OC_UNROLLED_FOR (int row = 0; row < rows; row++) pixels[row] = table[row] + first_channel;
        table += OC_CONV_TILE_ROWS;
        OC_ADD_TAP(pixels[row], panel_channels)
    } while (filters < end);
    block->prefetch = prefetch;
    float *const tile = block->tile;
    OC_UNROLLED_FOR (int row = 0; row < rows; row++)
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
            oc_store(tile + row * OC_CONV_TILE_COLUMNS + vector * OC_LANES, (oc_vector)sums[row][vector], OC_LANES);
}

/* This is the microkernel of a 1x1 convolution, from pixel `first` on. Its few products leave no time for a trip
 * through memory, so the sums are requantised in their registers. */
OC_INLINE void oc_pointwise_microkernel(oc_conv_block *block, int64_t first, const int rows, const int vectors,
                                        const oc_int8_isa *isa) {
    const int64_t words = block->words;
    const int64_t lines = words;
    const int64_t channels = block->job->channels;
    const uintptr_t prefetch_step = block->prefetch_step;
    uintptr_t prefetch = block->prefetch;
    const float *filters = block->filters;
    const uint8_t *const image = block->image + first * channels + block->first_channel;
    oc_int32s sums[OC_CONV_TILE_ROWS][4];
    OC_UNROLLED_FOR (int row = 0; row < rows; row++)
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) sums[row][vector] = block->initial_sums[vector];
    OC_ADD_TAP(image + row * channels, 0)
    block->prefetch = prefetch;

    oc_vector x[OC_CONV_TILE_ROWS][4];
    OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
        OC_UNROLLED_FOR (int row = 0; row < rows; row++)
            x[row][vector] =
                oc_scale_sum(sums[row][vector], block->params + oc_column_offset(vector * OC_LANES, OC_PARAM_LINES));
    const int64_t outputs = block->outputs;
    const int64_t offset = first * outputs + block->group * block->job->columns + block->column;
    const int64_t last_lanes = block->columns - (vectors - 1) * OC_LANES;
    const oc_destination to = block->to;
#define OC_ADD_ADDEND(mode)                                                                                            \
    OC_UNROLLED_FOR (int row = 0; row < rows; row++) {                                                                 \
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {                                                 \
            const int64_t lanes = vector == vectors - 1 ? last_lanes : OC_LANES;                                       \
            const float *params = block->params + oc_column_offset(vector * OC_LANES, OC_PARAM_LINES);                 \
            x[row][vector] =                                                                                           \
                oc_add_addend(&to, params, offset + row * outputs + vector * OC_LANES, x[row][vector], lanes, mode);   \
        }                                                                                                              \
    }
    if (to.mode == OC_ADD_CODES) OC_ADD_ADDEND(OC_ADD_CODES);
    if (to.mode == OC_ADD_FLOATS) OC_ADD_ADDEND(OC_ADD_FLOATS);
#undef OC_ADD_ADDEND
    OC_UNROLLED_FOR (int row = 0; row < rows; row += 2)
        oc_write_two_rows(&to, offset + row * outputs, outputs, x + row, block->columns, vectors);
}

/* The microkernels of one instruction set. Each table is indexed by a block's `log2_vectors`. */
typedef struct {
    int rows, vectors, bias;
    void (*tall[3])(oc_conv_block *block);
    void (*one_row[3])(oc_conv_block *block);
    void (*pointwise[3])(oc_conv_block *block, int64_t first);
} oc_conv_kernels;

/* The grouped forms are for a job that has a group in each panel. */
#define OC_DEFINE_CONV_WIDTH(isa, vectors)                                                                             \
    OC_FUNCTION void oc_tall_##isa##_##vectors(oc_conv_block *block) {                                                 \
        oc_window_microkernel(block, 0, oc_##isa.rows, vectors, &oc_##isa);                                            \
    }                                                                                                                  \
    OC_FUNCTION void oc_one_row_##isa##_##vectors(oc_conv_block *block) {                                              \
        oc_window_microkernel(block, 0, 1, vectors, &oc_##isa);                                                        \
    }                                                                                                                  \
    OC_FUNCTION void oc_grouped_tall_##isa##_##vectors(oc_conv_block *block) {                                         \
        oc_window_microkernel(block, OC_PANEL, oc_##isa.rows, vectors, &oc_##isa);                                     \
    }                                                                                                                  \
    OC_FUNCTION void oc_grouped_one_row_##isa##_##vectors(oc_conv_block *block) {                                      \
        oc_window_microkernel(block, OC_PANEL, 1, vectors, &oc_##isa);                                                 \
    }                                                                                                                  \
    OC_FUNCTION void oc_pointwise_##isa##_##vectors(oc_conv_block *block, int64_t first) {                             \
        oc_pointwise_microkernel(block, first, oc_##isa.rows, vectors, &oc_##isa);                                     \
    }
#define OC_DEFINE_CONV_KERNELS(isa)                                                                                    \
    OC_DEFINE_CONV_WIDTH(isa, 1) OC_DEFINE_CONV_WIDTH(isa, 2) OC_DEFINE_CONV_WIDTH(isa, 4)
OC_INT8_ISAS(OC_DEFINE_CONV_KERNELS)

/* This is inlined where `range` is a constant, so the library keeps only the microkernels that the model can use. */
OC_INLINE oc_conv_kernels oc_choose_conv_kernels(const oc_frame *frame, oc_int8_range range, bool group_per_panel) {
#define OC_WIDTHS(kind, isa) {kind##_##isa##_1, kind##_##isa##_2, oc_##isa.vectors == 4 ? kind##_##isa##_4 : NULL}
#define OC_KERNELS(isa, ...) (oc_conv_kernels){oc_##isa.rows, oc_##isa.vectors, oc_##isa.bias, __VA_ARGS__}
#define OC_TRY(isa)                                                                                                    \
    if (group_per_panel && oc_int8_isa_suits(&oc_##isa, frame, range))                                                 \
        return OC_KERNELS(isa, OC_WIDTHS(oc_grouped_tall, isa), OC_WIDTHS(oc_grouped_one_row, isa), {NULL});           \
    if (oc_int8_isa_suits(&oc_##isa, frame, range))                                                                    \
        return OC_KERNELS(isa, OC_WIDTHS(oc_tall, isa), OC_WIDTHS(oc_one_row, isa), OC_WIDTHS(oc_pointwise, isa));
    OC_INT8_ISAS(OC_TRY)
#undef OC_TRY
#undef OC_KERNELS
#undef OC_WIDTHS
    __builtin_unreachable();
}

/* An output pixel, both as an index and as its item in the batch and its position there. */
typedef struct {
    int64_t pixel, item, y, x;
} oc_cursor;

OC_INLINE oc_cursor oc_cursor_at(const oc_quantized_job *job, int64_t pixel) {
    const int64_t width = job->across.output;
    const int64_t height = job->down.output;
    return (oc_cursor){pixel, pixel / width / height, pixel / width % height, pixel % width};
}

/* Fills the indirection table for `rows` pixels, and moves the cursor past them. A tap outside the image points at the
 * padding, so the microkernels have no edges. */
OC_INLINE void oc_fill_indirection(const oc_conv_block *block, oc_cursor *cursor, int rows) {
    const oc_window_axis down = block->job->down;
    const oc_window_axis across = block->job->across;
    const int64_t channels = block->job->channels;
    const int64_t step = across.stride * channels;
    const uint8_t *const image = block->image;
    const uint8_t *const padding = block->padding;
    for (int row = 0; row < rows;) {
        const int64_t top = cursor->y * down.stride - down.before;
        const int64_t left = cursor->x * across.stride - across.before;
        const int count =
            (int)oc_min(rows - row, across.output - cursor->x); /* The pixels in this line of the result. */
        const uint8_t **entries = block->indirection + row;
        for (int64_t line = 0, y = top; line < down.taps; line++, y += down.dilation) {
            /* A line above or below the image has no width, so that one comparison finds all padding. */
            const uint64_t width = (uint64_t)y < (uint64_t)down.input ? (uint64_t)across.input : 0;
            for (int64_t tap = 0, x = left; tap < across.taps;
                 tap++, x += across.dilation, entries += OC_CONV_TILE_ROWS) {
                const int64_t offset = ((cursor->item * down.input + y) * across.input + x) * channels;
                if (count == OC_CONV_TILE_ROWS && x >= 0 &&
                    (uint64_t)(x + (OC_CONV_TILE_ROWS - 1) * across.stride) < width) {
                    OC_UNROLLED_FOR (int pixel = 0; pixel < OC_CONV_TILE_ROWS; pixel++)
                        entries[pixel] = image + offset + pixel * step;
                } else {
                    for (int pixel = 0; pixel < count; pixel++)
                        entries[pixel] =
                            (uint64_t)(x + pixel * across.stride) < width ? image + (offset + pixel * step) : padding;
                }
            }
        }
        row += count;
        cursor->x += count;
        if (cursor->x == across.output) {
            cursor->x = 0;
            cursor->y++;
        }
        if (cursor->y == down.output) {
            cursor->y = 0;
            cursor->item++;
        }
    }
    cursor->pixel += rows;
}

/* Turns the sums in the block's tile into the results of `rows` pixels, from `first` on. */
OC_INLINE void oc_finish_conv_tile(oc_frame *frame, const oc_conv_block *block, int64_t first, int rows,
                                   const int vectors) {
    const oc_destination to = block->to;
    const int64_t outputs = block->outputs;
    const int64_t columns = block->columns;
    int64_t offset = first * outputs + block->group * block->job->columns + block->column;
    const float *const params = block->params;
    float *sums = block->tile;
    for (int row = 0; row < rows; row++, offset += outputs, sums += OC_CONV_TILE_COLUMNS) {
        oc_vector x[4];
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
            x[vector] = oc_scale_sum((oc_int32s)oc_load(sums + vector * OC_LANES, OC_LANES),
                                     params + oc_column_offset(vector * OC_LANES, OC_PARAM_LINES));
        if (to.mode == OC_TO_FLOATS) {
            OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
                oc_store(sums + vector * OC_LANES, x[vector], OC_LANES);
            continue;
        }
        if (to.mode != OC_TO_CODES) {
            OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {
                const int64_t lanes = oc_min(OC_LANES, columns - vector * OC_LANES);
                x[vector] = oc_add_addend(&to, params + oc_column_offset(vector * OC_LANES, OC_PARAM_LINES),
                                          offset + vector * OC_LANES, x[vector], lanes, to.mode);
            }
        }
        oc_write_row(&to, offset, x, columns, vectors);
    }
    if (to.mode == OC_TO_FLOATS)
        block->job->finish(frame, &(oc_tile){.values = block->tile,
                                             .stride = OC_CONV_TILE_COLUMNS,
                                             .batch = block->group,
                                             .row = first,
                                             .rows = rows,
                                             .column = block->column,
                                             .columns = columns});
}

/* Computes the pixels from `first` to `end`, for `count` neighbouring blocks. Those share each strip's indirection
 * table, and together write whole cache lines. */
OC_SHARED void oc_convolve_pixels(oc_frame *frame, oc_conv_block *blocks, int count, const oc_conv_kernels *kernels,
                                  int64_t first, int64_t end) {
    const oc_window_axis down = blocks->job->down;
    const oc_window_axis across = blocks->job->across;
    const int height = kernels->rows;
    const bool is_pointwise = kernels->pointwise[0] && blocks->lines == blocks->words &&
                              down.stride * across.stride == 1 && down.before == 0 && across.before == 0 &&
                              down.input == down.output && across.input == across.output &&
                              blocks->to.mode != OC_TO_FLOATS;
    oc_cursor cursor = {first, 0, 0, 0};
    bool has_position = false; /* Until then, only the cursor's index is right. Finding the rest takes divisions. */
    while (cursor.pixel < end) {
        /* A tall tile costs about what two single rows do, so it is quicker to compute some rows again. */
        if (end - cursor.pixel < height && end - cursor.pixel > 2 && end - first >= height) {
            cursor.pixel = end - height;
            has_position = false;
        }
        const int64_t start = cursor.pixel;
        const int rows = end - start >= height ? height : 1;
        if (is_pointwise && rows == height) {
            for (oc_conv_block *block = blocks; block < blocks + count; block++)
                kernels->pointwise[block->log2_vectors](block, start);
            cursor.pixel += height;
            continue;
        }
        if (!has_position) {
            cursor = oc_cursor_at(blocks->job, start);
            has_position = true;
        }
        oc_fill_indirection(blocks, &cursor, rows);
        for (oc_conv_block *block = blocks; block < blocks + count; block++) {
            (rows == height ? kernels->tall : kernels->one_row)[block->log2_vectors](block);
            if (block->log2_vectors == 2) oc_finish_conv_tile(frame, block, start, rows, 4);
            else if (block->log2_vectors == 1) oc_finish_conv_tile(frame, block, start, rows, 2);
            else oc_finish_conv_tile(frame, block, start, rows, 1);
        }
    }
}

/* The division of a job into tasks, each of which takes some pixels, some columns and some groups. */
typedef struct {
    const oc_quantized_job *job;
    const oc_conv_kernels *kernels;
    int64_t block_rows, block_columns, block_groups;
    int64_t row_blocks, column_blocks;
} oc_conv_plan;

/* The scratch holds one tile, the indirection table, and the padding. */
OC_FUNCTION void oc_convolution_int8_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_conv_plan *plan = argument;
    const oc_quantized_job *job = plan->job;
    const oc_conv_kernels *kernels = plan->kernels;
    const int64_t taps = job->down.taps * job->across.taps;
    const int64_t lines = taps * job->words;
    const int64_t first_row = task % plan->row_blocks * plan->block_rows;
    const int64_t rows = oc_min(plan->block_rows, job->rows - first_row);
    const int64_t first_column = task / plan->row_blocks % plan->column_blocks * plan->block_columns;
    const int64_t end_column = oc_min(first_column + plan->block_columns, job->columns);
    const int64_t first_group = task / plan->row_blocks / plan->column_blocks * plan->block_groups;
    const int64_t end_group = oc_min(first_group + plan->block_groups, job->batches);

    oc_conv_block block;
    block.to = oc_destination_of(frame, job);
    block.job = job;
    block.words = job->words;
    block.lines = lines;
    block.outputs = job->batches * job->columns;
    block.image = job->image(frame, 0);
    block.tile = scratch;
    block.indirection = (const uint8_t **)(void *)(scratch + OC_CONV_TILE_ROWS * OC_CONV_TILE_COLUMNS);
    block.padding =
        memset(block.indirection + taps * OC_CONV_TILE_ROWS, job->zero_point, (size_t)(job->channels + 4 * job->words));
    const int64_t strips = oc_max(rows / kernels->rows, 1);
    block.prefetch_step = (uintptr_t)oc_min(OC_LINE_BYTES, oc_ceil_divide(4 * kernels->vectors * OC_LANES, strips));

    /* Blocks are collected until there are `max_pending`, and then run over the pixels together. */
    oc_conv_block pending[OC_CONV_SHARING_TILES];
    const int max_pending =
        plan->block_groups > 1 ? OC_CONV_SHARING_TILES : OC_CONV_TILE_COLUMNS / (kernels->vectors * OC_LANES);
    int count = 0;
    for (block.group = first_group; block.group < end_group; block.group++) {
        const float *filters = job->filters(frame, block.group);
        const float *params = job->channel_params(frame, block.group);
        for (block.column = first_column; block.column < end_column; block.column += block.columns) {
            block.log2_vectors = (int)oc_min(kernels->vectors, oc_ceil_divide(end_column - block.column, OC_LANES)) / 2;
            block.columns = oc_min(OC_LANES << block.log2_vectors, end_column - block.column);
            block.first_channel =
                job->group_per_panel ? block.column & -OC_PANEL : block.group * (job->channels / job->batches);
            block.filters = filters + oc_column_offset(block.column, lines);
            block.params = params + oc_column_offset(block.column, OC_PARAM_LINES);
            block.prefetch = (uintptr_t)block.filters + (uintptr_t)(4 * lines * max_pending * oc_padded(block.columns));
            for (int vector = 0; vector < 1 << block.log2_vectors; vector++) {
                const float *vector_params = block.params + oc_column_offset(vector * OC_LANES, OC_PARAM_LINES);
                block.initial_sums[vector] = oc_initial_sum(vector_params, job->zero_point, kernels->bias);
            }
            pending[count++] = block;
            if (count < max_pending) continue;
            oc_convolve_pixels(frame, pending, count, kernels, first_row, first_row + rows);
            count = 0;
        }
    }
    if (count > 0) oc_convolve_pixels(frame, pending, count, kernels, first_row, first_row + rows);
}

OC_SHARED void oc_run_convolution_int8(oc_frame *frame, const oc_quantized_job *job, const oc_conv_kernels *kernels) {
    if (job->rows <= 0) return;
    const int64_t lines = job->words * job->down.taps * job->across.taps;
    const bool fits_cache = 4 * lines * job->columns <= OC_L2_FILTER_BYTES && job->rows >= OC_CONV_BLOCK_ROWS;
    oc_conv_plan plan = {
        .job = job, .kernels = kernels, .block_columns = fits_cache ? job->columns : OC_CONV_TILE_COLUMNS};
    plan.column_blocks = oc_ceil_divide(job->columns, plan.block_columns);
    /* Small groups share a task until their pixels fill two cache lines. */
    plan.block_groups = oc_min(job->batches, oc_max(1, 2 * OC_CONV_TILE_COLUMNS / job->columns));
    const int64_t tasks_per_row_block = oc_ceil_divide(job->batches, plan.block_groups) * plan.column_blocks;

    /* Few products make a short row, and a task then takes more rows, to repay what starting it costs. */
    const int64_t max_rows =
        fits_cache ? oc_max(OC_CONV_BLOCK_ROWS, OC_L2_FILTER_BYTES / (lines * job->columns)) : 4 * OC_CONV_BLOCK_ROWS;
    int64_t row_blocks = oc_ceil_divide(job->rows, max_rows);
    /* Threads need several tasks each to finish together, but a block needs rows enough to repay its filters. */
    enum { TASKS_PER_THREAD = 4, MIN_ROWS = 2 * OC_CONV_TILE_ROWS };
    if (frame->threads > 1) {
        const int64_t wanted = oc_ceil_divide(TASKS_PER_THREAD * frame->threads, tasks_per_row_block);
        row_blocks = oc_max(row_blocks, oc_min(wanted, job->rows / MIN_ROWS));
    }
    plan.block_rows = oc_ceil_divide(job->rows, row_blocks * kernels->rows) * kernels->rows;
    plan.row_blocks = oc_ceil_divide(job->rows, plan.block_rows);

    const double work = (double)job->batches * (double)oc_max(job->rows, 4) * (double)job->columns * (double)lines;
    frame->run(frame, oc_convolution_int8_task, &plan, plan.row_blocks * tasks_per_row_block,
               work > 2.0 * OC_WORTH_SHARING * OC_LANES);
}

OC_INLINE void oc_convolution_int8(oc_frame *frame, const oc_quantized_job *job) {
    const oc_conv_kernels kernels = oc_choose_conv_kernels(frame, job->range, job->group_per_panel);
    oc_run_convolution_int8(frame, job, &kernels);
}

#endif
