/* One vector type for every CPU, on GCC's and Clang's vector extensions.
 *
 * The x86 builtins are used by name because including <immintrin.h> doubles the time to compile a small model.
 */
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

#ifdef __clang__
#define OC_UNROLL _Pragma("clang loop unroll(full)")
#define OC_REGISTER_OR_MEMORY "v" /* Given the choice, Clang would copy the operand to the stack. */
#else
#define OC_UNROLL _Pragma("GCC unroll 32")
#define OC_REGISTER_OR_MEMORY "vm"
#endif

typedef float oc_vector __attribute__((vector_size(4 * OC_LANES)));
typedef int32_t oc_mask __attribute__((vector_size(4 * OC_LANES))); /* A lane is all ones or all zeros. */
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

OC_INLINE oc_mask oc_first_lanes(int64_t count) { return oc_lane_numbers() < (int32_t)count; }

OC_INLINE oc_vector oc_select(oc_mask which, oc_vector a, oc_vector b) {
    return (oc_vector)((which & (oc_mask)a) | (~which & (oc_mask)b));
}

/* `count` floats, 1 to OC_LANES, and zeros after them. Memory past them is not touched. */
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

OC_INLINE oc_mask oc_load_mask(const bool *from, int64_t count) {
#if OC_LANES == 16 && !defined(__clang__)
    typedef char sixteen __attribute__((vector_size(16)));
    const sixteen bytes = __builtin_ia32_loaddquqi128_mask((const char *)from, (sixteen){0}, (uint16_t)((1u << count) - 1));
    return __builtin_ia32_pmovsxbd512_mask(bytes, (oc_mask){0}, 0xFFFF) != 0;
#else
    oc_bytes bytes = {0};
    if (__builtin_expect(count == OC_LANES, 1)) memcpy(&bytes, from, sizeof bytes);
    else memcpy(&bytes, from, (size_t)count & (OC_LANES - 1));
#if OC_LANES == 8 && defined(__AVX2__) && !defined(__clang__)
    typedef char sixteen __attribute__((vector_size(16)));
    typedef int64_t two __attribute__((vector_size(16)));
    return __builtin_ia32_pmovsxbd256((sixteen)(two){(int64_t)bytes, 0}) != 0;
#else
    return __builtin_convertvector(bytes, oc_mask) != 0;
#endif
#endif
}

typedef uint16_t oc_halves __attribute__((vector_size(2 * OC_LANES)));

OC_INLINE oc_halves oc_load_halves(const uint16_t *from, int64_t count) {
    oc_halves halves = {0};
    if (__builtin_expect(count == OC_LANES, 1)) memcpy(&halves, from, sizeof halves);
    else memcpy(&halves, from, sizeof *from * ((size_t)count & (OC_LANES - 1)));
    return halves;
}

/* Each half in the low bits of a lane. GCC would convert the two halves of the vector apart. */
OC_INLINE oc_mask oc_halves_in_lanes(oc_halves halves) {
#ifdef __AVX2__
    oc_mask lanes;
    __asm__("vpmovzxwd %1, %0" : "=v"(lanes) : OC_REGISTER_OR_MEMORY(halves));
    return lanes;
#else
    return __builtin_convertvector(halves, oc_mask);
#endif
}

OC_INLINE oc_vector oc_load_bfloat16(const uint16_t *from, int64_t count) {
    return (oc_vector)((oc_bits)oc_halves_in_lanes(oc_load_halves(from, count)) << 16);
}

OC_INLINE oc_vector oc_load_float16(const uint16_t *from, int64_t count) {
    const oc_halves halves = oc_load_halves(from, count);
    oc_vector x;
#if defined(__F16C__)
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : OC_REGISTER_OR_MEMORY(halves));
#elif defined(__aarch64__)
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(halves));
#else
    const oc_mask bits = oc_halves_in_lanes(halves), magnitude = bits & 0x7FFF;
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

/* To the nearest, ties to even. */
OC_INLINE oc_vector oc_round_to_bfloat16(oc_vector x) {
    const oc_bits bits = (oc_bits)x, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    return oc_select(x != x, oc_splat(NAN), (oc_vector)rounded);
}

/* Of floats that bfloat16 holds. */
OC_INLINE void oc_store_bfloat16(uint16_t *to, oc_vector x, int64_t count) {
    const oc_bits lanes = (oc_bits)x >> 16;
#if OC_LANES == 16 && !OC_SANITIZED
    if (__builtin_constant_p(count) && count == OC_LANES) {
        __asm__("vpmovdw %1, %0" : "=m"(*(uint16_t(*)[16])to) : "v"(lanes));
    } else {
        const uint16_t wanted = (uint16_t)((1u << count) - 1);
        __asm__("vpmovdw %1, %0%{%2%}" : "+m"(*(uint16_t(*)[16])to) : "v"(lanes), "Yk"(wanted));
    }
#else
    const oc_halves halves = __builtin_convertvector(lanes, oc_halves);
    if (__builtin_expect(count == OC_LANES, 1)) memcpy(to, &halves, sizeof halves);
    else memcpy(to, &halves, sizeof *to * ((size_t)count & (OC_LANES - 1)));
#endif
}

/* a * b + c, rounded once where the CPU can. Nothing else is contracted: pointwise results stay eager's. */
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

