/* Dense convolution of levels by int8 filters. It reads the image where it lies, and copies none of it. */
#ifndef OC_CONVOLUTION_INT8_H
#define OC_CONVOLUTION_INT8_H

#include "requantize.h"

enum {
    OC_LEVEL_ROWS = 6,              /* The tallest register tile, */
    OC_LEVEL_COLUMNS = 64,          /* and the widest. */
    OC_LEVEL_BLOCK_ROWS = 96,       /* Pixels in a task, where the filters are small. */
    OC_GROUPS_TOGETHER = 8,         /* Tiles of narrow groups that share a strip's table of pixels. */
    OC_RESIDENT_FILTERS = 196608,   /* Bytes of filters that stay in the second-level cache while pixels stream past. */
};

typedef oc_levels_job oc_convolution_int8_job;

/* One task's view of the job, at the columns of one register tile. */
typedef struct {
    oc_destination to;
    oc_mask first_sums[4];
    const oc_levels_job *job;
    int64_t group, column, columns, words, lines, outputs;
    int size; /* The tile is `1 << size` vectors wide. */
    const uint8_t *image, *zeros;
    int64_t first_channel; /* Of its group. */
    const float *filters, *terms; /* From `column` on. */
    float *tile;
    const uint8_t **pixels;      /* For each tap, where each row of a strip reads. */
    uintptr_t ahead, ahead_step; /* The strips share out the prefetching of the next columns' filters. */
} oc_level_block;

#define OC_EACH_ROW OC_UNROLL for (int row = 0; row < rows; row++)
#define OC_EACH_VECTOR OC_UNROLL for (int each = 0; each < vectors; each++)

/* The products of one tap. Each panel reads `panel_channels` further on. It leaves `filters` and `ahead` at the next. */
#define OC_ADD_TAP(pixel, panel_channels)                                                                              \
    for (int64_t word = 0;;) {                                                                                         \
        oc_mask weights[4];                                                                                            \
        __builtin_prefetch((const void *)ahead, 0, 2);                                                                 \
        OC_EACH_VECTOR weights[each] = (oc_mask)oc_load(filters + oc_in_panels(each * OC_LANES, lines), OC_LANES);     \
        OC_EACH_ROW OC_EACH_VECTOR {                                                                                   \
            const oc_mask levels = oc_splat_word((pixel) + each * OC_LANES / OC_PANEL * (panel_channels) + 4 * word);  \
            sums[row][each] = isa->dot(sums[row][each], levels, weights[each]);                                        \
        }                                                                                                              \
        filters += OC_PANEL, ahead += ahead_step;                                                                      \
        if (++word == words) break;                                                                                    \
    }

/* A strip's sums, into the tile. Nothing else is in this function, since GCC would spill the sums to make room for it. */
OC_INLINE void oc_window_strip(oc_level_block *block, int64_t panel_channels, const int rows, const int vectors, const oc_int8_isa *isa) {
    const int64_t words = block->words, lines = block->lines, first_channel = block->first_channel;
    const uintptr_t ahead_step = block->ahead_step;
    uintptr_t ahead = block->ahead;
    const float *filters = block->filters, *const end = filters + lines * OC_PANEL;
    const uint8_t *const *table = block->pixels, *pixels[OC_LEVEL_ROWS];
    oc_mask sums[OC_LEVEL_ROWS][4];
    OC_EACH_ROW OC_EACH_VECTOR sums[row][each] = block->first_sums[each];
    do {
        OC_EACH_ROW pixels[row] = table[row] + first_channel;
        table += OC_LEVEL_ROWS;
        OC_ADD_TAP(pixels[row], panel_channels)
    } while (filters < end);
    block->ahead = ahead;
    float *const tile = block->tile;
    OC_EACH_ROW OC_EACH_VECTOR oc_store(tile + row * OC_LEVEL_COLUMNS + each * OC_LANES, (oc_vector)sums[row][each], OC_LANES);
}

