/* What the int8 convolutions share: their job, and the way from a sum of products to a result.
 *
 * The image is levels, channels last. Sums are exact in 32 bits, so every CPU gives the same ones. */
#ifndef OC_REQUANTIZE_H
#define OC_REQUANTIZE_H

#include "uint8.h"
#include "microkernels.h"

typedef struct {
    int64_t batches, rows, columns; /* Groups, output pixels, and the outputs of one group. */
    oc_sweep down, across;
    int64_t channels; /* Of the image. */
    int64_t words;    /* Of four weights, at each tap. */
    int64_t block;    /* How many pixels a driver takes at once. */
    int zero;         /* The image's level for 0, which is also what lies around it. */
    bool group_per_panel; /* The groups, of a panel in and out, are taken as one, so that a tile spans several. */
    oc_int8_range range; /* Of the weights. */
    oc_matrix_at *image, *filters;
    oc_matrix_at *terms; /* For each panel of outputs: the sums of their weights, their scales and their shifts. */
    /* Either floats go to `finish`, ... */
    oc_finish *finish;
    /* ... or, plus a multiple of one addend if there is one, they are clamped, rounded and written to `out`. */
    oc_matrix_at *out, *level_addend, *float_addend;
    float addend_scale, low, high;
    int out_zero;
} oc_levels_job;

typedef enum { OC_TO_FLOATS, OC_TO_LEVELS, OC_PLUS_LEVELS, OC_PLUS_FLOATS } oc_ending;

/* A local copy of this stays in registers. A store of bytes could change the job, for all that the compiler knows. */
typedef struct {
    oc_ending ending;
    uint8_t *out;
    const void *addend;
    float addend_scale, low, high;
    int32_t zero, zeros; /* The latter in both halves. */
    uint32_t lowest;     /* The level of `low`, in all four bytes. */
} oc_destination;

OC_INLINE oc_destination oc_destination_of(oc_frame *frame, const oc_levels_job *job) {
    if (job->finish) return (oc_destination){.ending = OC_TO_FLOATS};
    oc_destination to = {OC_TO_LEVELS, (uint8_t *)(uintptr_t)job->out(frame, 0), NULL, job->addend_scale, job->low, job->high,
                         job->out_zero, job->out_zero * 0x10001, (uint8_t)(oc_level(job->low) + job->out_zero) * 0x01010101u};
    if (job->level_addend) to.ending = OC_PLUS_LEVELS, to.addend = job->level_addend(frame, 0);
    if (job->float_addend) to.ending = OC_PLUS_FLOATS, to.addend = job->float_addend(frame, 0);
    return to;
}

/* Where a vector of columns starts in panels of `lines` lines each. */
OC_INLINE int64_t oc_in_panels(int64_t column, int64_t lines) { return (column & -OC_PANEL) * lines + (column & (OC_PANEL - 1)); }

enum { OC_TERM_LINES = 3 };

/* What a sum starts from, so that it ends as the sum of (level - zero) * weight. */
OC_INLINE oc_mask oc_first_sum(const float *terms, int zero, int bias) { return (oc_mask)oc_load(terms, OC_LANES) * (bias - zero); }

OC_INLINE oc_vector oc_scaled(oc_mask sum, const float *terms) {
    return oc_fma(__builtin_convertvector(sum, oc_vector), oc_load(terms + OC_PANEL, OC_LANES), oc_load(terms + 2 * OC_PANEL, OC_LANES));
}

/* From here on `x` is in steps of the result's levels, and `at` counts the result's elements. */
OC_INLINE oc_vector oc_plus_addend(const oc_destination *to, int64_t at, oc_vector x, int64_t count, const oc_ending ending) {
    if (ending == OC_PLUS_LEVELS) return oc_fma(oc_load_uint8((const uint8_t *)to->addend + at, count), oc_splat(to->addend_scale), x);
    return ending == OC_PLUS_FLOATS ? oc_fma(oc_load((const float *)to->addend + at, count), oc_splat(to->addend_scale), x) : x;
}

/* A NaN gives the lowest level. */
OC_INLINE void oc_write_levels(const oc_destination *to, int64_t at, oc_vector x, int64_t count) {
    oc_store_bytes(to->out + at, oc_low_bits_of_nearest(oc_smaller(oc_larger(x, oc_splat(to->low)), oc_splat(to->high))) + to->zero, count);
}

