"""Products of 8-bit rows and 8-bit weights. Each row gets its scale at run time (quantize.h), so none is calibrated."""

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import shared
from opcarve.native.ir.index import product, unflatten
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.steps import MatMul
from opcarve.native.kernels.driver import Driver, launch, matrix_pointer, operand, pointer
from opcarve.native.kernels.formats.int8 import Int8Panels, words_for

_C = headers.constants("matmul_int8.h")


def _quantized(x: Buffer, words: int) -> Buffer:
    *outer, length = x.shape
    grid = 1, product(outer), PANEL + words
    return launch(
        "quantize",
        grid=grid,
        shape=grid[1:],
        place=lambda _, row, word: (row, word),
        job={"length": length, "row": pointer(grid[:2], operand(x), lambda _, row: (*unflatten(row, outer), 0))},
        scratch=grid[2],
        flops=4 * x.count,  # Least, most, scale, shift.
    )


def _expand(step: MatMul) -> Buffer:
    assert step.weight and step.packed
    *outer, columns = step.shape()
    words, grid = words_for(step.weight.depth), (1, product(outer), columns)
    left = shared(("quantized", step.left), lambda: _quantized(step.left, words))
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
        scratch=_C["OC_INT8_MOST_ROWS"] * _C["OC_INT8_BLOCK_COLUMNS"],
        flops=2 * product(grid) * 4 * words,
    )


DRIVER = Driver(MatMul, _expand, lambda step: isinstance(step.format, Int8Panels) and step.left.count != 0)
