"""Products by weights in blocks of 4 to 8 bits, and embeddings from them. Rows become bytes at run time."""

import torch

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, origin
from opcarve.native.ir.index import Index, product, unflatten
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import Embedding, MatMul, QuantizedInput
from opcarve.native.ir.values import Value, lookup
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.driver import Driver, launch, matrix_pointer, operand, pointer
from opcarve.native.kernels.formats.blocks import Blocks
from opcarve.native.kernels.formats.rotation import BLOCK, Rotation, blocks_in, rotated_channels
from opcarve.native.kernels.matmul.matmul_int8 import quantized_rows

_C = headers.constants("matmul_blocks.h") | headers.constants("block_tiles.h") | headers.constants("quantize_blocks.h")
_WORDS = _C["OC_BLOCK_WORDS"]


def _steps(rotated: torch.Tensor) -> torch.Tensor:
    blocks = torch.unflatten(rotated, -1, (-1, BLOCK))
    return blocks.abs().amax(-1, keepdim=True).expand_as(blocks).flatten(-2) / _C["OC_BLOCK_LARGEST"]


def _decoded(rows: torch.Tensor, _shape: torch.Size) -> torch.Tensor:
    blocks = torch.unflatten(rows, -1, (-1, _WORDS))
    codes = torch.unflatten(blocks[..., :PANEL].contiguous().view(torch.int8), -1, (PANEL, 4)).mT.flatten(-2)
    return (codes * blocks[..., _C["OC_BLOCK_SCALE"], None]).flatten(-2)


def _rotation_fields(weight: Weight) -> dict[str, JobField]:
    return {"rotated": rotated_channels(weight), "factors": matrix_pointer(1, weight.stored)}


def _multiply(step: MatMul) -> Buffer:
    weight, stored_as = step.weight, step.format
    assert weight and isinstance(stored_as, Blocks)
    *outer, columns = step.shape()
    blocks, grid, rotation = blocks_in(weight.depth), (1, product(outer), columns), Rotation.of(weight)
    basis = rotation.rotated, *rotation.input_factors.tolist()
    left = quantized_rows("quantize_blocks", step.left, blocks * _WORDS, _rotation_fields(weight), basis)
    step.quantized_input = QuantizedInput(
        buffer=left, decode=_decoded, steps=_steps, rotate=rotation.rotate_input, restore=rotation.restore_input
    )
    unpacked_lines = 0 if stored_as.bits == 8 else _C["OC_BLOCKS_AT_ONCE"] * (PANEL + 1) + 1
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
        scratch=(_C["OC_BLOCKS_ROWS"] + unpacked_lines) * _C["OC_BLOCKS_COLUMNS"],
        flops=2 * product(grid) * blocks * BLOCK,
    )


def _gather(step: Embedding) -> Buffer:
    weight, stored_as = step.weight, step.format
    assert weight and isinstance(stored_as, Blocks)
    outer, length = step.ids.shape, blocks_in(weight.depth) * BLOCK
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
    Driver(Embedding, _gather, lambda step: isinstance(step.format, Blocks)),
)
