/* Depthwise convolution of levels by int8 filters. A task is one output row, taken `block` pixels at a time.
 *
 * A dot product wants the four bytes of a word, and a channel's neighbours are far apart. So the lines under the window
 * are first stacked, four to a word, with their padding. One dot product then serves a column of four taps. */
#ifndef OC_DEPTHWISE_INT8_H
#define OC_DEPTHWISE_INT8_H

#include "requantize.h"

typedef oc_levels_job oc_depthwise_int8_job;

/* Byte n of each word comes from line n. Where `keep` is clear, the word has `fill` instead. */
OC_INLINE void oc_stack_vector(const uint8_t *const lines[4], int64_t at, int64_t count, uint32_t keep, uint32_t fill, float *to, const int height) {
    oc_bits words = {0};
    OC_UNROLL for (int line = 0; line < height; line++) words |= (oc_bits)oc_load_bytes(lines[line] + at, count) << 8 * line;
    oc_store(to + at, (oc_vector)((words & keep) | fill), OC_LANES);
}

#ifdef OC_PACKS_LEVELS
/* The same for four vectors. Unpacking works within parts, so each line's words are first put where it wants them. */
OC_INLINE void oc_stack_four(const uint8_t *const lines[4], int64_t at, uint32_t keep, uint32_t zeros, float *to, const int height) {
    oc_mask x[4], pairs[4], words;
    OC_UNROLL for (int line = 0; line < 4; line++) {
        x[line] = (oc_mask)((oc_bits){0} + zeros);
        if (line < height && keep >> 8 * line & 1) memcpy(&words, lines[line] + at, sizeof words), x[line] = OC_DEALT_TO_PARTS(words);
    }
    OC_UNROLL for (int line = 0; line < 4; line += 2)
        __asm__("vpunpcklbw %3, %2, %0; vpunpckhbw %3, %2, %1" : "=&v"(pairs[line]), "=v"(pairs[line + 1]) : "v"(x[line]), "v"(x[line + 1]));
    OC_UNROLL for (int half = 0; half < 2; half++) {
        __asm__("vpunpcklwd %3, %2, %0; vpunpckhwd %3, %2, %1" : "=&v"(x[0]), "=v"(x[1]) : "v"(pairs[half]), "v"(pairs[half + 2]));
        OC_UNROLL for (int each = 0; each < 2; each++) oc_store(to + at + (2 * half + each) * OC_LANES, (oc_vector)x[each], OC_LANES);
    }
}
#endif

/* May write up to a vector past the end. */
OC_INLINE void oc_fill_words(float *to, int64_t count, uint32_t word) {
    for (int64_t at = 0; at < count; at += OC_LANES) oc_store(to + at, (oc_vector)((oc_bits){0} + word), OC_LANES);
}

/* `width` pixels from column `left`, of the window's lines from `first_line` on. */
OC_INLINE void oc_stack_lines(const oc_levels_job *job, const uint8_t *image, int64_t top, int64_t first_line, int64_t left, int64_t width,
                              float *to, const int height) {
    const int64_t channels = job->channels, before = oc_min(oc_max(-left, 0), width);
    const int64_t inside = oc_max(0, oc_min(left + width, job->across.input) - (left + before));
    const uint32_t zeros = (uint32_t)job->zero * 0x01010101u;
    const uint8_t *lines[4] = {image, image, image, image};
    uint32_t keep = 0;
    OC_UNROLL for (int line = 0; line < height; line++) {
        const int64_t y = top + (first_line + line) * job->down.dilation;
        if (y >= 0 && y < job->down.input && inside) lines[line] += (y * job->across.input + left + before) * channels, keep |= 0xFFu << 8 * line;
    }
    oc_fill_words(to, before * channels, zeros);
    to += before * channels;
    const int64_t length = inside * channels;
    int64_t at = 0;
#ifdef OC_PACKS_LEVELS
    for (; at + 4 * OC_LANES <= length; at += 4 * OC_LANES) oc_stack_four(lines, at, keep, zeros, to, height);
#endif
    for (; at + OC_LANES <= length; at += OC_LANES) oc_stack_vector(lines, at, OC_LANES, keep, zeros & ~keep, to, height);
    if (at < length) oc_stack_vector(lines, at, length - at, keep, zeros & ~keep, to, height);
    oc_fill_words(to + length, (width - before - inside) * channels, zeros);
}

