/* The shape of the float32 microkernel's register tile on each instruction set.
 *
 *     AVX-512        6 rows x 4 vectors   24 of 32 registers, leaving four for weights and one for the broadcast
 *     AVX2           6 rows x 2 vectors   12 of 16, leaving two for weights and one for the broadcast
 *     NEON           6 rows x 4 vectors   24 of 32
 *     SSE and WASM   2 rows x 4 vectors    8 of 16, since one panel is already four vectors wide */
#ifndef OC_TILE_SHAPES_H
#define OC_TILE_SHAPES_H

#include "tile.h"

#define OC_PANEL_VECTORS (OC_PANEL / OC_LANES)
#define OC_TILE_PANELS (OC_LANES == 16 ? 4 : 1)
#define OC_TILE_ROWS (OC_LANES == 4 && OC_REGISTERS == 16 ? 2 : 6)
/* The width of a tile of one row. It has registers to spare, and needs more sums in flight to hide the latency. */
#define OC_ROW_PANELS (OC_LANES == 4 ? 2 : 4)

/* The steps along the depth in one iteration of the inner loop. V8 moves all of an iteration's loads to its top, and
 * one step of 8 sums, 4 weights and 2 broadcasts already fills the 14 registers that it gives out. On NEON, Clang
 * spills with four steps. */
#if defined(__wasm__)
#define OC_DEPTH_UNROLL 1
#elif defined(__aarch64__)
#define OC_DEPTH_UNROLL 2
#else
#define OC_DEPTH_UNROLL 4
#endif

/* Advances a float pointer in a register of its own, where GCC would keep every offset from it on the stack. */
#ifdef __x86_64__
#define OC_ADVANCE(pointer, count) __asm__("add %1, %0" : "+r"(pointer) : "i"(4 * (count)) : "cc")
#else
#define OC_ADVANCE(pointer, count) ((pointer) += (count))
#endif

#endif
