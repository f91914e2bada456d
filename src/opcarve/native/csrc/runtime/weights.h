/* Checks the weights file, which is a header of 64 bytes and then aligned tensors. */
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

/* Checks that the weights belong to this program, by their header and length. The checksum is not verified. */
OC_FUNCTION int oc_check_weights(const oc_program *program, const void *weights, size_t bytes) {
    oc_weights_header header;
    if (bytes < sizeof header) return OC_WEIGHTS_DAMAGED;
    memcpy(&header, weights, sizeof header);
    if (memcmp(header.magic, "OPCARVEW", 8) != 0) return OC_WEIGHTS_DAMAGED;
    if (header.format != OC_WEIGHTS_FORMAT || memcmp(header.identity, program->identity, sizeof header.identity) != 0)
        return OC_WEIGHTS_MISMATCH;
    return header.bytes == program->weight_bytes && header.bytes == bytes ? OC_OK : OC_WEIGHTS_DAMAGED;
}

OC_INLINE uint64_t oc_stored_checksum(const void *weights) {
    uint64_t checksum;
    memcpy(&checksum, (const char *)weights + offsetof(oc_weights_header, checksum), sizeof checksum);
    return checksum;
}

/* Advances the register of zlib's CRC-32 by one bit. */
OC_INLINE uint32_t oc_crc_times_x(uint32_t crc) { return crc >> 1 ^ (crc & 1) * 0xEDB88320; }

/* Returns the register after these bytes, by a table. checksum.h is faster where there is stack to spare. */
OC_FUNCTION uint32_t oc_crc_of_bytes(uint32_t crc, const void *bytes, size_t length) {
    uint32_t table[256];
    for (uint32_t byte = 0; length > 0 && byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = oc_crc_times_x(table[byte]);
    }
    for (size_t index = 0; index < length; index++)
        crc = crc >> 8 ^ table[(uint8_t)crc ^ ((const uint8_t *)bytes)[index]];
    return crc;
}

#endif
