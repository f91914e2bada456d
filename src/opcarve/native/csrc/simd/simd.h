/* One vector type for every CPU, built on GCC's and Clang's vector extensions.
 *
 * The x86 builtins are used by name because including <immintrin.h> doubles the time to compile a small model. */
#ifndef OC_SIMD_H
#define OC_SIMD_H

#include "scalar.h"

#if defined(__AVX512F__)
#define OC_LANES 16
#define OC_REGISTERS 32
#elif defined(__AVX__)
#define OC_LANES 8
#define OC_REGISTERS 16
#elif defined(__aarch64__)
#define OC_LANES 4
#define OC_REGISTERS 32
#else
#define OC_LANES 4
#define OC_REGISTERS 16
#endif

/* OC_UNROLL unrolls the next loop in full, so that the arrays which it indexes can stay in registers. */
#ifdef __clang__
#define OC_UNROLL _Pragma("clang loop unroll(full)")
#define OC_REGISTER_OR_MEMORY "v" /* Given the choice, Clang would copy the operand to the stack. */
#else
#define OC_UNROLL _Pragma("GCC unroll 32")
#define OC_REGISTER_OR_MEMORY "vm"
#endif

/* Written as one word, an unrolled loop is a `for` to clang-format too. */
#define OC_UNROLLED_FOR(...) OC_UNROLL for (__VA_ARGS__)

typedef float oc_vector __attribute__((vector_size(4 * OC_LANES)));
typedef int32_t oc_mask __attribute__((vector_size(4 * OC_LANES)));   /* A lane is all ones or all zeros. */
typedef int32_t oc_int32s __attribute__((vector_size(4 * OC_LANES))); /* A lane is a sum, or four bytes. */
typedef uint32_t oc_bits __attribute__((vector_size(4 * OC_LANES)));
typedef int8_t oc_bytes __attribute__((vector_size(OC_LANES)));
typedef float oc_unaligned __attribute__((vector_size(4 * OC_LANES), aligned(4)));

/* x - 0 is x for every x, -0 included, so only the broadcast remains. */
OC_INLINE oc_vector oc_splat(float x) { return x - (oc_vector){0}; }
OC_INLINE oc_mask oc_splat_mask(bool x) { return (oc_mask){0} - (int32_t)x; }

OC_INLINE oc_mask oc_lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    oc_mask lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

/* Returns a mask of the first `count` lanes. */
OC_INLINE oc_mask oc_first_lanes(int64_t count) { return oc_lane_numbers() < (int32_t)count; }

OC_INLINE oc_vector oc_select(oc_mask mask, oc_vector a, oc_vector b) {
    return (oc_vector)((mask & (oc_mask)a) | (~mask & (oc_mask)b));
}

/* Loads `count` floats, from 1 to OC_LANES, with zeros after them. Memory past them is not touched. */
OC_INLINE oc_vector oc_load(const float *from, int64_t count) {
    if (__builtin_expect(count == OC_LANES, 1)) return *(const oc_unaligned *)from;
    oc_vector part = {0};
#if OC_LANES == 16
    part = __builtin_ia32_loadups512_mask(from, part, (uint16_t)((1u << count) - 1));
#elif OC_LANES == 8
    part = __builtin_ia32_maskloadps256((const oc_vector *)from, oc_first_lanes(count));
#else
    for (int lane = 0; lane < OC_LANES - 1; lane++)
        if (lane < count) part[lane] = from[lane];
#endif
    return part;
}

OC_INLINE void oc_store(float *to, oc_vector x, int64_t count) {
    if (__builtin_expect(count == OC_LANES, 1)) {
        *(oc_unaligned *)to = x;
        return;
    }
#if OC_LANES == 16
    __builtin_ia32_storeups512_mask(to, x, (uint16_t)((1u << count) - 1));
#elif OC_LANES == 8
    __builtin_ia32_maskstoreps256((oc_vector *)to, oc_first_lanes(count), x);
#else
    for (int lane = 0; lane < OC_LANES - 1; lane++)
        if (lane < count) to[lane] = x[lane];
#endif
}

