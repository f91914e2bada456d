"""CASES maps a name to a factory of (module, args), whose verdicts on the real tools are known.

Each model is centred on one operator. Factories are seeded; shapes are static.
Observed verdicts are in target_truth.json.
"""

import torch
import torch.nn.functional as F
from torch import nn

R = torch.randn
CASES = {}


class Fn(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def case(name, model, args):
    """Register `model`, a function of tensors or a Layer, with the function `args` that makes its examples."""

    def factory():
        torch.manual_seed(0)
        module = model.make() if isinstance(model, Layer) else Fn(model)
        return module.eval(), tuple(args())

    CASES[name] = factory


class Layer:
    def __init__(self, make):
        self.make = make


def spd():
    a = R(4, 4)
    return a @ a.T + 4 * torch.eye(4)


def ints(*shape, dtype=torch.int64):
    return torch.randint(-5, 6, shape, dtype=dtype)


def unpool(x):
    y, i = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(y, i, 2)


# Controls, and dtype twins of the same operator name.
case("linear", Layer(lambda: nn.Linear(4, 3)), lambda: [R(2, 4)])
case("conv2d_f32", Layer(lambda: nn.Conv2d(2, 3, 3)), lambda: [R(1, 2, 6, 6)])
case("conv2d_f64", Layer(lambda: nn.Conv2d(2, 3, 3).double()), lambda: [R(1, 2, 6, 6).double()])
case("erf_f32", torch.erf, lambda: [R(3, 4)])
case("add_f32", torch.add, lambda: [R(3, 4), R(3, 4)])
case("add_bf16", torch.add, lambda: [R(3, 4).bfloat16(), R(3, 4).bfloat16()])
case("relu_f32", torch.relu, lambda: [R(3, 4)])
case("relu_i64", torch.relu, lambda: [ints(3, 4)])
# Linear algebra.
case("linalg_inv", torch.linalg.inv, lambda: [spd()])
case("linalg_svd", lambda x: torch.linalg.svd(x)[1], lambda: [R(4, 4)])
case("linalg_eigh", lambda x: torch.linalg.eigh(x)[0], lambda: [spd()])
# Spectral and complex.
case("fft_rfft", lambda x: torch.view_as_real(torch.fft.rfft(x)), lambda: [R(2, 16)])
case(
    "stft_complex",
    lambda x, w: torch.stft(x, 16, 4, window=w, return_complex=True).abs(),
    lambda: [R(1, 64), torch.hann_window(16)],
)
case(
    "stft_real",
    lambda x, w: torch.stft(x, 16, 4, window=w, return_complex=False),
    lambda: [R(1, 64), torch.hann_window(16)],
)
# Sampling, pooling, resizing: rank and argument twins.
case(
    "grid_sample_4d",
    lambda x, g: F.grid_sample(x, g, align_corners=False),
    lambda: [R(1, 2, 4, 4), torch.rand(1, 3, 3, 2) * 2 - 1],
)
case(
    "grid_sample_5d",
    lambda x, g: F.grid_sample(x, g, align_corners=False),
    lambda: [R(1, 2, 4, 4, 4), torch.rand(1, 3, 3, 3, 3) * 2 - 1],
)
case("adaptive_avg_pool_divisible", lambda x: F.adaptive_avg_pool2d(x, 3), lambda: [R(1, 2, 6, 6)])
case("adaptive_avg_pool_nondivisible", lambda x: F.adaptive_avg_pool2d(x, 3), lambda: [R(1, 2, 7, 7)])
case("avg_pool_plain", lambda x: F.avg_pool2d(x, 2), lambda: [R(1, 2, 6, 6)])
case("avg_pool_divisor_override", lambda x: F.avg_pool2d(x, 2, divisor_override=3), lambda: [R(1, 2, 6, 6)])
case("interpolate_bilinear", lambda x: F.interpolate(x, size=(5, 5), mode="bilinear"), lambda: [R(1, 2, 8, 8)])
case(
    "interpolate_bicubic_antialias",
    lambda x: F.interpolate(x, size=(5, 5), mode="bicubic", antialias=True),
    lambda: [R(1, 2, 8, 8)],
)
case("max_unpool2d", unpool, lambda: [R(1, 2, 4, 4)])
# Search, order statistics, data-dependent shapes.
case("nonzero", torch.nonzero, lambda: [ints(3, 4)])
case("bucketize", torch.bucketize, lambda: [R(5), R(8).sort()[0]])
case("cummax", lambda x: torch.cummax(x, 1)[0], lambda: [R(3, 5)])
case("kthvalue", lambda x: torch.kthvalue(x, 2, 1)[0], lambda: [R(3, 5)])
case("topk", lambda x: torch.topk(x, 2, 1)[0], lambda: [R(3, 5)])
case("sort", lambda x: torch.sort(x, 1)[0], lambda: [R(3, 5)])
case("histc", lambda x: torch.histc(x, 4, -2, 2), lambda: [R(20)])
# Scatter: argument twins. Indices repeat on purpose.
case(
    "index_put_accumulate",
    lambda x, i, v: x.index_put((i,), v, accumulate=True),
    lambda: [R(3), torch.tensor([0, 1, 0, 2, 1]), R(5)],
)
# Layers.
case("lstm", Layer(lambda: nn.LSTM(4, 3, batch_first=True)), lambda: [R(1, 3, 4)])
case(
    "sdpa_causal",
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    lambda: [R(1, 2, 4, 8) for _ in range(3)],
)
case("rms_norm", Layer(lambda: nn.RMSNorm(4)), lambda: [R(2, 4)])
# Special functions and bit operations.
case("digamma", torch.digamma, lambda: [torch.rand(3, 4) + 0.5])
case("erfinv", torch.erfinv, lambda: [torch.rand(3, 4) - 0.5])
case("bitwise_and_bool", torch.bitwise_and, lambda: [ints(3, 4) > 0, ints(3, 4) > 0])
