/* The weights file: a header of 64 bytes, then aligned tensors. */
#ifndef OC_WEIGHTS_H
#define OC_WEIGHTS_H

#include <string.h>

#include "status.h"

enum { OC_WEIGHTS_FORMAT = 1 };

typedef struct {
    char magic[8];
    uint64_t format, bytes;
    uint64_t checksum; /* The CRC-32 of all that follows the header. */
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

/* zlib's CRC-32. It reads every weight, so opening does not ask for it. */
OC_FUNCTION bool oc_checksum_matches(const char *weights, size_t bytes) {
    uint32_t table[256], crc = UINT32_MAX;
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xEDB88320;
    }
    oc_weights_header header;
    memcpy(&header, weights, sizeof header);
    for (size_t at = sizeof header; at < bytes; at++) crc = crc >> 8 ^ table[(uint8_t)(crc ^ (uint8_t)weights[at])];
    return header.checksum == (uint32_t)~crc;
}

#endif