/* Loads `count` bools as a mask. */
OC_INLINE oc_mask oc_load_mask(const bool *from, int64_t count) {
#if OC_LANES == 16 && !defined(__clang__)
    typedef char char16 __attribute__((vector_size(16)));
    const char16 bytes =
        __builtin_ia32_loaddquqi128_mask((const char *)from, (char16){0}, (uint16_t)((1u << count) - 1));
    return __builtin_ia32_pmovsxbd512_mask(bytes, (oc_mask){0}, 0xFFFF) != 0;
#else
    oc_bytes bytes = {0};
    if (__builtin_expect(count == OC_LANES, 1)) memcpy(&bytes, from, sizeof bytes);
    else memcpy(&bytes, from, (size_t)count & (OC_LANES - 1));
#if OC_LANES == 8 && defined(__AVX2__) && !defined(__clang__)
    typedef char char16 __attribute__((vector_size(16)));
    typedef int64_t int64x2 __attribute__((vector_size(16)));
    return __builtin_ia32_pmovsxbd256((char16)(int64x2){(int64_t)bytes, 0}) != 0;
#else
    return __builtin_convertvector(bytes, oc_mask) != 0;
#endif
#endif
}

/* A vector of 16-bit floats, as their bits. */
typedef uint16_t oc_halves __attribute__((vector_size(2 * OC_LANES)));

OC_INLINE oc_halves oc_load_halves(const uint16_t *from, int64_t count) {
    oc_halves halves = {0};
    if (__builtin_expect(count == OC_LANES, 1)) memcpy(&halves, from, sizeof halves);
    else memcpy(&halves, from, sizeof *from * ((size_t)count & (OC_LANES - 1)));
    return halves;
}

/* Widens each 16-bit value to a lane. GCC would convert the two halves of the vector separately. */
OC_INLINE oc_mask oc_zero_extend_halves(oc_halves halves) {
#ifdef __AVX2__
    oc_mask lanes;
    __asm__("vpmovzxwd %1, %0" : "=v"(lanes) : OC_REGISTER_OR_MEMORY(halves));
    return lanes;
#else
    return __builtin_convertvector(halves, oc_mask);
#endif
}

OC_INLINE oc_vector oc_load_bfloat16(const uint16_t *from, int64_t count) {
    return (oc_vector)((oc_bits)oc_zero_extend_halves(oc_load_halves(from, count)) << 16);
}

OC_INLINE oc_vector oc_load_float16(const uint16_t *from, int64_t count) {
    const oc_halves halves = oc_load_halves(from, count);
    oc_vector x;
#if defined(__F16C__)
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : OC_REGISTER_OR_MEMORY(halves));
#elif defined(__aarch64__)
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(halves));
#else
    const oc_mask bits = oc_zero_extend_halves(halves);
    const oc_mask magnitude = bits & 0x7FFF;
    const oc_mask normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7C00) & 0x7F800000);
    x = oc_select(magnitude < 0x400, __builtin_convertvector(magnitude, oc_vector) * 0x1p-24f, (oc_vector)normal);
    x = (oc_vector)((oc_bits)x | (oc_bits)(bits & 0x8000) << 16);
#endif
    return x;
}

OC_INLINE void oc_store_float16(uint16_t *to, oc_vector x, int64_t count) {
    oc_halves halves = {0};
#if defined(__F16C__)
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x)); /* 0 rounds to the nearest. */
#elif defined(__aarch64__)
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(x));
#else
    for (int lane = 0; lane < OC_LANES; lane++) halves[lane] = oc_to_float16(x[lane]);
#endif
    if (__builtin_expect(count == OC_LANES, 1)) memcpy(to, &halves, sizeof halves);
    else memcpy(to, &halves, sizeof *to * ((size_t)count & (OC_LANES - 1)));
}

OC_INLINE oc_vector oc_round_to_float16(oc_vector x) {
    uint16_t halves[OC_LANES];
    oc_store_float16(halves, x, OC_LANES);
    return oc_load_float16(halves, OC_LANES);
}

/* Rounds to the nearest bfloat16, ties to even. */
OC_INLINE oc_vector oc_round_to_bfloat16(oc_vector x) {
    const oc_bits bits = (oc_bits)x;
    const oc_bits rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    return oc_select(x != x, oc_splat(NAN), (oc_vector)rounded);
}

