"""Products in which each row chooses its matrix. The stack is packed once, and only what is chosen is read."""

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, origin
from opcarve.native.ir.index import Index
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import RoutedMatMul
from opcarve.native.ir.values import Value, lookup, reduce
from opcarve.native.kernels.driver import Driver, fit_float32, launch, matrix_pointer, operand, pointer
from opcarve.native.kernels.formats.panels import loader_of
from opcarve.native.kernels.matmul.matmul_float import pack_at_run_time

_C = headers.constants("matmul.h")


def _route(step: RoutedMatMul, row: Index) -> Index:
    return lookup(step.routes[row], step.right.shape[0], False, origin())


def _by_runs(step: RoutedMatMul) -> Buffer:
    (rows, depth), columns = step.left.shape, step.right.shape[2]
    grid = rows, rows, columns
    job: dict[str, JobField] = {
        "depth": depth,
        "left": pointer(grid[:2], operand(step.left), lambda first, row: (first + row, 0)),
        "right": matrix_pointer(rows, step.packed or pack_at_run_time(step.right), lambda row: _route(step, row)),
    }
    driver, included, scratch = "routed", ["routed.h"], _C["OC_BLOCK_ROWS"] * _C["OC_BLOCK_COLUMNS"]
    if loader := loader_of(step.weight):
        job |= loader.job
        driver, included, scratch = "widening_routed", [*included, loader.header], scratch + _C["OC_RESIDENT"]
    return launch(
        driver,
        grid=grid,
        shape=step.shape(),
        place=lambda first, row, column: (first + row, column),
        job=job,
        scratch=scratch,
        flops=2 * rows * depth * columns,
        kind="routed",
        headers=included,
    )


def _in_loops(step: RoutedMatMul) -> Buffer:
    def element(row: Index, column: Index) -> Value:
        def term(k: Index) -> Value:
            return step.left[row, k].to(step.dtype()) * step.right[_route(step, row), k, column].to(step.dtype())

        return reduce("add", step.left.shape[1:], term)

    return compute(step.shape(), element)


DRIVERS = (
    Driver(RoutedMatMul, _by_runs, lambda step: fit_float32(step.left, step.right)),
    Driver(RoutedMatMul, _in_loops),
)
