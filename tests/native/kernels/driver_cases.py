"""The tuned templates, at sizes around every tile, panel and vector edge, on each CPU level that this machine runs."""

import itertools
import math
import random
from operator import methodcaller

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cases.edge_cases import Fn
from native.harness import assert_each_matches_eager, assert_equal, built, kinds
from opcarve.native.toolchain.compilers import runnable_cpus

CPUS = runnable_cpus()[1:] or ("native",)
R = torch.randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def products():
    choose = random.Random(0).choice
    rows = (1, 2, 3, 4, 5, 6, 7, 13, 49, 97, 200)
    columns = (2, 15, 16, 17, 33, 48, 63, 64, 65, 130, 200)
    cases = [
        (nn.Linear(k := choose((1, 7, 64, 257, 600)), n), R(m, k))
        for m, n in zip(rows * 2, columns + columns[::-1], strict=True)
    ]
    return [
        *cases,
        (torch.matmul, R(2, 1, 7, 20), R(3, 20, 18)),
        (lambda a, b: a.mT @ b.mT, R(9, 5), R(33, 9)),
        (lambda a, b: (a @ b).T.relu() + 1, R(19, 8), R(8, 21)),
        (torch.matmul, R(300), R(300, 70)),
        (torch.matmul, R(70, 300), R(300)),
    ]


def convolutions():
    return [
        (nn.Conv2d(3, 32, 7, 2, 3), R(1, 3, 23, 20)),
        (nn.Conv2d(17, 65, 1, 2), R(2, 17, 7, 9)),
        (nn.Conv2d(40, 16, 3, padding=1), R(2, 40, 9, 5)),
        (nn.Conv2d(32, 70, 3, padding=1), R(1, 32, 14, 14)),
        (nn.Conv2d(64, 48, 3), R(2, 64, 23, 30)),
        (nn.Conv2d(6, 10, (2, 3), (1, 2), (2, 0), (3, 2), groups=2), R(1, 6, 8, 11)),
        (nn.Conv1d(5, 18, 4, 3, 2), R(3, 5, 30)),
        (nn.Conv3d(3, 5, 3, (1, 2, 1), 1), R(1, 3, 4, 6, 5)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), R(1, 4, 5, 6)),
        (nn.ConvTranspose1d(4, 3, 2, 3, 4, dilation=2), R(2, 4, 9)),
        *((nn.Conv2d(c, c, k, s, k // 2, groups=c), R(2, c, 9, w)) for c, k, s, w in DEPTHWISE),
        *((nn.Conv2d(c, c, k, s, k // 2, groups=c // each), R(2, c, 5, 9)) for c, each, k, s in NARROW_GROUPS),
        (nn.Conv1d(12, 12, 3, dilation=2, groups=3), R(1, 12, 11)),
        (nn.Conv2d(5, 10, 3, dilation=2, groups=5), R(1, 5, 9, 9)),
        (nn.Conv1d(20, 20, 4, padding=3, groups=20), R(1, 20, 11)),
        (nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 8, 3, 2, groups=8), nn.ReLU6()), R(1, 8, 8, 8)),
        (nn.Sequential(nn.ZeroPad2d((-1, 1, 0, 1)), nn.Conv2d(8, 8, 3, 1, 1, groups=8)), R(1, 8, 8, 8)),
        (F.conv2d, R(1, 4, 6, 6), R(7, 4, 3, 3)),
    ]


DEPTHWISE = [(16, 3, 1, 4), (33, 3, 2, 9), (7, 5, 1, 3), (24, 7, 1, 13), (1100, 3, 1, 6), (48, 3, 1, 100), (9, 5, 2, 8)]
NARROW_GROUPS = [(22, 2, 3, 1), (44, 4, 3, 1), (24, 8, 3, 2), (8, 4, 1, 1)]


def attentions():
    def attend(**options):
        return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)

    def operands(rows, keys, depth, columns=None):
        return R(2, 2, rows, depth), R(2, 2, keys, depth), R(2, 2, keys, columns or depth)

    return [
        *((attend(), *operands(*sizes)) for sizes in [(1, 1, 1), (1, 70, 64), (25, 17, 20, 7), (100, 300, 32, 80)]),
        *((attend(is_causal=True), *operands(*sizes)) for sizes in [(50, 50, 16), (30, 7, 8), (5, 40, 8)]),
        (attend(), *operands(7, 33, 8), torch.rand(2, 1, 7, 33) > 0.8),
        (attend(), *operands(1, 300, 21, 35), torch.rand(2, 1, 1, 300) > torch.tensor([0.5, 1]).view(2, 1, 1, 1)),
        (attend(scale=-0.3), *operands(7, 33, 8), R(7, 1)),
        (attend(enable_gqa=True), R(1, 6, 9, 16), R(1, 2, 11, 16), R(1, 2, 11, 16)),
        (attend(), R(5, 8), R(6, 8), R(6, 8)),
    ]


def rows():
    widths = (1, 3, 15, 16, 17, 33, 1025, 5000)
    return [
        *((lambda x: (x.softmax(-1), x.log_softmax(-1), x.softmax(0)), R(3, n) * 5) for n in widths),
        *((nn.LayerNorm(n), R(5, n) + 3) for n in widths),
        (nn.LayerNorm((3, 7)), R(400, 3, 7)),
        (lambda x: x.softmax(-1), torch.tensor([[-math.inf] * 2, [math.inf, 0], [math.nan, 0], [-math.inf, 0]])),
    ]


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("family", [products, convolutions, attentions, rows])
def test_templates_match_eager(family, cpu):
    assert_each_matches_eager(family(), cpu=cpu)


def test_results_do_not_depend_on_the_number_of_threads():
    cases = products() + attentions()
    network = assert_each_matches_eager(cases[8:12] + cases[-8:-6], threads=1)
    other = assert_each_matches_eager(cases[8:12] + cases[-8:-6], threads=5)
    inputs = [list(case[1:]) for case in cases[8:12] + cases[-8:-6]]
    assert all(map(np.array_equal, network(inputs), other(inputs)))


def test_tails_fuse_into_templates():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU())
            self.b = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.SiLU(), nn.Conv2d(16, 16, 1))

        def forward(self, x):
            y = self.a(x)
            return (self.b(y) + y).relu()

    # One copy turns the input channels-last; the rest, with the way back, are tails.
    assert kinds(built(Block(), R(1, 16, 8, 8))) == ["pointwise", "convolution", "depthwise", "convolution"]


