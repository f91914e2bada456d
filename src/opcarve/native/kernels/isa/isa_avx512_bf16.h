/* AVX-512 BF16, on Zen 4 and later, where it is faster than float32. */
#ifndef OC_ISA_AVX512_BF16_H
#define OC_ISA_AVX512_BF16_H

#include "isa.h"

OC_INLINE oc_vector oc_avx512_bf16_dot(oc_vector sum, oc_vector x, oc_vector weights) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
}

OC_FUNCTION const oc_bfloat16_isa oc_avx512_bf16 = {.features = OC_AVX512_BF16, .dot = oc_avx512_bf16_dot};

#endif
