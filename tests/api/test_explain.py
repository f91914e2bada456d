"""These tests cover the names that `explain` takes, and what it says of an operator."""

import json

import pytest
import torch

import opcarve
from torches import IS_RECORDED


def overloads(op):
    return [overload.op for overload in opcarve.explain(op, targets=[]).overloads]


@pytest.mark.parametrize(
    "typed", ["aten.add", "torch.ops.aten.add", "add", "aten::add", "torch.add", torch.ops.aten.add]
)
def test_a_name_without_an_overload_means_all(typed):
    assert overloads(typed) == ["aten::add.Scalar", "aten::add.Scalar_out", "aten::add.Tensor", "aten::add.out"]


@pytest.mark.parametrize(
    ("typed", "op"),
    [
        ("aten::add.Tensor", "aten::add.Tensor"),
        ("add.Tensor", "aten::add.Tensor"),
        (torch.ops.aten.relu.default, "aten::relu"),
        ("torch.linalg.inv.default", "aten::linalg_inv"),
        ("prims.add", "prims::add"),
    ],
)
def test_one_overload(typed, op):
    assert overloads(typed) == [op]


def test_the_kernel_for_each_key_and_the_tags():
    (add,) = opcarve.explain("aten::add.Tensor", targets=[]).overloads
    assert add.schema == "aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"
    assert {"core", "pointwise"} <= set(add.tags)
    routes = {key: add.dispatch[key].route for key in ("CPU", "CUDA", "AutogradCPU", "Python", "BackendSelect")}
    on_a_gpu = "kernel" if torch.version.cuda else "composite"
    assert list(routes.values()) == ["kernel", on_a_gpu, "autograd", "fallback", "fallthrough"]
    assert "RegisterCPU" in add.dispatch["CPU"].source
    if IS_RECORDED:
        assert add.dispatch["Meta"].python
    assert opcarve.explain("prims::sin", targets=[]).overloads[0].dispatch["Meta"].python


@pytest.mark.parametrize(
    ("op", "kind", "into"),
    [
        ("aten.silu.default", "core", ("aten::sigmoid", "aten::mul.Tensor")),
        ("aten.linear.default", "composite", ("aten::t", "aten::mm")),
        ("aten.conv2d.default", "composite", ("aten::convolution",)),
    ],
)
def test_decomposition(op, kind, into):
    decomposition = opcarve.explain(op, targets=[]).overloads[0].decomposition
    assert (decomposition.kind, decomposition.into) == (kind, into)


def test_support_on_targets(cli):
    document = json.loads(cli("explain", "aten.erfinv.default", "-t", "onnx:20", "-t", "core-aten", "--json").stdout)
    verdicts = document["overloads"][0]["targets"].values()
    assert [(verdict["status"], verdict["evidence"]) for verdict in verdicts] == [("unsupported", "declared")] * 2
    printed = cli("explain", "aten.silu.default", "-t", "onnx:20", "-t", "core-aten").stdout.strip().splitlines()
    assert [line.split()[:2] for line in printed[-2:]] == [["onnx:20", "supported"], ["core-aten", "decomposed"]]


def test_an_imported_operator_with_no_cpu_kernel(cli, tmp_path):
    source = "import torch\nlibrary = torch.library.Library('told', 'DEF')\nlibrary.define('f(Tensor x) -> Tensor')\n"
    (tmp_path / "told.py").write_text(source)
    printed = cli("explain", "told::f", "--import", tmp_path / "told.py", "--no-targets").stdout
    assert "Defined at: told.py:2" in printed
    assert ["CPU", "nothing"] in [line.split() for line in printed.splitlines()]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("aten::rleu", "did you mean aten::relu "),
        ("add.tensor", "did you mean aten::add.Tensor "),
        ("atne::softmax", "aten::softmax"),
        ("linear_prepack", "quantized::linear_prepack"),
        ("a b", "is not an operator name"),
    ],
)
def test_near_misses(cli, typed, message):
    result = cli("explain", typed, "--no-targets")
    assert result.returncode == 2
    assert message in result.stderr
