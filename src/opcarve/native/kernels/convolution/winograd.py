"""3×3 convolutions with fewer multiplications.

Float32 filters that meet many patches are stored transformed. The others are transformed as they are read, and so are
narrow ones: rounded after the transform, they would lose several more bits.
"""

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import example, unflatten
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.steps import Convolution
from opcarve.native.ir.views import move_axis
from opcarve.native.kernels.convolution.direct import by_axis, without_padding
from opcarve.native.kernels.driver import Driver, launch, matrix_pointer, operand, padded
from opcarve.native.kernels.formats.panels import Float32, Loader, loader_of
from opcarve.native.kernels.formats.winograd import Winograd, best_patch_side, patches

_C = headers.constants("winograd.h")
BLOCK_FLOATS = 160_000
"""A block's transformed inputs and sums, which should stay in the second-level cache."""
FEWEST_IN_A_BLOCK = 30
"""Each block reads all the filters, and needs this many patches to repay that."""


def _loader(step: Convolution) -> Loader | None:
    """What reads filters that are stored as a direct convolution's."""
    if step.weight and isinstance(step.format, Float32):
        return Loader("winograd.h", {"loader": "&oc_float32_loader", "panel_bytes": 4 * step.weight.depth * PANEL})
    return loader_of(step.weight)


def _expand(step: Convolution) -> Buffer:
    side, loader = step.weight and best_patch_side(step.weight), _loader(step)
    assert step.packed and side
    x, before = without_padding(step.image, step.window)
    (batch, channels, *sizes), outputs = x.shape, step.filters.shape[0]
    points, columns = (side + 2) ** 2, _C["OC_WINOGRAD_COLUMNS"]
    unit = _C["OC_PATCH_ROWS"]
    fitting = BLOCK_FLOATS // (points * (example(channels) + columns)) // unit * unit
    block = min(max(fitting, FEWEST_IN_A_BLOCK), _C["OC_MOST_PATCHES"])
    zeros, one_patch = padded(channels), _C["OC_LARGEST_PATCH"] * columns
    inputs_and_sums = points * (block * (channels + columns) + 2 * PANEL)
    row_of_points = (side + 2) * _C["OC_POINT_STEP"] if loader else 0
    widened = 9 * channels * columns if loader_of(step.weight) else 0
    pixels = batch, *step.area
    result = launch(
        "widening_winograd" if loader else "winograd",
        kind="winograd",
        headers=["winograd.h", loader.header] if loader else (),
        grid=(1, step.pixels, outputs),
        shape=(*pixels, outputs),
        place=lambda _, pixel, channel: (*unflatten(pixel, pixels), channel),
        job={
            "channels": channels,
            "patch": side,
            "patches_per_block": block,
            "image": matrix_pointer(batch, operand(move_axis(x, 1, -1), 3)),
            "filters": matrix_pointer(1, step.packed),
            **by_axis(input=sizes, output=step.area, before=before),
            **(loader.job if loader else {}),
        },
        scratch=zeros + one_patch + inputs_and_sums + row_of_points + widened,
        flops=2 * patches(step, side) * points * channels * outputs,  # The transforms' few additions are left out.
    )
    return move_axis(result, -1, 1)


def _suits(step: Convolution) -> bool:
    return isinstance(step.format, Winograd) or bool(step.weight and _loader(step) and best_patch_side(step.weight))


DRIVER = Driver(Convolution, _expand, _suits)
