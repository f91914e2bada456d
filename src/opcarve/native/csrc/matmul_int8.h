/* Quantised rows by int8 weights. The sums are exact in 32 bits, so every CPU gives the same ones.
 *
 * A panel of weights is 16 scales, 16 sums, and then for every four inputs 16 words of four weights. */
#ifndef OC_MATMUL_INT8_H
#define OC_MATMUL_INT8_H

#include "quantize.h"

enum { OC_INT8_BLOCK_ROWS = 96, OC_INT8_BLOCK_COLUMNS = 64, OC_INT8_VECTORS = OC_INT8_BLOCK_COLUMNS / OC_LANES };

typedef struct {
    int64_t batches, rows, columns, words, plane;
    oc_row_at *left;
    oc_matrix_at *right;
    oc_finish *finish;
    int64_t block_rows, row_blocks; /* Set by the driver. */
} oc_matmul_int8_job;

typedef int16_t oc_shorts __attribute__((vector_size(4 * OC_LANES)));

/* The two 16-bit products of each word, added. The 8-bit form of this instruction saturates, and is not used. */
OC_INLINE oc_mask oc_pair_products(oc_shorts a, oc_shorts b) {
#ifdef __SSE2__
    oc_mask sums;
#ifdef __AVX2__
    __asm__("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
#else
    __asm__("pmaddwd %2, %0" : "=x"(sums) : "0"(a), "x"(b));
#endif
    return sums;
#elif defined(__wasm_simd128__)
    return __builtin_wasm_dot_s_i32x4_i16x8(a, b);
#else
    const oc_mask products = (oc_mask)(a * b); /* 255 * 127 fits in 16 bits. */
    return (products >> 16) + ((oc_mask)((oc_bits)products << 16) >> 16);
#endif
}

OC_INLINE oc_mask oc_splat_word(const float *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (oc_mask){0} + word;
}

OC_INLINE void oc_int8_tile(const oc_matmul_int8_job *job, const float *const *left, const float *right, float *out, uintptr_t ahead,
                            uintptr_t ahead_step, const int rows, const int vectors, const bool vnni) {
    const int64_t words = job->words, plane = job->plane, panel_stride = (words + 2) * OC_PANEL;
#define OC_WEIGHTS(line, each) oc_load(right + each * OC_LANES / OC_PANEL * panel_stride + (line) * OC_PANEL + each * OC_LANES % OC_PANEL, OC_LANES)
    oc_mask sums[6][8];
    const float *a[6];
    OC_UNROLL for (int row = 0; row < rows; row++) {
        a[row] = left[row] + OC_PANEL;
        OC_UNROLL for (int each = 0; each < vectors; each++) sums[row][each] = (oc_mask){0};
    }
    for (int64_t word = 0; word < words; word++, ahead += ahead_step) {
        oc_shorts weights[8], even[8];
        if (rows > 1) __builtin_prefetch((const void *)ahead, 0, 2);
        OC_UNROLL for (int each = 0; each < vectors; each++) {
            weights[each] = (oc_shorts)OC_WEIGHTS(word + 2, each);
            if (!vnni) even[each] = (oc_shorts)((oc_bits)weights[each] << 8) >> 8, weights[each] >>= 8;
        }
        OC_UNROLL for (int row = 0; row < rows; row++) {
            const oc_shorts x = (oc_shorts)oc_splat_word(a[row] + word), odd = vnni ? x : (oc_shorts)oc_splat_word(a[row] + plane + word);
            OC_UNROLL for (int each = 0; each < vectors; each++) {
                oc_mask sum = sums[row][each];
#if OC_LANES == 16
                if (vnni) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights[each]));
#endif
                sums[row][each] = vnni ? sum : sum + oc_pair_products(x, even[each]) + oc_pair_products(odd, weights[each]);
            }
        }
    }
    OC_UNROLL for (int row = 0; row < rows; row++) {
        OC_UNROLL for (int each = 0; each < vectors; each++)
            oc_store(out + row * OC_INT8_BLOCK_COLUMNS + each * OC_LANES, (oc_vector)sums[row][each], OC_LANES);
    }
    for (int row = 0; row < rows; row++) {
        const float scale = left[row][0], zero = left[row][1];
        OC_UNROLL for (int each = 0; each < vectors; each++) {
            float *at = out + row * OC_INT8_BLOCK_COLUMNS + each * OC_LANES;
            const oc_vector sum = __builtin_convertvector((oc_mask)oc_load(at, OC_LANES), oc_vector);
            oc_store(at, oc_fma(oc_splat(-zero), OC_WEIGHTS(1, each), sum) * scale * OC_WEIGHTS(0, each), OC_LANES);
        }
    }
