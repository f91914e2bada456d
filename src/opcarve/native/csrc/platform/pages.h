/* Allocates blocks that are aligned to OC_ALIGNMENT, and asks for huge pages for the large ones.
 *
 * A block is at least one byte longer than was asked, so that an empty one has an address too. */
#ifndef OC_PAGES_H
#define OC_PAGES_H

#include <stdlib.h>

#include "program.h"

OC_INLINE size_t oc_round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

#if defined(__wasm__)

OC_FUNCTION void *oc_allocate(size_t bytes) {
    return aligned_alloc(OC_ALIGNMENT, oc_round_up(bytes + 1, OC_ALIGNMENT));
}
OC_FUNCTION void oc_release(void *memory) { free(memory); }

#elif defined(_WIN32)

#include <malloc.h>

OC_FUNCTION void *oc_allocate(size_t bytes) {
    return _aligned_malloc(oc_round_up(bytes + 1, OC_ALIGNMENT), OC_ALIGNMENT);
}
OC_FUNCTION void oc_release(void *memory) { _aligned_free(memory); }

#else

#include <sys/mman.h>

enum { OC_HUGE_PAGE = 2 << 20 };

OC_FUNCTION void *oc_allocate(size_t bytes) {
    size_t unit = bytes >= OC_HUGE_PAGE ? OC_HUGE_PAGE : OC_ALIGNMENT;
    bytes = oc_round_up(bytes + 1, unit);
    void *memory = aligned_alloc(unit, bytes);
#ifdef MADV_HUGEPAGE
    if (memory && unit == OC_HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

OC_FUNCTION void oc_release(void *memory) { free(memory); }

#endif

#endif
