"""Tests mixed runs against eager: order, revisions, writes in place, state and sizes."""

import copy
import gc
import logging
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import opcarve
from cases import native_gaps
from opcarve.common.torch_private.profiling import called_operators
from opcarve.operators import handlers
from opcarve.operators.plan import Registry

aten = torch.ops.aten


@torch.library.custom_op("opcarve_run::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1


shift.register_fake(torch.empty_like)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def served(compiled):
    """Return the handler of each operator."""
    return {call.op.removeprefix("aten::"): call.handler for call in compiled.plan.calls}


def assert_like_eager(model, compiled, *inputs):
    """Compare the results, and the inputs afterwards."""
    compiled_inputs, eager_inputs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    with torch.no_grad():
        actual = compiled(*compiled_inputs), compiled_inputs
        expected = model(*eager_inputs), eager_inputs
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def registry(monkeypatch):
    fresh = Registry(handlers.registry.handlers)
    monkeypatch.setattr(handlers, "registry", fresh)
    monkeypatch.setattr("opcarve.api.compile.registry", fresh)


def test_native_gaps_runs_mixed_and_its_native_calls_skip_the_dispatcher():
    model, (x,) = native_gaps.model()
    compiled = opcarve.compile(model, (x,))
    assert [served(compiled)[op] for op in ("linear", "abs", "tanh", "pinverse")] == [*["native"] * 3, "aten"]
    assert_like_eager(model, compiled, x)
    with called_operators() as mixed:
        compiled(x)
    with called_operators() as eager:
        model(x)
    native = {"aten::linear", "aten::tanh"}
    assert native <= {op for op, _ in eager}
    assert "aten::pinverse" in {op for op, _ in mixed}
    assert native.isdisjoint(op for op, _ in mixed)


def test_a_custom_operator_runs_between_native_partitions_at_any_size():
    model = nn.Sequential(nn.Linear(4, 6), Lambda(lambda x: shift(x).reshape(x.shape[0] * 2, 3).tanh()))
    compiled = opcarve.compile(model, (torch.randn(3, 4),), dynamic=["input:0=1..9"])
    assert [partition.handler for partition in compiled.plan.pieces] == ["native", "aten", "native"]
    for rows in (1, 3, 9):
        assert_like_eager(model, compiled, torch.randn(rows, 4))
    assert torch.equal(compiled(input=np.ones((2, 4), np.float32)), compiled(torch.ones(2, 4)))
    for bad, message in [
        (torch.ones(10, 4), "keep it in 1..9"),
        (torch.ones(2, 5), "has shape"),
        (torch.ones(2, 4).double(), "has dtype"),
        ("text", "is a str"),
    ]:
        with pytest.raises(opcarve.InputError, match=message):
            compiled(bad)


def test_order_and_the_static_kernel_switch():
    model, x = nn.Tanh(), (torch.randn(3),)
    assert served(opcarve.compile(model, x, handlers="native,aten")) == {"tanh": "native"}
    assert served(opcarve.compile(model, x, handlers=["aten", "native"])) == {"tanh": "aten"}
    (call,) = opcarve.compile(model, x, static_kernels=False).plan.calls
    assert (call.handler, call.declined["native"]) == ("aten", "static kernels are turned off")


def test_a_meta_tensor_is_left_to_aten():
    inputs = torch.randn(3), torch.empty(3, device="meta")
    compiled = opcarve.compile(Lambda(lambda a, b: (a.tanh(), b.abs())), inputs)
    assert served(compiled) == {"tanh": "native", "abs": "aten"}
    assert "meta" in compiled.plan.calls[1].declined["native"]
    first, second = compiled(*inputs)
    torch.testing.assert_close(first, inputs[0].tanh())
    assert second.is_meta


def test_unserved_calls_are_all_listed():
    model = Lambda(lambda x: shift(torch.pinverse(x)))
    with pytest.raises(opcarve.UnservedError) as caught:
        opcarve.compile(model, (torch.eye(2),), handlers="native")
    assert [gap.op for gap in caught.value.gaps] == ["aten::pinverse", "opcarve_run::shift"]


REVISIONS = [
    *((getattr(aten, name).Tensor, {}) for name in ("add", "sub", "mul", "div", "true_divide")),
    (aten.add.Tensor, {"alpha": 2}),
    (aten.div.Tensor_mode, {"rounding_mode": "floor"}),
    (aten.div.Tensor_mode, {"rounding_mode": "trunc"}),
    (aten.floor_divide.default, {}),
]


@pytest.mark.parametrize("order", ["aten", "native"])
def test_each_scalar_revision_matches_eager(order, caplog):
    inputs = tuple(torch.tensor([-7, 2, 5]).to(dtype) for dtype in (torch.int32, torch.float16, torch.float32))
    model = Lambda(
        lambda *xs: [op(x, scalar, **options) for op, options in REVISIONS for x in xs for scalar in (3, 2.5)]
    )
    with caplog.at_level(logging.INFO, "opcarve"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("opcarve"), "propagate", True)
        compiled = opcarve.compile(model, inputs, handlers=order)
    assert all(call.revised_from and ".Scalar" in call.op for call in compiled.plan.calls)
    assert "revised aten::div.Tensor_mode to aten::div.Scalar_mode" in caplog.text
    torch.testing.assert_close(compiled(*inputs), model(*inputs))


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge", "remainder", "fmod", "bitwise_and", "add_"])
def test_revisions_that_only_an_edited_graph_holds(name):
    x = torch.tensor([-7, 2, 5])
    program = torch.export.export(Lambda(lambda x: getattr(aten, name).Scalar(x.clone(), 2)), (x,))
    program.graph.output_node().all_input_nodes[0].target = getattr(aten, name).Tensor
    compiled = opcarve.compile(program, handlers="aten")
    assert (compiled.plan.calls[1].revised_from, compiled.plan.calls[1].op) == (
        f"aten::{name}.Tensor",
        f"aten::{name}.Scalar",
    )
    torch.testing.assert_close(compiled(x), getattr(x.clone(), name)(2))


STEPS = {
    "view": lambda a, b: a.t(),
    "fresh": lambda a, b: a * 0.5 + b,
    "write": lambda a, b: a.add_(1),
    "foreign": lambda a, b: shift(a.contiguous()),
    "foreign write": lambda a, b: a.copy_(shift(b.contiguous())),
    "write a row": lambda a, b: (a[0].mul_(2), a)[1],
}


def test_views_and_writes_act_as_in_eager_across_partitions():
    # Value 1 is written through a view, through a row and by the other handler, and is read after each write.
    assert_steps_act_as_in_eager(
        [
            ("view", 1, 0),
            ("foreign", 2, 0),
            ("write", 2, 0),
            ("fresh", 1, 3),
            ("foreign write", 2, 5),
            ("write a row", 1, 0),
        ]
    )


@pytest.mark.sweep
@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)), min_size=4, max_size=7))
def test_random_views_and_writes_act_as_in_eager(steps):
    assert_steps_act_as_in_eager(steps)


