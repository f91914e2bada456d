"""Tests what tracing, Dynamo and the cache assume of sizes, memory, weights and torch's settings."""

import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import opcarve
from cases.edge_cases import Fn
from opcarve.api import backend
from opcarve.api.compile import compile_captured
from opcarve.capture.fingerprint import model_key
from opcarve.capture.pipeline import capture
from opcarve.common.torch_private.memory import is_marked
from opcarve.common.torch_private.programs import set_size_guards
from opcarve.operators.execution.frozen import current_copy

BOTH_AXES = ["inputs_0:0=1..8", "inputs_0:1=1..8"]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.mean(0) if x.shape[0] > 1 else x, "size 1 of inputs_0:0 than .* a branch"),
        (lambda x: x if x.shape[0] > 1 or x.shape[1] > 1 else -x, "inputs_0:0 and inputs_0:1"),
        (lambda x: x.squeeze(1), r"inputs_0:1 than .* the squeeze at test_assumptions.py:\d+"),
        (lambda x: x[None].squeeze().sum(0), "the squeeze"),
    ],
)
def test_size_one_gets_a_graph_of_its_own_and_other_exporters_refuse_it(function, message):
    with pytest.raises(opcarve.InputError, match=message):
        opcarve.check(Fn(function), (torch.zeros(3, 4),), dynamic=BOTH_AXES)
    compiled = opcarve.compile(Fn(function), (torch.zeros(3, 4),), dynamic=BOTH_AXES, handlers="aten")
    for shape in ((1, 5), (5, 2), (1, 1), (2, 1), (1, 3)):
        x = torch.randn(shape)
        assert_close(compiled(x), function(x))


def test_compile_serves_the_ends_of_its_range_with_the_weights_that_it_was_given():
    layer = nn.Linear(4, 4)
    untrained = copy.deepcopy(layer)
    model = nn.Sequential(layer, Fn(lambda x: x[1:].sum(0)))
    compiled = opcarve.compile(model, (torch.ones(9, 4),), dynamic={"input:0": (0, 50)}, handlers="aten")
    trained = layer.weight.detach().mul_(2).clone()
    for rows in (2, 50, 0, 1, 2):
        x = torch.randn(rows, 4)
        assert_close(compiled(x), untrained(x)[1:].sum(0))
    assert torch.equal(layer.weight, trained)


def test_compile_serves_axes_that_eager_broadcasts():
    dynamic = ["inputs_0:0=1..4", "inputs_1:0=1..4"]
    compiled = opcarve.compile(Fn(torch.add), (torch.ones(2), torch.ones(2)), dynamic=dynamic, handlers="aten")
    assert compiled(torch.arange(3.0), torch.ones(1)).tolist() == [1, 2, 3]
    with pytest.raises(opcarve.InputError, match="fails in eager PyTorch at inputs_0:0=3, inputs_1:0=2"):
        compiled(torch.ones(3), torch.ones(2))


def test_a_size_that_is_no_multiple_is_told_the_multiple():
    compiled = opcarve.compile(
        Fn(lambda x: x.view(-1, 8)), (torch.ones(24),), dynamic="inputs_0:0=20..70", handlers="aten"
    )
    with pytest.raises(opcarve.InputError, match=r"multiple of 8, which --dynamic inputs_0:0=24\.\.64/8 declares"):
        compiled(torch.ones(30))


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.sum() if x.shape[0] % 2 else x.mean()
        return x * self.total


def test_the_graphs_of_one_model_share_its_state():
    compiled = opcarve.compile(Summing(), (torch.ones(3),), dynamic=["x:0=2..9"])
    for _ in range(2):
        model = Summing()
        for length in (4, 3, 6, 5):
            x = torch.randn(length)
            assert_close(compiled(x), model(x))
        compiled.reset()


def test_a_squeeze_or_branch_that_changes_nothing_serves_size_one():
    model = Fn(lambda x: x.squeeze().reshape(-1) + (x.flip(0) if x.shape[0] > 1 else x).flatten())
    compiled = opcarve.compile(model, (torch.randn(3, 4),), dynamic=BOTH_AXES)
    for x in (torch.randn(1, 1), torch.randn(1, 5), torch.randn(2, 1)):
        assert_close(compiled(x), model(x))


def test_a_programs_own_range_is_refused_only_where_it_fails():
    program = torch.export.export(Fn(torch.squeeze), (torch.ones(3, 2),), dynamic_shapes=(({0: Dim.AUTO},),))
    compiled = opcarve.compile(program, handlers="aten")
    assert compiled(torch.ones(5, 2)).shape == (5, 2)
    with pytest.raises(opcarve.InputError, match="size 1 of inputs_0:0"):
        compiled(torch.ones(1, 2))


def test_a_range_of_one_to_two(tmp_path):
    model = nn.Linear(8, 8)
    opcarve.build(model, (torch.randn(1, 8),), dynamic={"input:0": (1, 2)}, out=tmp_path)
    network = opcarve.load(tmp_path)
    for x in (torch.randn(1, 8), torch.randn(2, 8)):
        assert_close(torch.as_tensor(network(x)), model(x))
    with pytest.raises(opcarve.InputError, match="takes 1 to 2"):
        network(torch.randn(3, 8))