/* A block of one output row, with its lines stacked. */
typedef struct {
    oc_destination to;
    const float *words, *filters, *terms;
    float *tile;
    int64_t first, pixels, channels, stack_words, pixel_step, tap_step;
    int zero;
} oc_stacked_block;

/* All the block's pixels, at `vectors` of channels. The weights of a filter of 3 by 3 stay in registers. */
OC_INLINE void oc_stacked_channels(const oc_stacked_block *block, int64_t channel, const int64_t stacks, const int64_t taps, const bool is_3_by_3,
                                   const int vectors, const oc_ending ending, const oc_int8_isa *isa) {
    const int64_t channels = block->channels, count = oc_min(vectors * OC_LANES, channels - channel);
    const float *filters[4];
    oc_mask first_sums[4], held[4][3];
    oc_vector scales[4], shifts[4];
#define OC_EACH_VECTOR OC_UNROLL for (int each = 0; each < vectors; each++)
    OC_EACH_VECTOR {
        const float *terms = block->terms + oc_in_panels(channel + each * OC_LANES, OC_TERM_LINES);
        filters[each] = block->filters + oc_in_panels(channel + each * OC_LANES, stacks * taps);
        first_sums[each] = oc_first_sum(terms, block->zero, isa->bias);
        scales[each] = oc_load(terms + OC_PANEL, OC_LANES), shifts[each] = oc_load(terms + 2 * OC_PANEL, OC_LANES);
        if (is_3_by_3) OC_UNROLL for (int tap = 0; tap < 3; tap++) held[each][tap] = (oc_mask)oc_load(filters[each] + tap * OC_PANEL, OC_LANES);
    }
    const float *words = block->words + channel;
    for (int64_t pixel = 0, at = block->first * channels + channel; pixel < block->pixels; pixel++, at += channels, words += block->pixel_step) {
        oc_mask sums[4];
        oc_vector x[4];
        OC_EACH_VECTOR sums[each] = first_sums[each];
#define OC_ADD_COLUMN(stack, tap, weights) \
    OC_EACH_VECTOR sums[each] = isa->dot(sums[each], (oc_mask)oc_load(words + stack * block->stack_words + tap * block->tap_step + each * OC_LANES, OC_LANES), weights)
        if (is_3_by_3)
            OC_UNROLL for (int tap = 0; tap < 3; tap++) OC_ADD_COLUMN(0, tap, held[each][tap]);
        else
            for (int64_t tap = 0; tap < taps; tap++)
                for (int64_t stack = 0; stack < stacks; stack++) OC_ADD_COLUMN(stack, tap, (oc_mask)oc_load(filters[each] + (tap * stacks + stack) * OC_PANEL, OC_LANES));
#undef OC_ADD_COLUMN
        OC_EACH_VECTOR x[each] = oc_fma(__builtin_convertvector(sums[each], oc_vector), scales[each], shifts[each]);
        if (ending == OC_TO_FLOATS) {
            OC_EACH_VECTOR oc_store(block->tile + pixel * oc_padded(channels) + channel + each * OC_LANES, x[each], OC_LANES);
            continue;
        }
        OC_EACH_VECTOR x[each] = oc_plus_addend(&block->to, at + each * OC_LANES, x[each], oc_min(OC_LANES, count - each * OC_LANES), ending);
        oc_write_run(&block->to, at, x, count, vectors);
    }
#undef OC_EACH_VECTOR
}

