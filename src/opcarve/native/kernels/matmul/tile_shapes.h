/* How many rows and panels one register tile holds on each instruction set. */
#ifndef OC_TILE_SHAPES_H
#define OC_TILE_SHAPES_H

#include "tile.h"

/* AVX-512: 6 rows x 4 vectors use 24 of 32 registers, leaving four for weights and one for the broadcast.
 * AVX2:    6 rows x 2 vectors use 12 of 16.   NEON: 6 rows x 4 vectors.   SSE and WASM: 2 rows x 4 vectors. */
#define OC_PANEL_VECTORS (OC_PANEL / OC_LANES)
#define OC_TILE_PANELS (OC_LANES == 16 ? 4 : 1)
#define OC_TILE_ROWS (OC_LANES == 4 && OC_REGISTERS == 16 ? 2 : 6)
/* One row alone has registers to spare, and needs more sums in flight to hide the latency. */
#define OC_ROW_PANELS (OC_LANES == 4 ? 2 : 4)

/* Steps along the depth in one turn of the loop. V8 moves all of a turn's loads to its top, and one step of 8 sums,
 * 4 weights and 2 broadcasts already fills the 14 registers that it gives out. On NEON, Clang spills from four steps. */
#if defined(__wasm__)
#define OC_STEPS 1
#elif defined(__aarch64__)
#define OC_STEPS 2
#else
#define OC_STEPS 4
#endif

/* Keeps a pointer in a register of its own, where GCC would keep every offset from it on the stack. */
#ifdef __x86_64__
#define OC_ADVANCE(pointer, count) __asm__("add %1, %0" : "+r"(pointer) : "i"(4 * (count)) : "cc")
#else
#define OC_ADVANCE(pointer, count) ((pointer) += (count))
#endif

#endif
