"""Weights in 16, 8 and 4 bits: the formats, the kernels that read them, and how formats are chosen."""

import json
import math
import sys

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

import opcarve
from cases.edge_cases import Fn
from native.harness import SideBySide, assert_equal, in_sweeps, kinds, sabotage
from native.kernels.driver_cases import CPUS
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.formats import BLOCKS, PRECISIONS, Precision
from opcarve.native.precision.equalisation import equalise
from opcarve.native.toolchain.cpus import has_fast_bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def formats(result):
    return {weight.name: weight.format for weight in result.weights}


@pytest.mark.parametrize(
    ("dtype", "cpu"),
    [(torch.float16, CPUS[-1]), *(in_sweeps(torch.float16, cpu) for cpu in CPUS[:-1]), (torch.bfloat16, CPUS[0])],
    ids=str,
)
def test_16_bit_weights_give_the_answers_of_the_rounded_model(tmp_path, dtype, cpu):
    cases = [
        *(
            (nn.Linear(depth, columns), randn(rows, depth))
            for rows, depth, columns in [(1, 600, 70), (2, 7, 17), (200, 33, 130)]
        ),
        (nn.Conv2d(3, 20, 3, padding=1), randn(1, 3, 9, 9)),
        (nn.Conv2d(144, 40, 3, padding=1), randn(1, 144, 14, 14)),
        (nn.Conv2d(24, 24, 3, groups=24), randn(1, 24, 6, 6)),
        (nn.ConvTranspose1d(4, 6, 3, 2, groups=2), randn(1, 4, 5)),
        (nn.Embedding(300, 20), torch.tensor([0, 299])),
    ]
    cases[4][1][0, 3, 5, 5] = 1e6  # Winograd then sums a patch plainly, from the stored filters.
    model, inputs = SideBySide([layer for layer, _ in cases]), [[x] for _, x in cases]
    result = opcarve.build(model, (inputs,), out=tmp_path, precision=str(dtype).removeprefix("torch."), cpu=cpu)
    network = opcarve.load(tmp_path)
    assert "winograd" in kinds(network)
    assert sum(weight.bytes for weight in result.weights) < 0.6 * sum(tensor.nbytes for tensor in model.parameters())
    with torch.no_grad():
        for layer, _ in cases:
            layer.weight.copy_(layer.weight.to(dtype))
        assert_equal(network(inputs), model(inputs))


def test_a_16_bit_model_stays_16_bit_and_large_constants_are_rounded(tmp_path):
    layer = nn.Linear(128, 128, bias=False).bfloat16()
    unchanged = opcarve.build(layer, (randn(3, 128).bfloat16(),), out=tmp_path / "own")
    assert unchanged.weight_bytes == 64 + 2 * 128 * 128
    table = randn(1, 64, 128)
    rounded = opcarve.build(Fn(lambda x: x + table), (randn(1, 64, 128),), out=tmp_path / "table", precision="float16")
    assert rounded.weight_bytes == 64 + 2 * table.numel()


def test_a_weight_that_a_format_cannot_hold_stays_float32_and_is_named(tmp_path, cli):
    model = nn.ModuleDict({name: nn.Linear(64, 64, bias=False) for name in ("plain", "huge", "tiny", "broken")})
    with torch.no_grad():
        model.huge.weight[3, 4], model.broken.weight[1, 2] = 1e6, math.inf
        model.tiny.weight.mul_(1e-7)
    program = torch.export.export(Fn(lambda layers, x: [layer(x) for layer in layers.values()], model), (randn(2, 64),))
    torch.export.save(program, tmp_path / "model.pt2")
    done = cli("build", tmp_path / "model.pt2", "-o", tmp_path / "half", "--precision", "float16")
    printed = " ".join(done.stdout.split())
    assert (
        "huge is in float32: it holds 1e+06" in printed
        and "tiny is in float32" in printed
        and "plain is in" not in printed
    )
    result = opcarve.build(program, out=tmp_path / "four", precision="int4")
    (noted,) = [weight for weight in result.weights if weight.note]
    assert noted.name.endswith("broken") and noted.format == "float32"


@pytest.mark.parametrize("bits", BLOCKS)
def test_blocks_round_heavy_tails_as_well_as_a_normal_distribution(bits):
    """The range of 64 normal values, which the codes span, is 5.1 deviations. One outlier would stretch it to 30."""
    matrix = randn(70, 128) * randn(70, 1).exp()
    matrix[:, 5], matrix[0] = 15 * matrix.std(1), 0
    error = (BLOCKS[bits].rounded(Weight(matrix[None]))[0] - matrix).square().mean(1)
    assert error[0] == 0
    assert (error[1:] / matrix[1:].square().mean(1)).mean() < (5.1 / 2**bits) ** 2 / 12


