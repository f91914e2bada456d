/* The instructions that this CPU offers. This file is compiled for the baseline CPU, so it runs anywhere. */
#ifndef OC_CPU_H
#define OC_CPU_H

#include "program.h"

#ifdef __x86_64__
#include <cpuid.h>

OC_INLINE bool oc_has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

OC_FUNCTION int oc_cpu_level(void) {
    unsigned a, b, c, d, basic = 0, extended = 0, structured = 0, saved = 0;
    __get_cpuid(1, &a, &b, &basic, &d);
    __get_cpuid(0x80000001, &a, &b, &extended, &d);
    __get_cpuid_count(7, 0, &a, &structured, &c, &d);
    /* The wide registers are usable only if the operating system saves them. */
    if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!oc_has(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B)) return 1;
    if (!oc_has(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) || !oc_has(extended, bit_LZCNT) ||
        !oc_has(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !oc_has(saved, 0x6))
        return 2;
    unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    return oc_has(structured, avx512) && oc_has(saved, 0xE6) ? 4 : 3;
}

OC_FUNCTION bool oc_cpu_has_dot_products(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (c & bit_AVX512VNNI);
}
#else
OC_FUNCTION int oc_cpu_level(void) { return 0; }
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
OC_FUNCTION bool oc_cpu_has_dot_products(void) { return getauxval(AT_HWCAP) >> 20 & 1; /* HWCAP_ASIMDDP */ }
#elif defined(__aarch64__) && defined(__APPLE__)
OC_FUNCTION bool oc_cpu_has_dot_products(void) { return true; }
#else
OC_FUNCTION bool oc_cpu_has_dot_products(void) { return false; }
#endif
#endif

#endif
