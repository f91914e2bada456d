/* Sums of products of small integers, on each instruction set. A vector is an oc_mask, whatever its lanes hold. */
#ifndef OC_INTEGERS_H
#define OC_INTEGERS_H

#include "cpu_features.h"
#include "tile.h"

/* AVX-512's VNNI, or Arm's dot product. Not every CPU of either kind has them, so they are chosen at run time. */
#if (OC_LANES == 16 || defined(__aarch64__)) && !defined(OC_WITHOUT_VNNI)
#define OC_HAS_DOT_PRODUCTS(frame) ((frame)->features & (OC_AVX512_VNNI | OC_ARM_DOTPROD))
#else
#define OC_HAS_DOT_PRODUCTS(frame) false
#endif

typedef int16_t oc_shorts __attribute__((vector_size(4 * OC_LANES)));
typedef uint16_t oc_unsigned_shorts __attribute__((vector_size(4 * OC_LANES)));

OC_INLINE oc_mask oc_splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (oc_mask){0} + word;
}

/* `sum`, and the two products of each word's signed halves in `x` with those in `weights`. */
OC_INLINE oc_mask oc_add_short_products(oc_mask sum, oc_mask x, oc_mask weights, const bool vnni) {
#if defined(__AVX2__)
    oc_mask pairs;
#if OC_LANES == 16
    if (vnni) {
        __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
        return sum;
    }
#endif
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(x), "v"(weights));
    return sum;
#elif defined(__SSSE3__)
    __asm__("pmaddwd %1, %0" : "+x"(x) : "x"(weights));
    return sum + x;
#elif defined(__aarch64__)
    oc_mask low, high;
    __asm__("smull %0.4s, %2.4h, %3.4h; smull2 %1.4s, %2.8h, %3.8h; addp %0.4s, %0.4s, %1.4s" : "=&w"(low), "=&w"(high) : "w"(x), "w"(weights));
    return sum + low;
#elif defined(__wasm_simd128__)
    return sum + __builtin_wasm_dot_s_i32x4_i16x8((oc_shorts)x, (oc_shorts)weights);
#else
    return sum + (x >> 16) * (weights >> 16) + ((oc_mask)((oc_bits)x << 16) >> 16) * ((oc_mask)((oc_bits)weights << 16) >> 16);
#endif
}

/* Arm's dot product takes signed bytes only. There the sums are of `x` less this, which the caller makes good. */
#ifdef __aarch64__
#define OC_BYTE_BIAS(dot_products) ((dot_products) ? 128 : 0)
#else
#define OC_BYTE_BIAS(dot_products) 0
#endif

/* `sum`, and the four products of each word's unsigned bytes in `x` with its signed ones in `weights`. The two weights
 * in either half of a word must add up to at most 128 in size, so that their products fit in 16 bits. */
OC_INLINE oc_mask oc_add_byte_products(oc_mask sum, oc_mask x, oc_mask weights, const bool dot_products) {
#ifdef __AVX2__
    oc_mask pairs;
#if OC_LANES == 16
    if (dot_products) {
        __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
        return sum;
    }
#endif
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(pairs)
                     : "v"(x), "v"(weights), "v"((oc_shorts){0} + 1));
    return sum;
#elif defined(__SSSE3__)
    __asm__("pmaddubsw %1, %0; pmaddwd %2, %0" : "+&x"(x) : "x"(weights), "x"((oc_shorts){0} + 1));
    return sum + x;
#else
#ifdef __aarch64__
    if (dot_products) {
        __asm__(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"((oc_bits)x ^ 0x80808080), "w"(weights));
        return sum;
    }
#endif
    const oc_shorts even = (oc_shorts)((oc_bits)weights << 8) >> 8, odd = (oc_shorts)weights >> 8;
    const oc_shorts pairs = ((oc_shorts)x & 0xFF) * even + ((oc_shorts)x >> 8 & 0xFF) * odd;
#ifdef __wasm_simd128__
    return sum + __builtin_wasm_dot_s_i32x4_i16x8(pairs, (oc_shorts){0} + 1);
#else
    return sum + ((oc_mask)pairs >> 16) + ((oc_mask)((oc_bits)pairs << 16) >> 16);
#endif
#endif
}

#endif