def test_equalisation_favours_the_channels_that_matter():
    matrix, importance = randn(1, 64, 64), torch.ones(64).index_fill(0, torch.tensor([3, 40]), 1000)
    plain, weighted = Weight(matrix), Weight(matrix, importance=importance)
    equalise([weighted])
    errors = [(BLOCKS[4].rounded(weight) - matrix)[..., [3, 40]].square().mean() for weight in (plain, weighted)]
    assert errors[1] < 0.2 * errors[0]


class Tied(nn.Module):
    def __init__(self, columns, depth):
        super().__init__()
        self.head = nn.Linear(depth, columns, bias=False)

    def forward(self, x):
        return self.head(x), F.embedding(torch.arange(3) * (x[0, 0] == x[0, 0]) + 60, self.head.weight)


@pytest.mark.parametrize("cpu", CPUS)
def test_blocks_of_every_width_multiply_as_their_rounded_weights_do(tmp_path, monkeypatch, cpu):
    class ByColumns(type(BLOCKS[4])):
        def suits(self, weight):
            return weight.columns % 10 == self.bits

    monkeypatch.setitem(PRECISIONS, "by-columns", Precision(formats=tuple(map(ByColumns, BLOCKS))))
    layers = [Tied(columns, depth) for columns, depth in [(64, 64), (75, 1100), (136, 33), (68, 97)]]
    with torch.no_grad():
        layers[3].head.weight[0] = 1  # The largest codes by the largest activations: nothing may saturate.
    inputs = [[randn(9, layer.head.in_features)] for layer in layers]
    dynamic = [f"inputs_{number}_0:0=1..200" for number in range(4)]
    opcarve.build(SideBySide(layers), (inputs,), out=tmp_path, precision="by-columns", cpu=cpu, dynamic=dynamic)
    network, alone = opcarve.load(tmp_path, threads=2), opcarve.load(tmp_path, threads=1)
    # The build has compared its kernels with the rounded weights. Here the paths are compared with one another.
    inputs = [[randn(197, layer.head.in_features)] for layer in layers]
    inputs[3][0][0] = 1
    together = network(inputs)
    for (product, gathered), layer, (x,) in zip(together, layers, inputs, strict=True):
        weight = layer.head.weight.detach()
        assert np.linalg.norm(product - (x @ weight.T).numpy()) < 0.1 * np.linalg.norm(product)
        assert np.linalg.norm(gathered - weight[60:63].numpy()) < 0.1 * np.linalg.norm(gathered)
    for rows in (1, 2, 3, 5, 6, 7, 11):
        fewer = alone([[x[:rows]] for (x,) in inputs])
        assert all(np.array_equal(few[0], many[0][:rows]) for few, many in zip(fewer, together, strict=True))
    huge = network([[x * 2.0**120] for (x,) in inputs])
    assert all(np.array_equal(big[0], many[0] * 2.0**120) for big, many in zip(huge, together, strict=True))
    inputs[0][0][0, 5], inputs[0][0][1, 63] = math.nan, math.inf
    result = network(inputs)[0][0]
    assert np.isnan(result[:2]).all() and np.isfinite(result[2:]).all()


class Language(nn.Module):
    """As in real ones, a few channels of its activations are far larger than the rest."""

    def __init__(self, outlier):
        super().__init__()
        self.embed, self.head = nn.Embedding(1024, 64), nn.Linear(64, 1024, bias=False)
        self.up, self.down, self.faint = nn.Linear(64, 128), nn.Linear(128, 64), nn.Linear(64, 64)
        with torch.no_grad():
            self.up.bias[7], self.down.weight[:, 7] = outlier, 0

    def forward(self, ids):
        x = self.embed(ids)
        return {"logits": self.head(self.down(self.up(x)) + 0.001 * self.faint(x))}


IDS = torch.arange(16).view(1, 16) * 60


