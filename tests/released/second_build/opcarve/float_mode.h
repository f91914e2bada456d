/* A thread's floating-point mode: its rounding, its traps, and whether it flushes subnormals to zero.
 *
 * A host may change its own at any time, and linking with -ffast-math does. Every thread computes in the default
 * mode, in which the build was verified, so results depend neither on the host nor on which thread takes a task. */
#ifndef OC_FLOAT_MODE_H
#define OC_FLOAT_MODE_H

#include "program.h"

#if defined(__x86_64__)

typedef uint32_t oc_float_mode;
enum { OC_DEFAULT_FLOAT_MODE = 0x1F80 }; /* MXCSR with every exception masked, and nothing else. */

OC_INLINE oc_float_mode oc_swap_float_mode(oc_float_mode mode) {
    oc_float_mode before;
    __asm__ volatile("stmxcsr %0" : "=m"(before));
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
    return before;
}

#elif defined(__aarch64__)

typedef uint64_t oc_float_mode;
enum { OC_DEFAULT_FLOAT_MODE = 0 };

OC_INLINE oc_float_mode oc_swap_float_mode(oc_float_mode mode) {
    oc_float_mode before;
    __asm__ volatile("mrs %0, fpcr" : "=r"(before));
    if (before != mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); /* A write stalls the core. */
    return before;
}

#else /* WebAssembly has one mode. */

typedef int oc_float_mode;
enum { OC_DEFAULT_FLOAT_MODE = 0 };

OC_INLINE oc_float_mode oc_swap_float_mode(oc_float_mode mode) { return mode; }

#endif

#endif
