"""Steps that normalise each row (softmax.h, layer_norm.h, rms_norm.h). A scale or a shift after one fuses as a tail."""

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import maximum, product, unflatten
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import LayerNorm, RmsNorm, Softmax
from opcarve.native.ir.views import move_axis
from opcarve.native.kernels.driver import Driver, fit_float32, launch, operand, padded, pointer

_C = headers.constants("row_statistics.h")
SOFTMAX_FLOPS = 5
"""For each element: maximum, subtract, exp, sum, scale."""


def _by_rows(driver: str, x: Buffer, *, axes: int = 1, flops_each: int, job: dict[str, JobField]) -> Buffer:
    outer, inner = x.shape[:-axes], x.shape[-axes:]
    grid = 1, product(outer), product(inner)
    rows = pointer(grid[:2], operand(x, axes), lambda _, row: (*unflatten(row, outer), *(0,) * axes))
    return launch(
        driver,
        grid=grid,
        shape=x.shape,
        place=lambda _, row, column: (*unflatten(row, outer), *unflatten(column, inner)),
        job={"row": rows, **job},
        scratch=maximum(padded(grid[2]), _C["OC_ROW_FLOATS"]),
        flops=flops_each * x.count,
    )


def _softmax(step: Softmax) -> Buffer:
    rows = move_axis(step.x, step.dim, -1)
    result = _by_rows("softmax", rows, flops_each=SOFTMAX_FLOPS, job={"logarithm": int(step.logarithm)})
    return move_axis(result, -1, step.dim)


def _layer_norm(step: LayerNorm) -> Buffer:
    """Sum, subtract, square, sum, scale."""
    return _by_rows("layer_norm", step.x, axes=step.axes, flops_each=5, job={"epsilon": float(step.epsilon)})


def _rms_norm(step: RmsNorm) -> Buffer:
    """Square, sum, scale."""
    return _by_rows("rms_norm", step.x, flops_each=3, job={"epsilon": float(step.epsilon)})


def _suits(step: Softmax | LayerNorm | RmsNorm) -> bool:
    return step.x.rank > 0 and fit_float32(step.x)


DRIVERS = (
    Driver(Softmax, _softmax, _suits),
    Driver(LayerNorm, _layer_norm, _suits),
    Driver(RmsNorm, _rms_norm, _suits),
)