/* Stores floats that are already rounded to bfloat16. */
OC_INLINE void oc_store_bfloat16(uint16_t *to, oc_vector x, int64_t count) {
    const oc_bits lanes = (oc_bits)x >> 16;
#if OC_LANES == 16 && !OC_SANITIZED
    if (__builtin_constant_p(count) && count == OC_LANES) {
        __asm__("vpmovdw %1, %0" : "=m"(*(uint16_t (*)[16])to) : "v"(lanes));
    } else {
        const uint16_t lane_mask = (uint16_t)((1u << count) - 1);
        __asm__("vpmovdw %1, %0%{%2%}" : "+m"(*(uint16_t (*)[16])to) : "v"(lanes), "Yk"(lane_mask));
    }
#else
    const oc_halves halves = __builtin_convertvector(lanes, oc_halves);
    if (__builtin_expect(count == OC_LANES, 1)) memcpy(to, &halves, sizeof halves);
    else memcpy(to, &halves, sizeof *to * ((size_t)count & (OC_LANES - 1)));
#endif
}

/* Returns a * b + c, rounded once where the CPU can. Nothing else is contracted, so pointwise results stay eager's. */
OC_INLINE oc_vector oc_fma(oc_vector a, oc_vector b, oc_vector c) {
#if defined(__clang__)
#pragma clang fp contract(on)
    return a * b + c;
#elif OC_LANES == 16
    return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xFFFF, 4);
#elif OC_LANES == 8 && defined(__FMA__)
    return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__)
    return __builtin_aarch64_fmav4sf(a, b, c);
#else
    return a * b + c;
#endif
}

/* These return a > b ? a : b, and a < b ? a : b. So a NaN in b comes through, and one in a does not. */
#if OC_LANES == 16 && !defined(__clang__)
OC_INLINE oc_vector oc_larger(oc_vector a, oc_vector b) { return __builtin_ia32_maxps512_mask(a, b, a, 0xFFFF, 4); }
OC_INLINE oc_vector oc_smaller(oc_vector a, oc_vector b) { return __builtin_ia32_minps512_mask(a, b, a, 0xFFFF, 4); }
#elif OC_LANES == 8 && !defined(__clang__)
OC_INLINE oc_vector oc_larger(oc_vector a, oc_vector b) { return __builtin_ia32_maxps256(a, b); }
OC_INLINE oc_vector oc_smaller(oc_vector a, oc_vector b) { return __builtin_ia32_minps256(a, b); }
#else
OC_INLINE oc_vector oc_larger(oc_vector a, oc_vector b) { return oc_select(a > b, a, b); }
OC_INLINE oc_vector oc_smaller(oc_vector a, oc_vector b) { return oc_select(a < b, a, b); }
#endif

/* These two propagate a NaN from either operand, as torch.maximum and torch.minimum do. */
OC_INLINE oc_vector oc_maximum(oc_vector a, oc_vector b) { return oc_select(b != b, b, oc_larger(b, a)); }
OC_INLINE oc_vector oc_minimum(oc_vector a, oc_vector b) { return oc_select(b != b, b, oc_smaller(b, a)); }
OC_INLINE oc_vector oc_abs(oc_vector x) { return (oc_vector)((oc_mask)x & INT32_MAX); }

