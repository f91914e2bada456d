/* AVX-VNNI, the dot product of Alder Lake and later CPUs that have no AVX-512. Zen 5 has it too. The tile takes 12
 * of 16 registers. */
#ifndef OC_ISA_AVX_VNNI_H
#define OC_ISA_AVX_VNNI_H

#include "isa.h"

OC_INLINE oc_int32s oc_avx_vnni_dot(oc_int32s sum, oc_int32s unsigned_bytes, oc_int32s signed_bytes) {
    /* Without the prefix, the assembler would take AVX-512's encoding. */
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
    return sum;
}

OC_FUNCTION const oc_int8_isa oc_avx_vnni = {
    .features = OC_AVX_VNNI,
    .range = OC_ANY_INT8,
    .rows = 6,
    .vectors = 2,
    .dot = oc_avx_vnni_dot,
};

#endif
