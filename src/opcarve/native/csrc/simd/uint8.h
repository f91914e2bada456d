/* Converts between vectors and the uint8 codes in which quantised activations are stored. */
#ifndef OC_UINT8_H
#define OC_UINT8_H

#include "simd.h"

typedef uint8_t oc_codes __attribute__((vector_size(OC_LANES)));

/* Loads `count` bytes, one to a lane, with zeros after them. Memory past them is not touched. */
OC_INLINE oc_mask oc_load_bytes(const uint8_t *from, int64_t count) {
    oc_mask lanes = {0};
#if OC_LANES == 16 && !OC_SANITIZED
    if (__builtin_constant_p(count) && count == OC_LANES)
        __asm__("vpmovzxbd %1, %0" : "=v"(lanes) : "m"(*(const uint8_t (*)[16])from));
    else
        __asm__("vpmovzxbd %1, %0%{%2%}%{z%}"
                : "=v"(lanes)
                : "m"(*(const uint8_t (*)[16])from), "Yk"((uint16_t)((1u << count) - 1)));
#else
    if (__builtin_expect(count == OC_LANES, 1)) {
#if defined(__AVX2__) && !OC_SANITIZED
        __asm__("vpmovzxbd %1, %0" : "=x"(lanes) : "m"(*(const uint8_t (*)[8])from));
        return lanes;
#else
        oc_codes bytes;
        memcpy(&bytes, from, sizeof bytes);
        return __builtin_convertvector(bytes, oc_mask);
#endif
    }
    for (int lane = 0; lane < OC_LANES - 1; lane++)
        if (lane < count) lanes[lane] = from[lane];
#endif
    return lanes;
}

/* Stores the low byte of each of the first `count` lanes. */
OC_INLINE void oc_store_bytes(uint8_t *to, oc_mask lanes, int64_t count) {
#if OC_LANES == 16 && !OC_SANITIZED
    if (__builtin_constant_p(count) && count == OC_LANES)
        __asm__("vpmovdb %1, %0" : "=m"(*(uint8_t (*)[16])to) : "v"(lanes));
    else __asm__("vpmovdb %1, %0%{%2%}" : "+m"(*(uint8_t (*)[16])to) : "v"(lanes), "Yk"((uint16_t)((1u << count) - 1)));
#else
    if (__builtin_expect(count == OC_LANES, 1)) {
#if defined(__AVX2__) && OC_LANES == 8
        __asm__("vpshufb %1, %0, %0; vpermd %0, %2, %0"
                : "+&x"(lanes)
                : "x"((oc_mask){0} + 0x0C080400), "x"((oc_mask){0, 4}));
        memcpy(to, &lanes, OC_LANES);
#else
        const oc_codes bytes = __builtin_convertvector(lanes, oc_codes);
        memcpy(to, &bytes, sizeof bytes);
#endif
        return;
    }
    for (int lane = 0; lane < OC_LANES - 1; lane++)
        if (lane < count) to[lane] = (uint8_t)lanes[lane];
#endif
}

/* Returns lanes whose low bits are the nearest integer, with ties to even. */
OC_INLINE oc_mask oc_round_to_low_bits(oc_vector x) { return (oc_mask)(x + OC_ROUNDING_SHIFT); }

OC_INLINE oc_vector oc_load_uint8(const uint8_t *from, int64_t count) {
    return __builtin_convertvector(oc_load_bytes(from, count), oc_vector);
}

/* These two take floats that hold whole numbers from 0 to 255. */
OC_INLINE void oc_store_codes(uint8_t *to, oc_vector x, int64_t count) {
    oc_store_bytes(to, oc_round_to_low_bits(x), count);
}
OC_INLINE uint8_t oc_to_code(float x) { return (uint8_t)oc_bits_of(x + OC_ROUNDING_SHIFT); }

#endif
