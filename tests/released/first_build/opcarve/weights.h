/* The weights file: a header of 64 bytes, then aligned tensors. */
#ifndef OC_WEIGHTS_H
#define OC_WEIGHTS_H

#include <string.h>

#include "status.h"

enum { OC_WEIGHTS_FORMAT = 1 };

typedef struct {
    char magic[8];
    uint64_t format, bytes, reserved;
    char identity[32];
} oc_weights_header;

OC_FUNCTION int oc_check_weights(const oc_program *program, const void *weights, size_t bytes) {
    oc_weights_header header;
    if (bytes < sizeof header) return OC_WEIGHTS_DAMAGED;
    memcpy(&header, weights, sizeof header);
    if (memcmp(header.magic, "OPCARVEW", 8) != 0) return OC_WEIGHTS_DAMAGED;
    if (header.format != OC_WEIGHTS_FORMAT || memcmp(header.identity, program->identity, sizeof header.identity) != 0)
        return OC_WEIGHTS_MISMATCH;
    return header.bytes == program->weight_bytes && header.bytes == bytes ? OC_OK : OC_WEIGHTS_DAMAGED;
}

#endif