/* A strip of a convolution of one tap, from pixel `first` on. Its few products leave no time for a trip through memory,
 * so the sums become levels in their registers. */
OC_INLINE void oc_point_strip(oc_level_block *block, int64_t first, const int rows, const int vectors, const oc_int8_isa *isa) {
    const int64_t words = block->words, lines = words, channels = block->job->channels;
    const uintptr_t ahead_step = block->ahead_step;
    uintptr_t ahead = block->ahead;
    const float *filters = block->filters;
    const uint8_t *const image = block->image + first * channels + block->first_channel;
    oc_mask sums[OC_LEVEL_ROWS][4];
    OC_EACH_ROW OC_EACH_VECTOR sums[row][each] = block->first_sums[each];
    OC_ADD_TAP(image + row * channels, 0)
    block->ahead = ahead;
    oc_vector x[OC_LEVEL_ROWS][4];
    OC_EACH_VECTOR OC_EACH_ROW x[row][each] = oc_scaled(sums[row][each], block->terms + oc_in_panels(each * OC_LANES, OC_TERM_LINES));
    const int64_t outputs = block->outputs, at = first * outputs + block->group * block->job->columns + block->column;
    const int64_t last_count = block->columns - (vectors - 1) * OC_LANES;
    const oc_destination to = block->to;
#define OC_PLUS(ending) \
    OC_EACH_ROW OC_EACH_VECTOR x[row][each] = oc_plus_addend(&to, at + row * outputs + each * OC_LANES, x[row][each], each == vectors - 1 ? last_count : OC_LANES, ending)
    if (to.ending == OC_PLUS_LEVELS) OC_PLUS(OC_PLUS_LEVELS);
    if (to.ending == OC_PLUS_FLOATS) OC_PLUS(OC_PLUS_FLOATS);
#undef OC_PLUS
    OC_UNROLL for (int row = 0; row < rows; row += 2) oc_write_two_runs(&to, at + row * outputs, outputs, x + row, block->columns, vectors);
}

/* The register tiles of one way to multiply. Each table has them one, two and four vectors wide. */
typedef struct {
    int rows, vectors, bias;
    void (*tall[3])(oc_level_block *block), (*single[3])(oc_level_block *block);
    void (*point[3])(oc_level_block *block, int64_t first);
} oc_level_tiles;

#define OC_STRIPS(isa, vectors)                                                                                        \
    OC_FUNCTION void oc_tall_##isa##_##vectors(oc_level_block *block) { oc_window_strip(block, 0, oc_##isa.rows, vectors, &oc_##isa); } \
    OC_FUNCTION void oc_single_##isa##_##vectors(oc_level_block *block) { oc_window_strip(block, 0, 1, vectors, &oc_##isa); } \
    OC_FUNCTION void oc_tall_groups_##isa##_##vectors(oc_level_block *block) { oc_window_strip(block, OC_PANEL, oc_##isa.rows, vectors, &oc_##isa); } \
    OC_FUNCTION void oc_single_groups_##isa##_##vectors(oc_level_block *block) { oc_window_strip(block, OC_PANEL, 1, vectors, &oc_##isa); } \
    OC_FUNCTION void oc_point_##isa##_##vectors(oc_level_block *block, int64_t first) { oc_point_strip(block, first, oc_##isa.rows, vectors, &oc_##isa); }
#define OC_LEVEL_TILES(isa) OC_STRIPS(isa, 1) OC_STRIPS(isa, 2) OC_STRIPS(isa, 4)
OC_INT8_ISAS(OC_LEVEL_TILES)

