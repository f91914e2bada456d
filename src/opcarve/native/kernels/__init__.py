"""Drivers: the ways to compute a typed step. A tuned one is a `.py` beside its `.h`, and computes in float32."""

from typing import Any

from opcarve.native.kernels.attention import scaled_dot_product as attention
from opcarve.native.kernels.convolution import convolution_int8, depthwise, small_convolution, winograd
from opcarve.native.kernels.convolution import direct as convolution
from opcarve.native.kernels.detection import boxes
from opcarve.native.kernels.driver import Driver
from opcarve.native.kernels.linear_algebra import elimination
from opcarve.native.kernels.matmul import matmul_blocks, matmul_int8, routed
from opcarve.native.kernels.matmul import matmul_float as matmul
from opcarve.native.kernels.normalisation import rows
from opcarve.native.kernels.plain import loops
from opcarve.native.kernels.plain import quantization as levels
from opcarve.native.kernels.recurrent import layer as recurrent
from opcarve.native.kernels.reordering import sort

DRIVERS: tuple[Driver[Any], ...] = (
    *matmul_blocks.DRIVERS,
    matmul_int8.DRIVER,
    matmul.DRIVER,
    convolution_int8.DRIVER,
    depthwise.DRIVER,
    winograd.DRIVER,
    convolution.DRIVER,
    attention.DRIVER,
    *recurrent.DRIVERS,
    *rows.DRIVERS,
    sort.DRIVER,
    *routed.DRIVERS,
    *boxes.DRIVERS,
    elimination.DRIVER,
    *levels.DRIVERS,
    *loops.DRIVERS,
)
"""Each step goes to the first that suits it. Plain loops suit every step, and are last."""

SMALL_DRIVERS: tuple[Driver[Any], ...] = (
    small_convolution.DRIVER,
    *recurrent.DRIVERS,
    sort.DRIVER,
    *routed.DRIVERS,
    *boxes.DRIVERS,
    elimination.DRIVER,
    *levels.DRIVERS,
    *loops.DRIVERS,
)
"""For a core with little memory. Wherever plain loops can do a step, they do: they need no scratch and no copies."""