def test_int8_goes_by_blocks_where_outliers_would_break_it(tmp_path):
    tame = opcarve.build(Language(0).eval(), (IDS,), out=tmp_path / "tame", precision="int8")
    assert set(formats(tame).values()) == {"int8", "int8-rows"}
    wild = opcarve.build(Language(300).eval(), (IDS,), out=tmp_path / "wild", precision="int8")
    assert set(formats(wild).values()) == {"int8-blocks"}
    (quality,) = wild.verification.quality
    assert quality.kl_divergence < 1e-4 and quality.top1_agreement > 0.9
    assert quality.cosine > tame.verification.quality[0].cosine > 0.999  # The outlier costs nothing.
    assert wild.verification.kernel_error < 1e-4 < wild.verification.max_error


def test_max_weights_spends_its_bytes_where_they_matter(tmp_path, cli):
    torch.export.save(torch.export.export(Language(0).eval(), (IDS,)), path := tmp_path / "model.pt2")
    refused = cli("build", path, "-o", tmp_path / "out", "--max-weights", "10 kB")
    assert refused.returncode == 2 and not (tmp_path / "out").exists()
    least = int(refused.stderr.partition("take is ")[2].partition(";")[0].replace(",", ""))
    errors = []
    for limit in (least, least + 33_000):
        result = json.loads(cli("build", path, "-o", tmp_path / "out", "--max-weights", limit, "--json").stdout)
        assert 0.95 * limit < result["weight_bytes"] <= limit
        assert math.isclose(sum(weight["error_share"] for weight in result["weights"]), 1)
        errors.append(result["verification"]["quality"][0]["kl_divergence"])
    chosen = {weight["name"]: weight["format"] for weight in result["weights"]}
    assert errors[1] < errors[0] / 8 and chosen["faint"] == "int4" != chosen["down"]
    assert cli("build", path, "-o", tmp_path / "out", "--max-weights", "much").returncode == 2


def test_metrics_and_the_report_show_each_weights_format(tmp_path, cli):
    torch.export.save(torch.export.export(Language(0).eval(), (IDS,)), path := tmp_path / "model.pt2")
    np.savez(tmp_path / "samples.npz", ids=IDS + 1)
    options = "--precision", "int4", "--samples", tmp_path / "samples.npz"
    rows = [line.split() for line in cli("metrics", path, *options).stdout.splitlines()]
    (faint,) = [row for row in rows if row[:1] == ["faint"]]
    # A line of factors for each 32 channels, and four panels, each with a line of scales and two lines for each bit.
    assert faint[2:] == [f"{64 * (2 + 4 * (1 + 2 * int(faint[1][3]))):,}", "0.0%"]
    assert cli("report", path, "-t", "native", "--quick", "-o", tmp_path / "page.html", *options).returncode == 0
    assert f'<th scope="row">faint</th><td>{faint[1]}</td>' in (tmp_path / "page.html").read_text()
    assert cli("report", path, "--bench", *options).returncode == 2


@pytest.mark.parametrize(
    ("precision", "header", "old", "new"),
    [
        (
            "float16",
            "halves.h",
            "lane, OC_LANES);\n}\nOC_LOADER(float16)",
            "lane, OC_LANES) * 1.001f;\n}\nOC_LOADER(float16)",
        ),
        ("int8", "matmul_int8.h", "* scale * weight_scales", "* scale * weight_scales * 1.001f"),
        ("int8", "quantize.h", "oc_splat(zero_point)", "oc_splat(zero_point + 0.3f)"),
        ("int4", "block_tiles.h", "oc_vector) * scales", "oc_vector) * scales * 1.001f"),
        ("int4", "quantize_blocks.h", "* inverse + OC_ROUNDING_SHIFT", "* inverse + 0.3f + OC_ROUNDING_SHIFT"),
    ],
)
def test_a_fault_far_below_the_error_bound_is_caught(tmp_path, monkeypatch, precision, header, old, new):
    sabotage(monkeypatch, header, old, new)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    with pytest.raises(opcarve.VerificationError, match="given the build's rounded weights") as caught:
        opcarve.build(model, (randn(8, 64),), out=tmp_path, precision=precision)
    assert caught.value.verification.cause == "divergence"


@pytest.mark.parametrize(
    ("header", "old", "new"),
    [
        ("multiply_bfloat16.h", "words & 0xFFFF0000)", "words & 0xFFFE0000)"),
        ("attention_bfloat16.h", "(oc_bits)low + 0x8000", "(oc_bits)low"),
        in_sweeps("attention_bfloat16.h", "1 / totals[row]", "1.001f / totals[row]"),
    ],
)
def test_a_fault_in_bfloat16_arithmetic_is_caught(tmp_path, monkeypatch, header, old, new):
    monkeypatch.setenv("CC", "cc -DOC_ALLOWED_FEATURES=0")
    monkeypatch.setattr(sys.modules["opcarve.api.build"], "may_have_bfloat16", lambda *_: True)
    sabotage(monkeypatch, header, old, new)
    model = Fn(lambda layer, x: F.scaled_dot_product_attention(x, x.flip(2), layer(x)), nn.Linear(32, 32))
    with pytest.raises(opcarve.VerificationError, match="given the build's rounded weights"):
        opcarve.build(model, (randn(1, 2, 40, 32),), out=tmp_path, precision="bfloat16")