OC_INLINE oc_vector oc_sqrt(oc_vector x) {
    OC_UNROLLED_FOR (int lane = 0; lane < OC_LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
}

#ifdef __clang__
#define OC_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define OC_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (oc_mask){__VA_ARGS__})
#endif

/* Gives every lane the value of lane `member` of its group. A group is `size` lanes, which is a power of two. */
OC_INLINE oc_vector oc_broadcast_in_groups(oc_vector x, const int size, const int member) {
    const oc_mask from = (oc_lane_numbers() & -size) + member;
#ifdef __clang__
    oc_vector spread = x;
    OC_UNROLLED_FOR (int lane = 0; lane < OC_LANES; lane++) spread[lane] = x[from[lane]];
    return spread;
#else
    return __builtin_shuffle(x, from);
#endif
}

/* These interleave the lanes of the first halves of a and b, and of their second halves. */
#if OC_LANES == 16
#define OC_ZIP_LOW(a, b) OC_SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)
#define OC_ZIP_HIGH(a, b) OC_SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
#elif OC_LANES == 8
#define OC_ZIP_LOW(a, b) OC_SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11)
#define OC_ZIP_HIGH(a, b) OC_SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15)
#else
#define OC_ZIP_LOW(a, b) OC_SHUFFLE(a, b, 0, 4, 1, 5)
#define OC_ZIP_HIGH(a, b) OC_SHUFFLE(a, b, 2, 6, 3, 7)
#endif
#define OC_LOG2_LANES (OC_LANES == 16 ? 4 : OC_LANES == 8 ? 3 : 2)

/* OC_SWAP exchanges each lane with the one whose number differs in `bit`. */
#define OC_FOUR_LANES(first, bit) (first) ^ (bit), (first + 1) ^ (bit), (first + 2) ^ (bit), (first + 3) ^ (bit)
#if OC_LANES == 16
#define OC_SWAP(x, bit)                                                                                                \
    OC_SHUFFLE(x, x, OC_FOUR_LANES(0, bit), OC_FOUR_LANES(4, bit), OC_FOUR_LANES(8, bit), OC_FOUR_LANES(12, bit))
#elif OC_LANES == 8
#define OC_SWAP(x, bit) OC_SHUFFLE(x, x, OC_FOUR_LANES(0, bit), OC_FOUR_LANES(4, bit))
#else
#define OC_SWAP(x, bit) OC_SHUFFLE(x, x, OC_FOUR_LANES(0, bit))
#endif

/* Defines a function that reduces a vector to one float by a butterfly. `combine` is an expression of a and b. */
#define OC_DEFINE_REDUCTION(name, combine)                                                                             \
    OC_INLINE float name(oc_vector a) {                                                                                \
        oc_vector b;                                                                                                   \
        if (OC_LANES > 8) {                                                                                            \
            b = OC_SWAP(a, 8 % OC_LANES);                                                                              \
            a = combine;                                                                                               \
        }                                                                                                              \
        if (OC_LANES > 4) {                                                                                            \
            b = OC_SWAP(a, 4 % OC_LANES);                                                                              \
            a = combine;                                                                                               \
        }                                                                                                              \
        b = OC_SWAP(a, 2);                                                                                             \
        a = combine;                                                                                                   \
        b = OC_SWAP(a, 1);                                                                                             \
        a = combine;                                                                                                   \
        return a[0];                                                                                                   \
    }
OC_DEFINE_REDUCTION(oc_add_lanes, a + b)
OC_DEFINE_REDUCTION(oc_mul_lanes, (a * b))
OC_DEFINE_REDUCTION(oc_maximum_lanes, oc_maximum(a, b))
OC_DEFINE_REDUCTION(oc_minimum_lanes, oc_minimum(a, b))
OC_DEFINE_REDUCTION(oc_largest_lane, oc_larger(a, b)) /* It is for lanes that are not NaN. */

/* An oc_wide is a vector of float64 sums. It has two halves because GCC keeps anything wider than a register in
 * memory. */
typedef double oc_doubles __attribute__((vector_size(4 * OC_LANES)));
typedef float oc_half_vector __attribute__((vector_size(2 * OC_LANES)));
typedef struct {
    oc_doubles low, high;
} oc_wide;
typedef union {
    oc_vector whole;
    oc_half_vector halves[2];
} oc_vector_halves;

OC_INLINE oc_wide oc_wide_zero(void) { return (oc_wide){{0}, {0}}; }

OC_INLINE oc_wide oc_add_wide(oc_wide sum, oc_vector x) {
    const oc_vector_halves term = {x};
    return (oc_wide){sum.low + __builtin_convertvector(term.halves[0], oc_doubles),
                     sum.high + __builtin_convertvector(term.halves[1], oc_doubles)};
}

OC_INLINE oc_vector oc_wide_to_float(oc_wide sum) {
    const oc_half_vector low = __builtin_convertvector(sum.low, oc_half_vector);
    return (oc_vector_halves){.halves = {low, __builtin_convertvector(sum.high, oc_half_vector)}}.whole;
}

/* Transposes a square of vectors. Each round of zips moves one bit of the row number into the lane number. */
OC_INLINE void oc_transpose(oc_vector rows[OC_LANES]) {
    OC_UNROLLED_FOR (int round = 0; round < OC_LOG2_LANES; round++) {
        oc_vector zipped[OC_LANES];
        OC_UNROLLED_FOR (int row = 0; row < OC_LANES / 2; row++) {
            zipped[2 * row] = OC_ZIP_LOW(rows[row], rows[row + OC_LANES / 2]);
            zipped[2 * row + 1] = OC_ZIP_HIGH(rows[row], rows[row + OC_LANES / 2]);
        }
        OC_UNROLLED_FOR (int row = 0; row < OC_LANES; row++) rows[row] = zipped[row];
    }
}

#endif
