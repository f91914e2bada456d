/* Int8 dot products for CPUs that have no instruction for them.
 *
 * Without a dot product, two products of bytes are first added in 16 bits. There are three ways to keep that exact,
 * and each takes longer and allows more than the one before it. */
#ifndef OC_ISA_PORTABLE_H
#define OC_ISA_PORTABLE_H

#include "isa.h"

/* The products pass through registers of their own, which leaves room for fewer sums. */
#define OC_PORTABLE_TILE .rows = OC_LANES == 4 && OC_REGISTERS == 16 ? 2 : 4, .vectors = OC_LANES == 8 ? 2 : 4

/* This is exact only if the weights keep each pair of products within 16 bits. */
OC_INLINE oc_int32s oc_int16_pairs_dot(oc_int32s sum, oc_int32s unsigned_bytes, oc_int32s signed_bytes) {
    const oc_int16x ones = (oc_int16x){0} + 1;
#ifdef __AVX2__
    oc_int32s pairs;
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(pairs)
                     : "v"(unsigned_bytes), "v"(signed_bytes), "v"(ones));
    return sum;
#elif defined(__SSSE3__)
    __asm__("pmaddubsw %1, %0; pmaddwd %2, %0" : "+&x"(unsigned_bytes) : "x"(signed_bytes), "x"(ones));
    return sum + unsigned_bytes;
#else
    const oc_int16x even = (oc_int16x)((oc_bits)signed_bytes << 8) >> 8;
    const oc_int16x odd = (oc_int16x)signed_bytes >> 8;
    const oc_int16x pairs = ((oc_int16x)unsigned_bytes & 0xFF) * even + ((oc_int16x)unsigned_bytes >> 8 & 0xFF) * odd;
#ifdef __wasm_simd128__
    return sum + __builtin_wasm_dot_s_i32x4_i16x8(pairs, ones);
#else
    (void)ones;
    return sum + ((oc_int32s)pairs >> 16) + ((oc_int32s)((oc_bits)pairs << 16) >> 16);
#endif
#endif
}

/* Negates each byte of `x` where that of `signs` is negative. Where that is zero, the result is not used. */
OC_INLINE oc_int32s oc_apply_signs(oc_int32s x, oc_int32s signs) {
#if defined(__AVX2__) && OC_LANES == 8
    __asm__("vpsignb %2, %1, %0" : "=x"(x) : "x"(x), "x"(signs));
    return x;
#elif defined(__SSSE3__) && OC_LANES == 4
    __asm__("psignb %1, %0" : "+x"(x) : "x"(signs));
    return x;
#else
    typedef uint8_t bytes __attribute__((vector_size(4 * OC_LANES)));
    const bytes negative = (bytes)((oc_int8x)signs < 0);
    return (oc_int32s)(((bytes)x ^ negative) - negative);
#endif
}

/* This is exact unless a signed byte is -128. Less 128, an unsigned byte is at most 128 in size. Its sign moves to
 * the other factor, and 2 * 128 * 127 fits in 16 bits. */
OC_INLINE oc_int32s oc_moved_signs_dot(oc_int32s sum, oc_int32s unsigned_bytes, oc_int32s signed_bytes) {
    const oc_int32s centred = (oc_int32s)((oc_bits)unsigned_bytes ^ 0x80808080);
    return oc_int16_pairs_dot(sum, oc_apply_signs(centred, centred), oc_apply_signs(signed_bytes, centred));
}

/* This is always exact, since only one byte of each pair is multiplied at a time. */
OC_INLINE oc_int32s oc_single_bytes_dot(oc_int32s sum, oc_int32s unsigned_bytes, oc_int32s signed_bytes) {
    sum = oc_int16_pairs_dot(sum, unsigned_bytes & 0x00FF00FF, signed_bytes);
    return oc_int16_pairs_dot(sum, unsigned_bytes & ~0x00FF00FF, signed_bytes);
}

OC_FUNCTION const oc_int8_isa oc_int16_pairs = {
    .range = OC_INT16_PAIRS,
    OC_PORTABLE_TILE,
    .dot = oc_int16_pairs_dot,
};
OC_FUNCTION const oc_int8_isa oc_moved_signs = {
    .range = OC_SYMMETRIC_INT8,
    .bias = 128,
    OC_PORTABLE_TILE,
    .dot = oc_moved_signs_dot,
};
OC_FUNCTION const oc_int8_isa oc_single_bytes = {
    .range = OC_ANY_INT8,
    OC_PORTABLE_TILE,
    .dot = oc_single_bytes_dot,
};

#endif
