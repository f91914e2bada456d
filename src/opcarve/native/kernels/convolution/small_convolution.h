/* Convolutions of a uint8 image by int8 filters on a microcontroller: one thread, and no padded copy of the image.
 *
 * The patch under each pixel's window is gathered, as in im2col, and a few patches share each load of the weights.
 * The tile is four pixels by one output with Helium, two by two with the DSP extension of the Cortex-M4 and M7, and
 * one by one in plain C. The sums and their rounding are those of requantize.h, so a small core gives the codes that
 * a large one does. */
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

enum { OC_MAX_PATCHES = 4 }; /* The scratch has room for this many patches. */

/* This is an oc_window_axis in a small core's own integers. */
typedef struct {
    int input, output, taps, stride, before, dilation;
} oc_small_axis;

typedef struct {
    int batches, rows, columns; /* Groups, output pixels, and the output channels of one group. */
    oc_small_axis down, across;
    int channels;   /* The channels of the image, which is channels last. */
    int words;      /* The words of four weights in one output's filter. */
    int zero_point; /* The image's code for 0, which is also its padding. */
    oc_matrix_at *image, *filters;
    /* These are lines, each padded to four outputs: the sums of their weights, their scales, their shifts, and if there
     * is an addend, its scales. */
    oc_matrix_at *channel_params;
    /* Either floats go to `finish`, or codes go to `out`, as in requantize.h. */
    oc_finish *finish;
    oc_matrix_at *out, *code_addend, *float_addend;
    float low, high;
    int out_zero_point;
} oc_small_job;

typedef oc_small_job oc_small_convolution_job, oc_small_depthwise_job;

/* One group of a job, with the addresses of its operands. */
typedef struct {
    oc_frame *frame;
    const oc_small_job *job;
    int group, line; /* A line is the job's `columns`, padded to four. */
    const uint8_t *image, *code_addend;
    const int8_t *filters;
    const int32_t *weight_sums;
    const float *scales, *float_addend;
    uint8_t *out;
} oc_small_group;

OC_SHARED oc_small_group oc_small_group_of(oc_frame *frame, const oc_small_job *job, int group) {
    oc_small_group result = {.frame = frame, .job = job, .group = group, .line = (job->columns + 3) & -4};
    result.image = job->image(frame, 0);
    result.filters = job->filters(frame, group);
    result.weight_sums = job->channel_params(frame, group);
    result.scales = (const float *)(const void *)(result.weight_sums + result.line);
    if (job->out) result.out = (uint8_t *)(uintptr_t)job->out(frame, 0);
    if (job->code_addend) result.code_addend = job->code_addend(frame, 0);
    if (job->float_addend) result.float_addend = job->float_addend(frame, 0);
    return result;
}

