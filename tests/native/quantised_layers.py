"""These layers are as PT2E leaves them, with scales that are powers of two, so that eager's float32 is exact."""

import torch
from torch import nn

from opcarve.common.torch_private.quantisation import decomposed_operators

pt2e = decomposed_operators()

GEOMETRIES = [
    # The input's shape, the outputs, the window, the epilogue, and the convolution's options.
    ((2, 20, 5, 7), 72, (1, 1), "relu", {}),
    ((1, 3, 17, 13), 21, (7, 5), "relu", {"stride": (2, 1), "padding": (3, 2)}),
    ((1, 100, 9, 11), 100, (3, 3), "plus codes", {"padding": 1, "groups": 100}),
    ((2, 16, 9, 8), 16, (3, 2), "plus floats", {"padding": (2, 1), "dilation": 2}),
    ((1, 10, 12, 9), 20, (5, 2), "floats", {"padding": (2, 0), "stride": 2, "groups": 10, "dilation": (1, 2)}),
    ((2, 15, 23), 51, (3,), "floats", {"groups": 3, "stride": 2, "padding": 4}),
    ((1, 56, 15, 14), 56, (1, 1), "plus codes", {}),
    ((2, 83, 7, 30), 83, (3, 3), "relu", {"padding": 1, "stride": 2, "groups": 83}),
    ((1, 144, 6, 7), 144, (3, 3), "plus codes", {"padding": 1, "groups": 36}),
    ((2, 72, 7, 5), 72, (3, 3), "relu", {"padding": 1, "stride": 2, "groups": 3}),
    ((1, 32, 4, 5), 48, (1, 1), "relu", {"groups": 8}),
    ((1, 72, 5, 7), 72, (1, 1), "plus codes, equalised", {}),
    ((1, 70, 4, 5), 70, (3, 3), "plus codes, equalised", {"padding": 1, "groups": 70}),
]


def fake_quantised(x, scale, zero_point):
    codes = pt2e.quantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)
    return pt2e.dequantize_per_tensor(codes, scale, zero_point, -128, 127, torch.int8)


class QuantisedConvolution(nn.Module):
    """`extreme` weights have whole outputs of 127 and of -128, which saturate a sum of two products in 16 bits."""

    def __init__(self, shape, outputs, window, epilogue, options, *, weights):
        super().__init__()
        self.geometry = self.shape, _, _, self.epilogue, self.options = shape, outputs, window, epilogue, options
        codes = torch.randint(-64, 65, (outputs, shape[1] // options.get("groups", 1), *window), dtype=torch.int8)
        codes[0], codes[-1] = (127, -128) if weights == "extreme" else (64, -64)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", 2.0 ** -torch.randint(6, 9, (outputs,)))
        self.register_buffer("bias", torch.randint(-8, 9, (outputs,)) / 4)

    def example(self):
        x = torch.randint(-300, 300, self.shape) / 32
        x[0, ..., :3] = 100
        return x

    def forward(self, x):
        rounded = fake_quantised(x, 1 / 16, -3)
        filters = pt2e.dequantize_per_channel(self.codes, self.scales, None, 0, -128, 127, torch.int8)
        y = (torch.conv2d if x.dim() == 4 else torch.conv1d)(rounded, filters, self.bias, **self.options)
        if self.epilogue == "floats":
            return y
        if self.epilogue == "relu":
            return fake_quantised(y.relu(), 1 / 8, -101)
        if self.epilogue == "plus codes, equalised":
            return fake_quantised((y + rounded).relu() * (128 * self.scales[:, None, None]), 1 / 4, 5)
        addend = (
            rounded if self.epilogue == "plus codes" else torch.full_like(y, 0.25).cumsum(-1) * x.amax().clamp(1, 1)
        )
        return fake_quantised(y + addend, 1 / 4, 5)
