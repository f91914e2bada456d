"""The driver for quantised convolutions, both dense (convolution_int8.h) and depthwise (depthwise_int8.h).

These kernels can requantise their sums and write the codes themselves, so they do not go through `driver.launch`.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from opcarve.native import headers
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer, Load, Shape
from opcarve.native.ir.building import compute, result_of, shared
from opcarve.native.ir.constants import calibrated_numbers
from opcarve.native.ir.index import Index, example, loops, positions, product
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.program import DriverCall, JobField, Pointer, Store
from opcarve.native.ir.quantization import QuantizedConvolution, QuantParams
from opcarve.native.ir.steps import Window
from opcarve.native.ir.values import apply
from opcarve.native.kernels.convolution.direct import as_one_row, axis_fields, extent_read
from opcarve.native.kernels.driver import FLOATS_PER_64_BITS, Driver, matrix_pointer, operand, padded, pointer
from opcarve.native.kernels.formats.filters import Int8Filters
from opcarve.native.kernels.formats.panels import in_panels

_CONSTANTS = headers.constants("convolution_int8.h")
WORD_BYTES = 4
_MAX_STACKED_WORDS = 6144
"""A depthwise block's stacked lines should take no more than this, which is half of the L1 cache."""
_MIN_BLOCK_PIXELS = 8
"""Each depthwise block loads all the filters, and needs this many pixels to repay that."""


@dataclass(frozen=True, kw_only=True)
class KernelPlan:
    """A kernel plan holds what differs between the kernels that compute a quantised convolution."""

    driver: str
    header: str
    image: Buffer
    """Its axes are [batch, height, width, channels]."""
    window: Window
    words: Index
    """The job's `words`, which counts a filter's weights in fours."""
    scratch: Index
    extra_fields: dict[str, JobField] = field(default_factory=dict)
    """The fields that only this kernel's job has."""


def as_2d(step: QuantizedConvolution) -> tuple[Buffer, Window, Shape]:
    """Return the image channels last, the window and the result's area. One spatial axis becomes a single row."""
    image = views.move_axis(step.image, 1, -1)
    if len(step.area) == 2:
        return image, step.window, step.area
    return views.reshape(image, (image.shape[0], 1, *image.shape[1:])), as_one_row(step.window), (1, *step.area)