/* Returns a * b + c, rounded once if this core can, as oc_fma does. */
OC_INLINE float oc_small_fma(float a, float b, float c) {
#if defined(__ARM_FEATURE_FMA) || defined(__FMA__)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

/* Turns one pixel's sums of (code - zero_point) * weight into its results. The sums are overwritten. */
OC_SHARED void oc_small_finish_pixel(const oc_small_group *group, int pixel, int32_t *sums) {
    const oc_small_job *job = group->job;
    const int columns = job->columns;
    const int offset = (pixel * job->batches + group->group) * columns;
    const float *restrict scales = group->scales;
    const float *restrict shifts = scales + group->line;
    const float *addend_scales = shifts + group->line; /* Only a job with an addend has this line. */
    const uint8_t *code_addend = group->code_addend;
    const float *float_addend = group->float_addend;
    const float low = job->low;
    const float high = job->high;
    if (job->finish) {
        for (int column = 0; column < columns; column++) {
            const float x = (float)sums[column] * scales[column];
            memcpy(&sums[column], &x, sizeof x);
        }
        job->finish(group->frame, &(oc_tile){.values = sums,
                                             .stride = group->line,
                                             .batch = group->group,
                                             .row = pixel,
                                             .rows = 1,
                                             .columns = columns});
        return;
    }
    uint8_t *restrict out = group->out + offset;
    const int zero_point = job->out_zero_point;
#ifdef OC_HELIUM
    for (int column = 0; column < columns; column += 4) {
        const mve_pred16_t lanes = vctp32q((uint32_t)(columns - column));
        float32x4_t x =
            vfmaq_f32(vld1q_f32(shifts + column), vcvtq_f32_s32(vld1q_s32(sums + column)), vld1q_f32(scales + column));
        if (code_addend)
            x = vfmaq_f32(x, vcvtq_f32_u32(vldrbq_z_u32(code_addend + offset + column, lanes)),
                          vld1q_f32(addend_scales + column));
        else if (float_addend)
            x = vfmaq_f32(x, vld1q_z_f32(float_addend + offset + column, lanes), vld1q_f32(addend_scales + column));
        x = vminnmq_f32(vmaxnmq_f32(x, vdupq_n_f32(low)), vdupq_n_f32(high));
        vstrbq_p_s32((int8_t *)out + column, vaddq_n_s32(vcvtnq_s32_f32(x), zero_point), lanes);
    }
#else
    const bool has_addend = code_addend || float_addend;
    for (int column = 0; column < columns; column++) {
        float x = oc_small_fma((float)sums[column], scales[column], shifts[column]);
        if (__builtin_expect(has_addend, 0)) {
            const float addend = code_addend ? code_addend[offset + column] : float_addend[offset + column];
            x = oc_small_fma(addend, addend_scales[column], x);
        }
        x = x > low ? x : low; /* A NaN gives the lowest code. */
        out[column] = (uint8_t)(oc_to_code(x < high ? x : high) + zero_point);
    }
#endif
}

/* The corner of a pixel's window, which may be outside the image. */
typedef struct {
    const uint8_t *image; /* The image of the pixel's item in the batch. */
    int top, left;
} oc_small_window;

OC_INLINE oc_small_window oc_small_window_of(const oc_small_group *group, int pixel) {
    const oc_small_axis *down = &group->job->down;
    const oc_small_axis *across = &group->job->across;
    const int row = pixel / across->output;
    const int item = row / down->output;
    return (oc_small_window){group->image + item * down->input * across->input * group->job->channels,
                             row % down->output * down->stride - down->before,
                             pixel % across->output * across->stride - across->before};
}

/* Copies the codes under a pixel's window to `patch`, in the order of a filter's weights. */
OC_SHARED void oc_small_gather(const oc_small_group *group, int pixel, uint8_t *restrict patch) {
    const oc_small_job *job = group->job;
    const oc_small_window window = oc_small_window_of(group, pixel);
    const int count = job->channels / job->batches;
    const int height = job->down.input;
    const int width = job->across.input;
    const int taps = job->across.taps;
    const int dilation = job->across.dilation;
    const int channels = job->channels;
    const uint8_t zero_point = (uint8_t)job->zero_point;
    for (int down = 0, y = window.top; down < job->down.taps; down++, y += job->down.dilation) {
        for (int across = 0, x = window.left; across < taps; across++, x += dilation, patch += count) {
            const bool inside = (unsigned)y < (unsigned)height && (unsigned)x < (unsigned)width;
            const int offset = (y * width + x) * channels + group->group * count;
            if (count == 1) *patch = inside ? window.image[offset] : zero_point;
            else if (inside) memcpy(patch, window.image + offset, (size_t)count);
            else memset(patch, zero_point, (size_t)count);
        }
    }
}

OC_INLINE uint32_t oc_small_word(const void *from) {
    uint32_t word;
    __builtin_memcpy(&word, from, sizeof word);
    return word;
}

#ifdef OC_DSP
/* These two widen bytes 1 and 3 of a word, as __sxtb16 and __uxtab16 widen bytes 0 and 2. */
OC_INLINE int32_t oc_odd_weights(uint32_t word) {
    __asm__("sxtb16 %0, %0, ror #8" : "+r"(word));
    return (int32_t)word;
}

OC_INLINE int32_t oc_odd_codes(uint32_t addend, uint32_t word) {
    __asm__("uxtab16 %0, %1, %0, ror #8" : "+r"(word) : "r"(addend));
    return (int32_t)word;
}

enum { OC_PATCHES = 2 };

/* Multiplies two pixels by two outputs at a time. The codes are first widened to 16 bits, and interleaved. */
OC_SHARED void oc_small_products(const oc_small_group *group, uint8_t *patches, int32_t *sums) {
    const int words = group->job->words;
    const int line = group->line;
    const int bytes = 4 * words;
    const uint32_t minus_zero_point = (uint16_t)-group->job->zero_point * 0x10001u;
    int32_t *const widened = (int32_t *)(void *)(patches + OC_PATCHES * bytes);
    int32_t *const end = widened + 4 * words;
    for (int word = 0; word < words; word++) {
        const uint32_t first = oc_small_word(patches + 4 * word);
        const uint32_t second = oc_small_word(patches + bytes + 4 * word);
        widened[4 * word] = (int32_t)__uxtab16(minus_zero_point, first);
        widened[4 * word + 1] = (int32_t)__uxtab16(minus_zero_point, second);
        widened[4 * word + 2] = oc_odd_codes(minus_zero_point, first);
        widened[4 * word + 3] = oc_odd_codes(minus_zero_point, second);
    }
    const int8_t *weights = group->filters;
    for (int32_t *const last = sums + group->job->columns; sums < last; sums += 2, weights += bytes) {
        /* In these names, a and b are the two outputs, and 0 and 1 the two pixels. */
        int32_t a0 = 0;
        int32_t a1 = 0;
        int32_t b0 = 0;
        int32_t b1 = 0;
        const int32_t *x = widened;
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
        sums[0] = a0;
        sums[1] = b0;
        sums[line] = a1;
        sums[line + 1] = b1;
    }
}

#elif defined(OC_HELIUM)
enum { OC_PATCHES = 4 };

/* Multiplies four pixels by one output at a time. The instruction wants signed bytes, so the codes move down by 128. */
OC_SHARED void oc_small_products(const oc_small_group *group, uint8_t *patches, int32_t *sums) {
    const int bytes = 4 * group->job->words;
    const int line = group->line;
    const int columns = group->job->columns;
    const int bias = 128 - group->job->zero_point;
    for (int offset = 0; offset < OC_PATCHES * bytes; offset += 16)
        vst1q_u8(patches + offset, veorq_u8(vld1q_u8(patches + offset), vdupq_n_u8(128)));
    const int8_t *weights = group->filters;
    const int8_t *const x = (const int8_t *)patches;
    const int32_t *weight_sums = group->weight_sums;
    for (int column = 0; column < columns; column++, weights += bytes) {
        int32_t sum0 = weight_sums[column] * bias;
        int32_t sum1 = sum0;
        int32_t sum2 = sum0;
        int32_t sum3 = sum0;
        for (int offset = 0; offset < bytes; offset += 16) {
            const mve_pred16_t lanes = vctp8q((uint32_t)(bytes - offset));
            const int8x16_t w = vld1q_z_s8(weights + offset, lanes);
            sum0 = vmladavaq_p_s8(sum0, w, vld1q_z_s8(x + offset, lanes), lanes);
            sum1 = vmladavaq_p_s8(sum1, w, vld1q_z_s8(x + bytes + offset, lanes), lanes);
            sum2 = vmladavaq_p_s8(sum2, w, vld1q_z_s8(x + 2 * bytes + offset, lanes), lanes);
            sum3 = vmladavaq_p_s8(sum3, w, vld1q_z_s8(x + 3 * bytes + offset, lanes), lanes);
        }
        sums[column] = sum0;
        sums[line + column] = sum1;
        sums[2 * line + column] = sum2;
        sums[3 * line + column] = sum3;
    }
}

#else
enum { OC_PATCHES = 1 };

OC_SHARED void oc_small_products(const oc_small_group *group, uint8_t *patches, int32_t *sums) {
    const int bytes = 4 * group->job->words;
    const int zero_point = group->job->zero_point;
    for (int column = 0; column < group->job->columns; column++) {
        int32_t sum = 0;
        for (int offset = 0; offset < bytes; offset++)
            sum += (patches[offset] - zero_point) * group->filters[column * bytes + offset];
        sums[column] = sum;
    }
}
#endif

/* The scratch is OC_MAX_PATCHES lines of sums, and then OC_PATCH_WORDS words for each word of a filter. */
enum { OC_PATCH_WORDS = 6 };

OC_FUNCTION void oc_small_convolution_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_small_job *job = argument;
    const oc_small_group group = oc_small_group_of(frame, job, (int)task);
    int32_t *sums = (int32_t *)(void *)scratch;
    uint8_t *patches = (uint8_t *)(sums + OC_MAX_PATCHES * group.line);
    for (int first = 0; first < job->rows; first += OC_PATCHES) {
        /* Whatever else lies in the patches meets weights of zero, or gives sums that are not used. */
        const int count = job->rows - first < OC_PATCHES ? job->rows - first : OC_PATCHES;
        for (int patch_index = 0; patch_index < count; patch_index++)
            oc_small_gather(&group, first + patch_index, patches + patch_index * 4 * job->words);
        oc_small_products(&group, patches, sums);
        for (int patch_index = 0; patch_index < count; patch_index++)
            oc_small_finish_pixel(&group, first + patch_index, sums + patch_index * group.line);
    }
}

