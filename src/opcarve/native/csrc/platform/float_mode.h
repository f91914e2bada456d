/* Reads and sets a thread's floating-point mode: its rounding, its traps, and whether it flushes subnormals to zero.
 *
 * A run rounds to nearest and traps nothing, as when the build was verified, whatever its host has set. It keeps the
 * host's flush-to-zero, as eager PyTorch does: audio hosts set that to keep a decaying signal from slowing them. */
#ifndef OC_FLOAT_MODE_H
#define OC_FLOAT_MODE_H

#include "program.h"

#if defined(__x86_64__)

typedef uint32_t oc_float_mode;            /* MXCSR */
enum { OC_DEFAULT_FLOAT_MODE = 0x1F80 };   /* Every exception is masked. */
enum { OC_INHERITED_FLOAT_BITS = 0x8040 }; /* Flush-to-zero and denormals-are-zero. */
#define OC_READ_FLOAT_MODE(mode) __asm__ volatile("stmxcsr %0" : "=m"(mode))
#define OC_WRITE_FLOAT_MODE(mode) __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory")

#elif defined(__aarch64__)

typedef uint64_t oc_float_mode; /* FPCR */
enum { OC_DEFAULT_FLOAT_MODE = 0, OC_INHERITED_FLOAT_BITS = 1 << 24 };
#define OC_READ_FLOAT_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define OC_WRITE_FLOAT_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory")

#elif defined(__arm__) && defined(__ARM_FP)

typedef uint32_t oc_float_mode; /* FPSCR. Bits 16 to 18 belong to Helium's loops, and must stay as they are. */
enum { OC_DEFAULT_FLOAT_MODE = 0, OC_INHERITED_FLOAT_BITS = 1 << 24 | 7 << 16 };
#define OC_READ_FLOAT_MODE(mode) __asm__ volatile("vmrs %0, fpscr" : "=r"(mode))
#define OC_WRITE_FLOAT_MODE(mode) __asm__ volatile("vmsr fpscr, %0" : : "r"(mode) : "memory", "cc")

#else /* WebAssembly has one mode. */

typedef int oc_float_mode;
enum { OC_DEFAULT_FLOAT_MODE = 0, OC_INHERITED_FLOAT_BITS = 0 };
#define OC_READ_FLOAT_MODE(mode) (mode = 0)
#define OC_WRITE_FLOAT_MODE(mode) ((void)mode)

#endif

OC_INLINE oc_float_mode oc_current_float_mode(void) {
    oc_float_mode mode;
    OC_READ_FLOAT_MODE(mode);
    return mode;
}

/* Returns the mode that a run computes in, for a host that is in `host_mode`. */
OC_INLINE oc_float_mode oc_run_float_mode(oc_float_mode host_mode) {
    return OC_DEFAULT_FLOAT_MODE | (host_mode & OC_INHERITED_FLOAT_BITS);
}

/* Sets the thread's mode, and returns the previous one. */
OC_INLINE oc_float_mode oc_swap_float_mode(oc_float_mode mode) {
    const oc_float_mode previous = oc_current_float_mode();
    if (previous != mode) OC_WRITE_FLOAT_MODE(mode); /* A write stalls the core. */
    return previous;
}

/* Sets the mode for a run, and returns the host's, which is to be restored when the run ends. */
OC_INLINE oc_float_mode oc_enter_run_float_mode(void) {
    return oc_swap_float_mode(oc_run_float_mode(oc_current_float_mode()));
}

#endif
