"""Matrix products over a right-hand side that is packed in panels."""

from collections.abc import Callable, Sequence

from opcarve.native import headers
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, shared
from opcarve.native.ir.index import Index, ceil_divide, flatten, product, unflatten
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import JobField, Pointer
from opcarve.native.ir.steps import MatMul, QuantizedInput
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.driver import Driver, fit_float32, launch, matrix_pointer, operand, padded, pointer
from opcarve.native.kernels.formats.bfloat16_pairs import BFLOAT16_PAIRS
from opcarve.native.kernels.formats.panels import loader_of
from opcarve.native.kernels.matmul.bfloat16 import bfloat16_operand, bfloat16_steps, elements_per_word, widening_scratch

_C = headers.constants("matmul.h")


def pack_at_run_time(matrices: Buffer) -> Buffer:
    """[matrices, depth, columns] as [matrices, panels, depth, PANEL], the last panel filled with zeros."""
    count, depth, columns = matrices.shape
    wide = views.pad(matrices, (0, 0, 0), (count, depth, padded(columns)))
    shape = count, ceil_divide(columns, PANEL), depth, PANEL
    return operand(compute(shape, lambda item, panel, step, lane: wide[item, step, panel * PANEL + lane]), dense_axes=3)


def multiply(
    *,
    grid: Sequence[Index],
    depth: Index,
    left: Pointer,
    right: Pointer,
    weight: Weight | None,
    shape: Sequence[Index],
    place: Callable[[Index, Index, Index], Sequence[Index]],
    taps: Sequence[tuple[Index, Index]] = (),
    kind: str = "matmul",
    side_by_side: bool = False,
) -> Buffer:
    """Each row is `depth` floats at `left`, repeated at up to three nested `taps` of (count, distance).

    `right` points into `weight`, or without one into float32 panels. Batches that lie `side_by_side` in each row are
    shared among threads by rows. For a weight in bfloat16 pairs, depths and distances count pairs.
    """
    job: dict[str, JobField] = {"depth": depth, "left": left, "right": right}
    if side_by_side:
        job["side_by_side"] = 1
    for level, (count, distance) in enumerate([(1, 0)] * (3 - len(taps)) + list(taps)):
        job |= {f"taps[{level}].count": count, f"taps[{level}].step": distance}
    driver, included = "matmul", ["matmul.h"]
    scratch: Index = _C["OC_BLOCK_ROWS"] * _C["OC_BLOCK_COLUMNS"]
    flops = 2 * product((*grid, depth, *(count for count, _ in taps)))
    if weight and weight.format is BFLOAT16_PAIRS:
        driver, included, flops = "bfloat16_matmul", ["matmul_bfloat16.h"], 2 * flops
        scratch += widening_scratch(_C["OC_BLOCK_DEPTH"], _C["OC_RESIDENT"])
    elif loader := loader_of(weight):
        job |= loader.job
        driver, scratch = "widening_matmul", scratch + _C["OC_RESIDENT"]
        included.append(loader.header)
    return launch(
        driver, grid=grid, shape=shape, place=place, job=job, scratch=scratch, flops=flops, kind=kind, headers=included
    )


def _paired(index: Sequence[Index], shape: Sequence[Index]) -> list[Index]:
    """The index into a tensor of `shape` that broadcasting pairs with `index`."""
    return [0 if size == 1 else at for at, size in zip(index[len(index) - len(shape) :], shape, strict=True)]


def _rounded_rows(step: MatMul) -> Buffer:
    x = step.left
    even = *x.shape[:-1], x.shape[-1] + x.shape[-1] % 2
    rows = shared(("bfloat16 rows", x), lambda: bfloat16_operand(views.pad(x, (0,) * x.rank, even)))
    step.quantized_input = QuantizedInput(
        buffer=rows, decode=lambda held, shape: held[..., : shape[-1]].float(), steps=bfloat16_steps, by_element=True
    )
    return rows


def _expand(step: MatMul) -> Buffer:
    *_, rows, depth = step.left.shape
    *stack, _, columns = step.right.shape
    left = _rounded_rows(step) if step.format is BFLOAT16_PAIRS else operand(step.left)
    right = step.packed or pack_at_run_time(views.reshape(step.right, (product(stack), depth, columns)))
    # One matrix for the whole batch makes the batch's rows one tall matrix.
    outer, inner = ((), (*step.batch, rows)) if product(stack) == 1 else (step.batch, (rows,))
    grid = product(outer), product(inner), columns

    def row_index(item: Index, row: Index) -> tuple[Index, ...]:
        return *unflatten(item, outer), *unflatten(row, inner)

    return multiply(
        grid=grid,
        depth=left.shape[-1] // elements_per_word(left),
        left=pointer(grid[:2], left, lambda item, row: (*_paired(row_index(item, row), left.shape[:-1]), 0)),
        right=matrix_pointer(grid[0], right, lambda item: flatten(_paired(row_index(item, 0)[:-1], stack), stack)),
        weight=step.weight,
        shape=step.shape(),
        place=lambda item, row, column: (*row_index(item, row), column),
    )


def _suits(step: MatMul) -> bool:
    """A single column would leave fifteen lanes of sixteen idle."""
    return fit_float32(step.left, step.right) and step.right.shape[-1] != 1


DRIVER = Driver(MatMul, _expand, _suits)
