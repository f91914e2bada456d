"""The driver for quantised convolutions on a microcontroller (small_convolution.h)."""

import math

from torch.nn.functional import pad

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import example, product
from opcarve.native.ir.quantization import QuantizedConvolution
from opcarve.native.kernels.convolution.convolution_int8 import (
    WORD_BYTES,
    KernelPlan,
    as_2d,
    channel_params,
    launch_quantized,
    repeat_channels,
)
from opcarve.native.kernels.driver import Driver
from opcarve.native.kernels.formats.filters import RowFilters

_HEADER = "small_convolution.h"
_CONSTANTS = headers.constants(_HEADER)
_LINE_MULTIPLE = 4
"""A line of sums or of parameters is padded to a multiple of this many outputs, which is a vector of Helium's."""


def _expand(step: QuantizedConvolution) -> Buffer:
    stored_as = step.format
    assert isinstance(stored_as, RowFilters) and step.weight
    image, window, _ = as_2d(step)
    line = math.ceil(step.weight.columns / _LINE_MULTIPLE) * _LINE_MULTIPLE
    words = math.ceil(step.weight.depth / WORD_BYTES)
    if step.is_depthwise:
        driver = "small_depthwise"
        image = repeat_channels(image, example(step.filters.shape[0]))
        scratch = line + _CONSTANTS["OC_TAP_WORDS"] * product(window.size)
    else:
        driver = "small_convolution"
        scratch = _CONSTANTS["OC_MAX_PATCHES"] * line + _CONSTANTS["OC_PATCH_WORDS"] * words
    plan = KernelPlan(driver=driver, header=_HEADER, image=image, window=window, words=words, scratch=scratch)
    params = channel_params(step, stored_as)
    if not step.addend:  # Flash is scarce, so the scales of an addend are left out where there is none.
        params = params[..., :-1]
    return launch_quantized(step, plan, pad(params.mT, (0, line - step.weight.columns)))


DRIVER = Driver(QuantizedConvolution, _expand, lambda step: isinstance(step.format, RowFilters))
