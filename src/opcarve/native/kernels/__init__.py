"""Drivers: the ways to compute a typed step. A tuned one is a `.py` beside its `.h`, and computes in float32."""

from typing import Any

from opcarve.native.kernels import (
    attention,
    boxes,
    convolution,
    convolution_int8,
    depthwise,
    elimination,
    levels,
    loops,
    matmul,
    matmul_blocks,
    matmul_int8,
    recurrent,
    routed,
    rows,
    small_convolution,
    sort,
    winograd,
)
from opcarve.native.kernels.driver import Driver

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