def assert_steps_act_as_in_eager(steps):
    """A step names one of STEPS and two earlier values. The values start as the input and its negation."""

    def forward(x):
        values = [x, x.neg()]
        for name, a, b in steps:
            values.append(STEPS[name](values[a % len(values)], values[b % len(values)]))
        return shift(values[-1].contiguous()) + sum(values)

    x = torch.arange(4.0).view(2, 2)
    assert_like_eager(Lambda(forward), opcarve.compile(Lambda(forward), (x.clone(),)), x)


def test_a_view_sees_a_later_write_and_strides_survive():
    def forward(x):
        base = x.t().tanh()
        row = base[0]
        base.add_(shift(base.t().view(-1)).sum())
        return row * 2, base

    x = torch.randn(3, 4)
    compiled = opcarve.compile(Lambda(forward), (x,))
    assert_like_eager(Lambda(forward), compiled, x)
    assert compiled(x)[1].stride() == forward(x)[1].stride()


class Counter(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.middle = middle

    def forward(self, x):
        self.total.add_(x)
        with torch.no_grad():
            y = self.middle(self.total)
        x.mul_(2)
        return y + self.total


@pytest.mark.parametrize(("middle", "functional"), [(shift, False), (shift, True), (torch.tanh, False)])
def test_state_is_the_callables_own(middle, functional):
    model, x = Counter(middle), torch.ones(3)
    program = torch.export.export(Counter(middle), (x.clone(),))
    compiled = opcarve.compile(program.run_decompositions({}) if functional else program)
    assert "native" in served(compiled).values()
    for _ in range(3):
        assert_like_eager(model, compiled, x)
    compiled.reset()
    assert_like_eager(Counter(middle), compiled, x)
    assert not program.state_dict["total"].any()


def test_data_dependent_sizes_and_control_flow():
    def forward(x):
        picked = x[x.tanh() > 0]
        return torch.cond(x.sum() > 0, lambda v: shift(v), lambda v: v * 2, (x,)) + picked.exp().sum()

    compiled = opcarve.compile(Lambda(forward), (torch.randn(5),))
    for x in (torch.tensor([1.0, -1, 2, 3, 4]), -torch.ones(5)):
        assert_like_eager(Lambda(forward), compiled, x)


@pytest.mark.parametrize("engine", ["onnxruntime", pytest.param("aoti", marks=pytest.mark.sweep)])
def test_an_engine_takes_a_group_of_calls(engine):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), torch.randn(3, 4)
    compiled = opcarve.compile(model, (x,), handlers=[engine])
    assert [(partition.handler, partition.calls) for partition in compiled.plan.pieces] == [(engine, 2)]
    assert_like_eager(model, compiled, torch.randn(4, 3).t())


