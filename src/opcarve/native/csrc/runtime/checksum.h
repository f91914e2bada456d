/* Computes the weights' CRC-32 at the speed of memory, on all of a context's threads, with no special instruction.
 *
 * The CRC's polynomial divides x^300 + x^155 + x^117 + x^89 + 1, and since squaring is linear over GF(2), it divides
 * that polynomial in x^128 too. So a word of 128 bits can be dropped, without changing the CRC, by XORing it into
 * the four words that lie 145, 183, 211 and 300 further on. Only the last 300 words are left for the table. */
#ifndef OC_CHECKSUM_H
#define OC_CHECKSUM_H

#include "pool.h"
#include "weights.h"

typedef uint64_t oc_crc_word __attribute__((vector_size(16), may_alias));

/* These count words. Together they take 16 kB, which stays in the L1 cache. */
enum { OC_CRC_REACH = 300, OC_CRC_BATCH = 724 };
enum { OC_CRC_TASK_BYTES = 4 << 20 };

/* Returns what oc_crc_of_bytes does from a register of 0. `bytes` must be aligned to 16. */
OC_FUNCTION uint32_t oc_crc_of_words(const char *bytes, size_t length) {
    const size_t words = length / sizeof(oc_crc_word);
    if (words <= OC_CRC_REACH) return oc_crc_of_bytes(0, bytes, length);
    oc_crc_word window[OC_CRC_REACH + OC_CRC_BATCH];
    oc_crc_word *const batch = window + OC_CRC_REACH; /* Before it lie the last words that were dropped. */
    const oc_crc_word *next = (const oc_crc_word *)(const void *)bytes;
    memset(window, 0, OC_CRC_REACH * sizeof *window);
    for (size_t remaining = words - OC_CRC_REACH, count; remaining > 0; remaining -= count) {
        count = remaining < OC_CRC_BATCH ? remaining : OC_CRC_BATCH;
        for (oc_crc_word *word = batch; word < batch + count; word++)
            *word = *next++ ^ word[-145] ^ word[-183] ^ word[-211] ^ word[-300];
        memmove(window, window + count, OC_CRC_REACH * sizeof *window);
    }
    /* The last words stay, and so pass nothing on. Each is read from the window's start before it is written there. */
    memset(batch, 0, OC_CRC_REACH * sizeof *window);
    for (oc_crc_word *word = batch; word < batch + OC_CRC_REACH; word++)
        word[-OC_CRC_REACH] = *next++ ^ word[-145] ^ word[-183] ^ word[-211] ^ word[-300];
    const uint32_t crc = oc_crc_of_bytes(0, window, OC_CRC_REACH * sizeof *window);
    return oc_crc_of_bytes(crc, next, length % sizeof(oc_crc_word));
}

/* Multiplies two polynomials modulo the CRC's. The highest bit is the coefficient of x^0. */
OC_FUNCTION uint32_t oc_crc_multiply(uint32_t left, uint32_t right) {
    uint32_t product = 0;
    for (; left; left <<= 1, right = oc_crc_times_x(right)) product ^= (left >> 31) * right;
    return product;
}

/* Returns the register after `count` more bytes of zero. */
OC_FUNCTION uint32_t oc_crc_after_zeros(uint32_t crc, size_t count) {
    for (uint32_t power = 1u << (31 - 8); count; count >>= 1, power = oc_crc_multiply(power, power))
        if (count & 1) crc = oc_crc_multiply(crc, power);
    return crc;
}

typedef struct {
    const char *bytes;
    size_t length;
    _Atomic uint32_t *crc;
} oc_crc_job;

/* A CRC is linear, so the whole is the XOR of its parts, each with zeros in place of the rest. */
OC_FUNCTION void oc_crc_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_crc_job *job = argument;
    const size_t start = (size_t)task * OC_CRC_TASK_BYTES;
    const size_t rest = job->length - start;
    const size_t length = rest < OC_CRC_TASK_BYTES ? rest : OC_CRC_TASK_BYTES;
    *job->crc ^= oc_crc_after_zeros(oc_crc_of_words(job->bytes + start, length), rest - length);
}

/* Returns zlib's CRC-32. If `pool` is null or busy, the calling thread works alone. */
OC_FUNCTION uint32_t oc_crc32(const char *bytes, size_t length, oc_pool *pool) {
    _Atomic uint32_t crc = oc_crc_after_zeros(UINT32_MAX, length);
    const oc_crc_job job = {bytes, length, &crc};
    const int64_t tasks = (int64_t)((length + OC_CRC_TASK_BYTES - 1) / OC_CRC_TASK_BYTES);
    if (tasks > 1 && pool && oc_pool_claim(pool)) {
        char no_scratch;
        oc_pool_run(pool, NULL, oc_crc_task, &job, tasks, (oc_scratch){&no_scratch, 0});
        oc_pool_unclaim(pool);
    } else {
        for (int64_t task = 0; task < tasks; task++) oc_crc_task(NULL, &job, task, NULL);
    }
    return ~crc;
}

OC_FUNCTION bool oc_checksum_matches(const char *weights, size_t bytes, oc_pool *pool) {
    const size_t header = sizeof(oc_weights_header);
    return oc_stored_checksum(weights) == oc_crc32(weights + header, bytes - header, pool);
}

#endif
