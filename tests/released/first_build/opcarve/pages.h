/* Memory from the system: aligned blocks, and files mapped for reading. WebAssembly has no files. */
#ifndef OC_PAGES_H
#define OC_PAGES_H

#include <stdlib.h>

#include "status.h"

OC_INLINE size_t oc_round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

#if defined(__wasm__)

OC_FUNCTION void *oc_allocate(size_t bytes) { return aligned_alloc(OC_ALIGNMENT, oc_round_up(bytes + 1, OC_ALIGNMENT)); }
OC_FUNCTION void oc_release(void *memory) { free(memory); }
OC_FUNCTION int oc_map(const char *path, const void **mapped, size_t *bytes) { return OC_WEIGHTS_UNREADABLE; }
OC_FUNCTION void oc_unmap(const void *mapped, size_t bytes) {}

#elif defined(_WIN32)

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

OC_FUNCTION void *oc_allocate(size_t bytes) { return _aligned_malloc(oc_round_up(bytes + 1, OC_ALIGNMENT), OC_ALIGNMENT); }
OC_FUNCTION void oc_release(void *memory) { _aligned_free(memory); }

OC_FUNCTION int oc_map(const char *path, const void **mapped, size_t *bytes) {
    HANDLE file = CreateFileA(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, NULL);
    if (file == INVALID_HANDLE_VALUE) return OC_WEIGHTS_UNREADABLE;
    LARGE_INTEGER size;
    int status = !GetFileSizeEx(file, &size) ? OC_WEIGHTS_UNREADABLE : size.QuadPart == 0 ? OC_WEIGHTS_DAMAGED : OC_OK;
    if (status == OC_OK) {
        /* The view keeps the mapping and the file open. */
        HANDLE mapping = CreateFileMappingA(file, NULL, PAGE_READONLY, 0, 0, NULL);
        *mapped = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : NULL;
        *bytes = (size_t)size.QuadPart;
        if (mapping) CloseHandle(mapping);
        if (!*mapped) status = OC_OUT_OF_MEMORY;
    }
    CloseHandle(file);
    return status;
}

OC_FUNCTION void oc_unmap(const void *mapped, size_t bytes) { UnmapViewOfFile(mapped); }

#else

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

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

OC_FUNCTION int oc_map(const char *path, const void **mapped, size_t *bytes) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return OC_WEIGHTS_UNREADABLE;
    struct stat facts;
    int status = fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode) ? OC_WEIGHTS_UNREADABLE : facts.st_size == 0 ? OC_WEIGHTS_DAMAGED : OC_OK;
    if (status == OC_OK) {
        *bytes = (size_t)facts.st_size;
        *mapped = mmap(NULL, *bytes, PROT_READ, MAP_PRIVATE, file, 0);
        if (*mapped == MAP_FAILED) status = OC_OUT_OF_MEMORY;
    }
    close(file);
    return status;
}

OC_FUNCTION void oc_unmap(const void *mapped, size_t bytes) { munmap((void *)mapped, bytes); }

#endif

#endif
