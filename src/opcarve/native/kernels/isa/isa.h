/* The records by which an instruction set describes itself to the microkernels. A vector of integers is an oc_int32s,
 * whatever its lanes hold. */
#ifndef OC_ISA_H
#define OC_ISA_H

#include "cpu_features.h"
#include "tile.h"

enum { OC_MAX_TILE_ROWS = 6, OC_MAX_TILE_VECTORS = 4 };

typedef int8_t oc_int8x __attribute__((vector_size(4 * OC_LANES)));
typedef int16_t oc_int16x __attribute__((vector_size(4 * OC_LANES)));
typedef oc_int32s oc_int32_tile[OC_MAX_TILE_ROWS][OC_MAX_TILE_VECTORS];

/* The operands that a dot product multiplies exactly. Each range includes those before it. */
typedef enum {
    OC_INT16_PAIRS,    /* The two products in each half of a word add up within 16 bits. */
    OC_SYMMETRIC_INT8, /* No signed byte is -128. */
    OC_ANY_INT8,
} oc_int8_range;

/* Rows of bytes and panels of weights, both in words of four bytes. One of the two is unsigned, the other signed.
 * Here `float` is only a unit of four bytes, since these lie in the same scratch and panels as floats do. */
typedef struct {
    const float *const *rows;
    int64_t first_word, words;
    const float *panels;
    int64_t panel_stride;
    bool unsigned_weights;
} oc_int8_operands;

/* An instruction set for int8. */
typedef struct {
    unsigned features; /* The bits of cpu_features.h that the CPU must have. */
    oc_int8_range range;
    int bias;          /* `dot` subtracts this from each unsigned byte, and the caller corrects the sums for it. */
    int rows, vectors; /* The register tile. It must leave registers for the weights, and for what `dot` needs. */
    /* Adds to each lane of `sum` the four products of its bytes in the other two. */
    oc_int32s (*dot)(oc_int32s sum, oc_int32s unsigned_bytes, oc_int32s signed_bytes);
    /* This one is optional. It does the work of oc_add_int8_products faster, for even numbers of rows and words. */
    void (*matrix_products)(oc_int32_tile sums, oc_int8_operands operands, int rows, int vectors);
} oc_int8_isa;

/* An instruction set for bfloat16. It uses the register tiles of tile_shapes.h. */
typedef struct {
    unsigned features;
    /* Adds to each lane of `sum` the products of its two bfloat16 in the others: the high halves', then the low. */
    oc_vector (*dot)(oc_vector sum, oc_vector x, oc_vector weights);
} oc_bfloat16_isa;

/* Loads vector number `vector` of the columns, from one line of neighbouring panels. */
OC_INLINE oc_int32s oc_load_columns(const float *line, int64_t panel_stride, int vector) {
    const int column = vector * OC_LANES;
    return (oc_int32s)oc_load(line + column / OC_PANEL * panel_stride + column % OC_PANEL, OC_LANES);
}

#endif
