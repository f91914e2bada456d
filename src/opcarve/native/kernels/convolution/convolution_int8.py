"""Convolutions of levels by int8 filters, dense (convolution_int8.h) and depthwise (depthwise_int8.h)."""

from dataclasses import dataclass, field, replace

import torch

from opcarve.native import headers
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer, Load, Shape
from opcarve.native.ir.building import compute, result_of, shared
from opcarve.native.ir.index import Index, example, loops, positions, product, unflatten
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import DriverCall, JobField, Pointer, Store
from opcarve.native.ir.quantization import QuantizedConvolution
from opcarve.native.ir.steps import Window
from opcarve.native.kernels.convolution.direct import by_axis
from opcarve.native.kernels.driver import Driver, matrix_pointer, operand, padded, pointer
from opcarve.native.kernels.formats.filters import Int8Filters
from opcarve.native.kernels.formats.panels import in_panels

_C = headers.constants("convolution_int8.h")
STACKED_WORDS = 6144
"""What a depthwise block's stacked lines should take at most: half of the first-level cache."""
FEWEST_IN_A_BLOCK = 8
"""Each block loads all the filters, and needs this many pixels to repay that."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """What differs between the drivers."""

    driver: str
    header: str
    image: Buffer
    """[batch, height, width, channels]"""
    window: Window
    words: Index
    scratch: Index
    more: dict[str, JobField] = field(default_factory=dict)
    """Fields that only its job has."""


def two_axes(step: QuantizedConvolution) -> tuple[Buffer, Window, Shape]:
    """The image channels last, the window and the result's area. One spatial axis is a single row."""
    image, window = views.move_axis(step.image, 1, -1), step.window
    if len(step.area) == 2:
        return image, window, step.area
    row = Window([1, *window.size], [1, *window.stride], [0, *window.before], [1, *window.dilation])
    return views.reshape(image, (image.shape[0], 1, *image.shape[1:])), row, (1, *step.area)


