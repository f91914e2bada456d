"""The accuracy of the vector maths and of the 16-bit conversions, at each ISA level that this machine runs."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import opcarve
from cases.edge_cases import Fn
from native.harness import built
from native.kernels.driver_cases import CPUS

ULP_BOUNDS = {torch.exp: 2, torch.erf: 6, torch.tanh: 6, (lambda x: 1 + x.exp()): 2}
"""These are the bounds that docs/verification.md states."""


def floats_of_every_size():
    bits = np.arange(0, 2**32, 2039, dtype=np.uint64).astype(np.uint32)
    edges = np.float32([0, -0.0, np.inf, -np.inf, 88.7, -103.9])
    return torch.from_numpy(np.concatenate([bits.view(np.float32), edges]))


def gelu_inputs():
    return torch.cat([torch.linspace(-9, 9, 400_000), torch.tensor([1e-30, -1e-30, 1e30, -1e30, 3e38, -3e38])])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Build a model that returns the bounded functions of its first input, and the GELU of its second."""
    folder = tmp_path_factory.mktemp("vector_math")
    model = Fn(lambda x, y: ([function(x) for function in ULP_BOUNDS], F.gelu(y)))
    opcarve.build(model, (torch.zeros_like(floats_of_every_size()), gelu_inputs()), out=folder, cpu=",".join(CPUS))
    return folder


@pytest.mark.parametrize("cpu", CPUS)
def test_vector_math_stays_within_its_bound(folder, cpu):
    x = floats_of_every_size()
    results, _ = opcarve.load(folder, cpu=cpu)(x, gelu_inputs())
    for (function, bound), result in zip(ULP_BOUNDS.items(), results, strict=True):
        exact = function(x.double())
        rounded = exact.float().numpy()
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(result[~finite], rounded[~finite])
        ulps = np.abs(result[finite] - exact.numpy()[finite]) / np.spacing(np.abs(rounded[finite]))
        assert ulps.max() <= bound, function


@pytest.mark.parametrize("cpu", CPUS)
def test_gelu_stays_within_its_bound(folder, cpu):
    network = opcarve.load(folder, cpu=cpu)
    unused = torch.zeros_like(floats_of_every_size())

    def gelu(x):
        return torch.from_numpy(network(unused, x)[1])

    x = gelu_inputs()
    assert ((gelu(x) - F.gelu(x.double())) / x).abs().max() <= 3e-7
    assert gelu(x * math.nan).isnan().all()
    assert (gelu(x.abs() * math.inf) == math.inf).all()


def test_every_16_bit_float_converts_as_in_eager():
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    singles = torch.cat([halves.float() * scale for scale in (1, 1 + 2**-11, 1 + 2**-8, 0.7)])

    def convert(half, single):
        return half.float(), single.half(), single.bfloat16().float()

    network = built(convert, halves, singles)
    for actual, expected in zip(network(halves, singles), convert(halves, singles), strict=True):
        np.testing.assert_array_equal(actual, expected.numpy())