class Negating:
    """This handler takes tanh, and wrongly negates instead. It raises on zeros, and `fault` as it prepares."""

    name = "negating"

    def __init__(self, fault=None):
        self.fault = fault

    def accepts(self, call, options):
        return opcarve.Verdict("supported" if call.op == "aten::tanh" else "unsupported")

    def prepare(self, partition, options):
        if self.fault:
            raise self.fault
        return lambda x: (-x if x.any() else 1 / 0,)


def test_a_registered_handler_takes_its_place(registry):
    opcarve.register_handler(Negating(), before="native")
    compiled = opcarve.compile(nn.Tanh(), (torch.ones(2),), verify=False)
    assert compiled.plan.handlers == ("delegate", "negating", "native", "aten")
    assert compiled(torch.ones(2)).tolist() == [-1, -1]
    with pytest.raises(opcarve.InputError, match=r"handler 'negating' raised.*ZeroDivisionError"):
        compiled(torch.zeros(2))


def test_a_wrong_first_result_is_refused_every_time(registry):
    opcarve.register_handler(Negating(), before="native")
    model, x = nn.Tanh(), torch.ones(2)
    compiled = opcarve.compile(model, (x,))
    torch.compiler.reset()
    for call in (compiled, compiled, torch.compile(model, backend="opcarve"), lambda x: opcarve.run(model, (x,))):
        with pytest.raises(opcarve.VerificationError, match=r"it is -1.0, but eager gives 0.76.*Leave negating out"):
            call(x)


def test_a_wrong_write_to_an_input_is_refused(registry):
    opcarve.register_handler(Negating(), before="native")
    compiled = opcarve.compile(Lambda(lambda x, y: (x.copy_(y.tanh()), y + 1)[1]), (torch.ones(2), torch.ones(2)))
    with pytest.raises(opcarve.VerificationError, match="inputs_0 on the first inputs"):
        compiled(torch.ones(2), torch.ones(2))


class Noisy(Counter):
    def __init__(self):
        super().__init__(nn.Dropout(0.5))
        self.calls = []

    def forward(self, x):
        self.calls.append(None)
        return super().forward(x) + torch.randn(3)


def test_the_comparison_leaves_no_trace():
    model, untouched = Noisy(), Noisy()
    compiled = opcarve.compile(model, (torch.ones(3),))
    model(torch.ones(3))  # The user's own module goes its own way.

    def outcome(function):
        torch.manual_seed(3)
        x = torch.arange(3.0)
        return function(x), function(x), x, torch.rand(1)

    torch.testing.assert_close(outcome(compiled), outcome(untouched))
    assert model.total.tolist() == [1, 1, 1] and len(model.calls) == 1


def test_the_module_is_let_go_after_the_first_call():
    model = nn.Linear(2, 2)
    alive = weakref.ref(model)
    compiled = opcarve.compile(model, (torch.ones(3, 2),), dynamic="input:0=1..8")
    compiled(torch.ones(1, 2))
    del model
    gc.collect()
    assert alive() is None


def test_a_handler_may_give_calls_back(registry):
    handler = Negating(opcarve.Declined("not today"))
    opcarve.register_handler(handler)
    (call,) = opcarve.compile(nn.Tanh(), (torch.ones(2),), handlers="negating,aten").plan.calls
    assert (call.handler, call.declined) == ("aten", {"negating": "not today"})
    handler.fault = KeyError("broken")
    with pytest.raises(opcarve.InputError, match=r"handler 'negating' raised.*broken"):
        opcarve.compile(nn.Tanh(), (torch.ones(2),), handlers="negating,aten")


@pytest.mark.parametrize("freeze", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_the_torch_compile_backend_follows_the_weights(freeze):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 4), Lambda(shift))
    compiled = torch.compile(model, backend="opcarve", options={"freeze": freeze})
    with opcarve.record_metrics() as recorded, torch.no_grad():
        for rows in (2, 3, 5):
            assert_like_eager(model, compiled, torch.randn(rows, 4))
        assert len([kernel for kernel in recorded.native.kernels if kernel.kind == "matmul"]) == 2
        model[0].weight.mul_(2)
        assert_like_eager(model, compiled, torch.randn(5, 4))


def test_the_torch_compile_backend_keeps_views_and_refuses_gradients():
    def forward(x):
        row = x[0]
        torch._dynamo.graph_break()
        row.add_(1)
        return x * 2

    assert_like_eager(forward, torch.compile(forward, backend="opcarve"), torch.zeros(2, 2))
    result = torch.compile(nn.Tanh(), backend="opcarve", options={"handlers": "aten"})(
        torch.ones(3, requires_grad=True)
    )
    with pytest.raises(opcarve.OpcarveError, match="for inference"):
        result.sum().backward()
