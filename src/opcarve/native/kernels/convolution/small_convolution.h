/* Convolutions of levels by int8 filters on a core with little memory: one thread, and no padded copy of the image.
 *
 * The sums and their rounding are those of requantize.h, so a small core gives the levels that a large one does.
 * There are three forms of the products: Helium, the DSP extension of the Cortex-M4 and M7, and plain C. */
#ifndef OC_SMALL_CONVOLUTION_H
#define OC_SMALL_CONVOLUTION_H

#include "uint8.h"
#include "tile.h"

#if defined(__ARM_FEATURE_MVE) && __ARM_FEATURE_MVE & 2
#define OC_HELIUM 1
#include <arm_mve.h>
#elif defined(__ARM_FEATURE_SIMD32) && !defined(__aarch64__)
#define OC_DSP 1
#include <arm_acle.h>
#endif

enum { OC_ROOM_FOR_PATCHES = 4 }; /* Pixels that share each load of the weights. The scratch has room for this many. */

typedef struct {
    int input, output, taps, stride, before, dilation;
} oc_small_sweep;

typedef struct {
    int batches, rows, columns; /* Groups, output pixels, and the outputs of one group. */
    oc_small_sweep down, across;
    int channels; /* Of the image, which is channels last. */
    int words;    /* Of four weights, in one output's filter. */
    int zero;     /* The image's level for 0, which is also what lies around it. */
    oc_matrix_at *image, *filters;
    oc_matrix_at *terms; /* Three lines, each padded to four outputs: the sums of their weights, their scales, their shifts. */
    /* Either floats go to `finish`, or, as in requantize.h, levels to `out`. */
    oc_finish *finish;
    oc_matrix_at *out, *level_addend, *float_addend;
    float addend_scale, low, high;
    int out_zero;
} oc_small_job;

typedef oc_small_job oc_small_convolution_job, oc_small_depthwise_job;

/* The addresses that a group's job leads to. */
typedef struct {
    oc_frame *frame;
    const oc_small_job *job;
    int group, line; /* A line is `columns`, padded to four. */
    const uint8_t *image, *level_addend;
    const int8_t *filters;
    const int32_t *weight_sums;
    const float *scales, *float_addend;
    uint8_t *out;
} oc_small_group;

OC_SHARED oc_small_group oc_small_group_of(oc_frame *frame, const oc_small_job *job, int group) {
    oc_small_group found = {.frame = frame, .job = job, .group = group, .line = (job->columns + 3) & -4};
    found.image = job->image(frame, 0);
    found.filters = job->filters(frame, group);
    found.weight_sums = job->terms(frame, group);
    found.scales = (const float *)(const void *)(found.weight_sums + found.line);
    if (job->out) found.out = (uint8_t *)(uintptr_t)job->out(frame, 0);
    if (job->level_addend) found.level_addend = job->level_addend(frame, 0);
    if (job->float_addend) found.float_addend = job->float_addend(frame, 0);
    return found;
}

