/* Arm's dot product, on Cortex-A55, Cortex-A75, Neoverse N1, Apple's M1 and later. The tile takes 24 of 32
 * registers. */
#ifndef OC_ISA_ARM_DOTPROD_H
#define OC_ISA_ARM_DOTPROD_H

#include "isa.h"

/* sdot takes signed bytes only, and flipping the top bit of an unsigned one subtracts 128. */
OC_INLINE oc_int32s oc_arm_dotprod_dot(oc_int32s sum, oc_int32s unsigned_bytes, oc_int32s signed_bytes) {
    __asm__(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
            : "+w"(sum)
            : "w"((oc_bits)unsigned_bytes ^ 0x80808080), "w"(signed_bytes));
    return sum;
}

OC_FUNCTION const oc_int8_isa oc_arm_dotprod = {
    .features = OC_ARM_DOTPROD,
    .range = OC_ANY_INT8,
    .bias = 128,
    .rows = 6,
    .vectors = 4,
    .dot = oc_arm_dotprod_dot,
};

#endif
