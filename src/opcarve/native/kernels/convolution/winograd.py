"""The driver for 3×3 convolutions by Winograd's minimal filtering (winograd.h).

Float32 filters that meet many patches are stored transformed. The others are transformed as they are read, and so are
those in fewer bits: rounded after the transform, they would lose several more bits.
"""

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import example
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.steps import Convolution
from opcarve.native.ir.views import move_axis
from opcarve.native.kernels.convolution.direct import axis_fields, without_padding
from opcarve.native.kernels.driver import Driver, launch, matrix_pointer, operand, padded
from opcarve.native.kernels.formats.panels import Float32, Loader, loader_of
from opcarve.native.kernels.formats.winograd import Winograd, best_patch_side, patches

_CONSTANTS = headers.constants("winograd.h")
_MAX_BLOCK_FLOATS = 160_000
"""A block's transformed inputs and sums should take no more than this, so that they stay in the L2 cache."""
_MIN_BLOCK_PATCHES = 30
"""Each block reads all the filters, and needs this many patches to repay that."""


def _loader(step: Convolution) -> Loader | None:
    """Return the loader of filters that are stored as a direct convolution's, or None if they are not."""
    if step.weight and isinstance(step.format, Float32):
        return Loader("winograd.h", {"loader": "&oc_float32_loader", "panel_bytes": 4 * step.weight.depth * PANEL})
    return loader_of(step.weight)


def _expand(step: Convolution) -> Buffer:
    side = step.weight and best_patch_side(step.weight)
    loader = _loader(step)
    assert step.packed and side
    x, before = without_padding(step.image, step.window)
    batch, channels, *sizes = x.shape
    outputs = step.filters.shape[0]
    span = side + 2
    points = span**2
    columns = _CONSTANTS["OC_WINOGRAD_COLUMNS"]

    multiple = _CONSTANTS["OC_PATCH_ROWS"]
    cached_patches = _MAX_BLOCK_FLOATS // (points * (example(channels) + columns)) // multiple * multiple
    block = min(max(cached_patches, _MIN_BLOCK_PATCHES), _CONSTANTS["OC_MAX_BLOCK_PATCHES"])

    zeros = padded(channels)
    one_patch = _CONSTANTS["OC_MAX_PATCH_OUTPUTS"] * columns
    inputs_and_sums = points * (block * (channels + columns) + 2 * PANEL)
    row_of_points = span * _CONSTANTS["OC_POINT_STRIDE"] if loader else 0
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
            "side": side,
            "patches_per_block": block,
            "image": matrix_pointer(batch, operand(move_axis(x, 1, -1), 3)),
            "filters": matrix_pointer(1, step.packed),
            **axis_fields(input=sizes, output=step.area, before=before),
            **(loader.job if loader else {}),
        },
        scratch=zeros + one_patch + inputs_and_sums + row_of_points + widened,
        flops=2 * patches(step, side) * points * channels * outputs,  # The transforms' few additions are left out.
    )
    return move_axis(result, -1, 1)


def _suits(step: Convolution) -> bool:
    return isinstance(step.format, Winograd) or bool(step.weight and _loader(step) and best_patch_side(step.weight))


DRIVER = Driver(Convolution, _expand, _suits)
