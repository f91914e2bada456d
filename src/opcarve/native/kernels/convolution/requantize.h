/* What the int8 convolutions share: their job, and the requantisation of their sums.
 *
 * The image is uint8 codes, channels last. Sums are exact in 32 bits, so every CPU gives the same ones. */
#ifndef OC_REQUANTIZE_H
#define OC_REQUANTIZE_H

#include "microkernels.h"
#include "uint8.h"

/* For each panel of output channels, the job's `channel_params` have these lines. */
enum { OC_WEIGHT_SUM_LINE, OC_SCALE_LINE, OC_SHIFT_LINE, OC_ADDEND_SCALE_LINE, OC_PARAM_LINES };

typedef struct {
    int64_t batches, rows, columns; /* Groups, output pixels, and the output channels of one group. */
    oc_window_axis down, across;
    int64_t channels;     /* The channels of the image. */
    int64_t words;        /* The words of four weights at each tap. */
    int64_t block;        /* The pixels that the depthwise driver takes at once. */
    int zero_point;       /* The image's code for 0, which is also its padding. */
    bool group_per_panel; /* Each group is one panel in and out. All are taken as one, so that a tile spans several. */
    oc_int8_range range;  /* The range that the weights need. */
    oc_matrix_at *image, *filters, *channel_params;

    /* If this is set, the results go to it as floats. */
    oc_finish *finish;

    /* Otherwise a multiple of one addend is added, if there is one, and they are clamped, rounded and written here. */
    oc_matrix_at *out;
    oc_matrix_at *code_addend, *float_addend;
    float low, high;
    int out_zero_point;
} oc_quantized_job;

/* What becomes of the scaled sums. The last two are as OC_TO_CODES, after an addend of codes or of floats. */
typedef enum { OC_TO_FLOATS, OC_TO_CODES, OC_ADD_CODES, OC_ADD_FLOATS } oc_output_mode;

/* The job's output fields. A local copy stays in registers, whereas a store of bytes could change the job, for all that
 * the compiler knows. */
typedef struct {
    oc_output_mode mode;
    uint8_t *out;
    const void *addend;
    float low, high;
    int32_t zero_point;
    int32_t zero_point_pair; /* The zero point in both halves of a word. */
    uint32_t lowest_codes;   /* The code of `low` in all four bytes. */
} oc_destination;

OC_INLINE oc_destination oc_destination_of(oc_frame *frame, const oc_quantized_job *job) {
    if (job->finish) return (oc_destination){.mode = OC_TO_FLOATS};
    oc_destination to = {
        .mode = OC_TO_CODES,
        .out = (uint8_t *)(uintptr_t)job->out(frame, 0),
        .addend = NULL,
        .low = job->low,
        .high = job->high,
        .zero_point = job->out_zero_point,
        .zero_point_pair = job->out_zero_point * 0x10001,
        .lowest_codes = (uint8_t)(oc_to_code(job->low) + job->out_zero_point) * 0x01010101u,
    };
    if (job->code_addend) {
        to.mode = OC_ADD_CODES;
        to.addend = job->code_addend(frame, 0);
    }
    if (job->float_addend) {
        to.mode = OC_ADD_FLOATS;
        to.addend = job->float_addend(frame, 0);
    }
    return to;
}

/* Returns the offset of a column's first line, in panels of `lines` lines each. */
OC_INLINE int64_t oc_column_offset(int64_t column, int64_t lines) {
    return (column & -OC_PANEL) * lines + (column & (OC_PANEL - 1));
}

/* Returns what a sum starts from, so that it ends as the sum of (code - zero_point) * weight. */
OC_INLINE oc_int32s oc_initial_sum(const float *params, int zero_point, int bias) {
    return (oc_int32s)oc_load(params + OC_WEIGHT_SUM_LINE * OC_PANEL, OC_LANES) * (bias - zero_point);
}

OC_INLINE oc_vector oc_scale_sum(oc_int32s sum, const float *params) {
    return oc_fma(__builtin_convertvector(sum, oc_vector), oc_load(params + OC_SCALE_LINE * OC_PANEL, OC_LANES),
                  oc_load(params + OC_SHIFT_LINE * OC_PANEL, OC_LANES));
}

/* In the functions below, `x` is in units of the result's scale, and `offset` counts the result's elements. */

OC_INLINE oc_vector oc_add_addend(const oc_destination *to, const float *params, int64_t offset, oc_vector x,
                                  int64_t count, const oc_output_mode mode) {
    const oc_vector scale = oc_load(params + OC_ADDEND_SCALE_LINE * OC_PANEL, OC_LANES);
    if (mode == OC_ADD_CODES) return oc_fma(oc_load_uint8((const uint8_t *)to->addend + offset, count), scale, x);
    return mode == OC_ADD_FLOATS ? oc_fma(oc_load((const float *)to->addend + offset, count), scale, x) : x;
}

