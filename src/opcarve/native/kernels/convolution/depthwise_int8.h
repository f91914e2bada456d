/* Depthwise convolution of a uint8 image by int8 filters. A task is one output row, taken `block` pixels at a time.
 *
 * A dot product wants the four bytes of a word, and a channel's neighbours are far apart. So the lines under the window
 * are first stacked, four to a word, with their padding. One dot product then serves a column of four taps. The
 * register tile is one pixel by up to four vectors of channels, which leaves registers for all of a 3x3 filter. */
#ifndef OC_DEPTHWISE_INT8_H
#define OC_DEPTHWISE_INT8_H

#include "requantize.h"

typedef oc_quantized_job oc_depthwise_int8_job;

/* Stacks one vector, so that byte n of each word comes from line n. Where `keep` is clear, the word has `fill`. */
OC_INLINE void oc_stack_vector(const uint8_t *const lines[4], int64_t offset, int64_t count, uint32_t keep,
                               uint32_t fill, float *to, const int height) {
    oc_bits words = {0};
    OC_UNROLLED_FOR (int line = 0; line < height; line++)
        words |= (oc_bits)oc_load_bytes(lines[line] + offset, count) << 8 * line;
    oc_store(to + offset, (oc_vector)((words & keep) | fill), OC_LANES);
}

#ifdef OC_PACKS_CODES
/* Stacks four vectors, by interleaving the lines' bytes and then the pairs of those. */
OC_INLINE void oc_stack_four_vectors(const uint8_t *const lines[4], int64_t offset, uint32_t keep, uint32_t padding,
                                     float *to, const int height) {
    oc_int32s x[4], pairs[4], words;
    OC_UNROLLED_FOR (int line = 0; line < 4; line++) {
        x[line] = (oc_int32s)((oc_bits){0} + padding);
        if (line < height && (keep >> 8 * line & 1)) {
            memcpy(&words, lines[line] + offset, sizeof words);
            x[line] = OC_BEFORE_UNPACK(words);
        }
    }
    OC_UNROLLED_FOR (int line = 0; line < 4; line += 2)
        __asm__("vpunpcklbw %3, %2, %0; vpunpckhbw %3, %2, %1"
                : "=&v"(pairs[line]), "=v"(pairs[line + 1])
                : "v"(x[line]), "v"(x[line + 1]));
    OC_UNROLLED_FOR (int half = 0; half < 2; half++) {
        __asm__("vpunpcklwd %3, %2, %0; vpunpckhwd %3, %2, %1"
                : "=&v"(x[0]), "=v"(x[1])
                : "v"(pairs[half]), "v"(pairs[half + 2]));
        OC_UNROLLED_FOR (int vector = 0; vector < 2; vector++)
            oc_store(to + offset + (2 * half + vector) * OC_LANES, (oc_vector)x[vector], OC_LANES);
    }
}
#endif

/* Sets `count` words. It may write up to a vector past their end. */
OC_INLINE void oc_fill_words(float *to, int64_t count, uint32_t word) {
    for (int64_t offset = 0; offset < count; offset += OC_LANES)
        oc_store(to + offset, (oc_vector)((oc_bits){0} + word), OC_LANES);
}

/* Stacks `height` of the window's lines, from `first_line` on, over `width` pixels from the column `left` on. */
OC_INLINE void oc_stack_lines(const oc_quantized_job *job, const uint8_t *image, int64_t top, int64_t first_line,
                              int64_t left, int64_t width, float *to, const int height) {
    const int64_t channels = job->channels;
    const int64_t before = oc_min(oc_max(-left, 0), width);
    const int64_t inside = oc_max(0, oc_min(left + width, job->across.input) - (left + before));
    const uint32_t padding = (uint32_t)job->zero_point * 0x01010101u;
    const uint8_t *lines[4] = {image, image, image, image};
    uint32_t keep = 0; /* It has a byte of ones for each line that lies inside the image. */
    OC_UNROLLED_FOR (int line = 0; line < height; line++) {
        const int64_t y = top + (first_line + line) * job->down.dilation;
        if (y >= 0 && y < job->down.input && inside) {
            lines[line] += (y * job->across.input + left + before) * channels;
            keep |= 0xFFu << 8 * line;
        }
    }
    oc_fill_words(to, before * channels, padding);
    to += before * channels;
    const int64_t length = inside * channels;
    int64_t offset = 0;
#ifdef OC_PACKS_CODES
    for (; offset + 4 * OC_LANES <= length; offset += 4 * OC_LANES)
        oc_stack_four_vectors(lines, offset, keep, padding, to, height);
#endif
    for (; offset + OC_LANES <= length; offset += OC_LANES)
        oc_stack_vector(lines, offset, OC_LANES, keep, padding & ~keep, to, height);
    if (offset < length) oc_stack_vector(lines, offset, length - offset, keep, padding & ~keep, to, height);
    oc_fill_words(to + length, (width - before - inside) * channels, padding);
}

