"""Products of weights in blocks of 4 to 8 bits, and rows that become 16-bit integers at run time."""

import torch
from torch.nn.functional import pad

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import example, product, unflatten
from opcarve.native.ir.steps import MatMul, RoundedInput
from opcarve.native.kernels.driver import Driver, launch, matrix_pointer, pointer
from opcarve.native.kernels.formats.blocks import BLOCK, Blocks, blocks_in
from opcarve.native.kernels.matmul_int8 import quantized_rows

_C = headers.constants("matmul_blocks.h") | headers.constants("quantize_blocks.h")
_WORDS = _C["OC_BLOCK_WORDS"]


def _steps(x: torch.Tensor) -> torch.Tensor:
    blocks = torch.unflatten(pad(x, (0, -x.shape[-1] % BLOCK)), -1, (-1, BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True).expand_as(blocks)
    return largest.flatten(-2)[..., : x.shape[-1]] / _C["OC_BLOCK_TOP"]


def _decoded(rows: torch.Tensor, depth: int) -> torch.Tensor:
    blocks = torch.unflatten(rows, -1, (-1, _WORDS))
    pairs = torch.unflatten(blocks[..., : BLOCK // 2].contiguous().view(torch.int16), -1, (-1, 2))
    return (pairs.mT.flatten(-2) * blocks[..., _C["OC_BLOCK_SCALE"], None]).flatten(-2)[:, :depth]


def _expand(step: MatMul) -> Buffer:
    assert step.weight and step.packed and isinstance(step.format, Blocks)
    *outer, columns = step.shape()
    depth, grid = step.weight.depth, (1, product(outer), columns)
    blocks = blocks_in(depth)
    left = quantized_rows("quantize_blocks", step.left, blocks * _WORDS)
    step.rounded_input = RoundedInput(buffer=left, decode=lambda rows: _decoded(rows, depth), steps=_steps)
    sums_and_unpacked = _C["OC_BLOCKS_ROWS"] + _C["OC_BLOCKS_AT_ONCE"] * _WORDS
    return launch(
        "matmul_blocks",
        grid=grid,
        shape=step.shape(),
        place=lambda _, row, column: (*unflatten(row, outer), column),
        job={
            "blocks": blocks,
            "panel_floats": example(product(step.packed.shape[2:])),
            "reader": f"&oc_blocks_of_{step.format.bits}",
            "left": pointer(grid[:2], left, lambda _, row: (row, 0)),
            "right": matrix_pointer(1, step.packed),
        },
        scratch=sums_and_unpacked * _C["OC_BLOCKS_MOST_COLUMNS"],
        flops=2 * product(grid) * blocks * BLOCK,
    )


DRIVER = Driver(MatMul, _expand, lambda step: isinstance(step.format, Blocks) and step.left.count != 0)
