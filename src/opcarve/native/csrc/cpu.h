/* Detects this CPU's ISA level and optional instructions. It is compiled for the baseline CPU, so it runs anywhere. */
#ifndef OC_CPU_H
#define OC_CPU_H

#include "cpu_features.h"
#include "program.h"

#if defined(__x86_64__)

#include <cpuid.h>

/* Bits of XCR0, which says what registers the operating system saves. */
enum { OC_XCR0_AVX = 0x6, OC_XCR0_AVX512 = 0xE6 };

/* Bits of CPUID leaf 7 that an older <cpuid.h> lacks. The first is in subleaf 0's ECX, the rest in subleaf 1's EAX. */
enum { OC_CPUID_AVX512_VNNI = 1 << 11, OC_CPUID_AVX_VNNI = 1 << 4, OC_CPUID_AVX512_BF16 = 1 << 5 };

OC_INLINE bool oc_has_bits(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* Returns the x86-64 level, from 1 to 4. */
OC_FUNCTION int oc_cpu_level(void) {
    unsigned eax, ebx, ecx, edx;
    unsigned basic = 0;
    unsigned extended = 0;
    unsigned structured = 0;
    unsigned xcr0 = 0;
    __get_cpuid(1, &eax, &ebx, &basic, &edx);
    __get_cpuid(0x80000001, &eax, &ebx, &extended, &edx);
    __get_cpuid_count(7, 0, &eax, &structured, &ecx, &edx);
    /* The wide registers are usable only if the operating system saves them. */
    if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(xcr0), "=d"(edx) : "c"(0));
    if (!oc_has_bits(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B)) return 1;
    if (!oc_has_bits(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) || !oc_has_bits(extended, bit_LZCNT) ||
        !oc_has_bits(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !oc_has_bits(xcr0, OC_XCR0_AVX))
        return 2;
    const unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    return oc_has_bits(structured, avx512) && oc_has_bits(xcr0, OC_XCR0_AVX512) ? 4 : 3;
}

OC_FUNCTION unsigned oc_detect_features(void) {
    unsigned eax, ebx, ecx, edx;
    unsigned vendor = 0;
    unsigned subleaf0 = 0;
    unsigned subleaf1 = 0;
    const int isa_level = oc_cpu_level();
    __get_cpuid(0, &eax, &vendor, &ecx, &edx);
    if (__get_cpuid_count(7, 0, &eax, &ebx, &subleaf0, &edx) && eax >= 1)
        __get_cpuid_count(7, 1, &subleaf1, &ebx, &ecx, &edx);
    unsigned features = 0;
    if (isa_level >= 3 && (subleaf1 & OC_CPUID_AVX_VNNI)) features |= OC_AVX_VNNI;
    if (isa_level >= 4 && (subleaf0 & OC_CPUID_AVX512_VNNI)) features |= OC_AVX512_VNNI;
    /* Intel's cores take longer over vdpbf16ps than over the two multiply-adds that it stands for. */
    if (isa_level >= 4 && (subleaf1 & OC_CPUID_AVX512_BF16) && vendor == signature_AMD_ebx) features |= OC_AVX512_BF16;
    return features;
}

#else

OC_FUNCTION int oc_cpu_level(void) { return 0; }

#if defined(__aarch64__) && defined(__linux__)

#include <sys/auxv.h>

enum { OC_HWCAP_ASIMDDP = 1 << 20, OC_HWCAP2_I8MM = 1 << 13 };

OC_FUNCTION unsigned oc_detect_features(void) {
    const bool dotprod = getauxval(AT_HWCAP) & OC_HWCAP_ASIMDDP;
    const bool i8mm = getauxval(AT_HWCAP2) & OC_HWCAP2_I8MM;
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
