"""Matrix products, and the tile loops that the other families multiply with.

`matmul_float` takes float weights, `matmul_int8` int8 weights, `matmul_blocks` weights in blocks of 4 to 8 bits, and
`routed` a mixture of experts. The float32 microkernel is in multiply.h, and its tile shapes are in tile_shapes.h.
"""