def test_a_written_input_that_overlaps_another():
    def function(x, y):
        return x.add_(1) * y

    both = torch.ones(4)
    compiled = opcarve.compile(Fn(function), (both[:2], both[1:3]))
    assert compiled(both[::2], both[1::2]).tolist() == [2, 2]
    with pytest.raises(opcarve.InputError, match="inputs_0, which shares memory with inputs_1"):
        compiled(both[:2], both[1:3])
    fast = torch.compile(function, backend="opcarve")
    assert fast(torch.ones(2), torch.ones(2)).tolist() == [2, 2]
    x = torch.ones(2)
    assert fast(x, x[:]).tolist() == [4, 4]


def test_the_cache_knows_the_default_dtype():
    model, x = Fn(lambda x: x / 3), torch.tensor([16777217])
    opcarve.compile(model, (x,))
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(opcarve.compile(model, (x,))(x), model(x), rtol=1e-12, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_key_has_guards_and_autocast():
    captured = capture(Fn(torch.neg), (torch.ones(4),), dynamic=["inputs_0:0=2..8"])
    keys = [model_key(captured)]
    with torch.autocast("cpu"):
        keys.append(model_key(captured))
    set_size_guards(captured.program, ["L['inputs'][0].size()[0] % 2 == 0"])
    assert len({*keys, model_key(captured)}) == 3


def _fused_step(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.Adam([layer.weight], lr=1, fused=True).step()


def _load_in_inference_mode(layer):
    with torch.inference_mode():
        layer.load_state_dict(nn.Linear(2, 2).state_dict())


WRITES = [
    _fused_step,
    _load_in_inference_mode,
    lambda layer: layer.weight.data[0, 0].add_(1),
    lambda layer: setattr(layer.weight, "data", torch.randn(2, 2)),
]


def test_frozen_weights_follow_every_write():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    options = {"freeze": True, "handlers": "aten"}
    first = torch.compile(layer, backend="opcarve", options=options)
    second = torch.compile(lambda x: -layer(x), backend="opcarve", options=options)
    with torch.no_grad():
        for write in [lambda layer: None, *WRITES]:
            write(layer)
            assert_close((first(x), second(x)), (layer(x), -layer(x)))
            assert is_marked(layer.weight)


def test_frozen_weights_that_were_made_in_inference_mode():
    with torch.inference_mode():
        layer, x = nn.Linear(2, 2), torch.ones(2)
        fast = torch.compile(layer, backend="opcarve", options={"freeze": True, "handlers": "aten"})
        fast(x)
        layer.load_state_dict(nn.Linear(2, 2).state_dict())
        assert_close(fast(x), layer(x))


def test_modules_that_share_a_graph_are_each_compiled_once(monkeypatch):
    compilations = Mock(wraps=compile_captured)
    monkeypatch.setattr(backend, "compile_captured", compilations)
    fast = torch.compile(lambda layer, x: layer(x), backend="opcarve", options={"freeze": True, "handlers": "aten"})
    x = torch.ones(2)
    with torch.no_grad():
        for layer in [nn.Linear(2, 2), nn.Linear(2, 2)] * 2:
            assert_close(fast(layer, x), layer(x))
    assert compilations.call_count == 2


def test_memory_that_numpy_can_write_is_compared():
    lent, borrowed = torch.ones(3), np.ones(3, np.float32)
    current_copy(lent)
    for weight, array in ((lent, lent.numpy()), (torch.from_numpy(borrowed), borrowed)):
        before = current_copy(weight)
        assert current_copy(weight) is before
        array[1] = 5
        assert current_copy(weight).view(torch.float32).tolist() == [1, 5, 1]


def test_a_parameter_that_the_graph_writes_is_not_frozen():
    weight = nn.Parameter(torch.zeros(2), requires_grad=False)
    fast = torch.compile(lambda x: weight.add_(x) * 1, backend="opcarve", options={"freeze": True, "handlers": "aten"})
    assert [fast(torch.ones(2))[0].item() for _ in range(2)] == [1, 2]
    assert weight.tolist() == [2, 2]


def test_integer_arguments_of_any_value():
    def function(x, start):
        return x + torch.arange(start, start + 2)

    fast = torch.compile(function, backend="opcarve", options={"handlers": "aten"})
    starts = [5, 6, 0, 7, -3, 0]
    assert [fast(torch.zeros(2, dtype=torch.int64), start)[0].item() for start in starts] == starts


def test_floats_under_dynamic_true_and_weights_that_are_not_frozen():
    layer = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.1)).eval()

    def function(x, scale):
        return layer(x) * scale

    fast = torch.compile(function, backend="opcarve", dynamic=True)
    with torch.no_grad(), opcarve.record_metrics() as recorded:
        for rows, scale in ((3, 0.5), (5, 0.5), (6, 0.25)):
            x = torch.randn(rows, 4)
            assert_close(fast(x, scale), function(x, scale))
            layer[0].weight.add_(torch.randn(4, 4))
    assert len([kernel for kernel in recorded.native.kernels if kernel.kind == "matmul"]) <= 2


def test_gradient_modes_inside_the_compiled_function():
    layer = nn.Linear(2, 2)

    def function(x):
        with torch.no_grad():
            quiet = layer(x)
        results = quiet, x * 2, layer(x).detach(), layer(x)
        torch.set_grad_enabled(False)
        return results

    with torch.enable_grad():
        results = torch.compile(function, backend="opcarve", options={"handlers": "aten"})(torch.ones(2))
        assert not torch.is_grad_enabled()
    assert [result.requires_grad for result in results] == [False, False, False, True]
