/* The weights file: a header of 64 bytes, then aligned tensors. It is mapped, so contexts and processes share it. */
#ifndef OC_WEIGHTS_H
#define OC_WEIGHTS_H

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "status.h"

enum { OC_WEIGHTS_FORMAT = 1 };

typedef struct {
    char magic[8];
    uint64_t format, bytes, reserved;
    char identity[32];
} oc_weights_header;

OC_FUNCTION int oc_check_weights(const oc_program *program, int file) {
    struct stat facts;
    oc_weights_header header;
    if (fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode)) return OC_WEIGHTS_UNREADABLE;
    if (read(file, &header, sizeof header) != (ssize_t)sizeof header || memcmp(header.magic, "OPCARVEW", 8) != 0)
        return OC_WEIGHTS_DAMAGED;
    if (header.format != OC_WEIGHTS_FORMAT || memcmp(header.identity, program->identity, sizeof header.identity) != 0)
        return OC_WEIGHTS_MISMATCH;
    return header.bytes == program->weight_bytes && header.bytes == (uint64_t)facts.st_size ? OC_OK : OC_WEIGHTS_DAMAGED;
}

OC_FUNCTION int oc_map_weights(const oc_program *program, const char *path, char **weights) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return OC_WEIGHTS_UNREADABLE;
    int status = oc_check_weights(program, file);
    if (status == OC_OK) {
        void *mapped = mmap(NULL, program->weight_bytes, PROT_READ, MAP_PRIVATE, file, 0);
        if (mapped == MAP_FAILED) status = OC_OUT_OF_MEMORY;
        else *weights = mapped;
    }
    close(file);
    return status;
}

OC_FUNCTION void oc_unmap_weights(const oc_program *program, char *weights) {
    if (weights) munmap(weights, program->weight_bytes);
}

#endif