/* a > b ? a : b, and a < b ? a : b. So a NaN in b comes through, and one in a does not. */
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

OC_INLINE oc_vector oc_maximum(oc_vector a, oc_vector b) { return oc_select(b != b, b, oc_larger(b, a)); }
OC_INLINE oc_vector oc_minimum(oc_vector a, oc_vector b) { return oc_select(b != b, b, oc_smaller(b, a)); }
OC_INLINE oc_vector oc_abs(oc_vector x) { return (oc_vector)((oc_mask)x & INT32_MAX); }

OC_INLINE oc_vector oc_sqrt(oc_vector x) {
    OC_UNROLL
    for (int lane = 0; lane < OC_LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
}

#ifdef __clang__
#define OC_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define OC_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (oc_mask){__VA_ARGS__})
#endif

/* In each group of `size` lanes, a power of two, all take the value of its `member`. */
OC_INLINE oc_vector oc_lane_of_each_group(oc_vector x, const int size, const int member) {
    const oc_mask from = (oc_lane_numbers() & -size) + member;
#ifdef __clang__
    oc_vector spread = x;
    OC_UNROLL for (int lane = 0; lane < OC_LANES; lane++) spread[lane] = x[from[lane]];
    return spread;
#else
    return __builtin_shuffle(x, from);
#endif
}

/* Lanes of the first halves of a and b in turn, and of their second halves. */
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
#define OC_HALVINGS (OC_LANES == 16 ? 4 : OC_LANES == 8 ? 3 : 2)

/* Each lane trades places with the one whose number differs in `bit`. */
#define OC_FOUR_LANES(first, bit) (first) ^ (bit), (first + 1) ^ (bit), (first + 2) ^ (bit), (first + 3) ^ (bit)
#if OC_LANES == 16
#define OC_SWAP(x, bit) OC_SHUFFLE(x, x, OC_FOUR_LANES(0, bit), OC_FOUR_LANES(4, bit), OC_FOUR_LANES(8, bit), OC_FOUR_LANES(12, bit))
#elif OC_LANES == 8
#define OC_SWAP(x, bit) OC_SHUFFLE(x, x, OC_FOUR_LANES(0, bit), OC_FOUR_LANES(4, bit))
#else
#define OC_SWAP(x, bit) OC_SHUFFLE(x, x, OC_FOUR_LANES(0, bit))
#endif

#define OC_ACROSS_LANES(name, combine)                                                                                 \
    OC_INLINE float name(oc_vector a) {                                                                                \
        oc_vector b;                                                                                                   \
        if (OC_LANES > 8) b = OC_SWAP(a, 8 % OC_LANES), a = combine;                                                   \
        if (OC_LANES > 4) b = OC_SWAP(a, 4 % OC_LANES), a = combine;                                                   \
        b = OC_SWAP(a, 2), a = combine;                                                                                \
        b = OC_SWAP(a, 1), a = combine;                                                                                \
        return a[0];                                                                                                   \
    }
OC_ACROSS_LANES(oc_add_lanes, a + b)
OC_ACROSS_LANES(oc_mul_lanes, a * b)
OC_ACROSS_LANES(oc_maximum_lanes, oc_maximum(a, b))
OC_ACROSS_LANES(oc_minimum_lanes, oc_minimum(a, b))
OC_ACROSS_LANES(oc_largest_lane, oc_larger(a, b)) /* Of lanes that are not NaN. */

/* A vector of float64 sums, in two halves because GCC keeps anything wider than a register in memory. */
typedef double oc_doubles __attribute__((vector_size(4 * OC_LANES)));
typedef float oc_half_vector __attribute__((vector_size(2 * OC_LANES)));
typedef struct {
    oc_doubles low, high;
} oc_wide;
typedef union {
    oc_vector whole;
    oc_half_vector halves[2];
} oc_halved;

OC_INLINE oc_wide oc_wide_zero(void) { return (oc_wide){{0}, {0}}; }

OC_INLINE oc_wide oc_add_wide(oc_wide sum, oc_vector x) {
    const oc_halved term = {x};
    return (oc_wide){sum.low + __builtin_convertvector(term.halves[0], oc_doubles),
                     sum.high + __builtin_convertvector(term.halves[1], oc_doubles)};
}

OC_INLINE oc_vector oc_wide_to_float(oc_wide sum) {
    const oc_half_vector low = __builtin_convertvector(sum.low, oc_half_vector);
    return (oc_halved){.halves = {low, __builtin_convertvector(sum.high, oc_half_vector)}}.whole;
}

/* Each round of zips moves one bit of the row number into the lane number. */
OC_INLINE void oc_transpose(oc_vector rows[OC_LANES]) {
    OC_UNROLL
    for (int round = 0; round < OC_HALVINGS; round++) {
        oc_vector zipped[OC_LANES];
        OC_UNROLL
        for (int row = 0; row < OC_LANES / 2; row++) {
            zipped[2 * row] = OC_ZIP_LOW(rows[row], rows[row + OC_LANES / 2]);
            zipped[2 * row + 1] = OC_ZIP_HIGH(rows[row], rows[row + OC_LANES / 2]);
        }
        OC_UNROLL
        for (int row = 0; row < OC_LANES; row++) rows[row] = zipped[row];
    }
}

#endif
