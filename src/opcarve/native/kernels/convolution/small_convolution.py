"""Convolutions of levels on a core with little memory (small_convolution.h)."""

import torch
from torch.nn.functional import pad

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import example, product
from opcarve.native.ir.quantization import QuantizedConvolution
from opcarve.native.kernels.convolution.convolution_int8 import (
    Call,
    channels_for_each_output,
    launch,
    terms_of,
    two_axes,
)
from opcarve.native.kernels.driver import Driver
from opcarve.native.kernels.formats.small import RowFilters

_HEADER = "small_convolution.h"
_C = headers.constants(_HEADER)


def _expand(step: QuantizedConvolution) -> Buffer:
    stored_as = step.format
    assert isinstance(stored_as, RowFilters) and step.weight
    image, window, _ = two_axes(step)
    line, words = -(-step.weight.columns // 4) * 4, -(-step.weight.depth // 4)
    if step.is_depthwise:
        driver, image = "small_depthwise", channels_for_each_output(image, example(step.filters.shape[0]))
        scratch = line + _C["OC_TAP_WORDS"] * product(window.size)
    else:
        driver, scratch = "small_convolution", _C["OC_ROOM_FOR_PATCHES"] * line + _C["OC_PATCH_WORDS"] * words
    lines = pad(terms_of(step, stored_as).mT, (0, line - step.weight.columns))
    terms = Buffer(tuple(lines.shape), torch.int32, "weight", data=lambda: lines)
    call = Call(driver=driver, header=_HEADER, image=image, window=window, words=words, scratch=scratch)
    return launch(step, call, terms)


DRIVER = Driver(QuantizedConvolution, _expand, lambda step: isinstance(step.format, RowFilters))
