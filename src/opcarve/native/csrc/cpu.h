/* The instructions that this CPU offers. This file is compiled for the baseline CPU, so it runs anywhere. */
#ifndef OC_CPU_H
#define OC_CPU_H

#include "cpu_features.h"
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

OC_FUNCTION unsigned oc_detect_features(void) {
    unsigned a, b, c, d, vendor = 0, structured = 0, more_structured = 0;
    const int level = oc_cpu_level();
    __get_cpuid(0, &a, &vendor, &c, &d);
    if (__get_cpuid_count(7, 0, &a, &b, &structured, &d) && a >= 1) __get_cpuid_count(7, 1, &more_structured, &b, &c, &d);
    unsigned features = 0;
    if (level >= 3 && more_structured >> 4 & 1) features |= OC_AVX_VNNI;
    if (level >= 4 && structured >> 11 & 1) features |= OC_AVX512_VNNI;
    /* Intel's cores take longer over vdpbf16ps than over the two multiply-adds that it stands for. */
    if (level >= 4 && more_structured >> 5 & 1 && vendor == signature_AMD_ebx) features |= OC_AVX512_BF16;
    return features;
}
#else
OC_FUNCTION int oc_cpu_level(void) { return 0; }
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
OC_FUNCTION unsigned oc_detect_features(void) {
    const bool dotprod = getauxval(AT_HWCAP) >> 20 & 1, i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
    return (dotprod ? OC_ARM_DOTPROD : 0) | (dotprod && i8mm ? OC_ARM_I8MM : 0);
}
#elif defined(__aarch64__) && defined(__APPLE__)
/* Every Apple core that runs macOS has the dot product. */
OC_FUNCTION unsigned oc_detect_features(void) { return OC_ARM_DOTPROD; }
#else
OC_FUNCTION unsigned oc_detect_features(void) { return 0; }
#endif
#endif

/* Compile with -DOC_ALLOWED_FEATURES=0 to run the portable microkernels on any CPU. */
#ifndef OC_ALLOWED_FEATURES
#define OC_ALLOWED_FEATURES (~0u)
#endif

OC_INLINE unsigned oc_cpu_features(void) { return oc_detect_features() & (OC_ALLOWED_FEATURES); }

#endif