def repeat_channels(image: Buffer, outputs: int) -> Buffer:
    """Return an image with a channel for each output, since a depthwise filter may make several of each channel."""
    multiplier = outputs // image.shape[3]
    return compute((*image.shape[:3], outputs), lambda item, y, x, output: image[item, y, x, output // multiplier])


def _plan_dense(step: QuantizedConvolution, stored_as: Int8Filters) -> KernelPlan:
    image, window, area = as_2d(step)
    reads_lines = stored_as.run == "line"
    run_bytes = example(step.filters.shape[1] * stored_as.merged_groups * (window.size[1] if reads_lines else 1))
    if reads_lines or run_bytes % WORD_BYTES:
        # A run is read in whole words and has no edges, so the image gets its padding, and room for the last word.
        extents = extent_read(window, area)
        height, width = (extent + before for extent, before in zip(extents, window.before, strict=True))
        batch, *_, channels = image.shape
        spare_bytes = -run_bytes % WORD_BYTES
        spare_pixels = math.ceil(spare_bytes / example(channels))
        padded_shape = batch, height, width + spare_pixels, channels
        (zero_point,) = calibrated_numbers([step.qparams.zero_point], torch.uint8)
        image = views.pad(image, (0, *window.before, 0), padded_shape, zero_point)
        window = replace(window, before=[0, 0], size=[window.size[0], 1] if reads_lines else window.size)
    words = math.ceil(run_bytes / WORD_BYTES)
    matrices, columns = stored_as.words.shape[:2]
    group_per_panel = matrices > 1 and columns == run_bytes == PANEL

    tile = _CONSTANTS["OC_CONV_TILE_ROWS"] * _CONSTANTS["OC_CONV_TILE_COLUMNS"]
    indirection = _CONSTANTS["OC_CONV_TILE_ROWS"] * FLOATS_PER_64_BITS * product(window.size)
    padding_pixel = image.shape[3] // WORD_BYTES + words + 1
    return KernelPlan(
        driver="convolution_int8",
        header="convolution_int8.h",
        image=image,
        window=window,
        words=words,
        scratch=tile + indirection + padding_pixel,
        extra_fields={"block": 0, "group_per_panel": int(group_per_panel), "range": stored_as.byte_range},
    )


def _plan_depthwise(step: QuantizedConvolution, stored_as: Int8Filters) -> KernelPlan:
    image, window, (_, width) = as_2d(step)
    channels = example(step.filters.shape[0])
    image = repeat_channels(image, channels)
    stacks = math.ceil(example(window.size[0]) / WORD_BYTES)
    stride = window.stride[1]
    window_width = (window.size[1] - 1) * window.dilation[1] + 1

    cached_inputs = _MAX_STACKED_WORDS // (stacks * channels)
    block = max(_MIN_BLOCK_PIXELS, (cached_inputs - example(window_width)) // example(stride) + 1)
    if isinstance(width, int):  # A row of known width is cut into blocks of equal size.
        block = math.ceil(width / math.ceil(width / block))

    stacked = stacks * (((block - 1) * stride + window_width) * channels + PANEL)
    tile = 0 if step.requantize else block * padded(channels)
    return KernelPlan(
        driver="depthwise_int8",
        header="depthwise_int8.h",
        image=image,
        window=window,
        words=stacks,
        scratch=stacked + tile,
        extra_fields={"block": block, "range": stored_as.byte_range},
    )


def _codes_operand(x: Buffer) -> Buffer:
    """Return a quantised tensor in memory, contiguous."""
    return shared(
        ("codes operand", x), lambda: compute(x.shape, lambda *index: x[index], pinned=True, dense_axes=x.rank)
    )


def _start_of(buffer: Buffer) -> Pointer:
    return pointer((1,), buffer, lambda _: (0,) * buffer.rank)


def channel_params(step: QuantizedConvolution, stored_as: Int8Filters) -> torch.Tensor:
    """Return each output channel's sum of weights, scale, shift and scale of the addend.

    They are int32 bits of shape [matrices, columns, 4]. If the step requantises, the last three include its epilogue,
    and are in units of the result's scale.
    """
    scale = stored_as.scales.double() * step.qparams.scale
    shift = addend_scale = torch.zeros_like(scale)
    if step.epilogue and step.requantize:
        inverse_scale = step.requantize.inverse_scale
        assert isinstance(inverse_scale, float)
        addend = step.addend_qparams or QuantParams(1.0, 0)
        addend_scale = step.epilogue.addend_scale.reshape(scale.shape) * addend.scale * inverse_scale
        scale = scale * step.epilogue.scale.reshape(scale.shape) * inverse_scale
        shift = step.epilogue.shift.reshape(scale.shape) * inverse_scale - addend.zero_point * addend_scale
    sums = stored_as.codes.flatten(2).sum(2, dtype=torch.int32)
    params = torch.stack([sums, *(line.float().view(torch.int32) for line in (scale, shift, addend_scale))], -1)
    return params.view(len(params) // stored_as.merged_groups, -1, params.shape[-1])


def _calibrated_fields(step: QuantizedConvolution) -> dict[str, JobField]:
    """Return the job's scales, zero points and limits, which are read from the weights file."""
    numbers: dict[str, float] = {"zero_point": step.qparams.zero_point}
    if requantize := step.requantize:
        assert step.epilogue and isinstance(requantize.zero_point, int)
        low, high = (float(limit.mean()) for limit in step.epilogue.limits(requantize))
        numbers |= {"low": low, "high": high, "out_zero_point": requantize.zero_point}
    # The job has floats and integers, and one buffer holds the bits of both.
    bits = [x if isinstance(x, int) else int(np.float32(x).view(np.int32)) for x in numbers.values()]
    words = calibrated_numbers(bits, torch.int32)
    return {
        name: word if isinstance(number, int) else apply("float_of", word)
        for (name, number), word in zip(numbers.items(), words, strict=True)
    }


def _output_fields(step: QuantizedConvolution, out: Buffer) -> dict[str, JobField]:
    """Return the job's pointers for a result that the kernel requantises and writes itself."""
    job: dict[str, JobField] = {"out": _start_of(out)}
    if step.addend and step.addend_qparams:
        codes = _codes_operand(views.move_axis(step.addend, 1, -1))
        job["code_addend"] = _start_of(codes)
    elif step.addend:
        floats = operand(views.move_axis(step.addend, 1, -1), step.addend.rank)
        job["float_addend"] = _start_of(floats)
    return job


def launch_quantized(step: QuantizedConvolution, plan: KernelPlan, params: torch.Tensor) -> Buffer:
    """Call the planned kernel, and return its result. `params` is `channel_params` in the kernel's layout."""
    assert step.weight and step.packed
    params_buffer = Buffer(tuple(params.shape), torch.int32, "weight", data=lambda: params, lineage=step.weight)
    groups = 1 if plan.extra_fields.get("group_per_panel") else step.packed.shape[0]
    columns = step.filters.shape[0] // groups
    channels_last = 0, *range(2, 2 + len(step.area)), 1
    out = Buffer(step.shape(), step.dtype(), order=channels_last)
    window = plan.window
    job: dict[str, JobField] = {
        "batches": groups,
        "rows": step.pixels,
        "columns": columns,
        **axis_fields(
            input=plan.image.shape[1:3],
            output=step.area if len(step.area) == 2 else (1, *step.area),
            taps=window.size,
            stride=window.stride,
            before=window.before,
            dilation=window.dilation,
        ),
        "channels": plan.image.shape[3],
        "words": plan.words,
        **_calibrated_fields(step),
        **plan.extra_fields,
        "image": _start_of(_codes_operand(plan.image)),
        "filters": matrix_pointer(groups, step.packed),
        "channel_params": matrix_pointer(groups, params_buffer),
    }
    if step.requantize:
        job |= _output_fields(step, out)
        step.requantize.stored_codes = out

    variables = loops((groups, step.pixels, columns))
    group, pixel, column = positions(variables)
    item, *position = unflatten(pixel, (step.image.shape[0], *step.area))
    tile = Load(Buffer((), out.dtype, "tile"), variables[1:])
    return result_of(
        DriverCall(
            Store(variables, out, (item, group * columns + column, *position), tile),
            kind=plan.driver,
            driver=plan.driver,
            headers=(plan.header,),
            job=job,
            scratch=plan.scratch,
            flops=2 * product(out.shape) * step.weight.depth,
        )
    )


def _expand(step: QuantizedConvolution) -> Buffer:
    stored_as = step.format
    assert isinstance(stored_as, Int8Filters)
    plan = _plan_depthwise(step, stored_as) if step.is_depthwise else _plan_dense(step, stored_as)
    return launch_quantized(step, plan, in_panels(channel_params(step, stored_as)))


DRIVER = Driver(QuantizedConvolution, _expand)
