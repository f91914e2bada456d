"""3×3 convolutions with fewer multiplications, over filters in one of Winograd's formats."""

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import example, unflatten
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.steps import Convolution
from opcarve.native.ir.views import move_axis
from opcarve.native.kernels.convolution import by_axis, without_padding
from opcarve.native.kernels.driver import Driver, launch, matrix_pointer, operand, padded
from opcarve.native.kernels.formats.winograd import Winograd, patches

_C = headers.constants("winograd.h")
BLOCK_FLOATS = 160_000
"""A block's transformed inputs and sums, which should stay in the second-level cache."""
FEWEST_IN_A_BLOCK = 30
"""Each block reads all the filters, and needs this many patches to repay that."""


def _expand(step: Convolution) -> Buffer:
    assert step.packed and isinstance(step.format, Winograd)
    x, before = without_padding(step.image, step.window)
    (batch, channels, *sizes), outputs = x.shape, step.filters.shape[0]
    side, points, columns = step.format.side, step.format.points, _C["OC_WINOGRAD_COLUMNS"]
    unit = _C["OC_PATCH_ROWS"]
    fitting = BLOCK_FLOATS // (points * (example(channels) + columns)) // unit * unit
    block = min(max(fitting, FEWEST_IN_A_BLOCK), _C["OC_MOST_PATCHES"])
    zeros, one_patch = padded(channels), _C["OC_LARGEST_PATCH"] * columns
    inputs_and_sums = points * (block * (channels + columns) + 2 * PANEL)
    pixels = batch, *step.area
    result = launch(
        "winograd",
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
        },
        scratch=zeros + one_patch + inputs_and_sums,
        flops=2 * patches(step, side) * points * channels * outputs,  # The transforms' few additions are left out.
    )
    return move_axis(result, -1, 1)


DRIVER = Driver(Convolution, _expand, lambda step: isinstance(step.format, Winograd))
