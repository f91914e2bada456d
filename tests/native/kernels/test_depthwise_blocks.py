"""Depthwise convolutions that are joined with the products around them, against eager and the separate drivers."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, randn

import opcarve
from cases.edge_cases import Fn
from native.csrc.sanitized import assert_cases_are_clean, assert_clean, compile_sanitized
from native.harness import SideBySide, assert_each_matches_eager, assert_equal, built, in_sweeps, kinds, sabotage
from native.kernels.driver_cases import CPUS
from opcarve.native.passes import depthwise_blocks
from opcarve.native.passes.depthwise_blocks import CostRule
from opcarve.native.passes.pipeline import watching

ALWAYS = CostRule(cache_bytes=0, max_weight_bytes=math.inf, min_width=1, min_height=1, threads=1)
NEVER = CostRule(cache_bytes=math.inf)


@pytest.fixture(autouse=True)
def small_blocks_are_joined(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(depthwise_blocks, "RULE", ALWAYS)


def depthwise(channels, taps=3, stride=1, padding=None, members=1, **options):
    padding = taps // 2 if padding is None else padding
    return nn.Conv2d(channels, channels, taps, stride, padding, groups=channels // members, **options)


def block(inputs, channels, outputs, activation=nn.ReLU6, **window):
    expand, project = nn.Conv2d(inputs, channels, 1), nn.Conv2d(channels, outputs, 1)
    return nn.Sequential(expand, activation(), depthwise(channels, **window), activation(), project)


def residual(layers):
    return Fn(lambda layers, x: x + layers(x), layers)


def excited(layers):
    """Return a block with a squeeze-and-excite gate before its projection."""

    def forward(layers, x):
        filtered = layers[:-1](x)
        return layers[-1](filtered * filtered.mean((2, 3), keepdim=True).sigmoid())

    return Fn(forward, layers)


def common_cases():
    """Return blocks as mobile networks have them. Their rows end inside a strip, and their channels inside a vector."""
    stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU6(), nn.ZeroPad2d((0, 1, 0, 1)), depthwise(32, 3, 2, 0))
    return [
        (residual(block(8, 40, 8)), randn(2, 8, 37, 7)),
        (nn.Sequential(stem, nn.Conv2d(32, 17, 1)), randn(3, 3, 28, 52)),
        (excited(block(5, 33, 9, nn.SiLU, taps=5, stride=2)), randn(2, 5, 23, 15)),
        (nn.Sequential(depthwise(520), nn.Hardswish(), nn.Conv2d(520, 70, 1)), randn(1, 520, 3, 27)),
    ]


def rare_cases():
    def token_mixer(layers, x):
        expand, mix, project = layers
        return project(mix(expand(x).movedim(-1, 1)).movedim(1, -1).relu())

    gate = Fn(lambda layers, x, gate: layers[2:](layers[0](x) * gate), block(4, 18, 5))
    return [
        (block(3, 7, 2, taps=5), randn(5, 3, 1, 1)),
        (block(4, 72, 24, taps=5, padding=0), randn(3, 4, 21, 7)),
        (block(4, 16, 16, padding=(4, 3)), randn(4, 4, 13, 9)),
        (block(4, 24, 3, dilation=(3, 2), padding=2), randn(2, 4, 31, 10)),
        (block(4, 20, 6, taps=(2, 4), stride=(3, 1), padding=(1, 0)), randn(3, 4, 26, 19)),
        (block(6, 48, 12, taps=7), randn(1, 6, 20, 181)),
        (block(6, 24, 12, members=4, stride=2), randn(2, 6, 29, 30)),
        (block(600, 20, 130), randn(1, 600, 5, 7)),
        (nn.Sequential(nn.Conv2d(4, 16, 1, 2), depthwise(16)), randn(2, 4, 41, 21)),
        (nn.Sequential(nn.Conv1d(4, 9, 1), nn.Conv1d(9, 9, 4, groups=9), nn.Conv1d(9, 3, 1)), randn(6, 4, 30)),
        (Fn(token_mixer, nn.ModuleList([nn.Linear(6, 20), depthwise(20), nn.Linear(20, 6)])), randn(2, 9, 11, 6)),
        (gate, randn(2, 4, 9, 8), randn(2, 18, 9, 8)),
    ]


def side_by_side(cases):
    return SideBySide([case[0] for case in cases]), [list(case[1:]) for case in cases]


def assert_same_bits(actual, expected):
    for actual_output, expected_output in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_output, expected_output)


def test_blocks_match_eager_on_any_number_of_threads(tmp_path):
    model, inputs = side_by_side(common_cases())
    opcarve.build(model, (inputs,), out=tmp_path)
    network = opcarve.load(tmp_path, threads=1)
    assert kinds(network).count("depthwise_block") == len(inputs)
    assert kinds(network).count("convolution") == 1  # It is the projection behind the gate.
    inputs[0][0][1, 2, 18, 6] = math.nan
    serial = network(inputs)
    with torch.no_grad():
        assert_equal(serial, model(inputs))
    for threads in 2, 3, 7:
        assert_same_bits(opcarve.load(tmp_path, threads=threads)(inputs), serial)


@pytest.mark.sweep
def test_blocks_give_the_bits_of_the_separate_drivers(tmp_path, monkeypatch):
    model, inputs = side_by_side(common_cases() + rare_cases())
    opcarve.build(model, (inputs,), out=tmp_path / "joined", cpu=",".join(CPUS))
    monkeypatch.setattr(depthwise_blocks, "RULE", NEVER)
    opcarve.build(model, (inputs,), out=tmp_path / "separate", cpu=",".join(CPUS))
    for cpu in CPUS:
        joined, separate = (opcarve.load(tmp_path / name, threads=3, cpu=cpu) for name in ("joined", "separate"))
        assert kinds(joined).count("depthwise_block") == kinds(separate).count("depthwise") == len(inputs)
        assert_same_bits(joined(inputs), separate(inputs))


@pytest.mark.sweep
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_blocks_are_clean_under_the_sanitizers(tmp_path, sanitizers):
    assert_cases_are_clean(common_cases() + (rare_cases() if "address" in sanitizers else []), tmp_path, sanitizers)


@pytest.mark.parametrize("sanitized", [False, in_sweeps(True)])
def test_a_block_serves_every_dynamic_size(tmp_path, sanitized):
    model = block(4, 24, 6, stride=2).eval()
    ranges = ["input:0=1..4", "input:2=3..70", "input:3=3..70"]
    opcarve.build(model, (randn(2, 4, 9, 11),), out=tmp_path, dynamic=ranges)
    network = opcarve.load(tmp_path, threads=2)
    assert "depthwise_block" in kinds(network) and "convolution" not in kinds(network)
    if sanitized:
        compile_sanitized(tmp_path, "address,undefined")
    for batch, height, width in (1, 3, 3), (4, 70, 70), (3, 4, 69), (2, 67, 7):
        x = randn(batch, 4, height, width)
        with torch.no_grad():
            assert_equal(network(x), model(x))
            if sanitized:
                assert_clean(tmp_path, [x], model(x))


class Found(Exception):
    """Found stops a build once its blocks are known."""


def stages_of_blocks(model, *inputs, out):
    """Return the stages that each block of a model's program has, without compiling it."""

    def stop(name, program):
        if name == "depthwise blocks":
            jobs = [kernel.job for kernel in program.kernels if kernel.kind == "depthwise_block"]
            raise Found([" ".join(dict.fromkeys(field.split(".")[0] for field in job)) for job in jobs])

    with watching(stop), pytest.raises(Found) as found:
        opcarve.build(model.eval(), inputs, out=out)
    return found.value.args[0]


