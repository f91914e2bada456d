"""Verdicts that depend on dtypes, on who captures the model, and on what it writes."""

import linecache

import pytest
import torch
from torch import nn
from torch.nn import functional

import opcarve
from cases import deployed
from cases.edge_cases import Fn
from torches import with_executorch

WHOLE = torch.ones(1, 2, 4, 4, dtype=torch.int64)


def verdict(model, args, target, **options):
    return opcarve.check(model, args, targets=target, **options).targets[target]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x @ x, WHOLE[0, 0]),
        (lambda x: torch.bmm(x, x), WHOLE[0]),
        (lambda x: torch.dot(x, x), WHOLE.flatten()),
        (lambda x: functional.linear(x, x), WHOLE[0, 0]),
        (lambda x: functional.conv2d(x, x), WHOLE),
        (lambda x: functional.max_pool2d(x, 2), WHOLE),
        (lambda x: functional.avg_pool2d(x, 2), WHOLE),
        (lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"), WHOLE.byte()),
        (lambda x: torch.histc(x), WHOLE.half()),
    ],
)
def test_cuda_refuses_a_dtype_that_it_has_no_kernel_for(function, x):
    (gap,) = verdict(Fn(function), (x,), "cuda").gaps
    assert gap.evidence == "declared" and f"no {str(x.dtype).removeprefix('torch.')} kernel" in gap.reason
    assert verdict(Fn(function), (x.float(),), "cuda").ok


def test_cuda_takes_integers_and_halves_where_it_has_kernels():
    assert verdict(Fn(lambda x: (x * 2 + x).cumsum(-1).sort()[0].sum()), (WHOLE,), "cuda").ok
    attend = Fn(lambda x: functional.scaled_dot_product_attention(x @ x, x, x).softmax(-1))
    assert verdict(attend, (WHOLE.bfloat16(),), "cuda").ok


def test_onnx_targets_get_the_exporters_branch_and_others_do_not():
    model = Fn(lambda x: x.sort()[0][:, 1] if torch.onnx.is_in_onnx_export() else x.kthvalue(2)[0])
    x = torch.randn(2, 5)
    assert verdict(model, (x,), "onnxruntime:20").ok
    both = opcarve.check(model, (x,), targets=["onnx:20", "core-aten"]).targets
    assert both["onnx:20"].ok and [gap.op for gap in both["core-aten"].gaps] == ["aten::kthvalue"]
    listed = opcarve.select(model, (x,), runtime="onnxruntime")
    assert any("TopK" in each.name for each in listed.operators)


def test_a_gap_that_only_the_exporters_branch_has_is_found():
    model = Fn(lambda x: x.erfinv() if torch.onnx.is_in_onnx_export() else x.relu())
    found = opcarve.check(model, (torch.rand(3),), targets=["onnx:20", "native"]).targets
    assert [gap.op for gap in found["onnx:20"].gaps] == ["aten::erfinv"] and found["native"].ok


def quoted(gap):
    return [linecache.getline(site.file, site.line).strip() for site in gap.sites]


class Sum(nn.Module):
    def __init__(self, start, keeps):
        super().__init__()
        self.register_buffer("total", torch.full((3,), start))
        self.keeps = keeps

    def forward(self, x):
        self.total.add_(x) if self.keeps else self.total.copy_(x)
        return self.total * 2


def test_onnxruntime_is_wrong_from_the_second_call_of_a_model_with_state():
    (gap,) = verdict(Sum(0.0, True), (torch.ones(3),), "onnxruntime").gaps
    assert gap.stage == "wrong" and "freezes total" in gap.reason and "call 2" in gap.reason
    assert quoted(gap) == ["self.total.add_(x) if self.keeps else self.total.copy_(x)"]
    assert verdict(Sum(0.0, False), (torch.ones(3),), "onnxruntime").ok


class Recurrent(nn.Module):
    def __init__(self, is_buffer):
        super().__init__()
        self.register_buffer("hidden", torch.ones(3)) if is_buffer else setattr(self, "hidden", torch.ones(3))

    def forward(self, x):
        self.hidden = (self.hidden + x).tanh()
        return self.hidden * 2


@pytest.mark.parametrize("is_buffer", [True, False])
def test_state_that_is_assigned_is_named_with_its_line(is_buffer):
    (gap,) = verdict(Recurrent(is_buffer), (torch.ones(3),), "onnxruntime").gaps
    assert "hidden" in gap.reason
    assert quoted(gap) == ["self.hidden = (self.hidden + x).tanh()"]


def test_a_cache_that_the_examples_do_not_read_back_is_still_state():
    case = deployed.CASES["cache_written_at_positions"]()
    gaps = verdict(case.model, case.args, "onnxruntime").gaps
    assert any(gap.stage == "wrong" and "keys, values" in gap.reason for gap in gaps)


def test_what_a_model_writes_to_an_input_is_compared():
    model, x = Fn(lambda x: x.add_(1) * 2), torch.ones(3)
    (gap,) = verdict(model, (x,), "onnxruntime").gaps
    assert "writes to its input" in gap.reason and "x.add_(1)" in quoted(gap)[0]


@with_executorch
def test_executorch_keeps_state_and_writes_to_an_input():
    assert verdict(Sum(0.0, True), (torch.ones(3),), "executorch").ok
    assert verdict(Fn(lambda x: x.add_(1) * 2), (torch.ones(3),), "executorch").ok


@with_executorch
def test_executorch_loses_a_buffers_first_value():
    (gap,) = verdict(Sum(5.0, True), (torch.ones(3),), "executorch").gaps
    assert gap.reason.endswith("the model keeps state in total") and "self.total.add_(x)" in quoted(gap)[0]


def test_core_ml_takes_a_deployment_target():
    model, x = nn.PixelUnshuffle(2), torch.ones(1, 1, 4, 4)
    (gap,) = verdict(model, (x,), "coreml").gaps
    assert gap.fix.startswith("coreml:iOS16 takes it")
    assert verdict(model, (x,), "coreml:ios16").ok
    with pytest.raises(opcarve.InputError, match="choose from iOS15, iOS16"):
        verdict(model, (x,), "coreml:12")


def test_core_ml_has_no_gap_for_a_call_that_changes_nothing():
    model = Fn(lambda x: torch.erfinv(x) * (x > 0).to(device=x.device))
    assert [gap.op for gap in verdict(model, (torch.rand(3),), "coreml").gaps] == ["aten::erfinv"]