/* A block of one output row, with its lines stacked. */
typedef struct {
    oc_destination to;
    const float *words, *filters, *params;
    float *tile;
    int64_t first, pixels, channels;
    int64_t stack_words, pixel_step, tap_step; /* The words from one stack, output pixel or tap to the next. */
    int zero_point;
} oc_stacked_block;

/* This is the microkernel. It computes all the block's pixels, for `vectors` of channels from `channel` on. */
OC_INLINE void oc_stacked_microkernel(const oc_stacked_block *block, int64_t channel, const int64_t stacks,
                                      const int64_t taps, const bool is_3_by_3, const int vectors,
                                      const oc_output_mode mode, const oc_int8_isa *isa) {
    const int64_t channels = block->channels;
    const int64_t count = oc_min(vectors * OC_LANES, channels - channel);
    const float *filters[4];
    oc_int32s initial_sums[4], weights_3_by_3[4][3];
    oc_vector scales[4], shifts[4];
    OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {
        const float *params = block->params + oc_column_offset(channel + vector * OC_LANES, OC_PARAM_LINES);
        filters[vector] = block->filters + oc_column_offset(channel + vector * OC_LANES, stacks * taps);
        initial_sums[vector] = oc_initial_sum(params, block->zero_point, isa->bias);
        scales[vector] = oc_load(params + OC_SCALE_LINE * OC_PANEL, OC_LANES);
        shifts[vector] = oc_load(params + OC_SHIFT_LINE * OC_PANEL, OC_LANES);
        if (is_3_by_3) {
            OC_UNROLLED_FOR (int tap = 0; tap < 3; tap++)
                weights_3_by_3[vector][tap] = (oc_int32s)oc_load(filters[vector] + tap * OC_PANEL, OC_LANES);
        }
    }

    const float *words = block->words + channel;
    for (int64_t pixel = 0, offset = block->first * channels + channel; pixel < block->pixels;
         pixel++, offset += channels, words += block->pixel_step) {
        oc_int32s sums[4];
        oc_vector x[4];
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) sums[vector] = initial_sums[vector];
/* `weights` is an expression of `vector`. */
#define OC_ADD_COLUMN(stack, tap, weights)                                                                             \
    OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {                                                     \
        const float *codes = words + stack * block->stack_words + tap * block->tap_step + vector * OC_LANES;           \
        sums[vector] = isa->dot(sums[vector], (oc_int32s)oc_load(codes, OC_LANES), weights);                           \
    }
        if (is_3_by_3) {
            OC_UNROLLED_FOR (int tap = 0; tap < 3; tap++) OC_ADD_COLUMN(0, tap, weights_3_by_3[vector][tap]);
        } else {
            for (int64_t tap = 0; tap < taps; tap++)
                for (int64_t stack = 0; stack < stacks; stack++)
                    OC_ADD_COLUMN(stack, tap,
                                  (oc_int32s)oc_load(filters[vector] + (tap * stacks + stack) * OC_PANEL, OC_LANES));
        }
#undef OC_ADD_COLUMN
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
            x[vector] = oc_fma(__builtin_convertvector(sums[vector], oc_vector), scales[vector], shifts[vector]);
        if (mode == OC_TO_FLOATS) {
            OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
                oc_store(block->tile + pixel * oc_padded(channels) + channel + vector * OC_LANES, x[vector], OC_LANES);
            continue;
        }
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {
            const int64_t lanes = oc_min(OC_LANES, count - vector * OC_LANES);
            const float *params = block->params + oc_column_offset(channel + vector * OC_LANES, OC_PARAM_LINES);
            x[vector] = oc_add_addend(&block->to, params, offset + vector * OC_LANES, x[vector], lanes, mode);
        }
        oc_write_row(&block->to, offset, x, count, vectors);
    }
}