/* Rounded once if this core can, as oc_fma is. */
OC_INLINE float oc_small_fma(float a, float b, float c) {
#if defined(__ARM_FEATURE_FMA) || defined(__FMA__)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

/* From one pixel's sums of (level - zero) * weight to its results. The sums are overwritten. */
OC_SHARED void oc_small_end_pixel(const oc_small_group *group, int pixel, int32_t *sums) {
    const oc_small_job *job = group->job;
    const int columns = job->columns, at = (pixel * job->batches + group->group) * columns;
    const float *restrict scales = group->scales, *restrict shifts = scales + group->line;
    const uint8_t *level_addend = group->level_addend;
    const float *float_addend = group->float_addend;
    const float low = job->low, high = job->high, addend_scale = job->addend_scale;
    if (job->finish) {
        for (int column = 0; column < columns; column++) {
            const float x = (float)sums[column] * scales[column];
            memcpy(&sums[column], &x, sizeof x);
        }
        job->finish(group->frame, &(oc_tile){sums, group->line, group->group, pixel, 1, 0, columns});
        return;
    }
    uint8_t *restrict out = group->out + at;
    const int zero = job->out_zero;
#ifdef OC_HELIUM
    for (int column = 0; column < columns; column += 4) {
        const mve_pred16_t lanes = vctp32q((uint32_t)(columns - column));
        float32x4_t x = vfmaq_f32(vld1q_f32(shifts + column), vcvtq_f32_s32(vld1q_s32(sums + column)), vld1q_f32(scales + column));
        if (level_addend) x = vfmaq_n_f32(x, vcvtq_f32_u32(vldrbq_z_u32(level_addend + at + column, lanes)), addend_scale);
        else if (float_addend) x = vfmaq_n_f32(x, vld1q_z_f32(float_addend + at + column, lanes), addend_scale);
        x = vminnmq_f32(vmaxnmq_f32(x, vdupq_n_f32(low)), vdupq_n_f32(high));
        vstrbq_p_s32((int8_t *)out + column, vaddq_n_s32(vcvtnq_s32_f32(x), zero), lanes);
    }
#else
    const bool has_addend = level_addend || float_addend;
    for (int column = 0; column < columns; column++) {
        float x = oc_small_fma((float)sums[column], scales[column], shifts[column]);
        if (__builtin_expect(has_addend, 0)) x = oc_small_fma(level_addend ? level_addend[at + column] : float_addend[at + column], addend_scale, x);
        x = x > low ? x : low; /* A NaN gives the lowest level. */
        out[column] = (uint8_t)(oc_level(x < high ? x : high) + zero);
    }
#endif
}

/* Where a pixel's window starts, which may be outside the image. */
typedef struct {
    const uint8_t *image; /* Of its item in the batch. */
    int top, left;
} oc_small_window;

OC_INLINE oc_small_window oc_small_window_of(const oc_small_group *group, int pixel) {
    const oc_small_sweep *down = &group->job->down, *across = &group->job->across;
    const int row = pixel / across->output, item = row / down->output;
    return (oc_small_window){group->image + item * down->input * across->input * group->job->channels,
                             row % down->output * down->stride - down->before, pixel % across->output * across->stride - across->before};
}

/* The levels under a pixel's window, in the order of a filter's weights. */
OC_SHARED void oc_small_gather(const oc_small_group *group, int pixel, uint8_t *restrict patch) {
    const oc_small_job *job = group->job;
    const oc_small_window window = oc_small_window_of(group, pixel);
    const int count = job->channels / job->batches, height = job->down.input, width = job->across.input;
    const int taps = job->across.taps, dilation = job->across.dilation, channels = job->channels;
    const uint8_t zero = (uint8_t)job->zero;
    for (int down = 0, y = window.top; down < job->down.taps; down++, y += job->down.dilation) {
        for (int across = 0, x = window.left; across < taps; across++, x += dilation, patch += count) {
            const bool inside = (unsigned)y < (unsigned)height && (unsigned)x < (unsigned)width;
            const int at = (y * width + x) * channels + group->group * count;
            if (count == 1) *patch = inside ? window.image[at] : zero;
            else if (inside) memcpy(patch, window.image + at, (size_t)count);
            else memset(patch, zero, (size_t)count);
        }
    }
}

OC_INLINE uint32_t oc_small_word(const void *from) {
    uint32_t word;
    __builtin_memcpy(&word, from, sizeof word);
    return word;
}

#ifdef OC_DSP
/* Bytes 1 and 3 of a word, as the instructions without "odd" take bytes 0 and 2. */
OC_INLINE int32_t oc_odd_weights(uint32_t word) {
    __asm__("sxtb16 %0, %0, ror #8" : "+r"(word));
    return (int32_t)word;
}

OC_INLINE int32_t oc_odd_levels(uint32_t addend, uint32_t word) {
    __asm__("uxtab16 %0, %1, %0, ror #8" : "+r"(word) : "r"(addend));
    return (int32_t)word;
}

enum { OC_PATCHES = 2 };

/* Two pixels by two outputs at a time. The levels are first widened to 16 bits, and interleaved. */
OC_SHARED void oc_small_products(const oc_small_group *group, uint8_t *patches, int32_t *sums) {
    const int words = group->job->words, line = group->line, bytes = 4 * words;
    const uint32_t less_zero = (uint16_t)-group->job->zero * 0x10001u;
    int32_t *const wide = (int32_t *)(void *)(patches + OC_PATCHES * bytes), *const end = wide + 4 * words;
    for (int word = 0; word < words; word++) {
        const uint32_t first = oc_small_word(patches + 4 * word), second = oc_small_word(patches + bytes + 4 * word);
        wide[4 * word] = (int32_t)__uxtab16(less_zero, first), wide[4 * word + 1] = (int32_t)__uxtab16(less_zero, second);
        wide[4 * word + 2] = oc_odd_levels(less_zero, first), wide[4 * word + 3] = oc_odd_levels(less_zero, second);
    }
    const int8_t *weights = group->filters;
    for (int32_t *const last = sums + group->job->columns; sums < last; sums += 2, weights += bytes) {
        int32_t a0 = 0, a1 = 0, b0 = 0, b1 = 0;
        const int32_t *x = wide;
        /* Twelve registers are all that is free, and a compiler would spill some of them. */
        uint32_t wa, wb, x0, x1, even;
        __asm__("1: ldr %[wb], [%[w], %[bytes]]; ldr %[wa], [%[w]], #4; ldrd %[x0], %[x1], [%[x]], #16\n"
                "sxtb16 %[even], %[wa]; smlad %[a0], %[even], %[x0], %[a0]; smlad %[a1], %[even], %[x1], %[a1]\n"
                "sxtb16 %[even], %[wb]; smlad %[b0], %[even], %[x0], %[b0]; smlad %[b1], %[even], %[x1], %[b1]\n"
                "ldrd %[x0], %[x1], [%[x], #-8]; sxtb16 %[wa], %[wa], ror #8; sxtb16 %[wb], %[wb], ror #8\n"
                "smlad %[a0], %[wa], %[x0], %[a0]; smlad %[a1], %[wa], %[x1], %[a1]\n"
                "smlad %[b0], %[wb], %[x0], %[b0]; smlad %[b1], %[wb], %[x1], %[b1]\n"
                "ldr %[even], %[end]; cmp %[x], %[even]; bne 1b"
                : [a0] "+r"(a0), [a1] "+r"(a1), [b0] "+r"(b0), [b1] "+r"(b1), [w] "+r"(weights), [x] "+r"(x),
                  [wa] "=&r"(wa), [wb] "=&r"(wb), [x0] "=&r"(x0), [x1] "=&r"(x1), [even] "=&r"(even)
                : [bytes] "r"(bytes), [end] "m"(end)
                : "cc", "memory");
        sums[0] = a0, sums[1] = b0, sums[line] = a1, sums[line + 1] = b1;
    }
}

#elif defined(OC_HELIUM)
enum { OC_PATCHES = 4 };

/* Four pixels by one output at a time. The instruction wants signed bytes, so the levels are moved down by 128. */
OC_SHARED void oc_small_products(const oc_small_group *group, uint8_t *patches, int32_t *sums) {
    const int bytes = 4 * group->job->words, line = group->line, columns = group->job->columns, bias = 128 - group->job->zero;
    for (int at = 0; at < OC_PATCHES * bytes; at += 16) vst1q_u8(patches + at, veorq_u8(vld1q_u8(patches + at), vdupq_n_u8(128)));
    const int8_t *weights = group->filters, *const x = (const int8_t *)patches;
    const int32_t *weight_sums = group->weight_sums;
    for (int column = 0; column < columns; column++, weights += bytes) {
        int32_t s0 = weight_sums[column] * bias, s1 = s0, s2 = s0, s3 = s0;
        for (int at = 0; at < bytes; at += 16) {
            const mve_pred16_t lanes = vctp8q((uint32_t)(bytes - at));
            const int8x16_t w = vld1q_z_s8(weights + at, lanes);
            s0 = vmladavaq_p_s8(s0, w, vld1q_z_s8(x + at, lanes), lanes);
            s1 = vmladavaq_p_s8(s1, w, vld1q_z_s8(x + bytes + at, lanes), lanes);
            s2 = vmladavaq_p_s8(s2, w, vld1q_z_s8(x + 2 * bytes + at, lanes), lanes);
            s3 = vmladavaq_p_s8(s3, w, vld1q_z_s8(x + 3 * bytes + at, lanes), lanes);
        }
        sums[column] = s0, sums[line + column] = s1, sums[2 * line + column] = s2, sums[3 * line + column] = s3;
    }
}

#else
enum { OC_PATCHES = 1 };

OC_SHARED void oc_small_products(const oc_small_group *group, uint8_t *patches, int32_t *sums) {
    const int bytes = 4 * group->job->words, zero = group->job->zero;
    for (int column = 0; column < group->job->columns; column++) {
        int32_t sum = 0;
        for (int at = 0; at < bytes; at++) sum += (patches[at] - zero) * group->filters[column * bytes + at];
        sums[column] = sum;
    }
}
#endif

/* The scratch is OC_ROOM_FOR_PATCHES lines of sums, and then OC_PATCH_WORDS words for each word of a filter. */
enum { OC_PATCH_WORDS = 6 };

OC_FUNCTION void oc_small_convolution_task(oc_frame *frame, const void *given, int64_t task, float *scratch) {
    const oc_small_job *job = given;
    const oc_small_group group = oc_small_group_of(frame, job, (int)task);
    int32_t *sums = (int32_t *)(void *)scratch;
    uint8_t *patches = (uint8_t *)(sums + OC_ROOM_FOR_PATCHES * group.line);
    for (int first = 0; first < job->rows; first += OC_PATCHES) {
        /* Whatever else lies in the patches meets weights of zero, or gives sums that are not used. */
        const int count = job->rows - first < OC_PATCHES ? job->rows - first : OC_PATCHES;
        for (int each = 0; each < count; each++) oc_small_gather(&group, first + each, patches + each * 4 * job->words);
        oc_small_products(&group, patches, sums);
        for (int each = 0; each < count; each++) oc_small_end_pixel(&group, first + each, sums + each * group.line);
    }
}

OC_FUNCTION void oc_small_convolution(oc_frame *frame, const oc_small_job *job) { frame->run(frame, oc_small_convolution_task, job, job->batches, false); }

/* A tap that lies inside the image: where its levels and its weights start. */
typedef struct {
    const uint8_t *levels;
    const int8_t *weights;
} oc_small_tap;

OC_SHARED void oc_small_tap_sums(const oc_small_group *group, const oc_small_tap *taps, const oc_small_tap *end, int32_t *restrict sums) {
    const int channels = group->job->columns, zero = group->job->zero;
    int channel = 0;
#if defined(OC_HELIUM)
    /* A product fits in 16 bits, which hold eight. The even and the odd ones are summed apart. */
    for (; channel + 8 <= channels; channel += 8) {
        int32x4x2_t both = {{vdupq_n_s32(0), vdupq_n_s32(0)}};
        for (const oc_small_tap *tap = taps; tap < end; tap++) {
            const int16x8_t x = vsubq_n_s16(vreinterpretq_s16_u16(vldrbq_u16(tap->levels + channel)), (int16_t)zero);
            const int16x8_t w = vldrbq_s16(tap->weights + channel);
            both.val[0] = vaddq_s32(both.val[0], vmullbq_int_s16(x, w));
            both.val[1] = vaddq_s32(both.val[1], vmulltq_int_s16(x, w));
        }
        vst2q_s32(sums + channel, both);
    }
#elif defined(OC_DSP)
    const uint32_t less_zero = (uint16_t)-zero * 0x10001u;
    for (; channel + 4 <= channels; channel += 4) {
        int32_t s0 = 0, s1 = 0, s2 = 0, s3 = 0;
        for (const oc_small_tap *tap = taps; tap < end; tap++) {
            const uint32_t x = oc_small_word(tap->levels + channel), w = oc_small_word(tap->weights + channel);
            const int32_t even = (int32_t)__uxtab16(less_zero, x), even_weights = __sxtb16((int32_t)w);
            s0 = __smlabb(even, even_weights, s0), s2 = __smlatt(even, even_weights, s2);
            const int32_t odd = oc_odd_levels(less_zero, x), odd_weights = oc_odd_weights(w);
            s1 = __smlabb(odd, odd_weights, s1), s3 = __smlatt(odd, odd_weights, s3);
        }
        sums[channel] = s0, sums[channel + 1] = s1, sums[channel + 2] = s2, sums[channel + 3] = s3;
    }
#endif
    for (; channel < channels; channel++) {
        int32_t sum = 0;
        for (const oc_small_tap *tap = taps; tap < end; tap++) sum += (tap->levels[channel] - zero) * tap->weights[channel];
        sums[channel] = sum;
    }
}

/* The filters are a line for each tap. The scratch is a line of sums, and then OC_TAP_WORDS words for each tap. */
enum { OC_TAP_WORDS = 4 };

OC_FUNCTION void oc_small_depthwise_task(oc_frame *frame, const void *given, int64_t task, float *scratch) {
    const oc_small_job *job = given;
    const oc_small_group group = oc_small_group_of(frame, job, 0);
    const oc_small_sweep down = job->down, across = job->across;
    const int channels = job->channels;
    int32_t *sums = (int32_t *)(void *)scratch;
    oc_small_tap *const taps = (oc_small_tap *)(void *)(sums + group.line);
    for (int pixel = 0; pixel < job->rows; pixel++) {
        const oc_small_window window = oc_small_window_of(&group, pixel);
        const int8_t *weights = group.filters;
        oc_small_tap *end = taps;
        for (int row = 0, y = window.top; row < down.taps; row++, y += down.dilation)
            for (int tap = 0, x = window.left; tap < across.taps; tap++, x += across.dilation, weights += group.line)
                if ((unsigned)y < (unsigned)down.input && (unsigned)x < (unsigned)across.input)
                    *end++ = (oc_small_tap){window.image + (y * across.input + x) * channels, weights};
        oc_small_tap_sums(&group, taps, end, sums);
        oc_small_end_pixel(&group, pixel, sums);
    }
}

OC_FUNCTION void oc_small_depthwise(oc_frame *frame, const oc_small_job *job) { frame->run(frame, oc_small_depthwise_task, job, 1, false); }

#endif
