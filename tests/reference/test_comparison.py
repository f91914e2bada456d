"""The comparator tells rounding from a fault. The results are made by hand, so that nothing is compiled."""

import numpy as np
import pytest
import torch
from torch import nn

from cases.edge_cases import Fn
from opcarve.reference.comparison import Comparator
from opcarve.reference.eager import EagerReference, ReferenceEntry
from opcarve.reference.exported_run import ExportedRun
from opcarve.reference.sampled_program import SampledProgram
from opcarve.reference.samples import Sample, round_robin
from opcarve.reference.tolerance import ElementTolerance, Tolerance, times_as_far


def entry_of(module, x):
    return ReferenceEntry(program=torch.export.export(module, (x,)), eager=module, python_state=(), outputs=["y"])


def sample(x, entry="run"):
    return Sample(entry=entry, inputs={"x": x}, origin="user", label="the sample")


def comparing_with(function, x):
    """Return a function from a runtime's output to the cause of its refusal or None, and eager's output."""
    reference = EagerReference({"run": entry_of(Fn(function), x)})
    expected, _ = reference.run([[sample(x)]])

    def cause(output, **tolerance):
        fault = Comparator(reference, expected, Tolerance(**tolerance)).compare([{"y": output.numpy()}]).fault
        return fault and fault.cause

    return cause, expected[0].values["y"]


def cancelling(x):
    return (x.float() + 1e4) - 1e4


X = torch.randn(1000, generator=torch.Generator().manual_seed(0))


def test_the_factor_parts_right_from_rounding_from_wrong():
    cause, eager = comparing_with(cancelling, X)
    causes = {times: cause(X - times * (eager - X)) for times in (0, 1, 3.9, 4.5, 15, 17)}
    assert causes == {0: None, 1: None, 3.9: None, 4.5: "rounding", 15: "rounding", 17: "divergence"}
    assert (cause(X, rtol=1e-5), cause(X, rtol=2e-4), cause(X + 1, rtol=1e-5)) == ("rounding", None, "divergence")


def test_where_rounding_decides_the_result_being_as_near_as_eager_proves_nothing():
    cause, eager = comparing_with(lambda x: torch.sin(x.exp() * 1e9), X)
    assert (cause(eager), cause(eager.flip(0))) == (None, "unstable")
    assert cause(torch.sin(X.double().exp() * 1e9).float()) is None


def test_a_sum_that_eager_rounds_luckily_is_compared_with_its_other_roundings():
    """Eager's sum here is exact, and the model magnifies its last bit, which is 2**-14, to 0.06."""
    terms = torch.tensor([1000.0, 0.25, 0.5]).expand(4, 3)
    cause, eager = comparing_with(lambda x: (x.sum(1) - 1000.75) * 1024 + 10, terms)
    last_bit = torch.tensor([2.0**-4, 0, 0, 0])
    assert [cause(eager + bits * last_bit) for bits in (1, 4, 5)] == [None, None, "divergence"]


def test_one_outlier_or_nan_of_eagers_excuses_little():
    tolerance, exact = ElementTolerance(rtol=0, atol=1), np.zeros(100)
    for outlier in (1e6, np.inf, np.nan):
        eager = np.append(outlier, np.full(99, 0.1))
        assert times_as_far([eager], [eager], [exact], tolerance) <= 1
        assert times_as_far([np.append(np.full(3, 50.0), np.zeros(97))], [eager], [exact], tolerance) == 500


def test_a_model_that_reads_bits_gets_no_excuse_from_float64():
    cause, eager = comparing_with(lambda x: x.view(torch.int32).float().sum(), X)
    assert (cause(eager), cause(eager * 1.01)) == (None, "divergence")


@pytest.mark.parametrize("choose", [torch.argmax, lambda y: y.argsort(descending=True, stable=True)[0]])
def test_values_within_rounding_tie_but_a_wrong_choice_among_equal_ones_is_a_fault(choose):
    def thirds(x):
        return choose(x[0] / 3 + x[1] / 7)

    near, _ = comparing_with(thirds, torch.tensor([[1, 0, 0], [0, 7 / 3, 1]]))
    assert "tie" in {near(torch.tensor(0)), near(torch.tensor(1))} <= {None, "tie"}
    assert near(torch.tensor(2)) == "divergence"
    equal, eager = comparing_with(thirds, torch.tensor([[1.0, 1, 0], [0, 0, 1]]))
    assert (eager, equal(torch.tensor(1))) == (0, "divergence")


@pytest.mark.parametrize("gap", [1e-7, 0.1])
def test_a_divergence_names_the_near_ties_that_may_explain_it(gap):
    x = 1 + gap * torch.arange(4.0)
    reference = EagerReference({"run": entry_of(Fn(lambda x: (x / 3).topk(4).indices), x)})
    expected, _ = reference.run([[sample(x)]])
    fault = Comparator(reference, expected, Tolerance()).compare([{"y": np.array([1, 3, 0, 2])}]).fault
    assert fault.cause == "divergence" and ("several ties in aten::topk" in fault.problem) == (gap < 1e-6)


def test_a_threshold_that_an_input_meets_exactly_is_no_tie():
    x = torch.tensor([0.25, 0.5, 0.75])
    assert comparing_with(lambda x: x > 0.5, x)[0](x >= 0.5) == "divergence"


def test_float64_reaches_casts_factories_and_branches():
    def model(x):
        with torch.autocast("cpu", enabled=False):
            x = x + torch.zeros(1000)
        return torch.cond(x.sum() > -1e9, cancelling, torch.neg, (x,))

    (result,) = ExportedRun(EagerReference({"run": entry_of(Fn(model), X)}), [sample(X)], in_float64=True).outcomes
    torch.testing.assert_close(result["y"], X.double(), rtol=0, atol=1e-11)


class Memory(nn.Module):
    def __init__(self, total, writes):
        super().__init__()
        self.register_buffer("total", total)
        self.writes, self.gain = writes, nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.total.add_(x) * self.gain if self.writes else self.total * x


def test_entries_run_in_turn_on_shared_state_which_is_put_back():
    total, one = torch.zeros(2), torch.ones(1)
    writer = Memory(total[1:], writes=True)
    reference = EagerReference({"write": entry_of(writer, one), "read": entry_of(Memory(total[1:], writes=False), one)})
    samples = round_robin([[sample(one, "write")] * 3, [sample(10 * one, "read")] * 2])

    def outputs_of_every_run():
        runs = [ExportedRun(reference, samples, in_float64=wide).outcomes for wide in (False, True)]
        runs.append([result.values for result in reference.run([[candidate] for candidate in samples])[0]])
        return [[values["y"].item() for values in run] for run in runs]

    assert outputs_of_every_run() == [[1, 10, 2, 20, 3]] * 3
    assert not total.any() and writer.gain == 1


def test_check_too_takes_rounding_for_right():
    module = Fn(cancelling)
    sampled = SampledProgram(torch.export.export(module, (X,)), [[X]], module)
    assert sampled.mismatch(lambda leaves: leaves) is None
    assert "elements differ" in sampled.mismatch(lambda leaves: [leaves[0] * 1.01])
