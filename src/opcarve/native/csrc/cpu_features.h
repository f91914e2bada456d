/* The optional instructions that a CPU may have beyond its ISA level. cpu.h detects them when a context opens, and
 * the table in microkernels.h chooses by them. */
#ifndef OC_CPU_FEATURES_H
#define OC_CPU_FEATURES_H

enum {
    OC_AVX_VNNI = 1,
    OC_AVX512_VNNI = 2,
    OC_AVX512_BF16 = 4,
    OC_ARM_DOTPROD = 8,
    OC_ARM_I8MM = 16,
};

#endif
