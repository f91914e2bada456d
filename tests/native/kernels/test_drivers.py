"""The tuned templates, at sizes around every tile, panel and vector edge, on each CPU level that this machine runs."""

import itertools
import math
from operator import methodcaller

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cases.edge_cases import Fn
from native.harness import assert_each_matches_eager, assert_equal, built, kinds
from native.kernels.driver_cases import CPUS, R, attentions, convolutions, products, rows


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
