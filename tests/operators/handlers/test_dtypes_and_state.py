"""Tests the verdicts that depend on dtypes, on who captures the model, and on what it writes."""

import linecache

import pytest
import torch
from torch import nn
from torch.nn import functional

import opcarve
from cases.edge_cases import Fn
from torches import with_executorch

INTEGERS = torch.ones(1, 2, 4, 4, dtype=torch.int64)
ONNXRUNTIME = "onnxruntime:23"
"""The newest opset has the fewest neighbours, each of which `check` tries as a fix."""


def check(model, args, target, **options):
    return opcarve.check(model, args, targets=target, **options).targets[target]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x @ x, INTEGERS[0, 0]),
        (lambda x: torch.bmm(x, x), INTEGERS[0]),
        (lambda x: torch.dot(x, x), INTEGERS.flatten()),
        (lambda x: functional.linear(x, x), INTEGERS[0, 0]),
        (lambda x: functional.conv2d(x, x), INTEGERS),
        (lambda x: functional.max_pool2d(x, 2), INTEGERS),
        (lambda x: functional.avg_pool2d(x, 2), INTEGERS),
        (lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"), INTEGERS.byte()),
        (lambda x: torch.histc(x), INTEGERS.half()),
    ],
)
def test_cuda_refuses_a_dtype_that_it_has_no_kernel_for(function, x):
    (gap,) = check(Fn(function), (x,), "cuda").gaps
    assert gap.evidence == "declared" and f"no {str(x.dtype).removeprefix('torch.')} kernel" in gap.reason
    assert check(Fn(function), (x.float(),), "cuda").ok


def test_cuda_takes_integers_and_halves_where_it_has_kernels():
    assert check(Fn(lambda x: (x * 2 + x).cumsum(-1).sort()[0].sum()), (INTEGERS,), "cuda").ok
    attend = Fn(lambda x: functional.scaled_dot_product_attention(x @ x, x, x).softmax(-1))
    assert check(attend, (INTEGERS.bfloat16(),), "cuda").ok


def test_onnx_targets_get_the_exporters_branch():
    model = Fn(lambda x: x.sort()[0][:, 1] if torch.onnx.is_in_onnx_export() else x.kthvalue(2)[0])
    x = torch.randn(2, 5)
    assert check(model, (x,), "onnxruntime:20").ok
    listed = opcarve.select(model, (x,), runtime="onnxruntime")
    assert any("TopK" in operator.name for operator in listed.operators)


def test_each_target_gets_the_gaps_of_its_own_branch():
    model = Fn(lambda x: x.erfinv() if torch.onnx.is_in_onnx_export() else x.kthvalue(2)[0])
    onnx, core = opcarve.check(model, (torch.rand(3),), targets=["onnx:23", "core-aten"]).targets.values()
    assert [gap.op for gap in onnx.gaps] == ["aten::erfinv"]
    assert [gap.op for gap in core.gaps] == ["aten::kthvalue"]


def quoted(gap):
    """Return the source lines of a gap's sites."""
    return [linecache.getline(site.file, site.line).strip() for site in gap.sites]


class Sum(nn.Module):
    def __init__(self, start, keeps):
        super().__init__()
        self.register_buffer("total", torch.full((3,), start))
        self.keeps = keeps

    def forward(self, x):
        if self.keeps:
            self.total.add_(x)
        else:
            self.total.copy_(x)
        return self.total * 2


def test_onnxruntime_is_wrong_from_the_second_call_of_a_model_with_state():
    (gap,) = check(Sum(0.0, True), (torch.ones(3),), ONNXRUNTIME).gaps
    assert gap.stage == "wrong" and "freezes total" in gap.reason and "call 2" in gap.reason
    assert quoted(gap) == ["self.total.add_(x)"]
    assert check(Sum(0.0, False), (torch.ones(3),), ONNXRUNTIME).ok


class Recurrent(nn.Module):
    def __init__(self, is_buffer):
        super().__init__()
        if is_buffer:
            self.register_buffer("hidden", torch.ones(3))
        else:
            self.hidden = torch.ones(3)

    def forward(self, x):
        self.hidden = self.hidden + x
        return self.hidden * 2


@pytest.mark.parametrize("is_buffer", [True, False])
def test_state_that_is_assigned_is_named_with_its_line(is_buffer):
    (gap,) = check(Recurrent(is_buffer), (torch.ones(3),), ONNXRUNTIME).gaps
    assert "hidden" in gap.reason
    assert quoted(gap) == ["self.hidden = self.hidden + x"]


class KVCache(nn.Module):
    """Each call on the examples overwrites the same rows, so no result shows that the others would be read."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(4, 2))
        self.register_buffer("values", torch.zeros(4, 2))

    def forward(self, x, positions):
        self.keys.index_copy_(0, positions, x)
        self.values.index_copy_(0, positions, x)
        return self.keys * self.values


def test_a_kv_cache_that_the_examples_do_not_read_back_is_still_state():
    gaps = check(KVCache(), (torch.ones(2, 2), torch.arange(2)), ONNXRUNTIME).gaps
    assert any(gap.stage == "wrong" and "keys, values" in gap.reason for gap in gaps)


def test_what_a_model_writes_to_an_input_is_compared():
    model, x = Fn(lambda x: x.add_(1) * 2), torch.ones(3)
    (gap,) = check(model, (x,), ONNXRUNTIME).gaps
    assert "writes to its input" in gap.reason and "x.add_(1)" in quoted(gap)[0]


@with_executorch
def test_executorch_keeps_state_and_writes_to_an_input():
    assert check(Sum(0.0, True), (torch.ones(3),), "executorch").ok
    assert check(Fn(lambda x: x.add_(1) * 2), (torch.ones(3),), "executorch").ok


@with_executorch
def test_executorch_loses_a_buffers_first_value():
    (gap,) = check(Sum(5.0, True), (torch.ones(3),), "executorch").gaps
    assert gap.reason.endswith("the model keeps state in total") and "self.total.add_(x)" in quoted(gap)[0]


def test_core_ml_takes_a_deployment_target():
    model, x = nn.PixelUnshuffle(2), torch.ones(1, 1, 4, 4)
    (gap,) = check(model, (x,), "coreml").gaps
    assert gap.fix.startswith("coreml:iOS16 takes it")
    assert check(model, (x,), "coreml:ios16").ok
    with pytest.raises(opcarve.InputError, match="choose from iOS15, iOS16"):
        check(model, (x,), "coreml:12")


def test_core_ml_and_core_aten_blame_neither_a_decomposed_call_nor_one_that_changes_nothing():
    model = Fn(lambda x: functional.silu(x).to(device=x.device).erfinv())
    results = opcarve.check(model, (torch.rand(3),), targets=["coreml:iOS26", "core-aten"]).targets.values()
    assert [[(gap.op, gap.stage) for gap in result.gaps] for result in results] == [[("aten::erfinv", "convert")]] * 2