def test_identical_layers_share_their_code():
    def functions(layers):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(layers)))
        return len(built(model, R(1, 10, 32)).manifest["kernels"])

    assert functions(6) == functions(2)


ULPS = {"exp": 2, "erf": 6, "tanh": 6}
"""The bounds that docs/verification.md states."""
BOUNDED = [(methodcaller(name), bound) for name, bound in ULPS.items()] + [(lambda x: 1 + x.exp(), ULPS["exp"])]


@pytest.mark.parametrize("cpu", CPUS)
def test_vector_math_stays_within_its_bound(cpu):
    bits = np.arange(0, 2**32, 2039, dtype=np.uint64).astype(np.uint32)
    x = torch.from_numpy(np.concatenate([bits.view(np.float32), np.float32([0, -0.0, np.inf, -np.inf, 88.7, -103.9])]))
    results = built(lambda x: [function(x) for function, _ in BOUNDED], torch.zeros_like(x), cpu=cpu)(x)
    for (function, bound), result in zip(BOUNDED, results, strict=True):
        exact = function(x.double())
        rounded = exact.float().numpy()
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(result[~finite], rounded[~finite])
        error = np.abs(result[finite] - exact.numpy()[finite]) / np.spacing(np.abs(rounded[finite]))
        assert error.max() <= bound, function


@pytest.mark.parametrize("cpu", CPUS)
def test_gelu_stays_within_its_bound(cpu):
    x = torch.cat([torch.linspace(-9, 9, 400_000), torch.tensor([1e-30, -1e-30, 1e30, -1e30, 3e38, -3e38])])
    network = built(F.gelu, x, cpu=cpu)
    assert ((torch.from_numpy(network(x)) - F.gelu(x.double())) / x).abs().max() <= 3e-7
    assert np.isnan(network(x * math.nan)).all() and (network(x.abs() * math.inf) == math.inf).all()


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_nan_stays_in_its_narrow_group(precision):
    layer, x = nn.Conv2d(32, 32, 3, padding=1, groups=8), R(1, 32, 6, 6)
    network = built(layer, x, precision=precision)
    x[0, 5, 2, 2] = math.nan
    assert "depthwise" in kinds(network)
    assert_equal(network(x), layer(x))


def test_every_16_bit_float_converts_as_in_eager():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    between = torch.cat([every.float() * scale for scale in (1, 1 + 2**-11, 1 + 2**-8, 0.7)])

    def convert(half, single):
        return half.float(), single.half(), single.bfloat16().float()

    for got, want in itertools.zip_longest(built(convert, every, between)(every, between), convert(every, between)):
        np.testing.assert_array_equal(got, want.numpy())


@pytest.mark.parametrize("size", [8, 10, 18, 26])
def test_winograd_keeps_a_nan_or_an_infinity_where_eager_does(size):
    layer, x = nn.Conv2d(32, 40, 3, padding=1), R(1, 32, size, size)
    network = built(layer, x)
    assert "winograd" in kinds(network)
    x[0, 3, 1, 2], x[0, 5, 6, 7] = math.nan, math.inf
    assert_equal(network(x), layer(x))


def test_winograd_gives_way_where_it_does_not_verify():
    """Whole numbers sum exactly, unless the filters are divided by 24 on the way."""
    layer, x = nn.Conv2d(32, 32, 3, bias=False), torch.randint(9, (1, 32, 18, 18))
    layer.weight.data = torch.randint(-5, 6, layer.weight.shape).float()
    network = built(Fn(lambda layer, x: layer(x.float()), layer), x, rtol=0, atol=0)
    assert "convolution" in kinds(network) and "winograd" not in kinds(network)
