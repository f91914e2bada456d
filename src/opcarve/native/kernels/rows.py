"""Operators that normalise each row: softmax and layer norm (csrc/softmax.h, csrc/layer_norm.h)."""

from opcarve.native.ir.index import Index, product, unflatten
from opcarve.native.ir.program import Buffer
from opcarve.native.kernels.tiles import launch, operand, padded, pointer


def _by_rows(driver: str, x: Buffer, axes: int, **job: Index | float) -> Buffer:
    outer, inner = x.shape[:-axes], x.shape[-axes:]
    grid = 1, product(outer), product(inner)
    return launch(
        driver,
        grid,
        x.shape,
        lambda _, row, column: (*unflatten(row, outer), *unflatten(column, inner)),
        padded(grid[2]),
        row=pointer(grid[:2], operand(x, axes), lambda _, row: (*unflatten(row, outer), *(0,) * axes)),
        **job,
    )


def softmax(x: Buffer, logarithm: bool) -> Buffer:
    """Over the last axis."""
    return _by_rows("softmax", x, 1, logarithm=int(logarithm))


def layer_norm(x: Buffer, axes: int, epsilon: float) -> Buffer:
    """Over the last `axes` axes, without the scale and shift, which fuse as a tail."""
    return _by_rows("layer_norm", x, axes, epsilon=float(epsilon))
