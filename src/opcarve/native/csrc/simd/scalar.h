/* Scalar operations that C leaves undefined or lacks, with eager PyTorch's results. */
#ifndef OC_SCALAR_H
#define OC_SCALAR_H

#include <math.h>
#include <string.h>

#include "program.h"

/* The kernels count on NaN, on infinity, and on sums that round as they are written. GCC reports any flag that takes
 * one of those away in __GCC_IEC_559, which is also 0 on a small core that has no hardware for doubles. */
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ ||                                                                  \
    (defined(__GCC_IEC_559) && __GCC_IEC_559 == 0 && __SIZEOF_POINTER__ == 8)
#error "-ffast-math, -Ofast and their parts would give wrong answers; add -fno-fast-math after them for this file"
#endif
#ifdef __clang__ /* It has no macro for -fassociative-math. */
#pragma clang fp reassociate(off)
#endif

#ifndef OC_COMPLEX_TYPES /* A model's header has them too. */
#define OC_COMPLEX_TYPES
typedef struct {
    float real, imag;
} oc_complex64;
typedef struct {
    double real, imag;
} oc_complex128;
#endif

/* Adding this to a float of less than 2^22 in size rounds it to an integer, ties to even, which is left in the sum's
 * low bits. It is 1.5 * 2^23, where a float's last bit is worth 1. */
#define OC_ROUNDING_SHIFT 0x1.8p23f

OC_INLINE int64_t oc_min(int64_t a, int64_t b) { return a < b ? a : b; }
OC_INLINE int64_t oc_max(int64_t a, int64_t b) { return a > b ? a : b; }
OC_INLINE int64_t oc_ceil_divide(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* These two are for indices. A divisor is not positive only at sizes that a run then refuses. */
OC_INLINE int64_t oc_floor_divide(int64_t a, int64_t b) { return b > 0 ? a / b - (a % b < 0) : 0; }
OC_INLINE int64_t oc_floor_remainder(int64_t a, int64_t b) { return a - oc_floor_divide(a, b) * b; }

/* Returns an index that came from the data, after checking its bounds. One out of range fails `check` and gives 0.
 * With `wraps`, a negative index counts from the end. */
OC_INLINE int64_t oc_lookup(oc_frame *frame, int check, int64_t index, int64_t size, bool wraps) {
    int64_t position = wraps && index < 0 ? index + size : index;
    if (__builtin_expect((uint64_t)position < (uint64_t)size, 1)) return position;
    oc_fail(frame, check, index);
    return 0;
}

/* INT64_MIN / -1 would raise a signal. */
OC_INLINE int64_t oc_quotient(int64_t a, int64_t b) { return b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b; }
OC_INLINE int64_t oc_rem(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }

OC_INLINE int64_t oc_shift_left(int64_t a, int64_t b) { return (uint64_t)b < 64 ? (int64_t)((uint64_t)a << b) : 0; }
OC_INLINE int64_t oc_shift_right(int64_t a, int64_t b) { return a >> ((uint64_t)b < 64 ? b : 63); }

OC_FUNCTION int64_t oc_integer_power(int64_t base, int64_t exponent) {
    if (exponent < 0) {
        if (base == 1) return 1;
        return base == -1 ? 1 - 2 * (exponent & 1) : 0;
    }
    uint64_t result = 1;
    for (uint64_t square = (uint64_t)base; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) result *= square;
    return (int64_t)result;
}

OC_FUNCTION int64_t oc_gcd(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = oc_rem(a, b);
        a = b;
        b = rest;
    }
    return a < 0 ? (int64_t)(0 - (uint64_t)a) : a;
}

/* Returns the number that SplitMix64 gives after `counter` earlier ones, when it starts from `key`. */
OC_INLINE int64_t oc_mix(int64_t key, int64_t counter) {
    uint64_t x = (uint64_t)key + ((uint64_t)counter + 1) * 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return (int64_t)(x ^ x >> 31);
}

/* NaN and values out of range give the lowest integer, as x86 does for eager. */
OC_INLINE int64_t oc_to_int64(double x) { return fabs(x) < 0x1p63 ? (int64_t)x : INT64_MIN; }
OC_INLINE int32_t oc_to_int32(double x) { return fabs(x) < 0x1p31 ? (int32_t)x : INT32_MIN; }

/* Returns an integer that sorts as the float does, with NaN last and the two zeros equal. */
OC_INLINE int64_t oc_sort_key(double x) {
    int64_t bits;
    memcpy(&bits, &x, sizeof bits);
    if (x != x) return INT64_MAX;
    return bits < 0 ? -(bits & INT64_MAX) : bits;
}

OC_INLINE uint32_t oc_bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

OC_INLINE float oc_float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

OC_INLINE float oc_from_bfloat16(uint16_t stored) { return oc_float_of((uint32_t)stored << 16); }

/* Rounds to the nearest, ties to even. */
OC_INLINE uint16_t oc_to_bfloat16(float x) {
    uint32_t bits = oc_bits_of(x);
    return (uint16_t)(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* The exponents of float32 and float16 are biased by 127 and 15, which is where the 112 comes from. */
OC_INLINE float oc_from_float16(uint16_t stored) {
    uint32_t magnitude = stored & 0x7FFFu;
    float size;
    if (magnitude < 0x400) size = (float)magnitude * 0x1p-24f; /* A subnormal. */
    else if (magnitude < 0x7C00) size = oc_float_of((magnitude << 13) + (112u << 23));
    else size = oc_float_of(magnitude << 13 | 0x7F800000); /* An infinity or a NaN. */
    return oc_float_of(oc_bits_of(size) | (uint32_t)(stored & 0x8000) << 16);
}

OC_INLINE uint16_t oc_to_float16(float x) {
    uint32_t bits = oc_bits_of(fabsf(x));
    uint32_t magnitude;
    if (x != x) magnitude = 0x7E00;
    else if (fabsf(x) >= 65520.0f) magnitude = 0x7C00;
    /* Beside 0.5, a float's last bit is worth 2^-24, so the addition rounds a subnormal correctly. */
    else if (fabsf(x) < 0x1p-14f) magnitude = oc_bits_of(fabsf(x) + 0.5f) - oc_bits_of(0.5f);
    else magnitude = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    return (uint16_t)(magnitude | (oc_bits_of(x) >> 16 & 0x8000));
}

#endif
