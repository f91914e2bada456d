"""The drivers that normalise each row: softmax.h, layer_norm.h and rms_norm.h.

A scale or a shift that follows one is fused as its epilogue.
"""

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import maximum, product
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import LayerNorm, RmsNorm, Softmax
from opcarve.native.ir.views import move_axis
from opcarve.native.kernels.driver import Driver, fit_float32, launch, operand, padded, pointer

_CONSTANTS = headers.constants("row_statistics.h")
SOFTMAX_FLOPS = 5
"""The operations on each element are a maximum, a subtraction, an exp, a sum and a scaling."""
_LAYER_NORM_FLOPS = 5  # A sum, a subtraction, a square, another sum and a scaling.
_RMS_NORM_FLOPS = 3  # A square, a sum and a scaling.


def _launch_on_rows(
    driver: str, x: Buffer, *, axes: int = 1, flops_per_element: int, job: dict[str, JobField]
) -> Buffer:
    """Launch a driver on the rows of `x`, each of which is its last `axes` axes."""
    outer, inner = x.shape[:-axes], x.shape[-axes:]
    grid = 1, product(outer), product(inner)
    rows = pointer(grid[:2], operand(x, axes), lambda _, row: (*unflatten(row, outer), *(0,) * axes))
    return launch(
        driver,
        grid=grid,
        shape=x.shape,
        place=lambda _, row, column: (*unflatten(row, outer), *unflatten(column, inner)),
        job={"row": rows, **job},
        scratch=maximum(padded(grid[2]), _CONSTANTS["OC_ROW_TILE_FLOATS"]),
        flops=flops_per_element * x.count,
    )


def _softmax(step: Softmax) -> Buffer:
    rows = move_axis(step.x, step.dim, -1)
    result = _launch_on_rows("softmax", rows, flops_per_element=SOFTMAX_FLOPS, job={"logarithm": int(step.logarithm)})
    return move_axis(result, -1, step.dim)


def _layer_norm(step: LayerNorm) -> Buffer:
    return _launch_on_rows(
        "layer_norm", step.x, axes=step.axes, flops_per_element=_LAYER_NORM_FLOPS, job={"epsilon": float(step.epsilon)}
    )


def _rms_norm(step: RmsNorm) -> Buffer:
    return _launch_on_rows("rms_norm", step.x, flops_per_element=_RMS_NORM_FLOPS, job={"epsilon": float(step.epsilon)})


def _suits(step: Softmax | LayerNorm | RmsNorm) -> bool:
    return step.x.rank > 0 and fit_float32(step.x)


DRIVERS = (
    Driver(Softmax, _softmax, _suits),
    Driver(LayerNorm, _layer_norm, _suits),
    Driver(RmsNorm, _rms_norm, _suits),
)
