/* The table of instruction sets (ISAs) for int8 and bfloat16. Every driver of those types compiles its microkernels
 * once for each ISA, and runs those of the first that suits the CPU and the operands. All give the same sums.
 *
 * To add an ISA, describe it in an isa_NAME.h like isa_avx_vnni.h, and list it here, the fastest first. If a CPU may
 * lack it, give it a bit in cpu_features.h, and detect that in cpu.h. The float32 microkernel is in multiply.h. */
#ifndef OC_MICROKERNELS_H
#define OC_MICROKERNELS_H

#include "isa_portable.h"

#if defined(__AVX512F__)
#include "isa_avx512_bf16.h"
#include "isa_avx512_vnni.h"
#define OC_OPTIONAL_INT8_ISAS(ISA) ISA(avx512_vnni)
#define OC_BFLOAT16_ISAS(ISA) ISA(avx512_bf16)
#elif defined(__AVX2__)
#include "isa_avx_vnni.h"
#define OC_OPTIONAL_INT8_ISAS(ISA) ISA(avx_vnni)
#elif defined(__aarch64__)
#include "isa_arm_dotprod.h"
#include "isa_arm_i8mm.h"
#define OC_OPTIONAL_INT8_ISAS(ISA) ISA(arm_i8mm) ISA(arm_dotprod)
#else
#define OC_OPTIONAL_INT8_ISAS(ISA)
#endif

#ifndef OC_BFLOAT16_ISAS
#define OC_BFLOAT16_ISAS(ISA) /* Without one, multiply_bfloat16.h widens the operands to float32. */
#endif

#define OC_INT8_ISAS(ISA) OC_OPTIONAL_INT8_ISAS(ISA) ISA(int16_pairs) ISA(moved_signs) ISA(single_bytes)

/* Where `range` is a constant, the ISAs after the first portable one that suits it are left out of the library. */
OC_INLINE bool oc_int8_isa_suits(const oc_int8_isa *isa, const oc_frame *frame, oc_int8_range range) {
    return (frame->features & isa->features) == isa->features && range <= isa->range;
}

/* Adds the products of one word of each row, and of one cache line of each panel. */
OC_INLINE void oc_add_word_products(const oc_int8_isa *isa, oc_int32_tile sums, const float *const *words, int64_t word,
                                    const oc_int32s *weights, bool unsigned_weights, int rows, int vectors) {
    OC_UNROLLED_FOR (int row = 0; row < rows; row++) {
        const oc_int32s x = oc_splat_word(words[row] + word);
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {
            oc_int32s *sum = &sums[row][vector];
            *sum = unsigned_weights ? isa->dot(*sum, weights[vector], x) : isa->dot(*sum, x, weights[vector]);
        }
    }
}

enum { OC_WORDS_PER_ITERATION = 4 };

/* This is the inner loop of an int8 matmul, over a multiple of OC_WORDS_PER_ITERATION words. Each iteration
 * prefetches the next `prefetch_step` bytes at `*prefetch`. */
OC_INLINE void oc_add_int8_products(const oc_int8_isa *isa, oc_int32_tile sums, oc_int8_operands operands,
                                    uintptr_t *prefetch, uintptr_t prefetch_step, int rows, int vectors) {
    if (isa->matrix_products && rows % 2 == 0) {
        isa->matrix_products(sums, operands, rows, vectors);
        return;
    }
    _Pragma("GCC unroll 1") for (int64_t first = 0; first < operands.words; first += OC_WORDS_PER_ITERATION) {
        __builtin_prefetch((const void *)*prefetch, 0, 2);
        for (uintptr_t offset = OC_LINE_BYTES; __builtin_expect(offset < prefetch_step, 0); offset += OC_LINE_BYTES)
            __builtin_prefetch((const void *)(*prefetch + offset), 0, 2);
        *prefetch += prefetch_step;
        OC_UNROLLED_FOR (int word = 0; word < OC_WORDS_PER_ITERATION; word++) {
            const float *line = operands.panels + (first + word) * OC_PANEL;
            oc_int32s weights[OC_MAX_TILE_VECTORS];
            OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++)
                weights[vector] = oc_load_columns(line, operands.panel_stride, vector);
            oc_add_word_products(isa, sums, operands.rows, operands.first_word + first + word, weights,
                                 operands.unsigned_weights, rows, vectors);
        }
    }
}

#endif