OC_INLINE void oc_depthwise_levels(oc_frame *frame, const oc_levels_job *job, int64_t task, float *scratch, const bool is_3_by_3, const oc_int8_isa *isa) {
    const oc_sweep down = job->down, across = job->across;
    const int64_t stacks = is_3_by_3 ? 1 : job->words, taps = is_3_by_3 ? 3 : across.taps;
    const int64_t channels = job->channels, reach = (taps - 1) * across.dilation + 1;
    const int64_t stack_words = ((job->block - 1) * across.stride + reach) * channels + OC_PANEL;
    const uint8_t *image = (const uint8_t *)job->image(frame, 0) + task / down.output * down.input * across.input * channels;
    oc_stacked_block block = {.to = oc_destination_of(frame, job), .words = scratch, .filters = job->filters(frame, 0), .terms = job->terms(frame, 0),
                              .tile = scratch + stacks * stack_words, .channels = channels, .stack_words = stack_words,
                              .pixel_step = across.stride * channels, .tap_step = across.dilation * channels, .zero = job->zero};
    const int widest = is_3_by_3 && OC_REGISTERS == 16 ? 2 : 4;
    for (int64_t first = 0; first < across.output; first += job->block) {
        block.first = task * across.output + first, block.pixels = oc_min(job->block, across.output - first);
        for (int64_t stack = 0; stack < stacks; stack++)
            oc_stack_lines(job, image, task % down.output * down.stride - down.before, 4 * stack, first * across.stride - across.before,
                           (block.pixels - 1) * across.stride + reach, scratch + stack * stack_words, is_3_by_3 ? 3 : 4);
        int64_t channel = 0;
#define OC_CHANNELS(vectors, ending) \
    for (; channel + (vectors - 1) * OC_LANES < channels; channel += vectors * OC_LANES) oc_stacked_channels(&block, channel, stacks, taps, is_3_by_3, vectors, ending, isa)
        if (block.to.ending == OC_TO_LEVELS) OC_CHANNELS(widest, OC_TO_LEVELS);
        OC_CHANNELS(2, block.to.ending);
        OC_CHANNELS(1, block.to.ending);
#undef OC_CHANNELS
        if (block.to.ending == OC_TO_FLOATS) job->finish(frame, &(oc_tile){block.tile, oc_padded(channels), 0, block.first, block.pixels, 0, channels});
    }
}

#define OC_DEPTHWISE_LEVELS(isa)                                                                                       \
    OC_FUNCTION void oc_depthwise_##isa##_3_by_3(oc_frame *frame, const void *job, int64_t task, float *scratch) {     \
        oc_depthwise_levels(frame, job, task, scratch, true, &oc_##isa);                                               \
    }                                                                                                                  \
    OC_FUNCTION void oc_depthwise_##isa(oc_frame *frame, const void *job, int64_t task, float *scratch) {              \
        oc_depthwise_levels(frame, job, task, scratch, false, &oc_##isa);                                              \
    }
OC_INT8_ISAS(OC_DEPTHWISE_LEVELS)

/* Inlined where the job is constant, so the library keeps only the variants that the model can use. */
OC_INLINE oc_task *oc_choose_depthwise_row(const oc_frame *frame, const oc_levels_job *job) {
    const bool is_3_by_3 = job->down.taps == 3 && job->across.taps == 3;
#define OC_TRY(isa)                                                                                                    \
    if (oc_int8_isa_suits(&oc_##isa, frame, job->range))                                                               \
        return is_3_by_3 ? oc_depthwise_##isa##_3_by_3 : oc_depthwise_##isa;
    OC_INT8_ISAS(OC_TRY)
#undef OC_TRY
    __builtin_unreachable();
}

OC_INLINE void oc_depthwise_int8(oc_frame *frame, const oc_levels_job *job) {
    if (job->rows <= 0) return;
    frame->run(frame, oc_choose_depthwise_row(frame, job), job, job->rows / job->across.output,
               job->rows * job->columns > 2 * OC_WORTH_SHARING);
}

#endif
