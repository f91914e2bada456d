"""Transposed convolution, which is computed phase by phase."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opcarve
from native.harness import SideBySide, assert_each_matches_eager, assert_equal, built, in_sweeps

LAYERS = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


def random_case(draw):
    rank, groups = draw.choice([1, 1, 2, 2, 3]), draw.choice([1, 1, 2, 3])

    def by_axis(low, high):
        return [draw.randint(low, high) for _ in range(rank)]

    size, stride, dilation = by_axis(1, 5), by_axis(1, 4), [draw.choice([1, 1, 1, 2]) for _ in range(rank)]
    extra = [draw.randrange(step) for step in stride]
    padding = [draw.randint(0, min(taps, step)) for taps, step in zip(size, stride, strict=True)]
    inputs, outputs = (groups * draw.choice([1, 2, 17]) for _ in range(2))
    layer = LAYERS[rank](inputs, outputs, size, stride, padding, extra, groups, draw.random() < 0.7, dilation)
    return layer, torch.randn(draw.randint(1, 2), inputs, *by_axis(4, 6))


def test_random_layers_and_filters_that_arrive_at_run_time():
    def with_given_filters(x, filters):
        return F.conv_transpose2d(x, filters, stride=2, groups=2)

    torch.manual_seed(0)
    draw = random.Random(0)
    layers = [random_case(draw) for _ in range(14)]
    assert_each_matches_eager([*layers, (with_given_filters, torch.randn(1, 4, 3, 5), torch.randn(4, 3, 3, 4))])


def test_a_nan_reaches_only_its_own_window_at_every_length():
    torch.manual_seed(0)
    layer = nn.ConvTranspose1d(3, 5, 7, 3, 2)
    network = built(layer, torch.randn(1, 3, 9), dynamic=["input:2=1..20"])
    for length in range(1, 21):
        x = torch.randn(1, 3, length)
        x[0, 1, length // 2] = math.nan
        assert_equal(network(x), layer(x))


@pytest.mark.parametrize("size", [3, in_sweeps(4)])
def test_no_zero_is_multiplied(size):
    layer, x = nn.ConvTranspose2d(16, 16, size, 2), torch.randn(1, 16, 32, 32)
    useful = 2 * 32 * 32 * layer.weight.numel()
    assert useful <= opcarve.metrics(layer.eval(), (x,)).compilers["native"].flops < 1.25 * useful


def test_quantised_filters_are_verified_on_their_rounded_numbers(tmp_path):
    torch.manual_seed(0)
    layers, inputs = [nn.ConvTranspose2d(4, 4, size, 2) for size in (3, 4)], [[torch.randn(1, 4, 5, 5)]] * 2
    result = opcarve.build(SideBySide(layers), (inputs,), out=tmp_path, precision="bfloat16")
    assert result.verification.kernel_error < 1e-5 < result.verification.max_error
