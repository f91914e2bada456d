"""Tests `check` on models without an exported program: those that export refuses, and runtimes' own files."""

import inspect

import pytest
import torch
from torch import nn

import opcarve
from opcarve.common.records.check import WHOLE_MODEL
from opcarve.errors import InputError
from torches import with_executorch

LEGACY = "onnx-legacy:17"


def line_of(owner, text):
    lines, first = inspect.getsourcelines(owner)
    return next(first + index for index, line in enumerate(lines) if text in line)


class BranchesOnData(nn.Module):
    def forward(self, x, scale=None):
        if x.sum() > 0:
            return x.clip(0, 1) * (1 if scale is None else scale)
        return -x


class BranchesIntoGaps(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = torch.erfinv(x)
        return torch.lgamma(x)


class BranchesOnAConstant(nn.Module):
    def __init__(self):
        super().__init__()
        self.continuous = torch.tensor([True, False, True])

    def forward(self, x):
        return torch.stack([x[:, i] if keep else x[:, i].floor() for i, keep in enumerate(self.continuous)], 1)


def test_the_legacy_exporter_answers_where_only_torch_export_fails():
    inputs = (torch.rand(2, 3),), {"scale": torch.ones(3)}
    result = opcarve.check(BranchesOnData().eval(), *inputs, targets=[LEGACY, "onnx:20"], dynamic=["x:0=1..8"])
    legacy, default = result.targets.values()
    assert (legacy.ok, legacy.evidence, default.ok, result.ok) == (True, "converted", False, False)
    assert "torch.export cannot capture" in default.gaps[0].reason
    frozen = legacy.remarks[0]
    assert "wrong on inputs that would change it" in frozen.reason
    assert [(site.file, site.line) for site in frozen.sites] == [(__file__, line_of(BranchesOnData, "if x.sum"))]


def test_a_branch_on_a_constant_tensor_is_a_gap_only_where_the_user_would_call_export():
    model, x = BranchesOnAConstant().eval(), torch.randn(2, 3)
    with pytest.raises(torch.onnx.OnnxExporterError):
        torch.onnx.export(model, (x,), verbose=False)
    legacy, native, default = opcarve.check(model, (x,), targets=[LEGACY, "native", "onnx:20"]).targets.values()
    assert (legacy.ok, native.ok, default.ok) == (True, True, False)
    (gap,) = default.gaps
    assert f"test_without_a_program.py:{line_of(BranchesOnAConstant, 'if keep')}" in gap.reason


@pytest.mark.parametrize("quick", [False, True])
def test_every_gap_of_such_a_model_has_its_line(quick):
    result = opcarve.check(BranchesIntoGaps().eval(), (torch.rand(3),), targets=LEGACY, quick=quick)
    assert {gap.op: [site.line for site in gap.sites] for gap in result.targets[LEGACY].gaps} == {
        "aten::erfinv": [line_of(BranchesIntoGaps, "erfinv")],
        "aten::lgamma": [line_of(BranchesIntoGaps, "lgamma")],
    }


def test_entries_and_scripted_modules_get_an_answer():
    x = torch.rand(3)
    assert opcarve.check({"plain": (nn.ReLU(), (x,)), "branch": (BranchesOnData(), (x,))}, targets=LEGACY).ok
    gaps = opcarve.check(torch.jit.script(BranchesIntoGaps().eval()), (x,), targets=LEGACY).targets[LEGACY].gaps
    assert {gap.op for gap in gaps} == {"aten::erfinv", "aten::lgamma"}


def test_a_model_that_eager_refuses_is_still_bad_input():
    with pytest.raises(InputError, match=r"mat1 and mat2|same reduction dim"):
        opcarve.check(nn.Linear(4, 2), (torch.rand(3),), targets=LEGACY)
    with pytest.raises(InputError, match="cannot capture"):
        opcarve.check(BranchesOnData(), (torch.rand(3),), targets="core-aten")


def list_targets(folder, model, runtime, substitution, **options):
    """Return two targets: the model's own list, and that list with one operator replaced by another."""
    whole, lacking = folder / "whole", folder / "lacking"
    opcarve.select(model, runtime=runtime, out=whole, **options)
    lacking.write_text(whole.read_text().replace(*substitution))
    return [f"selection:{whole}", f"selection:{lacking}"]


@with_executorch
def test_a_pte_file_is_checked_against_lists(cli, tmp_path):
    from opcarve.operators.vendors.executorch.programs import lower

    path = tmp_path / "net.pte"
    path.write_bytes(lower(torch.export.export(nn.Sequential(nn.ReLU(), nn.Tanh()), (torch.ones(2),))).buffer)
    targets = list_targets(tmp_path, path, "executorch", ("aten::tanh.out", "aten::sin.out"))
    whole, lacking = opcarve.check(path, targets=targets).targets.values()
    assert (whole.ok, [gap.op for gap in lacking.gaps]) == (True, ["aten::tanh.out"])
    assert [cli("check", path, "-t", target).returncode for target in targets] == [0, 1]

    (tmp_path / "config").write_text("ai.onnx;14;Relu\n")
    (tmp_path / "broken.pte").write_bytes(b"not a program")
    for arguments, message in [
        ([path, "-t", "native"], "check it with -t selection:FILE alone"),
        ([path, "-t", f"selection:{tmp_path / 'config'}"], "select --for executorch"),
        ([path, "-t", targets[0], "--dynamic", "x:0=1..4"], "its sizes cannot change"),
        ([tmp_path / "broken.pte", "-t", targets[0]], "is not an ExecuTorch program"),
    ]:
        refused = cli("check", *arguments)
        assert (refused.returncode, message in " ".join(refused.stderr.split())) == (2, True), refused.stderr


def test_onnx_and_torchscript_files_are_checked_against_lists(tmp_path):
    model, x = nn.Sequential(nn.ReLU(), nn.Tanh()).eval(), torch.ones(2)
    onnx = tmp_path / "net.onnx"
    torch.onnx.export(model, (x,), onnx, dynamo=False)
    targets = list_targets(tmp_path, onnx, "onnxruntime", ("Tanh", "Exp"))
    whole, lacking = opcarve.check(onnx, targets=targets).targets.values()
    assert (whole.ok, [gap.op for gap in lacking.gaps]) == (True, ["ai.onnx;13;Tanh"])

    script = tmp_path / "net.pt"
    torch.jit.script(model).save(script)
    targets = list_targets(tmp_path, script, "pytorch", ("aten::clamp_min", "aten::clamp_max"), shapes=["input=2"])
    whole, lacking = opcarve.check(script, (x,), targets=targets).targets.values()
    assert (whole.ok, [gap.op for gap in lacking.gaps]) == (True, ["aten::clamp_min"])
    assert WHOLE_MODEL not in [remark.op for remark in whole.remarks]
    with pytest.raises(InputError, match="give --shape"):
        opcarve.check(script, targets=targets[1])
