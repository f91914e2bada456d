"""The drivers for products in which each row chooses its matrix from a stack, as in a mixture of experts (routed.h)."""

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, origin
from opcarve.native.ir.index import Index
from opcarve.native.ir.lookups import lookup
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import RoutedMatMul
from opcarve.native.ir.values import Value, reduce
from opcarve.native.kernels.driver import Driver, fit_float32, launch, matrix_pointer, operand, pointer
from opcarve.native.kernels.formats.panels import loader_of
from opcarve.native.kernels.matmul.matmul_float import pack_at_run_time

_CONSTANTS = headers.constants("matmul.h")


def _route(step: RoutedMatMul, row: Index) -> Index:
    return lookup(step.routes[row], step.right.shape[0], False, origin())


def _with_kernel(step: RoutedMatMul) -> Buffer:
    rows, depth = step.left.shape
    columns = step.right.shape[2]
    grid = rows, rows, columns  # A tile's batch is the first row of its run, and its rows count from there.
    job: dict[str, JobField] = {
        "depth": depth,
        "left": pointer(grid[:2], operand(step.left), lambda first, row: (first + row, 0)),
        "right": matrix_pointer(rows, step.packed or pack_at_run_time(step.right), lambda row: _route(step, row)),
    }
    driver = "routed"
    kernel_headers = ["routed.h"]
    scratch = _CONSTANTS["OC_BLOCK_ROWS"] * _CONSTANTS["OC_BLOCK_COLUMNS"]
    if loader := loader_of(step.weight):
        job |= loader.job
        driver = "widening_routed"
        kernel_headers.append(loader.header)
        scratch += _CONSTANTS["OC_L2_FLOATS"]
    return launch(
        driver,
        grid=grid,
        shape=step.shape(),
        place=lambda first, row, column: (first + row, column),
        job=job,
        scratch=scratch,
        flops=2 * rows * depth * columns,
        kind="routed",
        headers=kernel_headers,
    )


def _in_loops(step: RoutedMatMul) -> Buffer:
    def element(row: Index, column: Index) -> Value:
        def term(k: Index) -> Value:
            return step.left[row, k].to(step.dtype()) * step.right[_route(step, row), k, column].to(step.dtype())

        return reduce("add", step.left.shape[1:], term)

    return compute(step.shape(), element)


DRIVERS = (
    Driver(RoutedMatMul, _with_kernel, lambda step: fit_float32(step.left, step.right)),
    Driver(RoutedMatMul, _in_loops),
)