def test_only_blocks_that_pay_are_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(depthwise_blocks, "RULE", CostRule())
    large = block(16, 96, 24, stride=2), randn(1, 16, 112, 112)
    fits_in_cache = block(16, 96, 24), randn(1, 16, 14, 14)
    narrow = block(16, 96, 24), randn(1, 16, 400, 7)
    costly_halo = block(128, 512, 16, taps=7), randn(1, 128, 20, 20)
    heavy_projection = block(8, 512, 512), randn(1, 8, 32, 32)
    cases = large, fits_in_cache, narrow, costly_halo, heavy_projection
    stages = [stages_of_blocks(*case, out=tmp_path) for case in cases]
    assert stages == [["expand depthwise project"], [], [], ["depthwise project"], ["expand depthwise"]]


def entangled_cases():
    """Return blocks in which a tensor on one side of the depthwise convolution must exist, or is read out of order."""

    def reads_expanded_again(layers, x):
        expanded = layers[0](x)
        return layers[4](layers[2](expanded) + expanded)

    def returns_filtered(layers, x):
        filtered = layers[:4](x)
        return layers[4](filtered), filtered

    functions = [
        reads_expanded_again,
        returns_filtered,
        lambda layers, x: layers[2:](layers[:2](x).flip(0)),
        lambda layers, x: layers[4](layers[:4](x).mT),
        lambda layers, x: layers[4](layers[:4](x)[:, :, ::2]),
    ]
    return [(Fn(function, block(4, 16, 4)), randn(2, 4, 6, 6)) for function in functions]