/* Computes one output row. The scratch holds the stacks of one block, and then its tile if the results are floats. */
OC_INLINE void oc_depthwise_int8_row(oc_frame *frame, const oc_quantized_job *job, int64_t task, float *scratch,
                                     const bool is_3_by_3, const oc_int8_isa *isa) {
    const oc_window_axis down = job->down;
    const oc_window_axis across = job->across;
    const int64_t stacks = is_3_by_3 ? 1 : job->words;
    const int64_t taps = is_3_by_3 ? 3 : across.taps;
    const int64_t channels = job->channels;
    const int64_t window_width = (taps - 1) * across.dilation + 1;
    const int64_t stack_words = ((job->block - 1) * across.stride + window_width) * channels + OC_PANEL;
    const uint8_t *image =
        (const uint8_t *)job->image(frame, 0) + task / down.output * down.input * across.input * channels;
    oc_stacked_block block = {
        .to = oc_destination_of(frame, job),
        .words = scratch,
        .filters = job->filters(frame, 0),
        .params = job->channel_params(frame, 0),
        .tile = scratch + stacks * stack_words,
        .channels = channels,
        .stack_words = stack_words,
        .pixel_step = across.stride * channels,
        .tap_step = across.dilation * channels,
        .zero_point = job->zero_point,
    };
    const int max_vectors = is_3_by_3 && OC_REGISTERS == 16 ? 2 : 4;
    for (int64_t first = 0; first < across.output; first += job->block) {
        block.first = task * across.output + first;
        block.pixels = oc_min(job->block, across.output - first);
        for (int64_t stack = 0; stack < stacks; stack++)
            oc_stack_lines(job, image, task % down.output * down.stride - down.before, 4 * stack,
                           first * across.stride - across.before, (block.pixels - 1) * across.stride + window_width,
                           scratch + stack * stack_words, is_3_by_3 ? 3 : 4);
        int64_t channel = 0;
#define OC_CHANNELS(vectors, mode)                                                                                     \
    for (; channel + (vectors - 1) * OC_LANES < channels; channel += vectors * OC_LANES)                               \
    oc_stacked_microkernel(&block, channel, stacks, taps, is_3_by_3, vectors, mode, isa)
        if (block.to.mode == OC_TO_CODES) OC_CHANNELS(max_vectors, OC_TO_CODES);
        OC_CHANNELS(2, block.to.mode);
        OC_CHANNELS(1, block.to.mode);
#undef OC_CHANNELS
        if (block.to.mode == OC_TO_FLOATS)
            job->finish(frame, &(oc_tile){.values = block.tile,
                                          .stride = oc_padded(channels),
                                          .row = block.first,
                                          .rows = block.pixels,
                                          .columns = channels});
    }
}

#define OC_DEFINE_DEPTHWISE_INT8(isa)                                                                                  \
    OC_FUNCTION void oc_depthwise_##isa##_3_by_3(oc_frame *frame, const void *job, int64_t task, float *scratch) {     \
        oc_depthwise_int8_row(frame, job, task, scratch, true, &oc_##isa);                                             \
    }                                                                                                                  \
    OC_FUNCTION void oc_depthwise_##isa(oc_frame *frame, const void *job, int64_t task, float *scratch) {              \
        oc_depthwise_int8_row(frame, job, task, scratch, false, &oc_##isa);                                            \
    }
OC_INT8_ISAS(OC_DEFINE_DEPTHWISE_INT8)

/* This is inlined where the job is constant, so the library keeps only the tasks that the model can use. */
OC_INLINE oc_task *oc_choose_depthwise_task(const oc_frame *frame, const oc_quantized_job *job) {
    const bool is_3_by_3 = job->down.taps == 3 && job->across.taps == 3;
#define OC_TRY(isa)                                                                                                    \
    if (oc_int8_isa_suits(&oc_##isa, frame, job->range))                                                               \
        return is_3_by_3 ? oc_depthwise_##isa##_3_by_3 : oc_depthwise_##isa;
    OC_INT8_ISAS(OC_TRY)
#undef OC_TRY
    __builtin_unreachable();
}

OC_INLINE void oc_depthwise_int8(oc_frame *frame, const oc_quantized_job *job) {
    if (job->rows <= 0) return;
    frame->run(frame, oc_choose_depthwise_task(frame, job), job, job->rows / job->across.output,
               job->rows * job->columns > 2 * OC_WORTH_SHARING);
}

#endif
