"""Verification rejects a wrong build, and says where it went wrong."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import opcarve
from cases.edge_cases import Fn
from native.harness import in_sweeps, sabotage
from opcarve.native.lowering import LOWERINGS


@pytest.mark.parametrize(
    ("header", "old", "new", "kernel", "operator", "line"),
    [
        in_sweeps("layer_norm.h", "+ job->epsilon", "+ 1e-2f", "layer_norm", "aten::layer_norm", "self.norm("),
        in_sweeps(
            "attention_rows.h",
            "job->scale,",
            "job->scale * 1.5f,",
            "attention",
            "aten::scaled_dot_product_attention",
            "attended =",
        ),
        ("vector_math.h", "x * 0.5f", "x * 0.6f", "matmul", "aten::gelu", "self.mix("),
        ("matmul.h", ".step - job->depth", ".step - job->depth - 1", "convolution", "aten::conv2d", "self.stem("),
    ],
)
def test_a_broken_kernel_is_rejected_and_named(tmp_path, monkeypatch, header, old, new, kernel, operator, line):
    sabotage(monkeypatch, header, old, new)
    with pytest.raises(opcarve.VerificationError, match=f"first kernel to diverge is {kernel}_") as caught:
        opcarve.build("demo", out=tmp_path / "new" / "out")
    divergence = caught.value.verification.divergence
    assert operator in divergence.operators
    source_lines = [Path(site.file).read_text().splitlines()[site.line - 1] for site in divergence.sites]
    assert any(line in text for text in source_lines)
    assert list(tmp_path.iterdir()) == []


def test_a_failed_build_leaves_the_earlier_one_and_exits_1(tmp_path, monkeypatch, cli):
    opcarve.build(nn.ReLU(), (torch.ones(3),), out=tmp_path / "out")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    sabotage(monkeypatch, "softmax.h", "1 / sum", "1.001f / sum")
    done = cli("build", "demo", "-o", tmp_path / "out", "--json")
    assert done.returncode == 1 and "differs from eager" in done.stderr
    assert json.loads(done.stdout)["verification"]["divergence"]["operators"] == ["aten::softmax.int"]
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    assert cli("build", "demo", "-o", tmp_path / "out", "--rtol", "0.002").returncode == 0
    assert cli("build", "demo", "-o", tmp_path / "out", "--atol", "0.001").returncode == 0


def test_tiny_outputs_are_held_to_their_own_size(tmp_path, monkeypatch):
    sabotage(monkeypatch, "softmax.h", "1 / sum", "2 / sum")
    with pytest.raises(opcarve.VerificationError):
        opcarve.build(Fn(lambda x: x.softmax(-1) * 1e-20), (torch.randn(4, 9),), out=tmp_path / "out")


def test_a_fault_that_the_example_hides_shows_on_further_inputs(tmp_path, monkeypatch):
    op = torch.ops.aten.where.self
    monkeypatch.setitem(LOWERINGS, op, dataclasses.replace(LOWERINGS[op], function=lambda mask, x, y, out: x))
    model = Fn(lambda x, mask: torch.where(mask.bool(), x, -x))
    with pytest.raises(opcarve.VerificationError, match="on varied inputs"):
        opcarve.build(model, (torch.randn(2, 8), torch.ones(2, 8, dtype=torch.int64)), out=tmp_path / "out")


def test_what_export_froze_is_caught(tmp_path):
    calls = []

    def forward(x):
        calls.append(None)
        return x * len(calls)

    with pytest.raises(opcarve.InputError, match="keeps state in calls"):
        opcarve.build(Fn(forward), (torch.ones(3),), out=tmp_path / "out")
