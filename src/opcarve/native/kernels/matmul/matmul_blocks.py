"""The drivers for weights in blocks of 4 to 8 bits: matrix products (matmul_blocks.h) and embeddings.

A product's rows are rotated and quantised to int8 at run time (quantize_blocks.h).
"""

import torch

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, origin
from opcarve.native.ir.index import Index, product
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.lookups import lookup
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import Embedding, MatMul, QuantizedInput
from opcarve.native.ir.values import Value
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.driver import Driver, launch, matrix_pointer, operand, pointer
from opcarve.native.kernels.formats.blocks import Blocks
from opcarve.native.kernels.formats.rotation import BLOCK, Rotation, blocks_in, rotated_channels
from opcarve.native.kernels.matmul.matmul_int8 import quantized_rows

_CONSTANTS = (
    headers.constants("matmul_blocks.h") | headers.constants("block_tiles.h") | headers.constants("quantize_blocks.h")
)
_BLOCK_WORDS = _CONSTANTS["OC_BLOCK_WORDS"]


def _block_steps(rotated: torch.Tensor) -> torch.Tensor:
    """Return each element's quantisation step, which is the scale of its block."""
    blocks = torch.unflatten(rotated, -1, (-1, BLOCK))
    return blocks.abs().amax(-1, keepdim=True).expand_as(blocks).flatten(-2) / _CONSTANTS["OC_BLOCK_MAX_CODE"]


def _dequantize_rows(rows: torch.Tensor, _shape: torch.Size) -> torch.Tensor:
    """Return the floats that rows in the layout of quantize_blocks.h stand for."""
    blocks = torch.unflatten(rows, -1, (-1, _BLOCK_WORDS))
    interleaved = blocks[..., :PANEL].contiguous().view(torch.int8)
    codes = torch.unflatten(interleaved, -1, (PANEL, 4)).mT.flatten(-2)
    return (codes * blocks[..., _CONSTANTS["OC_BLOCK_SCALE"], None]).flatten(-2)


def _rotation_fields(weight: Weight) -> dict[str, JobField]:
    return {"rotated": rotated_channels(weight), "factors": matrix_pointer(1, weight.stored)}


def _multiply(step: MatMul) -> Buffer:
    weight, stored_as = step.weight, step.format
    assert weight and isinstance(stored_as, Blocks)
    *outer, columns = step.shape()
    grid = 1, product(outer), columns
    blocks = blocks_in(weight.depth)
    rotation = Rotation.of(weight)
    basis = rotation.rotated, id(weight.equalisation)
    left = quantized_rows("quantize_blocks", step.left, blocks * _BLOCK_WORDS, _rotation_fields(weight), basis)
    step.quantized_input = QuantizedInput(
        buffer=left,
        decode=_dequantize_rows,
        steps=_block_steps,
        rotate=rotation.rotate_input,
        restore=rotation.restore_input,
    )
    # Unpacked, a block takes PANEL lines of codes and at most one of scales.
    unpacked_lines = 0 if stored_as.bits == 8 else _CONSTANTS["OC_UNPACKED_BLOCKS"] * (PANEL + 1) + 1
    return launch(
        "matmul_blocks",
        grid=grid,
        shape=step.shape(),
        place=lambda _, row, column: (*unflatten(row, outer), column),
        job={
            "blocks": blocks,
            "panel_stride": stored_as.panel_lines(weight) * PANEL,
            "bits": stored_as.bits,
            "left": pointer(grid[:2], left, lambda _, row: (row, 0)),
            "right": pointer((1,), weight.stored, lambda _: (0, stored_as.first_panel_line(weight), 0)),
        },
        scratch=(_CONSTANTS["OC_BLOCKS_ROWS"] + unpacked_lines) * _CONSTANTS["OC_BLOCKS_COLUMNS"],
        flops=2 * product(grid) * blocks * BLOCK,
    )


def _embed(step: Embedding) -> Buffer:
    """Look up rows of the table, which is stored rotated, and rotate them back."""
    weight, stored_as = step.weight, step.format
    assert weight and isinstance(stored_as, Blocks)
    outer = step.ids.shape
    length = blocks_in(weight.depth) * BLOCK
    grid = 1, product(outer), weight.depth

    def element(row: Index, channel: Index) -> Value:
        token = lookup(step.ids[unflatten(row, outer)], weight.columns, False, origin())
        return stored_as.rotated_element(weight, token, channel)

    rotated = operand(compute((grid[1], length), element))
    rows = launch(
        "unrotate",
        grid=grid,
        shape=step.shape(),
        place=lambda _, row, channel: (*unflatten(row, outer), channel),
        job={"length": length, "row": pointer(grid[:2], rotated, lambda _, row: (row, 0)), **_rotation_fields(weight)},
        scratch=length,
        flops=7 * rotated.count,  # Six stages of sums, and the factors.
        headers=["rotate.h"],
    )
    return compute(rows.shape, lambda *index: rows[index].to(step.dtype()))


DRIVERS = (
    Driver(MatMul, _multiply, lambda step: isinstance(step.format, Blocks) and step.left.count != 0),
    Driver(Embedding, _embed, lambda step: isinstance(step.format, Blocks)),
)