def _dense(step: QuantizedConvolution, stored_as: Int8Filters) -> Call:
    image, window, area = two_axes(step)
    run = example(step.filters.shape[1] * stored_as.merged_groups * (window.size[1] if stored_as.run == "line" else 1))
    if stored_as.run == "line" or run % 4:
        # A run is read in whole words and has no edges, so the image gets its padding, and room for the last word.
        ends = window.source([size - 1 for size in area], [size - 1 for size in window.size])
        height, width = (end + 1 + before for end, before in zip(ends, window.before, strict=True))
        batch, *_, channels = image.shape
        spare = -(-(-run % 4) // example(channels))
        image = views.pad(
            image, (0, *window.before, 0), (batch, height, width + spare, channels), step.qparams.zero_point
        )
        window = replace(window, before=[0, 0], size=[window.size[0], 1] if stored_as.run == "line" else window.size)
    words = -(-run // 4)
    matrices, columns = stored_as.words.shape[:2]
    group_per_panel = matrices > 1 and columns == run == PANEL
    tile, pointers = _C["OC_LEVEL_COLUMNS"], 2 * product(window.size)  # A pointer takes the room of two floats.
    scratch = _C["OC_LEVEL_ROWS"] * (tile + pointers) + image.shape[3] // 4 + words + 1
    return Call(
        driver="convolution_int8",
        header="convolution_int8.h",
        image=image,
        window=window,
        words=words,
        scratch=scratch,
        more={"block": 0, "group_per_panel": int(group_per_panel)},
    )


def channels_for_each_output(x: Buffer, outputs: int) -> Buffer:
    """A depthwise filter may make several outputs of each channel."""
    return compute((*x.shape[:3], outputs), lambda n, h, w, c: x[n, h, w, c // (outputs // x.shape[3])])


def _depthwise(step: QuantizedConvolution) -> Call:
    x, window, area = two_axes(step)
    channels, stacks = example(step.filters.shape[0]), -(-example(window.size[0]) // 4)
    image = channels_for_each_output(x, channels)
    stride, reach = window.stride[1], (window.size[1] - 1) * window.dilation[1] + 1
    block = max(FEWEST_IN_A_BLOCK, (STACKED_WORDS // (stacks * channels) - example(reach)) // example(stride) + 1)
    if isinstance(width := area[1], int):
        block = -(-width // -(-width // block))  # Blocks of equal size.
    stacked = stacks * (((block - 1) * stride + reach) * channels + PANEL)
    tile = 0 if step.requantize else block * padded(channels)
    return Call(
        driver="depthwise_int8",
        header="depthwise_int8.h",
        image=image,
        window=window,
        words=stacks,
        scratch=stacked + tile,
        more={"block": block},
    )


def _levels_operand(x: Buffer) -> Buffer:
    return shared(("levels operand", x), lambda: compute(x.shape, lambda *i: x[i], pinned=True, dense_axes=x.rank))


def _start_of(buffer: Buffer) -> Pointer:
    return pointer((1,), buffer, lambda _: (0,) * buffer.rank)


def terms_of(step: QuantizedConvolution, stored_as: Int8Filters) -> torch.Tensor:
    """Each output's sum of weights, scale and shift, as bits. For a result in levels, they are in steps of those."""
    scale = stored_as.scales.double() * step.qparams.scale
    shift = torch.zeros_like(scale)
    if step.epilogue and step.requantize:
        inverse_scale = step.requantize.inverse_scale
        assert isinstance(inverse_scale, float)
        of_addend = step.addend_qparams.zero_point * step.addend_qparams.scale if step.addend_qparams else 0
        scale = scale * step.epilogue.scale.reshape(scale.shape) * inverse_scale
        shift = (step.epilogue.shift.reshape(scale.shape) - of_addend) * inverse_scale
    sums = stored_as.codes.flatten(2).sum(2, dtype=torch.int32)
    terms = torch.stack([sums, scale.float().view(torch.int32), shift.float().view(torch.int32)], -1)
    return terms.view(len(terms) // stored_as.merged_groups, -1, 3)


def _ending(step: QuantizedConvolution, out: Buffer) -> dict[str, JobField]:
    """The job's fields for a result that the driver rounds and writes itself."""
    requantize, epilogue = step.requantize, step.epilogue
    assert (
        requantize
        and epilogue
        and isinstance(requantize.inverse_scale, float)
        and isinstance(requantize.zero_point, int)
    )
    inverse_scale, (low, high) = requantize.inverse_scale, (float(each.mean()) for each in epilogue.limits(requantize))
    job: dict[str, JobField] = {"out": _start_of(out), "low": low, "high": high, "out_zero": requantize.zero_point}
    if step.addend and step.addend_qparams:
        codes = _levels_operand(views.move_axis(step.addend, 1, -1))
        job |= {"level_addend": _start_of(codes), "addend_scale": step.addend_qparams.scale * inverse_scale}
    elif step.addend:
        floats = operand(views.move_axis(step.addend, 1, -1), step.addend.rank)
        job |= {"float_addend": _start_of(floats), "addend_scale": inverse_scale}
    return job


def _expand(step: QuantizedConvolution) -> Buffer:
    stored_as = step.format
    assert isinstance(stored_as, Int8Filters)
    call = _depthwise(step) if step.is_depthwise else _dense(step, stored_as)
    panels = in_panels(terms_of(step, stored_as))
    terms = Buffer(tuple(panels.shape), torch.int32, "weight", data=lambda: panels)
    return launch(step, replace(call, more={**call.more, "range": stored_as.byte_range}), terms)


def launch(step: QuantizedConvolution, call: Call, terms: Buffer) -> Buffer:
    assert step.weight and step.packed
    groups = 1 if call.more.get("group_per_panel") else step.packed.shape[0]
    columns = step.filters.shape[0] // groups
    out = Buffer(step.shape(), step.dtype(), order=(0, *range(2, 2 + len(step.area)), 1))
    window = call.window
    job: dict[str, JobField] = {
        "batches": groups,
        "rows": step.pixels,
        "columns": columns,
        **by_axis(
            input=call.image.shape[1:3],
            output=(1, *step.area)[-2:],
            taps=window.size,
            stride=window.stride,
            before=window.before,
            dilation=window.dilation,
        ),
        "channels": call.image.shape[3],
        "words": call.words,
        "zero": step.qparams.zero_point,
        **call.more,
        "image": _start_of(_levels_operand(call.image)),
        "filters": matrix_pointer(groups, step.packed),
        "terms": matrix_pointer(groups, terms),
    }
    if step.requantize:
        job |= _ending(step, out)
        step.requantize.stored_codes = out
    variables = loops((groups, step.pixels, columns))
    group, pixel, column = positions(variables)
    item, *position = unflatten(pixel, (step.image.shape[0], *step.area))
    tile = Load(Buffer((), out.dtype, "tile"), variables[1:])
    return result_of(
        DriverCall(
            Store(variables, out, (item, group * columns + column, *position), tile),
            kind=call.driver,
            driver=call.driver,
            headers=(call.header,),
            job=job,
            scratch=call.scratch,
            flops=2 * product(out.shape) * step.weight.depth,
        )
    )


DRIVER = Driver(QuantizedConvolution, _expand)