/* Inlined where `range` is a constant, so the library keeps only the tiles that the model can use. */
OC_INLINE oc_level_tiles oc_choose_level_tiles(const oc_frame *frame, oc_int8_range range, bool group_per_panel) {
#define OC_WIDTHS(kind, isa) {kind##_##isa##_1, kind##_##isa##_2, oc_##isa.vectors == 4 ? kind##_##isa##_4 : NULL}
#define OC_TRY(isa)                                                                                                    \
    if (group_per_panel && oc_int8_isa_suits(&oc_##isa, frame, range))                                                 \
        return (oc_level_tiles){oc_##isa.rows, oc_##isa.vectors, oc_##isa.bias, OC_WIDTHS(oc_tall_groups, isa),        \
                                OC_WIDTHS(oc_single_groups, isa), {NULL}};                                             \
    if (oc_int8_isa_suits(&oc_##isa, frame, range))                                                                    \
        return (oc_level_tiles){oc_##isa.rows, oc_##isa.vectors, oc_##isa.bias, OC_WIDTHS(oc_tall, isa),               \
                                OC_WIDTHS(oc_single, isa), OC_WIDTHS(oc_point, isa)};
    OC_INT8_ISAS(OC_TRY)
#undef OC_TRY
#undef OC_WIDTHS
    __builtin_unreachable();
}

/* An output pixel, and its number. */
typedef struct {
    int64_t number, item, y, x;
} oc_cursor;

OC_INLINE oc_cursor oc_cursor_at(const oc_levels_job *job, int64_t number) {
    return (oc_cursor){number, number / job->across.output / job->down.output, number / job->across.output % job->down.output, number % job->across.output};
}

/* Fills the table for `rows` pixels, and moves the cursor past them. The padding points at zeros, so strips have no edges. */
OC_INLINE void oc_point_at_taps(const oc_level_block *block, oc_cursor *at, int rows) {
    const oc_sweep down = block->job->down, across = block->job->across;
    const int64_t channels = block->job->channels, step = across.stride * channels;
    const uint8_t *const image = block->image, *const zeros = block->zeros;
    for (int row = 0; row < rows;) {
        const int64_t top = at->y * down.stride - down.before, left = at->x * across.stride - across.before;
        const int together = (int)oc_min(rows - row, across.output - at->x); /* Those in this line of the result. */
        const uint8_t **entry = block->pixels + row;
        for (int64_t line = 0, y = top; line < down.taps; line++, y += down.dilation) {
            const uint64_t width = (uint64_t)y < (uint64_t)down.input ? (uint64_t)across.input : 0;
            for (int64_t tap = 0, x = left; tap < across.taps; tap++, x += across.dilation, entry += OC_LEVEL_ROWS) {
                const int64_t offset = ((at->item * down.input + y) * across.input + x) * channels;
                if (together == OC_LEVEL_ROWS && x >= 0 && (uint64_t)(x + (OC_LEVEL_ROWS - 1) * across.stride) < width)
                    OC_UNROLL for (int each = 0; each < OC_LEVEL_ROWS; each++) entry[each] = image + offset + each * step;
                else
                    for (int each = 0; each < together; each++)
                        entry[each] = (uint64_t)(x + each * across.stride) < width ? image + (offset + each * step) : zeros;
            }
        }
        row += together;
        if ((at->x += together) == across.output) at->x = 0, at->y++;
        if (at->y == down.output) at->y = 0, at->item++;
    }
    at->number += rows;
}

/* From the sums in the tile to the results of `rows` pixels. */
OC_INLINE void oc_end_strip(oc_frame *frame, const oc_level_block *block, int64_t first, int rows, const int vectors) {
    const oc_destination to = block->to;
    const int64_t outputs = block->outputs, columns = block->columns;
    int64_t at = first * outputs + block->group * block->job->columns + block->column;
    const float *const terms = block->terms;
    float *sums = block->tile;
    for (int row = 0; row < rows; row++, at += outputs, sums += OC_LEVEL_COLUMNS) {
        oc_vector x[4];
        OC_EACH_VECTOR x[each] = oc_scaled((oc_mask)oc_load(sums + each * OC_LANES, OC_LANES), terms + oc_in_panels(each * OC_LANES, OC_TERM_LINES));
        if (to.ending == OC_TO_FLOATS) {
            OC_EACH_VECTOR oc_store(sums + each * OC_LANES, x[each], OC_LANES);
            continue;
        }
        if (to.ending != OC_TO_LEVELS) OC_EACH_VECTOR x[each] = oc_plus_addend(&to, at + each * OC_LANES, x[each], oc_min(OC_LANES, columns - each * OC_LANES), to.ending);
        oc_write_run(&to, at, x, columns, vectors);
    }
    if (to.ending == OC_TO_FLOATS) block->job->finish(frame, &(oc_tile){block->tile, OC_LEVEL_COLUMNS, block->group, first, rows, block->column, columns});
}
#undef OC_EACH_ROW
#undef OC_EACH_VECTOR

/* Pixels `first` to `end`, by `count` neighbouring tiles. They share each strip's table, and write whole cache lines. */
OC_SHARED void oc_level_rows(oc_frame *frame, oc_level_block *blocks, int count, const oc_level_tiles *tiles, int64_t first, int64_t end) {
    oc_level_block *block = blocks;
    const oc_sweep down = block->job->down, across = block->job->across;
    const int height = tiles->rows;
    const bool is_point = tiles->point[0] && block->lines == block->words && down.stride * across.stride == 1 && down.before == 0 && across.before == 0 &&
                          down.input == down.output && across.input == across.output && block->to.ending != OC_TO_FLOATS;
    oc_cursor at = {first, 0, 0, 0};
    for (bool is_placed = false; at.number < end;) {
        /* A strip costs about what two single rows do, so it is quicker to compute some rows again. */
        if (end - at.number < height && end - at.number > 2 && end - first >= height) at.number = end - height, is_placed = false;
        const int64_t start = at.number;
        const int rows = end - start >= height ? height : 1;
        if (is_point && rows == height) {
            for (block = blocks; block < blocks + count; block++) tiles->point[block->size](block, start);
            at.number += height;
            continue;
        }
        if (!is_placed) at = oc_cursor_at(blocks->job, start), is_placed = true;
        oc_point_at_taps(blocks, &at, rows);
        for (block = blocks; block < blocks + count; block++) {
            (rows == height ? tiles->tall : tiles->single)[block->size](block);
            if (block->size == 2) oc_end_strip(frame, block, start, rows, 4);
            else if (block->size == 1) oc_end_strip(frame, block, start, rows, 2);
            else oc_end_strip(frame, block, start, rows, 1);
        }
    }
}

typedef struct {
    const oc_levels_job *job;
    const oc_level_tiles *tiles;
    int64_t block_rows, block_columns, block_groups, row_blocks, column_blocks;
} oc_level_plan;

OC_FUNCTION void oc_level_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_level_plan *plan = argument;
    const oc_levels_job *job = plan->job;
    const oc_level_tiles *tiles = plan->tiles;
    const int64_t taps = job->down.taps * job->across.taps, lines = taps * job->words;
    const int64_t first = task % plan->row_blocks * plan->block_rows, rows = oc_min(plan->block_rows, job->rows - first);
    const int64_t start = task / plan->row_blocks % plan->column_blocks * plan->block_columns, end = oc_min(start + plan->block_columns, job->columns);
    const int64_t first_group = task / plan->row_blocks / plan->column_blocks * plan->block_groups;
    const int64_t end_group = oc_min(first_group + plan->block_groups, job->batches);

    oc_level_block block;
    block.to = oc_destination_of(frame, job);
    block.job = job, block.words = job->words, block.lines = lines, block.outputs = job->batches * job->columns;
    block.image = job->image(frame, 0);
    block.tile = scratch;
    block.pixels = (const uint8_t **)(void *)(scratch + OC_LEVEL_ROWS * OC_LEVEL_COLUMNS);
    block.zeros = memset(block.pixels + taps * OC_LEVEL_ROWS, job->zero, (size_t)(job->channels + 4 * job->words));
    block.ahead_step = (uintptr_t)oc_min(OC_LINE_BYTES, oc_ceil_divide(4 * tiles->vectors * OC_LANES, oc_max(rows / tiles->rows, 1)));
    oc_level_block together[OC_GROUPS_TOGETHER];
    const int most = plan->block_groups > 1 ? OC_GROUPS_TOGETHER : OC_LEVEL_COLUMNS / (tiles->vectors * OC_LANES);
    int count = 0;
    for (block.group = first_group; block.group < end_group; block.group++) {
        const float *filters = job->filters(frame, block.group), *terms = job->terms(frame, block.group);
        for (block.column = start; block.column < end; block.column += block.columns) {
            block.size = (int)oc_min(tiles->vectors, oc_ceil_divide(end - block.column, OC_LANES)) / 2;
            block.columns = oc_min(OC_LANES << block.size, end - block.column);
            block.first_channel = job->group_per_panel ? block.column & -OC_PANEL : block.group * (job->channels / job->batches);
            block.filters = filters + oc_in_panels(block.column, lines);
            block.terms = terms + oc_in_panels(block.column, OC_TERM_LINES);
            block.ahead = (uintptr_t)block.filters + (uintptr_t)(4 * lines * most * oc_padded(block.columns));
            for (int vector = 0; vector < 1 << block.size; vector++) {
                const float *own_terms = block.terms + oc_in_panels(vector * OC_LANES, OC_TERM_LINES);
                block.first_sums[vector] = oc_first_sum(own_terms, job->zero, tiles->bias);
            }
            together[count++] = block;
            if (count < most) continue;
            oc_level_rows(frame, together, count, tiles, first, first + rows);
            count = 0;
        }
    }
    if (count > 0) oc_level_rows(frame, together, count, tiles, first, first + rows);
}

OC_SHARED void oc_run_level_tasks(oc_frame *frame, const oc_levels_job *job, const oc_level_tiles *tiles) {
    if (job->rows <= 0) return;
    const int64_t lines = job->words * job->down.taps * job->across.taps;
    const bool resident = 4 * lines * job->columns <= OC_RESIDENT_FILTERS && job->rows >= OC_LEVEL_BLOCK_ROWS;
    oc_level_plan plan = {.job = job, .tiles = tiles, .block_columns = resident ? job->columns : OC_LEVEL_COLUMNS};
    plan.column_blocks = oc_ceil_divide(job->columns, plan.block_columns);
    /* Narrow groups share a task until their pixels fill two cache lines. */
    plan.block_groups = oc_min(job->batches, oc_max(1, 2 * OC_LEVEL_COLUMNS / job->columns));
    const int64_t other_blocks = oc_ceil_divide(job->batches, plan.block_groups) * plan.column_blocks;
    /* Few products make a short row, and a task then takes more of them to repay what starting it costs. */
    const int64_t most_rows = resident ? oc_max(OC_LEVEL_BLOCK_ROWS, OC_RESIDENT_FILTERS / (lines * job->columns)) : 4 * OC_LEVEL_BLOCK_ROWS;
    int64_t row_blocks = oc_ceil_divide(job->rows, most_rows);
    /* Threads need several tasks each to finish together, but a block needs rows enough to repay its filters. */
    if (frame->threads > 1) {
        const int64_t wanted = oc_ceil_divide(4 * frame->threads, other_blocks);
        row_blocks = oc_max(row_blocks, oc_min(wanted, job->rows / (2 * OC_LEVEL_ROWS)));
    }
    plan.block_rows = oc_ceil_divide(job->rows, row_blocks * tiles->rows) * tiles->rows;
    plan.row_blocks = oc_ceil_divide(job->rows, plan.block_rows);
    const double work = (double)job->batches * (double)oc_max(job->rows, 4) * (double)job->columns * (double)lines;
    frame->run(frame, oc_level_task, &plan, plan.row_blocks * other_blocks, work > 2.0 * OC_WORTH_SHARING * OC_LANES);
}

OC_INLINE void oc_convolution_int8(oc_frame *frame, const oc_levels_job *job) {
    const oc_level_tiles tiles = oc_choose_level_tiles(frame, job->range, job->group_per_panel);
    oc_run_level_tasks(frame, job, &tiles);
}

#endif
