"""Tests how `check` searches, with a plug-in target whose faults are known exactly."""

import os
import time

import pytest
import torch
from torch import nn

import opcarve
from cases.edge_cases import CASES, Fn
from opcarve.capture.graph.calls import calls_of
from opcarve.common.records.check import WHOLE_MODEL
from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Registry

aten = torch.ops.aten


class Interpreter:
    """This target runs a program with some kernels replaced, and refuses one that holds any of the `refused` sets."""

    name = "toy"

    def __init__(self, journal, kernels=None, refused=(), version="1"):
        self.journal = journal
        self.kernels = kernels or {}
        self.refused = refused
        self.version = version

    def identity(self):
        return [str(self.journal), self.version]

    def accepts(self, call, options):
        return Verdict("supported")

    def probe(self, trial):
        ops = [call.op for call in calls_of(trial.sampled.program)]
        with self.journal.open("a") as journal:
            print(*ops, file=journal)
        for together in self.refused:
            if together <= set(ops):
                raise NotImplementedError(f"no {' with '.join(sorted(together))}")
        module = trial.sampled.program.module(check_guards=False)
        for node in module.graph.nodes:
            node.target = self.kernels.get(node.target, node.target)
        module.recompile()
        return trial.execute(lambda leaves: torch.utils._pytree.tree_leaves(module(*leaves)))

    def tried(self):
        return self.journal.read_text().splitlines()


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """Give a function that makes an `Interpreter` with the given faults the only target."""

    def install(**faults):
        handler = Interpreter(tmp_path / "journal", **faults)
        monkeypatch.setattr("opcarve.operators.checking.targets.registry", Registry(lambda: [handler]))
        return handler

    return install


def check(model, *args, **options):
    return opcarve.check(model, args, targets="toy", **options).targets["toy"]


def gap_summary(result):
    """Return each gap's operator, stage and number of sites."""
    return [(gap.op, gap.stage, len(gap.sites)) for gap in result.gaps]


def test_a_model_that_passes_is_tried_once(toy):
    handler = toy()
    result = check(Fn(lambda x: x.sin().cos()), torch.randn(3))
    assert (result.ok, result.evidence, handler.tried()) == (True, "executed", ["aten::sin aten::cos"])


def test_a_distinct_call_is_probed_once_and_every_site_is_named(toy):
    handler = toy(refused=[{"aten::sin"}])

    def model(x):
        x = x.sin().cos()
        x = x.sin().cos()
        return x.sin()

    result = check(Fn(model), torch.randn(3))
    assert gap_summary(result) == [("aten::sin", "convert", 3)]
    assert [site.line - model.__code__.co_firstlineno for site in result.gaps[0].sites] == [1, 2, 3]
    assert handler.tried()[1:4] == ["aten::sin", "aten::cos", "aten::cos aten::cos"]


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_like_calls_only_the_one_with_bad_values_is_named(toy, order):
    toy(kernels={aten.abs.default: torch.clone}, refused=[{"aten::sin"}])

    def model(first, second):
        first = first.abs()
        second = second.abs()
        return first, second.sin()

    result = check(Fn(model), *(torch.ones(3), -torch.ones(3))[::order])
    assert sorted(gap_summary(result)) == [("aten::abs", "wrong", 1), ("aten::sin", "convert", 1)]
    line = next(gap for gap in result.gaps if gap.stage == "wrong").sites[0].line
    assert line - model.__code__.co_firstlineno == (2 if order == 1 else 1)


def test_a_failure_of_the_whole_model_is_reported_even_behind_a_gap(toy):
    toy(refused=[{"aten::erfinv"}, {"aten::sin", "aten::cos"}])
    assert gap_summary(check(Fn(lambda x: x.sin().cos()), torch.rand(3))) == [(WHOLE_MODEL, "convert", 0)]

    def model(x):
        x = x.erfinv().sin().exp().abs().neg().tanh()
        x = x.cos()
        return x.exp()

    behind = check(Fn(model), torch.rand(3))
    assert behind.gaps[1].sites[0].line == model.__code__.co_firstlineno + 2
    assert [(gap.op, gap.reason) for gap in behind.gaps] == [
        ("aten::erfinv", "no aten::erfinv"),
        (WHOLE_MODEL, "from aten::cos on: no aten::cos with aten::sin"),
    ]


def test_the_branch_not_taken_is_checked_and_its_cond_is_not_blamed(toy):
    toy(refused=[{"aten::cos"}])
    model = Fn(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))
    assert gap_summary(check(model, torch.ones(3))) == [("aten::cos", "convert", 1)]


def test_a_dynamic_axis_is_run_at_another_size(toy):
    toy(kernels={aten.mean.default: lambda x: x.sum() / 3})
    model, x = Fn(lambda x: x.exp().mean()), torch.rand(3)
    assert check(model, x).ok
    result = check(model, x, dynamic=["inputs_0:0=1..8"])
    assert gap_summary(result) == [("aten::mean", "wrong", 1)]
    assert result.gaps[0].reason.startswith("on inputs of size 4,")


def test_an_abort_is_a_gap_and_the_search_goes_on(toy):
    toy(kernels={aten.sin.default: lambda x: os.abort(), aten.cos.default: torch.clone})
    result = check(Fn(lambda x: x.sin().cos()), torch.rand(3))
    assert gap_summary(result) == [("aten::sin", "run", 1), ("aten::cos", "wrong", 1)]
    assert "SIGABRT" in result.gaps[0].reason


def test_a_hang_is_unknown_and_is_not_remembered(toy):
    model, x = Fn(lambda x: x.sin()), torch.rand(3)
    toy(kernels={aten.sin.default: lambda x: time.sleep(60)})
    result = check(model, x, timeout=2)
    assert (result.ok, gap_summary(result)) == (None, [("aten::sin", "run", 1)])
    toy()
    assert check(model, x).ok