def test_a_tensor_that_is_needed_whole_ends_a_block(tmp_path):
    before, after = ["expand depthwise"], ["depthwise project"]
    stages = [stages_of_blocks(*case, out=tmp_path) for case in entangled_cases()]
    assert stages == [after, before, after, before, before]


@pytest.mark.sweep
def test_partial_blocks_match_eager():
    assert_each_matches_eager(entangled_cases())


@pytest.mark.sweep
def test_a_block_reads_state_before_it_is_overwritten():
    class Delayed(nn.Module):
        def __init__(self):
            super().__init__()
            # Without an epilogue, the product stays before the write, which is then made in place.
            self.expand = nn.Linear(4, 16, bias=False)
            self.mix, self.project = depthwise(16), nn.Conv2d(16, 4, 1)
            self.register_buffer("frame", randn(1, 8, 8, 4))

        def forward(self, x):
            expanded = self.expand(self.frame)
            self.frame[:, 2:6] = x
            return self.project(self.mix(expanded.movedim(-1, 1)))

    model = Delayed()
    network = built(model, randn(1, 4, 8, 4))
    assert "depthwise_block" in kinds(network) and "matmul" in kinds(network)
    for x in randn(3, 1, 4, 8, 4):
        with torch.no_grad():
            assert_equal(network(x), model(x))


@pytest.mark.sweep
def test_a_wrong_block_is_named_with_all_its_calls(tmp_path, monkeypatch):
    def forward(layers, x):
        expanded = layers[0](x)
        filtered = layers[2](expanded)
        return layers[4](filtered)

    sabotage(monkeypatch, "depthwise_block.h", "y % window_rows", "(y + 1) % window_rows")
    with pytest.raises(opcarve.VerificationError, match="first kernel to diverge is depthwise_block_") as caught:
        opcarve.build(Fn(forward, block(4, 16, 4)), (randn(1, 4, 8, 8),), out=tmp_path)
    sites = caught.value.verification.divergence.sites
    lines = [Path(site.file).read_text().splitlines()[site.line - 1].split()[0] for site in sites]
    assert lines == ["expanded", "filtered", "return"]


@pytest.mark.sweep
def test_metrics_count_the_same_work_and_less_traffic(monkeypatch):
    model, x = block(8, 48, 16).eval(), randn(1, 8, 10, 12)
    joined = opcarve.metrics(model, (x,)).compilers["native"]
    monkeypatch.setattr(depthwise_blocks, "RULE", NEVER)
    separate = opcarve.metrics(model, (x,)).compilers["native"]
    assert joined.counters["flops"] == separate.counters["flops"]
    expanded_bytes = 48 * 10 * 12 * 4
    # Each of two tensors is no longer written or read.
    assert separate.counters["num_bytes_accessed"] - joined.counters["num_bytes_accessed"] == 4 * expanded_bytes
    (kernel,) = (kernel for kernel in joined.kernels if kernel.kind == "depthwise_block")
    assert kernel.weight_bytes == {name: size for call in separate.kernels for name, size in call.weight_bytes.items()}
    assert len(kernel.weight_bytes) == 3
