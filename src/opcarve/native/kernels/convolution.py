"""Any convolution, channels last, as a matrix product over the padded image (matmul.h)."""

from collections.abc import Sequence

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index, at_most, example, product, unflatten
from opcarve.native.ir.steps import Convolution, Window
from opcarve.native.kernels.driver import Driver, fit_float32, matrix_pointer, operand, pointer
from opcarve.native.kernels.matmul import multiply, pack_at_run_time


def without_padding(x: Buffer, window: Window) -> tuple[Buffer, Sequence[Index]]:
    """For a driver that pads as it reads: the tensor inside an explicit zero padding, and all the padding before it."""
    if x.zero_padding:
        inner, offsets = x.zero_padding
        axes = zip(offsets, inner.shape, x.shape, strict=True)
        if inner.shape[:2] == x.shape[:2] and all(
            at_most(0, a) and at_most(a + size, outer) for a, size, outer in axes
        ):
            return inner, [a + b for a, b in zip(window.before, offsets[2:], strict=True)]
    return x, window.before


def by_axis(**settings: Sequence[Index]) -> dict[str, Index]:
    """A driver's `down` and `across` fields, from pairs of values."""
    return {
        f"{axis}.{name}": values[place]
        for place, axis in enumerate(("down", "across"))
        for name, values in settings.items()
    }


def packed_filters(step: Convolution, groups: int) -> Buffer:
    """In panels, as one matrix for each of `groups`."""
    if step.packed:
        return step.packed
    shape = groups, step.filters.shape[0] // groups, product(step.filters.shape[1:])
    return pack_at_run_time(views.permute(views.reshape(views.move_axis(step.filters, 1, -1), shape), (0, 2, 1)))


def _expand(step: Convolution) -> Buffer:
    window, (batch, channels, *sizes) = step.window, step.image.shape
    outputs, group_channels = step.filters.shape[0] // step.groups, step.filters.shape[1]
    reach = [end + 1 for end in window.source([size - 1 for size in step.area], [size - 1 for size in window.size])]
    image = views.move_axis(step.image, 1, -1)
    if any(window.before) or not all(map(at_most, reach, sizes)):
        sizes = [end + before for end, before in zip(reach, window.before, strict=True)]
        image = views.pad(image, (0, *window.before, 0), (batch, *sizes, channels))
    image = operand(image, dense_axes=1 if product(window.size) == 1 else image.rank - 1)

    distances = [product((*sizes[axis + 1 :], channels, window.dilation[axis])) for axis in range(len(sizes))]
    taps, depth = list(zip(window.size, distances, strict=True)), group_channels
    if distances[-1] == depth:  # Neighbouring taps are neighbours in memory, and read as one longer run.
        depth *= taps.pop()[0]
    pixels = batch, *step.area
    grid = step.groups, step.pixels, outputs

    def first_tap(group: Index, pixel: Index) -> tuple[Index, ...]:
        item, *position = unflatten(pixel, pixels)
        return item, *(at * stride for at, stride in zip(position, window.stride, strict=True)), group * group_channels

    result = multiply(
        grid=grid,
        depth=depth,
        left=pointer(grid[:2], image, first_tap),
        right=matrix_pointer(step.groups, packed_filters(step, step.groups)),
        weight=step.weight,
        shape=(*pixels, step.filters.shape[0]),
        place=lambda group, pixel, column: (*unflatten(pixel, pixels), group * outputs + column),
        taps=taps,
        kind="convolution",
        side_by_side=step.groups > 1 and example(step.pixels) > example(step.filters.shape[0]),
    )
    return views.move_axis(result, -1, 1)


DRIVER = Driver(Convolution, _expand, lambda step: fit_float32(step.image, step.filters))
