"""Models that arrive quantised: PT2E, fake quantisation, QAT, torch.ao's converted layers and torchao's tensors."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

import opcarve
from native.harness import assert_each_matches_eager, assert_matches_eager, kinds
from native.precision.test_int8_convolutions import Blocks, pictures
from native.quantised_layers import fake_quantised, pt2e
from opcarve.errors import InputError, UnservedError
from torches import executorch_case

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def x86_recipe():
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())


def xnnpack_recipe():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))


@pytest.mark.parametrize("recipe", [x86_recipe, executorch_case(xnnpack_recipe)])
def test_a_pt2e_model_runs_on_int8_kernels(recipe, tmp_path):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.manual_seed(0)
    model, (example, *samples) = nn.Sequential(Blocks(), nn.Linear(33, 10)).eval(), pictures(5)
    prepared = prepare_pt2e(torch.export.export(model, example).module(), recipe())
    for sample in samples:
        prepared(*sample)
    converted = convert_pt2e(prepared)
    result = opcarve.build(converted, example, out=tmp_path)
    assert [weight.format for weight in result.weights] == ["int8"] * 9 and result.verification.kernel_error < 1e-4
    (x,) = samples[0]
    expected, error = converted(x).detach().numpy(), (converted(x) - model(x)).detach().norm()
    assert np.linalg.norm(opcarve.load(tmp_path)(x) - expected) < error / 2


class TiedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-128, 128, (21, 6), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(21, dtype=torch.float64) / 100 + 0.002)

    def forward(self, x):
        weight = pt2e.dequantize_per_channel(self.codes, self.scales, None, 0, -128, 127, torch.int8)
        return fake_quantised(
            nn.functional.linear(fake_quantised(x, 0.021, -4), weight).relu(), 0.013, -128
        ), weight * x[0, 0]


def test_a_saved_program_builds_in_a_process_that_has_not_imported_its_operators(tmp_path, cli):
    torch.manual_seed(0)
    model, x = TiedLinear(), torch.randn(2, 7, 6)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    done = cli("build", tmp_path / "model.pt2", "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    network = opcarve.load(tmp_path / "out")
    assert "convolution_int8" in kinds(network)
    for actual, expected in zip(network(x * 4), model(x * 4), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_every_operator_gives_eagers_very_codes():
    torch.manual_seed(0)
    x, scales, zero_points = torch.randint(-999, 999, (4, 8)) / 16, 2.0 ** -torch.arange(4), torch.tensor([-3, 0, 1, 8])
    bytes_ = -128, 127, torch.int8

    def dynamic(x, choose):
        qparams = choose(x, -128, 127, 1e-7, torch.int8)
        return pt2e.dequantize_per_tensor.tensor(
            pt2e.quantize_per_tensor.tensor(x, *qparams, *bytes_), *qparams, *bytes_
        )

    def by_token(x, choose):
        qparams = choose(x, torch.int8)
        return pt2e.dequantize_per_token(
            pt2e.quantize_per_token(x, *qparams, *bytes_), *qparams, *bytes_, torch.float32
        )

    def by_channel(x):
        qparams = scales.double(), zero_points, 0
        return pt2e.dequantize_per_channel(pt2e.quantize_per_channel(x, *qparams, *bytes_), *qparams, *bytes_)

    def in_groups(x):
        qparams = scales.repeat(2).view(4, 2), zero_points.repeat(2).view(4, 2), -8, 7, torch.int8, 4
        return pt2e.dequantize_per_channel_group(pt2e.quantize_per_channel_group(x, *qparams), *qparams, torch.float32)

    functions = [
        lambda x: pt2e.quantize_per_tensor(x, 0.125, 3, 0, 200, torch.uint8),
        lambda x: pt2e.quantize_per_tensor(x, 0.001, -7, -32768, 32767, torch.int16),
        lambda x: pt2e.dequantize_per_tensor(x.to(torch.int8), 0.3, -7, *bytes_, out_dtype=torch.float32),
        lambda x: dynamic(x, pt2e.choose_qparams.tensor),
        lambda x: dynamic(x, pt2e.choose_qparams_symmetric.tensor),
        lambda x: by_token(x, pt2e.choose_qparams_per_token),
        lambda x: by_token(x, pt2e.choose_qparams_per_token_asymmetric),
        by_channel,
        in_groups,
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.125, 3, 0, 255),
        lambda x: torch.fake_quantize_per_tensor_affine(x, scales[3], zero_points[0].int(), -1000, 1000),
        lambda x: torch.fake_quantize_per_channel_affine(x, scales, zero_points.int(), 0, -128, 127),
        lambda x: torch.fake_quantize_per_channel_affine(x, scales, zero_points + 0.25, 0, -128, 127),
        lambda x: torch._int_mm(x.to(torch.int8), x.T.to(torch.int8)),
    ]
    assert_each_matches_eager([(function, x) for function in functions])


class Stubbed(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.conv, self.norm, self.relu, self.out = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Linear(36, 5)

    def forward(self, x):
        return self.leave(self.out(self.relu(self.norm(self.conv(self.enter(x)))).flatten(1)))


def trained(version=1):
    torch.manual_seed(0)
    model = quantization.fuse_modules_qat(Stubbed(), ["conv", "norm"])
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(model)
    with torch.no_grad():
        model(torch.randn(16, 3, 5, 5))
    return model.eval()


def test_a_model_from_qat_runs_on_int8_kernels_or_in_float_as_its_switches_say():
    model, x = trained().apply(quantization.disable_observer), torch.randn(2, 3, 5, 5)
    assert kinds(assert_matches_eager(model, x)).count("convolution_int8") == 2
    assert "convolution_int8" not in kinds(assert_matches_eager(model.apply(quantization.disable_fake_quant), x))


def test_what_cannot_be_built_is_refused_with_the_route_that_works(tmp_path):
    x = (torch.randn(2, 3, 5, 5),)
    with pytest.raises(UnservedError, match="disable_observer"):
        opcarve.build(trained(), x, out=tmp_path)
    with pytest.raises(InputError, match="FusedMovingAvgObsFakeQuantize"):
        opcarve.build(trained(version=0), x, out=tmp_path)
    for converted in (quantization.convert(trained()), quantization.quantize_dynamic(Stubbed().eval())):
        with pytest.raises(InputError, match=r"converted layers.*--precision int8 --samples.*convert_pt2e"):
            opcarve.build(converted, x, out=tmp_path)


def test_torchaos_weight_only_tensors_build():
    from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, quantize_

    layers = nn.Linear(64, 32), nn.Linear(32, 8)
    for layer, config in zip(layers, (Int8WeightOnlyConfig(), IntxWeightOnlyConfig(torch.int4)), strict=True):
        quantize_(layer, config)
    assert_matches_eager(nn.Sequential(*layers), torch.randn(2, 64))