/* Clamps, rounds and stores one vector. A NaN gives the lowest code. */
OC_INLINE void oc_write_codes(const oc_destination *to, int64_t offset, oc_vector x, int64_t count) {
    const oc_vector clamped = oc_smaller(oc_larger(x, oc_splat(to->low)), oc_splat(to->high));
    oc_store_bytes(to->out + offset, oc_round_to_low_bits(clamped) + to->zero_point, count);
}

#if defined(__AVX2__) && OC_LANES >= 8 && !OC_SANITIZED
#define OC_PACKS_CODES
/* x86 packs and unpacks within each 128 bits. OC_AFTER_PACK takes the first word of each such part, then the second of
 * each, and so on, which puts packed words in order. OC_BEFORE_UNPACK is its inverse. */
#if OC_LANES == 16
#define OC_AFTER_PACK(x) OC_SHUFFLE(x, x, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)
#define OC_BEFORE_UNPACK(x) OC_AFTER_PACK(x)
#else
#define OC_AFTER_PACK(x) OC_SHUFFLE(x, x, 0, 4, 1, 5, 2, 6, 3, 7)
#define OC_BEFORE_UNPACK(x) OC_SHUFFLE(x, x, 0, 2, 4, 6, 1, 3, 5, 7)
#endif

/* Requantises four vectors into one of codes, in about half the operations that oc_write_codes would take. */
OC_INLINE oc_int32s oc_pack_codes(const oc_destination *to, const oc_vector x[4]) {
    oc_int32s codes[4];
    OC_UNROLLED_FOR (int vector = 0; vector < 4; vector++)
        __asm__("vcvtps2dq %1, %0" : "=v"(codes[vector]) : "v"(oc_smaller(oc_splat(to->high), x[vector])));
    OC_UNROLLED_FOR (int vector = 0; vector < 4; vector += 2)
        __asm__("vpackssdw %1, %0, %0; vpaddsw %2, %0, %0"
                : "+&v"(codes[vector])
                : "v"(codes[vector + 1]), "v"((oc_int32s){0} + to->zero_point_pair));
    __asm__("vpackuswb %1, %0, %0; vpmaxub %2, %0, %0"
            : "+&v"(codes[0])
            : "v"(codes[2]), "v"((oc_bits){0} + to->lowest_codes));
    return OC_AFTER_PACK(codes[0]);
}
#endif

/* Writes `count` neighbouring results. Only the last of their `vectors` may be partial. */
OC_INLINE void oc_write_row(const oc_destination *to, int64_t offset, const oc_vector x[4], int64_t count,
                            const int vectors) {
#if OC_LANES == 16 && !OC_SANITIZED
    if (vectors > 1) {
        const oc_int32s codes = oc_pack_codes(to, (oc_vector[4]){x[0], x[1], x[vectors - 2], x[vectors - 1]});
        __asm__("vmovdqu8 %1, %0%{%2%}"
                : "+m"(*(uint8_t (*)[64])(to->out + offset))
                : "v"(codes), "Yk"(~(uint64_t)0 >> (64 - count)));
        return;
    }
#elif defined(OC_PACKS_CODES)
    if (vectors > 1 && __builtin_expect(count == vectors * OC_LANES, 1)) {
        const oc_int32s codes = oc_pack_codes(to, (oc_vector[4]){x[0], x[1], x[vectors - 2], x[vectors - 1]});
        memcpy(to->out + offset, &codes, (size_t)vectors * OC_LANES);
        return;
    }
#endif
    OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {
        const int64_t lanes = vector == vectors - 1 ? count - vector * OC_LANES : OC_LANES;
        oc_write_codes(to, offset + vector * OC_LANES, x[vector], lanes);
    }
}

/* Does the same for two rows that lie `stride` apart. Where a tile is two vectors wide, they are packed together. */
OC_INLINE void oc_write_two_rows(const oc_destination *to, int64_t offset, int64_t stride, oc_vector x[2][4],
                                 int64_t count, const int vectors) {
#if defined(OC_PACKS_CODES) && OC_LANES == 8
    if (vectors == 2 && __builtin_expect(count == OC_PANEL, 1)) {
        const oc_int32s codes = oc_pack_codes(to, (oc_vector[4]){x[0][0], x[0][1], x[1][0], x[1][1]});
        __asm__("vmovdqu %x2, %0; vextracti128 $1, %2, %1"
                : "=m"(*(uint8_t (*)[OC_PANEL])(to->out + offset)),
                  "=m"(*(uint8_t (*)[OC_PANEL])(to->out + offset + stride))
                : "x"(codes));
        return;
    }
#endif
    oc_write_row(to, offset, x[0], count, vectors);
    oc_write_row(to, offset + stride, x[1], count, vectors);
}

#endif