def test_ties_in_the_weights_of_bfloat16_attention_refuse_no_build(tmp_path, monkeypatch):
    """Among a million softmax weights, some lie so near a tie that the kernel and eager round them apart."""
    monkeypatch.setattr(sys.modules["opcarve.api.build"], "may_have_bfloat16", lambda *_: True)
    torch.manual_seed(0)
    model = Fn(lambda x: 2 * F.scaled_dot_product_attention(x, x.flip(2), x.flip(3)))
    assert opcarve.build(model, (randn(64, 8, 48, 16),), out=tmp_path, precision="bfloat16").verification.ok


def test_a_float32_build_says_what_bfloat16_would_offer_where_it_is_faster(tmp_path):
    model, example = nn.Linear(1024, 1024).eval(), (torch.randn(4, 1024),)
    advice = opcarve.build(model, example, out=tmp_path).advice
    assert ["bfloat16 would use it for 100%" in line for line in advice] == ([True] if has_fast_bfloat16() else [])
    assert opcarve.build(model, example, out=tmp_path, cpu="x86-64-v2").advice == ()


class ThroughKVCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet = nn.Linear(64, 64), nn.Linear(64, 64)
        self.register_buffer("cache", torch.zeros(8, 64, dtype=torch.float16))

    def forward(self, x):
        self.cache[:4] = self.loud(x) + 0.01 * self.quiet(x)
        return self.cache.float()


def test_calibration_follows_errors_through_a_write_to_state(tmp_path):
    torch.manual_seed(0)
    result = opcarve.build(ThroughKVCache(), (torch.randn(4, 64),), out=tmp_path, precision="int8")
    assert {weight.name: weight.error_share for weight in result.weights}["quiet"] < 0.001


class Heads(nn.Module):
    """Like T5's attention, it has a learnt bias, and views a result that eager lays out with rows before heads."""

    def __init__(self):
        super().__init__()
        self.project, self.bias = nn.Linear(64, 64), nn.Linear(64, 9)

    def forward(self, x):
        heads = self.project(x).view(1, 9, 4, 16).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, self.bias(x)[:, None]).transpose(1, 2).view(1, 9, 64)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_calibration_and_verification_keep_the_strides_that_views_need(tmp_path, precision):
    result = opcarve.build(Heads().eval(), (randn(1, 9, 64),), out=tmp_path, precision=precision, cpu="x86-64-v4")
    assert result.verification.kernel_error < 1e-5 < result.verification.relative_error < 0.02


def test_a_weight_that_is_also_read_otherwise_gives_its_rounded_elements(tmp_path):
    """Plain loops undo the rotation for each element, and a transposed product keeps the weight from being rotated."""

    def forward(layers, x, ids):
        return layers[0](x), layers[0].weight[ids], layers[1](x) @ layers[1].weight

    layers = nn.ModuleList(nn.Linear(100, 70) for _ in range(2))
    result = opcarve.build(Fn(forward, layers), (randn(3, 100), torch.tensor([0, 69])), out=tmp_path, precision="int4")
    assert result.weight_bytes < 0.5 * 2 * 4 * 7000 and result.verification.kernel_error < 1e-5


@pytest.mark.parametrize(
    ("failing", "error", "message"),
    [
        ("torch.autograd.grad", RuntimeError("DefaultCPUAllocator: can't allocate memory"), "ran out of memory"),
        (
            "opcarve.native.precision.sensitivity._accumulate",
            ValueError("no good"),
            "calibration failed on .*: no good",
        ),
    ],
)
def test_a_calibration_that_fails_stops_the_build(tmp_path, monkeypatch, failing, error, message):
    def fail(*_arguments, **_options):
        raise error

    monkeypatch.setattr(failing, fail)
    with pytest.raises(opcarve.OpcarveError, match=message) as caught:
        opcarve.build(nn.Linear(64, 64), (randn(2, 64),), out=tmp_path / "out", precision="int4")
    assert caught.value.exit_code == 2 and not (tmp_path / "out").exists()