def test_verdicts_are_cached_by_call_values_and_tool_version(toy):
    handler = toy(kernels={aten.abs.default: torch.clone})
    model = Fn(lambda x: x.abs())
    first = check(model, -torch.ones(3))
    attempts = len(handler.tried())
    assert (first.ok, check(model, -torch.ones(3)), len(handler.tried())) == (False, first, attempts)
    assert check(Fn(lambda x: x.abs().sin()), -torch.ones(3)).gaps[0].reason == first.gaps[0].reason
    assert "aten::abs" not in handler.tried()[attempts:]
    assert check(model, torch.ones(3)).ok
    toy(version="2")
    assert check(model, -torch.ones(3)).ok


def test_a_python_number_is_said_to_be_fixed(toy):
    toy()
    result = check(Fn(lambda x, temperature: x / temperature), torch.ones(3), 0.7)
    assert result.ok and ["is fixed at 0.7" in remark.reason for remark in result.remarks] == [True]


def test_random_outputs_are_neither_blamed_nor_called_executed(toy):
    toy()
    result = check(Fn(lambda x: (x + torch.rand_like(x), x.abs())), -torch.ones(3))
    assert (result.ok, result.evidence, len(result.remarks)) == (True, "converted", 1)
    toy(kernels={aten.abs.default: torch.clone}, version="2")
    assert gap_summary(check(Fn(lambda x: (torch.rand_like(x), x.abs())), -torch.ones(3))) == [
        ("aten::abs", "wrong", 1)
    ]


def test_the_model_and_its_inputs_are_left_as_they_were(toy):
    toy(refused=[{"aten::sum.dim_IntList"}])
    model, (x,) = CASES["read_then_mutate_input"]()
    before = x.clone()
    assert gap_summary(check(model, x)) == [("aten::sum.dim_IntList", "convert", 1)]
    assert torch.equal(x, before)
    norm = nn.BatchNorm1d(3).train()
    assert check(norm, torch.randn(4, 3)).ok
    assert norm.num_batches_tracked == 0


def test_a_model_that_eager_refuses_is_bad_input(toy):
    toy()
    with pytest.raises(opcarve.InputError, match=r"fails in eager PyTorch.*test_gaps\.py:\d+"):
        check(Fn(lambda x, index: x[index]), torch.rand(3), torch.tensor([7]))


def test_a_rewrite_is_offered_only_if_it_matches_eager(toy):
    toy(kernels={aten.abs.default: lambda x: x.clone() if x.dtype == torch.int64 else x.abs()})
    model = Fn(lambda x: x.abs())
    assert "float64" in check(model, torch.tensor([-3])).gaps[0].fix
    assert check(model, torch.tensor([-(2**60) - 1])).gaps[0].fix is None


def test_a_fixed_program_keeps_its_dynamic_axis_its_branches_and_its_lines(toy, tmp_path):
    toy(refused=[{"aten::silu"}, {"aten::erfinv"}])

    def model(x):
        return torch.cond(x.sum() > 0, nn.functional.silu, lambda x: x.erfinv(), (nn.functional.silu(x),))

    path = tmp_path / "fixed.pt2"
    result = opcarve.check(Fn(model), (torch.rand(3),), targets="toy", dynamic=["inputs_0:0=1..8"], fix=path)
    assert [rewrite.op for rewrite in result.fixed.rewrites] == ["aten::silu"]
    remaining = result.fixed.targets["toy"].gaps
    assert [(gap.op, gap.sites) for gap in remaining] == [("aten::erfinv", result.targets["toy"].gaps[-1].sites)]
    x = torch.rand(7)
    torch.testing.assert_close(torch.export.load(path).module()(x), nn.functional.silu(nn.functional.silu(x)))


def test_a_one_element_slice_does_not_stop_the_search():
    model = Fn(lambda x: torch.linalg.eigvalsh(x) * x[:1, 0].exp()).eval()
    gaps = opcarve.check(model, (torch.eye(2),), targets="core-aten").targets["core-aten"].gaps
    assert [gap.op for gap in gaps] == ["aten::linalg_eigvalsh"]


def planted_fault(*_):
    raise ZeroDivisionError("planted")


@pytest.mark.parametrize("step", ["call_values", "model_key"])
def test_a_fault_of_our_own_is_not_blamed_on_the_model(toy, monkeypatch, step):
    toy(refused=[{"aten::exp"}])
    monkeypatch.setattr(f"opcarve.capture.fingerprint.{step}", planted_fault)
    result = opcarve.check(Fn(lambda x: x.exp() + 1), (torch.ones(2),), targets="toy").targets["toy"]
    assert (result.ok, [gap.reason for gap in result.gaps]) == (False, ["no aten::exp"])
    if step == "call_values":
        assert "no fault of the model: ZeroDivisionError: planted" in result.remarks[0].reason


def test_a_fault_in_our_comparison_is_no_gap_of_the_target(toy, monkeypatch):
    toy()
    monkeypatch.setattr("opcarve.reference.sampled_program.compare", planted_fault)
    result = opcarve.check(Fn(torch.exp), (torch.ones(2),), targets="toy").targets["toy"]
    assert result.ok is None
    assert all("opcarve could not compare" in gap.reason for gap in result.gaps)


def test_native_has_a_gap_for_a_range_that_build_would_refuse():
    model = Fn(lambda x: x if x.shape[0] < 8 else x.long())
    result = opcarve.check(model, (torch.randn(4),), dynamic=["inputs_0:0=2..9"], targets="native", quick=True)
    assert "--dynamic inputs_0:0=2..7" in result.targets["native"].gaps[0].reason
