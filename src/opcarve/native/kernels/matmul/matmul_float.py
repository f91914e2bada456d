"""The driver for float matrix products (matmul.h), whose right operand is packed in panels."""

from collections.abc import Callable, Sequence

from opcarve.native import headers
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, shared
from opcarve.native.ir.index import Index, ceil_divide, product
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.offsets import flatten, unflatten
from opcarve.native.ir.program import JobField, Pointer
from opcarve.native.ir.steps import MatMul, QuantizedInput
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.driver import Driver, fit_float32, launch, matrix_pointer, operand, padded, pointer
from opcarve.native.kernels.formats.bfloat16_pairs import BFLOAT16_PAIRS
from opcarve.native.kernels.formats.panels import loader_of
from opcarve.native.kernels.matmul.bfloat16 import bfloat16_operand, bfloat16_steps, elements_per_word, widening_scratch

_CONSTANTS = headers.constants("matmul.h")
_TAP_AXES = 3


def pack_at_run_time(matrices: Buffer) -> Buffer:
    """Pack [matrices, depth, columns] as [matrices, panels, depth, PANEL], with the last panel filled with zeros."""
    count, depth, columns = matrices.shape
    padded_matrices = views.pad(matrices, (0, 0, 0), (count, depth, padded(columns)))
    shape = count, ceil_divide(columns, PANEL), depth, PANEL
    panels = compute(shape, lambda item, panel, step, lane: padded_matrices[item, step, panel * PANEL + lane])
    return operand(panels, dense_axes=3)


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
    interleaved_batches: bool = False,
    are_narrow_groups: bool = False,
) -> Buffer:
    """Launch the kernel of matmul.h that reads `weight`'s format, and return its result.

    Each row is `depth` floats at `left`, repeated at up to three nested `taps` of (count, distance). `right` points
    into `weight`, or without one into float32 panels. With `interleaved_batches`, the batches lie side by side in each
    row, and threads divide the rows. For a weight in bfloat16 pairs, depths and distances count pairs.
    `are_narrow_groups` says that the batches are groups of channels, as narrow_groups.h takes them.
    """
    job: dict[str, JobField] = {"depth": depth, "left": left, "right": right}
    if interleaved_batches:
        job["interleaved_batches"] = 1
    if not isinstance(depth, int):
        job["fixed_passes"] = 1
    unused_axes = [(1, 0)] * (_TAP_AXES - len(taps))
    for axis, (count, distance) in enumerate([*unused_axes, *taps]):
        job |= {f"taps[{axis}].count": count, f"taps[{axis}].step": distance}
    driver = "matmul"
    kernel_headers = ["matmul.h"]
    scratch: Index = _CONSTANTS["OC_BLOCK_ROWS"] * _CONSTANTS["OC_BLOCK_COLUMNS"]
    flops = 2 * product((*grid, depth, *(count for count, _ in taps)))
    if weight and weight.format is BFLOAT16_PAIRS:
        driver = "bfloat16_matmul"
        kernel_headers = ["matmul_bfloat16.h"]
        flops *= 2
        scratch += widening_scratch(_CONSTANTS["OC_BLOCK_DEPTH"], _CONSTANTS["OC_L2_FLOATS"])
    elif loader := loader_of(weight):
        job |= loader.job
        driver = "widening_matmul"
        scratch += _CONSTANTS["OC_L2_FLOATS"]
        kernel_headers.append(loader.header)
    elif are_narrow_groups:
        driver = "narrow_groups"
        kernel_headers = ["narrow_groups.h"]
    return launch(
        driver,
        grid=grid,
        shape=shape,
        place=place,
        job=job,
        scratch=scratch,
        flops=flops,
        kind=kind,
        headers=kernel_headers,
    )


def _broadcast_index(index: Sequence[Index], shape: Sequence[Index]) -> list[Index]:
    """Return the index into a tensor of `shape` that broadcasting pairs with `index`."""
    trailing = index[len(index) - len(shape) :]
    return [0 if size == 1 else position for position, size in zip(trailing, shape, strict=True)]


def _bfloat16_rows(step: MatMul) -> Buffer:
    """Return the left operand in bfloat16, padded to an even depth, and tell verification where it lies."""
    x = step.left
    even = *x.shape[:-1], x.shape[-1] + x.shape[-1] % 2
    rows = shared(("bfloat16 rows", x), lambda: bfloat16_operand(views.pad(x, (0,) * x.rank, even)))
    step.quantized_input = QuantizedInput(
        buffer=rows,
        decode=lambda stored, shape: stored[..., : shape[-1]].float(),
        steps=bfloat16_steps,
        by_element=True,
    )
    return rows


def _expand(step: MatMul) -> Buffer:
    *_, rows, depth = step.left.shape
    *stack, _, columns = step.right.shape
    left = _bfloat16_rows(step) if step.format is BFLOAT16_PAIRS else operand(step.left)
    right = step.packed or pack_at_run_time(views.reshape(step.right, (product(stack), depth, columns)))
    outer: Sequence[Index] = step.batch
    inner: Sequence[Index] = (rows,)
    if product(stack) == 1:  # One matrix for the whole batch makes the batch's rows one tall matrix.
        outer, inner = (), (*step.batch, rows)
    grid = product(outer), product(inner), columns

    def row_index(item: Index, row: Index) -> tuple[Index, ...]:
        return *unflatten(item, outer), *unflatten(row, inner)

    def left_row(item: Index, row: Index) -> tuple[Index, ...]:
        return *_broadcast_index(row_index(item, row), left.shape[:-1]), 0

    def right_matrix(item: Index) -> Index:
        batch_index = row_index(item, 0)[:-1]
        return flatten(_broadcast_index(batch_index, stack), stack)

    return multiply(
        grid=grid,
        depth=left.shape[-1] // elements_per_word(left),
        left=pointer(grid[:2], left, left_row),
        right=matrix_pointer(grid[0], right, right_matrix),
        weight=step.weight,
        shape=step.shape(),
        place=lambda item, row, column: (*row_index(item, row), column),
    )


def _suits(step: MatMul) -> bool:
    """Decline a single column, which would leave fifteen lanes of sixteen idle."""
    return fit_float32(step.left, step.right) and step.right.shape[-1] != 1


DRIVER = Driver(MatMul, _expand, _suits)
