/* Arm's int8 matrix multiplication, on Cortex-A510, Cortex-A710, Neoverse V1 and N2, and later. The tile takes 24 of
 * 32 registers, as squares of two rows by two columns. */
#ifndef OC_ISA_ARM_I8MM_H
#define OC_ISA_ARM_I8MM_H

#include "isa.h"

typedef int64_t oc_int64x __attribute__((vector_size(16)));

OC_INLINE oc_int32s oc_arm_i8mm_dot(oc_int32s sum, oc_int32s unsigned_bytes, oc_int32s signed_bytes) {
    __asm__(".arch_extension i8mm\n\tusdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(unsigned_bytes), "w"(signed_bytes));
    return sum;
}

/* Each operand is two runs of eight bytes. Lane 2 * u + s sums the products of unsigned run u and signed run s. */
OC_INLINE oc_int32s oc_arm_i8mm_square(oc_int32s sums, oc_int32s unsigned_runs, oc_int32s signed_runs) {
    __asm__(".arch_extension i8mm\n\tusmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(unsigned_runs), "w"(signed_runs));
    return sums;
}

/* One instruction multiplies two rows by two columns over two words, which is the work of two dot products. */
OC_INLINE void oc_arm_i8mm_matrix_products(oc_int32_tile sums, oc_int8_operands operands, int rows, int vectors) {
    oc_int32s squares[OC_MAX_TILE_ROWS / 2][OC_MAX_TILE_VECTORS][2] = {{{{0}}}};
    for (int64_t word = 0; word < operands.words; word += 2) {
        oc_int32s row_pairs[OC_MAX_TILE_ROWS / 2];
        OC_UNROLLED_FOR (int pair = 0; pair < rows / 2; pair++) {
            int64_t upper, lower;
            memcpy(&upper, operands.rows[2 * pair] + operands.first_word + word, sizeof upper);
            memcpy(&lower, operands.rows[2 * pair + 1] + operands.first_word + word, sizeof lower);
            row_pairs[pair] = (oc_int32s)(oc_int64x){upper, lower};
        }
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {
            const oc_int32s first = oc_load_columns(operands.panels + word * OC_PANEL, operands.panel_stride, vector);
            const oc_int32s next =
                oc_load_columns(operands.panels + (word + 1) * OC_PANEL, operands.panel_stride, vector);
            OC_UNROLLED_FOR (int half = 0; half < 2; half++) {
                const oc_int32s columns = half == 0 ? OC_ZIP_LOW(first, next) : OC_ZIP_HIGH(first, next);
                OC_UNROLLED_FOR (int pair = 0; pair < rows / 2; pair++) {
                    oc_int32s *square = &squares[pair][vector][half];
                    *square = operands.unsigned_weights ? oc_arm_i8mm_square(*square, columns, row_pairs[pair])
                                                        : oc_arm_i8mm_square(*square, row_pairs[pair], columns);
                }
            }
        }
    }
    OC_UNROLLED_FOR (int pair = 0; pair < rows / 2; pair++) {
        OC_UNROLLED_FOR (int vector = 0; vector < vectors; vector++) {
            const oc_int32s left = squares[pair][vector][0];
            const oc_int32s right = squares[pair][vector][1];
            if (operands.unsigned_weights) {
                sums[2 * pair][vector] += OC_SHUFFLE(left, right, 0, 2, 4, 6);
                sums[2 * pair + 1][vector] += OC_SHUFFLE(left, right, 1, 3, 5, 7);
            } else {
                sums[2 * pair][vector] += OC_SHUFFLE(left, right, 0, 1, 4, 5);
                sums[2 * pair + 1][vector] += OC_SHUFFLE(left, right, 2, 3, 6, 7);
            }
        }
    }
}

OC_FUNCTION const oc_int8_isa oc_arm_i8mm = {
    .features = OC_ARM_I8MM,
    .range = OC_ANY_INT8,
    .rows = 6,
    .vectors = 4,
    .dot = oc_arm_i8mm_dot,
    .matrix_products = oc_arm_i8mm_matrix_products,
};

#endif
