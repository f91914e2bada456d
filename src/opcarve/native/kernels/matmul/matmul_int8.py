"""The driver for matrix products by int8 weights (matmul_int8.h).

Each row is quantised with a scale of its own at run time (quantize.h), so no activation needs calibration.
"""

from collections.abc import Mapping

import torch

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import shared
from opcarve.native.ir.index import product
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import MatMul, QuantizedInput
from opcarve.native.kernels.driver import Driver, launch, matrix_pointer, operand, padded, pointer
from opcarve.native.kernels.formats.int8 import Int8Panels, words_for

_CONSTANTS = headers.constants("matmul_int8.h") | headers.constants("isa.h")


def quantized_rows(
    driver: str, x: Buffer, width: int, fields: Mapping[str, JobField] | None = None, basis: object = None
) -> Buffer:
    """Return the rows of `x` as the quantising `driver` leaves them, each in `width` words.

    `fields` are added to the driver's job. Products that give the same `basis` share the rows.
    """

    def make() -> Buffer:
        *outer, length = x.shape
        grid = 1, product(outer), width
        rows = pointer(grid[:2], operand(x), lambda _, row: (*unflatten(row, outer), 0))
        return launch(
            driver,
            grid=grid,
            shape=grid[1:],
            place=lambda _, row, word: (row, word),
            job={"length": length, "row": rows, **(fields or {})},
            scratch=padded(width),
            flops=4 * x.count,  # Two to find the range, and two to round.
        )

    return shared((driver, x, basis), make)


def row_steps(x: torch.Tensor) -> torch.Tensor:
    """Return each row's quantisation step: its range, which always holds zero, divided among 256 codes."""
    return x.amax(-1, keepdim=True).clamp(min=0) / 255 - x.amin(-1, keepdim=True).clamp(max=0) / 255


def _dequantize_rows(rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Return the floats that rows in the layout of quantize.h stand for."""
    scales, zero_points = rows[:, :1], rows[:, 1:2]
    interleaved = rows[:, PANEL:].contiguous().view(torch.uint8)
    codes = torch.unflatten(interleaved, 1, (-1, PANEL, 4)).mT.flatten(1)
    return (codes[:, : shape[-1]] - zero_points) * scales


def _expand(step: MatMul) -> Buffer:
    assert step.weight and step.packed
    *outer, columns = step.shape()
    grid = 1, product(outer), columns
    words = words_for(step.weight.depth)
    left = quantized_rows("quantize", step.left, PANEL + words)
    step.quantized_input = QuantizedInput(buffer=left, decode=_dequantize_rows, steps=row_steps)
    return launch(
        "matmul_int8",
        grid=grid,
        shape=step.shape(),
        place=lambda _, row, column: (*unflatten(row, outer), column),
        job={
            "words": words,
            "left": pointer(grid[:2], left, lambda _, row: (row, 0)),
            "right": matrix_pointer(1, step.packed),
        },
        scratch=_CONSTANTS["OC_MAX_TILE_ROWS"] * _CONSTANTS["OC_INT8_BLOCK_COLUMNS"],
        flops=2 * product(grid) * 4 * words,
    )


DRIVER = Driver(MatMul, _expand, lambda step: isinstance(step.format, Int8Panels) and step.left.count != 0)