#undef OC_WEIGHTS
}

#define OC_INT8_TILE(name, rows, vectors, vnni)                                                                        \
    OC_SHARED void oc_int8_##name(const oc_matmul_int8_job *job, const float *const *left, const float *right, float *out, \
                                  uintptr_t ahead, uintptr_t step) {                                                   \
        oc_int8_tile(job, left, right, out, ahead, step, rows, vectors, vnni);                                         \
    }
/* Without VNNI each weight vector takes two registers, which leaves room for fewer sums. */
#define OC_PAIRS_ROWS (OC_LANES == 4 ? 2 : 4)
#define OC_PAIRS_VECTORS (OC_LANES == 8 ? 2 : 4)
OC_INT8_TILE(vnni_6, 6, 4, true)
OC_INT8_TILE(vnni_2, 2, 4, true)
OC_INT8_TILE(vnni_1, 1, 4, true)
OC_INT8_TILE(pairs, OC_PAIRS_ROWS, OC_PAIRS_VECTORS, false)
OC_INT8_TILE(pairs_1, 1, 4, false)

OC_FUNCTION void oc_matmul_int8_block(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_matmul_int8_job *job = argument;
    oc_tile tile = {scratch, OC_INT8_BLOCK_COLUMNS, 0, task % job->row_blocks * job->block_rows, 0, task / job->row_blocks * OC_INT8_BLOCK_COLUMNS, 0};
    tile.rows = oc_min(job->block_rows, job->rows - tile.row);
    tile.columns = oc_min(OC_INT8_BLOCK_COLUMNS, job->columns - tile.column);
    const float *rows[OC_INT8_BLOCK_ROWS + 6];
    for (int64_t row = 0; row < tile.rows + 6; row++) rows[row] = row < tile.rows ? job->left(frame, 0, tile.row + row) : rows[row - 1];
    const int64_t column_floats = job->words + 2;
    const float *right = (const float *)job->right(frame, 0) + tile.column * column_floats;
    /* The tiles share out the prefetching of the next columns' weights. */
    uintptr_t ahead = (uintptr_t)(right + OC_INT8_BLOCK_COLUMNS * column_floats);
    const uintptr_t step = (uintptr_t)oc_min(64, oc_ceil_divide(OC_INT8_BLOCK_COLUMNS * 4 * 6, oc_max(job->rows, 6)));
    ahead += step * (uintptr_t)(tile.row / 6 * job->words);
    for (int64_t row = 0, taken; row < tile.rows; row += taken, ahead += step * (uintptr_t)job->words) {
        const int64_t left = tile.rows - row;
        float *out = scratch + row * OC_INT8_BLOCK_COLUMNS;
        if (OC_USES_VNNI(frame)) {
            taken = left > 4 ? 6 : left > 1 ? 2 : 1;
            (taken == 6 ? oc_int8_vnni_6 : taken == 2 ? oc_int8_vnni_2 : oc_int8_vnni_1)(job, rows + row, right, out, ahead, step);
            continue;
        }
        taken = left > 1 ? OC_PAIRS_ROWS : 1;
        for (int64_t column = 0; column < tile.columns; column += (taken > 1 ? OC_PAIRS_VECTORS : 4) * OC_LANES)
            (taken > 1 ? oc_int8_pairs : oc_int8_pairs_1)(job, rows + row, right + column * column_floats, out + column, ahead, step);
    }
    job->finish(frame, &tile);
}

OC_SHARED void oc_matmul_int8(oc_frame *frame, oc_matmul_int8_job *job) {
    if (job->rows <= 0) return;
    const int64_t column_blocks = oc_ceil_divide(job->columns, OC_INT8_BLOCK_COLUMNS);
    job->block_rows = oc_ceil_divide(oc_ceil_divide(job->rows, oc_ceil_divide(job->rows, OC_INT8_BLOCK_ROWS)), 12) * 12;
    job->row_blocks = oc_ceil_divide(job->rows, job->block_rows);
    const double work = (double)oc_max(job->rows, 8) * (double)job->columns * (double)job->words;
    frame->run(frame, oc_matmul_int8_block, job, job->row_blocks * column_blocks, work > 2.0 * OC_WORTH_SHARING * OC_LANES);
}

#endif
