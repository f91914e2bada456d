"""The tuned float drivers against eager, at each ISA level that this machine runs."""

import math

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.utils import _pytree as pytree

import opcarve
from cases.edge_cases import Fn
from native.harness import SideBySide, assert_equal, built, kinds
from native.kernels.driver_cases import CPUS, attentions, convolutions, products, rows


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def all_cases(tmp_path_factory):
    """Build every case into one library for all the ISA levels, and return its folder, inputs and eager's outputs."""
    torch.manual_seed(0)
    cases = products() + convolutions() + attentions() + rows()
    model = SideBySide([case[0] for case in cases])
    inputs = [list(case[1:]) for case in cases]
    folder = tmp_path_factory.mktemp("drivers")
    opcarve.build(model, (inputs,), out=folder, cpu=",".join(CPUS))
    with torch.no_grad():
        return folder, inputs, model(inputs)


@pytest.mark.parametrize("cpu", CPUS)
def test_drivers_match_eager(all_cases, cpu):
    folder, inputs, expected = all_cases
    assert_equal(opcarve.load(folder, threads=2, cpu=cpu)(inputs), expected)


def test_results_do_not_depend_on_the_number_of_threads(all_cases):
    folder, inputs, _ = all_cases
    serial, parallel = (pytree.tree_leaves(opcarve.load(folder, threads=threads)(inputs)) for threads in (1, 5))
    for serial_output, parallel_output in zip(serial, parallel, strict=True):
        np.testing.assert_array_equal(serial_output, parallel_output)


def test_epilogues_fuse_into_drivers():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU())
            self.branch = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.SiLU(), nn.Conv2d(16, 16, 1))

        def forward(self, x):
            y = self.stem(x)
            return (self.branch(y) + y).relu()

    # One copy turns the input channels-last. Everything else is an epilogue, the way back included.
    assert kinds(built(Block(), randn(1, 16, 8, 8))) == ["pointwise", "convolution", "depthwise", "convolution"]


def test_identical_layers_share_their_code():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)) for _ in range(6)))
    kernel_counts = [len(built(model[:layers], randn(1, 10, 32)).manifest["kernels"]) for layers in (2, 6)]
    assert kernel_counts[0] == kernel_counts[1]


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_nan_stays_in_its_small_group(precision):
    layer = nn.Conv2d(32, 32, 3, padding=1, groups=8)
    x = randn(1, 32, 6, 6)
    network = built(layer, x, precision=precision)
    x[0, 5, 2, 2] = math.nan
    assert "depthwise" in kinds(network)
    assert_equal(network(x), layer(x))


def test_winograd_keeps_a_nan_or_an_infinity_where_eager_does():
    sizes = 8, 10, 18, 26
    model = SideBySide([nn.Conv2d(32, 40, 3, padding=1) for _ in sizes])
    inputs = [[randn(1, 32, size, size)] for size in sizes]
    network = built(model, inputs)
    assert kinds(network).count("winograd") == len(sizes)
    for (x,) in inputs:
        x[0, 3, 1, 2] = math.nan
        x[0, 5, 6, 7] = math.inf
    assert_equal(network(inputs), model(inputs))


def test_winograd_gives_way_where_it_does_not_verify():
    """Whole numbers sum exactly, unless the filters are divided by 24 on the way."""
    layer = nn.Conv2d(32, 32, 3, bias=False)
    layer.weight.data = torch.randint(-5, 6, layer.weight.shape).float()
    x = torch.randint(9, (1, 32, 18, 18))
    network = built(Fn(lambda layer, x: layer(x.float()), layer), x, rtol=0, atol=0)
    assert "convolution" in kinds(network) and "winograd" not in kinds(network)
