"""Drivers, which compute the typed steps of a program, with a folder for each family.

A tuned driver is a `.py` that lays out the operands, beside a `.h` that computes the result a tile at a time.
`driver.py` and tile.h are the two sides of that contract. `formats/` says how weights are stored, and loader.h how the
float32 loops read them.

To add a microkernel for int8 or bfloat16, start at the table in isa/microkernels.h. The float32 microkernel is in
matmul/multiply.h.
"""

from typing import Any

from opcarve.native.kernels.attention import cached, scaled_dot_product
from opcarve.native.kernels.convolution import convolution_int8, depthwise, direct, small_convolution, winograd
from opcarve.native.kernels.detection import boxes
from opcarve.native.kernels.driver import Driver
from opcarve.native.kernels.linear_algebra import elimination
from opcarve.native.kernels.matmul import matmul_blocks, matmul_float, matmul_int8, routed
from opcarve.native.kernels.normalisation import rows
from opcarve.native.kernels.plain import loops, quantization
from opcarve.native.kernels.recurrent import layer
from opcarve.native.kernels.reordering import sort

DRIVERS: tuple[Driver[Any], ...] = (
    *matmul_blocks.DRIVERS,
    matmul_int8.DRIVER,
    matmul_float.DRIVER,
    convolution_int8.DRIVER,
    depthwise.DRIVER,
    winograd.DRIVER,
    direct.DRIVER,
    scaled_dot_product.DRIVER,
    cached.DRIVER,
    *layer.DRIVERS,
    *rows.DRIVERS,
    sort.DRIVER,
    *routed.DRIVERS,
    *boxes.DRIVERS,
    elimination.DRIVER,
    *quantization.DRIVERS,
    *loops.DRIVERS,
)
"""Each step goes to the first driver that suits it. Plain loops suit every step, so they come last."""

SMALL_DRIVERS: tuple[Driver[Any], ...] = (
    small_convolution.DRIVER,
    *layer.DRIVERS,
    sort.DRIVER,
    *routed.DRIVERS,
    *boxes.DRIVERS,
    elimination.DRIVER,
    *quantization.DRIVERS,
    *loops.DRIVERS,
)
"""A microcontroller uses these. Plain loops take every step that they can, since they need no scratch or copies."""
