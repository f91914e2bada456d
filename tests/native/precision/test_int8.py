"""`--precision int8` is compared with the same arithmetic done in torch, and with float32."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from native.harness import SideBySide, assert_equal, built, kinds
from native.kernels.driver_cases import CPUS


def exactly_quantised(rows, depth):
    """Return activations that 8 bits hold exactly, so that only the weights are rounded. They span all the codes."""
    codes = torch.randint(256, (rows, depth)).float()
    codes[:, 0], codes[:, 1] = 0, 255
    return (codes - torch.randint(256, (rows, 1))) * 2.0 ** torch.randint(-9, 3, (rows, 1))


def with_rounded_weights(layer, x):
    """Neither a weight nor its sum with the one 16 further on, whose product shares its 16 bits, may pass 127."""
    pairs = nn.functional.pad(layer.weight, (0, -layer.in_features % 32)).unflatten(1, (-1, 2, 16)).sum(2).flatten(1)
    scales = torch.cat([layer.weight, pairs], 1).abs().amax(1, keepdim=True) / 127
    weight = (layer.weight / scales).round() * scales
    return (x.double() @ weight.double().T + layer.bias).float()


@pytest.mark.parametrize(
    ("cpu", "compiler"),
    [*((cpu, "cc") for cpu in CPUS), ("native", "cc -DOC_ALLOWED_FEATURES=0"), ("x86-64-v2", "cc -U__SSSE3__")],
)
def test_products_are_exact_on_every_path(cpu, compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    torch.manual_seed(0)
    sizes = [(1, 64, 64), (2, 17, 300), (3, 130, 33), (5, 64, 65), (13, 257, 128), (100, 1027, 20)]
    layers = [nn.Linear(depth, columns) for _, depth, columns in sizes]
    inputs = [[exactly_quantised(rows, depth)] for rows, depth, _ in sizes]
    with torch.no_grad():
        # The largest weights by the largest activations: where 8-bit multiplies would saturate.
        layers[-1].weight.fill_(1)
        inputs[-1][0][:, 1:], inputs[-1][0][:, 0] = 255, 0
    network = built(SideBySide(layers), inputs, cpu=cpu, precision="int8")
    assert kinds(network).count("matmul_int8") == len(sizes)
    for actual, layer, (x,) in zip(network(inputs), layers, inputs, strict=True):
        assert_equal(actual, with_rounded_weights(layer, x))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(3000, 128)
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))

    def forward(self, ids):
        x = self.embed(ids)
        return sum(layer(x) for layer in self.layers)


def test_the_error_is_measured_and_held_to_its_bound(tmp_path, cli):
    torch.manual_seed(0)
    model, ids = Text(), torch.randint(3000, (2, 9))
    small = opcarve.build(model, (ids,), out=tmp_path / "small", precision="int8", dynamic=["ids:1=1..30"])
    assert small.weight_bytes < 0.3 * sum(tensor.nbytes for tensor in model.parameters())
    network, expected = opcarve.load(tmp_path / "small"), model(ids).detach().numpy()
    assert kinds(network).count("quantize") == 1
    error = np.linalg.norm(network(ids) - expected) / np.linalg.norm(expected)
    assert 1e-3 < error <= small.verification.relative_error < 0.02

    torch.export.save(torch.export.export(model, (ids,)), tmp_path / "text.pt2")
    options = "--precision", "int8", "--error-bound", "1e-3", "--json"
    done = cli("build", tmp_path / "text.pt2", "-o", tmp_path / "strict", *options)
    assert done.returncode == 1 and "raise --error-bound" in done.stderr and not (tmp_path / "strict").exists()
    assert json.loads(done.stdout)["verification"]["error_bound"] == 1e-3
    assert cli("build", "demo", "-o", tmp_path / "strict", "--precision", "int8", "--rtol", "1").returncode == 2


def test_a_row_that_is_not_finite_spoils_only_itself():
    layer, x = nn.Linear(70, 70), torch.randn(4, 70)
    network = built(layer, x, precision="int8")
    x[0, 69], x[1, 3], x[2] = math.nan, math.inf, 0
    result = network(x)
    assert np.isnan(result[:2]).all() and np.isfinite(result[3]).all()
    assert_equal(result[2], layer.bias)
