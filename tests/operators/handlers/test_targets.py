"""Tests `check` with the real tools. `make truth` runs the whole recorded table."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import opcarve
from cases import edge_cases, five_gaps, target_cases
from cases.edge_cases import Fn
from opcarve.common.torch_private.oldest import IS_2_12
from torches import available, executorch_case, on_recorded_torch, with_executorch

TRUTH = json.loads(Path(target_cases.__file__).with_name("target_truth.json").read_text())["cases"]
FIVE_GAPS = [("linalg_inv", 11), ("cummax", 16), ("kthvalue", 21), ("digamma", 26), ("erfinv", 31)]


def check(case, target, **options):
    return opcarve.check(*case, targets=target, **options).targets[target]


def gap_summary(result):
    return [(gap.op, gap.stage) for gap in result.gaps]


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("add_bf16", available("onnx:20", "onnxruntime:20", "executorch")),
        ("grid_sample_5d", ["onnx-legacy:17"]),
        # A tool leaves marks on a program with a data-dependent size, which must not reach the next tool.
        ("nonzero", available("onnx:18", "onnxruntime:20", "executorch")),
    ],
)
def test_recorded_verdicts(name, targets):
    result = opcarve.check(*target_cases.CASES[name](), targets=targets)
    stages = {
        target: ["ok"] if outcome.ok else [gap.stage for gap in outcome.gaps]
        for target, outcome in result.targets.items()
    }
    assert stages == {target: [TRUTH[name][target]] for target in targets}


@with_executorch
def test_every_gap_is_named_with_its_line():
    gaps = check(five_gaps.model(), "executorch").gaps
    assert [(gap.op.removeprefix("aten::"), gap.sites[0].line) for gap in gaps] == FIVE_GAPS
    assert [gap.sites[0].module for gap in gaps] == ["whiten", "peak", "robust", "prior", "probit"]
    assert (gaps[-1].written, gaps[-1].evidence, gaps[-1].fix) == ("torch.erfinv", "converted", None)


@pytest.mark.parametrize("target", ["onnx:20", "onnx-legacy:17", executorch_case("executorch"), "core-aten"])
def test_quick_finds_the_same_from_the_registries(target):
    result = check(five_gaps.model(), target, quick=True)
    assert [(gap.op.removeprefix("aten::"), gap.sites[0].line) for gap in result.gaps] == FIVE_GAPS
    assert {result.evidence, *(gap.evidence for gap in result.gaps)} == {"declared"}


def test_quick_follows_decompositions_and_in_place_calls():
    layers = torch.nn.Conv2d(2, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.Hardswish(inplace=True), torch.nn.Flatten()
    case = torch.nn.Sequential(*layers).eval(), (torch.randn(1, 2, 3, 3),)
    result = opcarve.check(*case, targets=available("onnx", "onnx-legacy", "executorch", "core-aten"), quick=True)
    assert {name: outcome.gaps for name, outcome in result.targets.items() if not outcome.ok} == {}


@pytest.mark.sweep
def test_a_masked_row_is_wrong_until_opset_23():
    result = check(edge_cases.CASES["attention_row_fully_masked"](), "onnxruntime:20")
    assert set(gap_summary(result)) == {("aten::scaled_dot_product_attention", "wrong")}
    assert all(gap.fix.startswith("onnxruntime:23 takes it") for gap in result.gaps)


@pytest.mark.parametrize(
    ("name", "op"),
    [
        pytest.param("floor_div_mixed_signs", "aten::remainder.Tensor", marks=pytest.mark.sweep),
        ("layer_norm_large_mean", "aten::layer_norm"),
    ],
)
@with_executorch
def test_wrong_numbers_are_caught_and_the_fixed_program_is_right(name, op, tmp_path):
    from opcarve.operators.vendors.executorch import programs

    model, args = edge_cases.CASES[name]()
    result = opcarve.check(model, args, targets="executorch", fix=tmp_path / "fixed.pt2")
    assert gap_summary(result.targets["executorch"]) == [(op, "wrong")]
    assert (result.ok, result.fixed.ok) == (False, True)
    method = programs.load(programs.lower(torch.export.load(tmp_path / "fixed.pt2")).buffer)
    torch.testing.assert_close(programs.run(method, args), list(model(*args)), rtol=1e-4, atol=1e-4)


@pytest.mark.sweep
@with_executorch
def test_an_abort_of_the_runtime_is_a_gap():
    result = check(edge_cases.CASES["zero_rows"](), "executorch")
    assert gap_summary(result) == [("aten::amax", "run")]
    assert "SIGABRT" in result.gaps[0].reason


@pytest.mark.parametrize(
    ("target", "dtype"), [("onnxruntime", torch.complex64), executorch_case("executorch", torch.float16)]
)
def test_odd_inputs_and_outputs_raise_no_false_alarm(target, dtype):
    def model(x, scale, nothing, z):
        return {"sum": x.bfloat16().float() * scale, "none": None, "twice": z + z, "wide": x.exp().double()}

    result = check((Fn(model), (torch.randn(4, 3), 2, None, torch.randn(2, dtype=dtype))), target)
    assert (result.evidence, result.gaps) == ("executed", ())


@with_executorch
def test_a_view_of_a_weight_raises_no_false_alarm_beside_a_real_gap():
    model = Fn(
        lambda layer, x: (layer.weight.permute(0, 3, 1, 2).permute(0, 1, 3, 2).contiguous() + x).cummax(0)[0],
        torch.nn.Conv2d(2, 2, 2),
    )
    assert gap_summary(check((model, (torch.rand(2),)), "executorch")) == [("aten::cummax", "convert")]


class BiasedAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.randn(1, 2, 3, 3))

    def forward(self, x):
        heads = x.view(1, 3, 2, 4).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(heads, heads, heads, attn_mask=self.bias * 2)
        return attended.transpose(1, 2).contiguous().view(1, 3, 8).sin()


@pytest.mark.skipif(IS_2_12, reason="its exporter fails on one of these calls alone")
def test_calls_that_fail_only_together_get_a_line_and_a_fix():
    (gap,) = check((BiasedAttention().eval(), (torch.randn(1, 3, 8),)), "onnx:20").gaps
    assert (gap.op, gap.stage, gap.fix) == ("(whole model)", "convert", "run the tool under torch.no_grad()")
    assert gap.sites[0].line == BiasedAttention.forward.__code__.co_firstlineno + 3


def test_the_legacy_exporter_is_not_blamed_for_what_export_adds():
    def model(x):
        rows = x.shape[0]
        return x.reshape(rows * 2, -1).erfinv()[:rows] + torch.arange(rows)[:, None].float() * torch.tensor([1.0, 2.0])

    result = check((Fn(model), (torch.rand(3, 4),)), "onnx-legacy:20", dynamic=["inputs_0:0=1..8"])
    assert gap_summary(result) == [("aten::erfinv", "convert")]


@with_executorch
def test_a_custom_operator_defined_in_this_process_is_a_gap():
    with torch.library._scoped_library("checked", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        result = check((Fn(lambda x: torch.ops.checked.twice(x).sin()), (torch.rand(3),)), "executorch")
    assert gap_summary(result) == [("checked::twice", "convert")]


def test_inductor_notes_its_fallbacks():
    result = check((Fn(lambda x: torch.linalg.inv(x).sin()), (torch.eye(3),)), "inductor")
    assert (result.ok, result.evidence) == (True, "converted")
    assert [remark.op for remark in result.remarks] == ["aten::linalg_inv"]
    assert "aten::linalg_inv_ex" in result.remarks[0].reason


@on_recorded_torch
def test_devices_are_judged_by_their_declared_kernels():
    def model(x, wide):
        return functional.scaled_dot_product_attention(x, x, x).relu_(), wide.sin(), torch.linalg.eig(x)[0]

    result = opcarve.check(Fn(model), (torch.rand(1, 1, 3, 3), torch.rand(2).double()), targets=["cuda", "mps"])
    assert (result.targets["cuda"].ok, result.targets["cuda"].evidence) == (True, "declared")
    assert [gap.op for gap in result.targets["mps"].gaps] == ["aten::sin", "aten::linalg_eig"]
