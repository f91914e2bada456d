"""Tests the target `snapshot:FILE`, with edited snapshots of this installation."""

import dataclasses

import pytest
import torch
from torch import nn

import opcarve
from opcarve.capture.pipeline import capture
from opcarve.operators.catalog.census import take_snapshot
from opcarve.operators.catalog.compatibility import find_gaps
from opcarve.operators.catalog.snapshots import write_snapshot


class Net(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(x.relu(), approximate="tanh").add(torch.zeros(2)).softmax(0)


@pytest.fixture(scope="module")
def model():
    return capture(Net(), (torch.ones(2),))


@pytest.fixture(scope="module")
def installed():
    return take_snapshot()


def edited(snapshot, name, **changes):
    """Return the snapshot with one operator changed, or without it if there are no changes."""
    operators = {key: operator for key, operator in snapshot.operators.items() if key != name}
    if changes:
        operators[name] = dataclasses.replace(snapshot.operators[name], **changes)
    return dataclasses.replace(snapshot, operators=operators)


def test_check_reads_a_saved_snapshot(model, installed, tmp_path):
    write_snapshot(installed, tmp_path / "same.json")
    write_snapshot(edited(installed, "aten::add.Tensor"), tmp_path / "older.json")
    targets = [f"snapshot:{tmp_path / name}" for name in ("same.json", "older.json")]
    same, older = opcarve.check(model.module, model.args, targets=targets).targets.values()
    assert (same.ok, older.ok) == (True, False)
    (gap,) = older.gaps
    assert gap.op == "aten::add.Tensor" and "only for aten::add.Scalar" in gap.reason
    assert gap.sites[0].file == __file__


def test_backend_select_alone_does_not_count(model, installed):
    kernels = tuple(kernel for kernel in installed.operators["aten::zeros"].kernels if kernel.key == "BackendSelect")
    assert kernels
    for changes in ({"kernels": kernels}, {"kernels": kernels, "schema": None}):
        assert [gap.op for gap in find_gaps(model, edited(installed, "aten::zeros", **changes)).gaps] == ["aten::zeros"]


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ("aten::gelu(Tensor self) -> Tensor", "does not know the argument approximate"),
        ("aten::gelu(Tensor self, *, bool approximate=False) -> Tensor", "takes approximate as bool"),
        ("aten::relu(Tensor self, float slope) -> Tensor", "requires the argument slope"),
        ("aten::relu(Tensor self) -> (Tensor, Tensor)", "returns other values"),
        ("aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=2) -> Tensor", "defaults to alpha=2, not 1"),
        ("aten::add.Tensor(Tensor self, Tensor other) -> Tensor", None),
        ("aten::relu(Tensor self, float slope=0.) -> Tensor", None),
    ],
)
def test_arguments_that_another_schema_does_not_know(model, installed, schema, problem):
    gaps = find_gaps(model, edited(installed, schema.partition("(")[0], schema=schema)).gaps
    assert [problem in gap.reason for gap in gaps] == ([True] if problem else [])


def test_an_inner_operator_is_a_gap_only_in_the_same_release(model, installed):
    trimmed = edited(installed, "aten::clamp_min")
    assert [gap.op for gap in find_gaps(model, trimmed).gaps] == ["aten::clamp_min"]
    findings = find_gaps(model, dataclasses.replace(trimmed, versions={"torch": "1.0"}))
    assert (findings.gaps, [remark.op for remark in findings.remarks]) == ((), ["aten::clamp_min"])
