"""Calibrated int8 convolutions: their sums against integers in torch, and what calibration chooses."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from native.harness import SideBySide, built, in_sweeps, kinds
from native.kernels.driver_cases import CPUS
from native.quantised_layers import GEOMETRIES, QuantisedConvolution
from opcarve.errors import VerificationError
from opcarve.native.kernels.convolution import convolution_int8
from opcarve.native.passes.pipeline import watching
from opcarve.native.precision.histograms import Histogram
from opcarve.render.build import print_build


@pytest.mark.parametrize(
    ("cpu", "compiler", "weights"),
    [
        ("native", "cc", "extreme"),
        ("native", "cc -DOC_ALLOWED_FEATURES=0", "halved"),
        *((cpu, "cc", "extreme") for cpu in CPUS if cpu == "x86-64-v3"),
        *(in_sweeps(cpu, "cc", "halved") for cpu in CPUS if cpu == "x86-64-v3"),
        in_sweeps("x86-64-v2", "cc -U__SSSE3__", "extreme"),
    ],
)
def test_every_code_is_exact_on_every_path(cpu, compiler, weights, monkeypatch):
    """Scales are powers of two, so float32 rounds nothing, and ties are common."""
    monkeypatch.setenv("CC", compiler)
    torch.manual_seed(0)
    layers = [QuantisedConvolution(*geometry, weights=weights) for geometry in GEOMETRIES]
    inputs = [[layer.example()] for layer in layers]
    network = built(SideBySide(layers), inputs, cpu=cpu)
    assert sum(kind.endswith("_int8") for kind in kinds(network)) == len(layers)
    for actual, layer, (x,) in zip(network(inputs), layers, inputs, strict=True):
        np.testing.assert_array_equal(actual, layer(x), err_msg=repr(layer.geometry))


@pytest.mark.parametrize("target", [in_sweeps("aarch64-linux"), "wasm32"])
def test_other_targets_are_exact_too(target, tmp_path):
    torch.manual_seed(0)
    cases = zip(GEOMETRIES[:8], ["extreme", "halved"] * 4, strict=True)
    layers = [QuantisedConvolution(*geometry, weights=weights) for geometry, weights in cases]
    result = opcarve.build(
        SideBySide(layers), ([[layer.example()] for layer in layers],), out=tmp_path, target=target, rtol=0, atol=0
    )
    assert result.verification.emulator and result.verification.max_error == 0


def conv_norm_activation(inputs, outputs, size, stride=1, groups=1, activation=nn.ReLU):
    norm = nn.BatchNorm2d(outputs)
    norm.running_var.uniform_(0.1, 0.5)
    nn.init.normal_(norm.bias, std=0.3)
    padding = nn.ZeroPad2d((0, 1, 0, 1)) if (size, stride) == (3, 2) else nn.Identity()
    own_padding = 0 if isinstance(padding, nn.ZeroPad2d) else size // 2
    return nn.Sequential(
        padding, nn.Conv2d(inputs, outputs, size, stride, own_padding, groups=groups), norm, activation()
    )


class Blocks(nn.Module):
    """A stem with pooling, an inverted residual, and a residual with a convolution on its shortcut."""

    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.stem = nn.Sequential(conv_norm_activation(3, 24, 7, 2), nn.MaxPool2d(3, 2, 1))
        self.inverted = nn.Sequential(
            conv_norm_activation(24, 72, 1),
            conv_norm_activation(72, 72, 3, groups=72, activation=nn.ReLU6),
            conv_norm_activation(72, 24, 1, activation=nn.Identity),
        )
        self.long = nn.Sequential(
            conv_norm_activation(24, 40, 3, 2, activation=activation),
            conv_norm_activation(40, 48, 1, activation=nn.Identity),
        )
        self.short, self.head = (
            conv_norm_activation(24, 48, 1, 2, activation=nn.Identity),
            conv_norm_activation(48, 33, 3),
        )

    def forward(self, x):
        x = self.stem(x)
        x = x + self.inverted(x)
        return self.head((self.long(x) + self.short(x)).relu()).mean((2, 3))


def pictures(count, *shape):
    return [(torch.randn(shape or (1, 3, 32, 32)),) for _ in range(count)]


def relative_error(network, model, x):
    expected = model(x).detach().numpy()
    return np.linalg.norm(network(x) - expected) / np.linalg.norm(expected)


def test_activations_stay_quantised_from_layer_to_layer(tmp_path):
    torch.manual_seed(0)
    model, (example, *samples) = Blocks().eval(), pictures(9, 2, 3, 32, 32)
    result = opcarve.build(model, example, out=tmp_path, precision="int8", samples=samples, dynamic=["x:0=1..3"])
    assert {weight.format for weight in result.weights} == {"int8"}
    assert sum(weight.error_share for weight in result.weights) == pytest.approx(1)
    assert result.verification.kernel_error < 1e-4 and result.verification.quality[0].samples == len(samples)
    assert result.code_bytes < 200_000
    network = opcarve.load(tmp_path, threads=2)
    # Besides the convolutions: quantising the input, padding it, the pooling and the mean.
    assert [kind for kind in kinds(network) if "int8" not in kind] == ["pointwise"] * 2 + ["reduction"] * 2
    assert 1e-4 < relative_error(network, model, torch.randn(3, 3, 32, 32)) < 0.02


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = conv_norm_activation(3, 32, 3), conv_norm_activation(32, 16, 1)
        self.gate = nn.Sequential(nn.Conv2d(32, 8, 1), nn.ReLU(), nn.Conv2d(8, 32, 1), nn.Sigmoid())

    def forward(self, x):
        x = self.first(x)
        return self.last(x * self.gate(x.mean((2, 3), keepdim=True))).mean((2, 3))


@pytest.mark.parametrize("model", [Blocks, Excited])
def test_shortcuts_and_squeezed_tensors_stay_quantised(tmp_path, model):
    torch.manual_seed(0)
    example, *samples = pictures(5)
    images = []

    def note_floats(name, program):
        stored = [kernel.out for kernel in program.kernels] if name == "schedule" else []
        images.extend(out for out in stored if out.dtype == torch.float32 and len(out.shape) == 4 and out.shape[2] > 1)

    with watching(note_floats):
        opcarve.build(model().eval(), example, out=tmp_path, precision="int8", samples=samples)
    assert len(images) == 1  # Only the last convolution, which the mean reads, writes an image of floats.


def test_transposed_convolutions_run_in_int8_phase_by_phase(tmp_path):
    torch.manual_seed(0)
    layers = nn.ConvTranspose2d(16, 24, 4, 2, 1), nn.ConvTranspose2d(24, 8, 3, 2, 1, 1, groups=2)
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), nn.ConvTranspose2d(8, 8, (2, 3), 2, groups=8))
    example, *samples = pictures(5, 1, 16, 5, 6)
    result = opcarve.build(model.eval(), example, out=tmp_path, precision="int8", samples=samples)
    assert {weight.format for weight in result.weights} == {"int8"} and result.verification.kernel_error < 1e-5
    assert 1e-4 < relative_error(opcarve.load(tmp_path), model, *example) < 0.02


def test_any_activation_may_lie_between_and_the_image_may_have_any_size(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        conv_norm_activation(3, 20, 3, activation=nn.SiLU),
        conv_norm_activation(20, 20, 5, groups=20, activation=nn.Hardswish),
    )
    model.append(conv_norm_activation(20, 7, 1, activation=nn.Identity)).eval()
    example, *samples = pictures(5, 1, 3, 12, 14)
    dynamic = ["input:2=2..40", "input:3=2..40"]
    opcarve.build(model, example, out=tmp_path, precision="int8", samples=samples, dynamic=dynamic)
    network = opcarve.load(tmp_path)
    assert kinds(network)[2:] == ["convolution_int8", "depthwise_int8", "convolution_int8"]
    assert relative_error(network, model, torch.randn(1, 3, 37, 5)) < 0.05


def test_a_fault_of_one_code_is_found(tmp_path, monkeypatch):
    """It is far inside the error bound."""
    output_fields = convolution_int8._output_fields

    def off_by_one(step, out):
        return output_fields(step, out) | {"out_zero_point": step.requantize.zero_point + 1}

    monkeypatch.setattr(convolution_int8, "_output_fields", off_by_one)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1)).eval()
    example, *samples = pictures(3, 1, 16, 8, 8)
    with pytest.raises(VerificationError, match="rounded weights"):
        opcarve.build(model, example, out=tmp_path, precision="int8", samples=samples)


def test_without_samples_convolutions_stay_and_the_build_says_what_samples_bring(tmp_path, capsys):
    result = opcarve.build(nn.Conv2d(3, 8, 3), pictures(1)[0], out=tmp_path, precision="int8")
    assert [weight.format for weight in result.weights] == ["float32"]
    print_build(result)
    assert "--samples" in capsys.readouterr().out


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.dead, self.infinite, self.broken, self.outlying = (nn.Conv2d(16, 16, 1) for _ in range(5))
        with torch.no_grad():
            self.broken.weight[0, 0] = math.inf
            self.outlying.weight[:, 0] *= 1e-5

    def forward(self, x):
        loud = torch.cat([x[:, :1] * 1e5, x[:, 1:]], 1)  # One scale cannot hold both this channel and the others.
        unbounded = self.infinite(x.relu().log()).isfinite().float()
        return self.fine(x), self.dead(x.clamp(0, 0)), unbounded, self.broken(x)[:, 1:], self.outlying(loud)


def test_layers_that_int8_cannot_serve_are_left_in_float_and_named(tmp_path):
    torch.manual_seed(0)
    example, *samples = pictures(4, 1, 16, 6, 6)
    result = opcarve.build(Awkward(), example, out=tmp_path, precision="int8", samples=samples)
    assert {weight.name: (weight.format, weight.note) for weight in result.weights} == {
        "fine": ("int8", None),
        "dead": ("float32", "the samples leave its input with no range"),
        "infinite": ("float32", "the samples bring a NaN or an infinity to its input"),
        "broken": ("float32", "it holds a NaN or an infinity"),
        "outlying": ("float32", "int8 there would cost the outputs too much"),
    }


def test_blank_samples_calibrate_nothing(tmp_path):
    model, blank = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3)), (torch.zeros(1, 3, 32, 32),)
    result = opcarve.build(model, pictures(1)[0], out=tmp_path, precision="int8", samples=[blank, blank])
    assert all(weight.format == "float32" and "no range" in weight.note for weight in result.weights)


@pytest.mark.parametrize(("importance", "is_kept"), [(1e-9, False), (1e4, True)])
def test_an_outlier_is_clipped_only_if_it_hardly_matters(importance, is_kept):
    x, weights = torch.linspace(-1, 3, 1_000_001), torch.ones(1_000_001)
    x[-1], weights[-1] = 12, importance
    histogram = Histogram()
    histogram.add(x[:, None], weights[:, None])
    qparams = histogram.clipped().qparams
    assert -qparams.zero_point * qparams.scale == pytest.approx(-1, abs=0.1)
    assert ((255 - qparams.zero_point) * qparams.scale > 11.5) == is_kept