#if defined(__AVX2__) && OC_LANES >= 8 && !OC_SANITIZED
#define OC_PACKS_LEVELS
/* x86 packs and unpacks within parts of four words. The first shuffle takes the first word of each part, then the second
 * of each, and so on; the other undoes that. */
#if OC_LANES == 16
#define OC_PARTS_IN_TURN(x) OC_SHUFFLE(x, x, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)
#define OC_DEALT_TO_PARTS(x) OC_PARTS_IN_TURN(x)
#else
#define OC_PARTS_IN_TURN(x) OC_SHUFFLE(x, x, 0, 4, 1, 5, 2, 6, 3, 7)
#define OC_DEALT_TO_PARTS(x) OC_SHUFFLE(x, x, 0, 2, 4, 6, 1, 3, 5, 7)
#endif

/* Four vectors as one of levels, in about half the operations. */
OC_INLINE oc_mask oc_packed_levels(const oc_destination *to, const oc_vector x[4]) {
    oc_mask whole[4];
    OC_UNROLL for (int each = 0; each < 4; each++) __asm__("vcvtps2dq %1, %0" : "=v"(whole[each]) : "v"(oc_smaller(oc_splat(to->high), x[each])));
    OC_UNROLL for (int each = 0; each < 4; each += 2)
        __asm__("vpackssdw %1, %0, %0; vpaddsw %2, %0, %0" : "+&v"(whole[each]) : "v"(whole[each + 1]), "v"((oc_mask){0} + to->zeros));
    __asm__("vpackuswb %1, %0, %0; vpmaxub %2, %0, %0" : "+&v"(whole[0]) : "v"(whole[2]), "v"((oc_bits){0} + to->lowest));
    return OC_PARTS_IN_TURN(whole[0]);
}
#endif

/* `count` neighbouring results. Only the last of their `vectors` may be partial. */
OC_INLINE void oc_write_run(const oc_destination *to, int64_t at, const oc_vector x[4], int64_t count, const int vectors) {
#if OC_LANES == 16 && !OC_SANITIZED
    if (vectors > 1) {
        const oc_mask levels = oc_packed_levels(to, (oc_vector[4]){x[0], x[1], x[vectors - 2], x[vectors - 1]});
        __asm__("vmovdqu8 %1, %0%{%2%}" : "+m"(*(uint8_t(*)[64])(to->out + at)) : "v"(levels), "Yk"(~(uint64_t)0 >> (64 - count)));
        return;
    }
#elif defined(OC_PACKS_LEVELS)
    if (vectors > 1 && __builtin_expect(count == vectors * OC_LANES, 1)) {
        const oc_mask levels = oc_packed_levels(to, (oc_vector[4]){x[0], x[1], x[vectors - 2], x[vectors - 1]});
        memcpy(to->out + at, &levels, (size_t)vectors * OC_LANES);
        return;
    }
#endif
    OC_UNROLL for (int each = 0; each < vectors; each++) oc_write_levels(to, at + each * OC_LANES, x[each], each == vectors - 1 ? count - each * OC_LANES : OC_LANES);
}

/* The same for two rows that lie `step` apart. Where a tile is two vectors wide, they are packed together. */
OC_INLINE void oc_write_two_runs(const oc_destination *to, int64_t at, int64_t step, oc_vector x[2][4], int64_t count, const int vectors) {
#if defined(OC_PACKS_LEVELS) && OC_LANES == 8
    if (vectors == 2 && __builtin_expect(count == OC_PANEL, 1)) {
        const oc_mask levels = oc_packed_levels(to, (oc_vector[4]){x[0][0], x[0][1], x[1][0], x[1][1]});
        __asm__("vmovdqu %x2, %0; vextracti128 $1, %2, %1"
                : "=m"(*(uint8_t(*)[OC_PANEL])(to->out + at)), "=m"(*(uint8_t(*)[OC_PANEL])(to->out + at + step))
                : "x"(levels));
        return;
    }
#endif
    oc_write_run(to, at, x[0], count, vectors);
    oc_write_run(to, at + step, x[1], count, vectors);
}

#endif
