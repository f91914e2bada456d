/* AVX-512 VNNI, on Cascade Lake, Ice Lake, Zen 4 and later. The tile takes 24 of 32 registers. */
#ifndef OC_ISA_AVX512_VNNI_H
#define OC_ISA_AVX512_VNNI_H

#include "isa.h"

OC_INLINE oc_int32s oc_avx512_vnni_dot(oc_int32s sum, oc_int32s unsigned_bytes, oc_int32s signed_bytes) {
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
}

OC_FUNCTION const oc_int8_isa oc_avx512_vnni = {
    .features = OC_AVX512_VNNI,
    .range = OC_ANY_INT8,
    .rows = 6,
    .vectors = 4,
    .dot = oc_avx512_vnni_dot,
};

#endif