OC_FUNCTION void oc_small_convolution(oc_frame *frame, const oc_small_job *job) {
    frame->run(frame, oc_small_convolution_task, job, job->batches, false);
}

/* A tap that lies inside the image, as the addresses of its codes and its weights. */
typedef struct {
    const uint8_t *codes;
    const int8_t *weights;
} oc_small_tap;

/* Sums the products of one pixel's taps, for every channel of a depthwise convolution. */
OC_SHARED void oc_small_tap_sums(const oc_small_group *group, const oc_small_tap *taps, const oc_small_tap *end,
                                 int32_t *restrict sums) {
    const int channels = group->job->columns;
    const int zero_point = group->job->zero_point;
    int channel = 0;
#if defined(OC_HELIUM)
    /* A product fits in 16 bits, so a vector holds eight. The even and the odd ones are summed separately. */
    for (; channel + 8 <= channels; channel += 8) {
        int32x4x2_t even_and_odd = {{vdupq_n_s32(0), vdupq_n_s32(0)}};
        for (const oc_small_tap *tap = taps; tap < end; tap++) {
            const int16x8_t x =
                vsubq_n_s16(vreinterpretq_s16_u16(vldrbq_u16(tap->codes + channel)), (int16_t)zero_point);
            const int16x8_t w = vldrbq_s16(tap->weights + channel);
            even_and_odd.val[0] = vaddq_s32(even_and_odd.val[0], vmullbq_int_s16(x, w));
            even_and_odd.val[1] = vaddq_s32(even_and_odd.val[1], vmulltq_int_s16(x, w));
        }
        vst2q_s32(sums + channel, even_and_odd);
    }
#elif defined(OC_DSP)
    const uint32_t minus_zero_point = (uint16_t)-zero_point * 0x10001u;
    for (; channel + 4 <= channels; channel += 4) {
        int32_t sum0 = 0;
        int32_t sum1 = 0;
        int32_t sum2 = 0;
        int32_t sum3 = 0;
        for (const oc_small_tap *tap = taps; tap < end; tap++) {
            const uint32_t x = oc_small_word(tap->codes + channel);
            const uint32_t w = oc_small_word(tap->weights + channel);
            const int32_t even = (int32_t)__uxtab16(minus_zero_point, x);
            const int32_t even_weights = __sxtb16((int32_t)w);
            sum0 = __smlabb(even, even_weights, sum0);
            sum2 = __smlatt(even, even_weights, sum2);
            const int32_t odd = oc_odd_codes(minus_zero_point, x);
            const int32_t odd_weights = oc_odd_weights(w);
            sum1 = __smlabb(odd, odd_weights, sum1);
            sum3 = __smlatt(odd, odd_weights, sum3);
        }
        sums[channel] = sum0;
        sums[channel + 1] = sum1;
        sums[channel + 2] = sum2;
        sums[channel + 3] = sum3;
    }
#endif
    for (; channel < channels; channel++) {
        int32_t sum = 0;
        for (const oc_small_tap *tap = taps; tap < end; tap++)
            sum += (tap->codes[channel] - zero_point) * tap->weights[channel];
        sums[channel] = sum;
    }
}

/* The filters are a line for each tap. The scratch is a line of sums, and then OC_TAP_WORDS words for each tap. */
enum { OC_TAP_WORDS = 4 };

OC_FUNCTION void oc_small_depthwise_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_small_job *job = argument;
    const oc_small_group group = oc_small_group_of(frame, job, 0);
    const oc_small_axis down = job->down;
    const oc_small_axis across = job->across;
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
        oc_small_finish_pixel(&group, pixel, sums);
    }
}

OC_FUNCTION void oc_small_depthwise(oc_frame *frame, const oc_small_job *job) {
    frame->run(frame, oc_small_depthwise_task, job, 1, false);
}

#endif
