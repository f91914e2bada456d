"""Every size in a range: exporting again, and the holes that remain."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_equal
from opcarve.native.frontend.guards import guard_condition
from opcarve.native.ir.formulas import evaluate
from opcarve.native.ir.index import Size


class Paths(nn.Module):
    """Takes another path at 0, at 1, at multiples of 3 and above 10, and counts its calls on all of them."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.layer(x) * self.calls
        y = y * 2 if x.shape[0] % 3 == 0 else y - 1
        return (y[:10] if x.shape[0] > 10 else y).squeeze(), 7 if x.shape[0] > 10 else 0


@torch.no_grad()
def test_variants_serve_the_whole_range_over_one_state(tmp_path):
    model = Paths()
    result = opcarve.build(model, (torch.randn(6, 4),), dynamic=["x:0=0..14"], out=tmp_path)
    assert result.variants and not result.holes and not result.verification.skipped
    assert len(result.weights) == 1
    network = opcarve.load(tmp_path)
    for rows in range(15):
        x = torch.randn(rows, 4)
        assert_equal(network(x), model(x))


def test_an_exported_programs_holes_are_listed_and_refused(tmp_path):
    model = Fn(lambda x: x * 2 if x.shape[0] % 3 else x - 1)
    program = torch.export.export(model, (torch.randn(7),), dynamic_shapes=(({0: Dim.DYNAMIC(max=30)},),))
    (hole,) = opcarve.build(program, out=tmp_path, allow_holes=True).holes
    assert hole.startswith("inputs_0:0=3; inputs_0:0=6; inputs_0:0=9 and 7 more: the program was exported for sizes")
    (remark,) = opcarve.check(program, targets="native").targets["native"].remarks
    assert hole in remark.reason
    network = opcarve.load(tmp_path)
    with pytest.raises(opcarve.InputError, match="traced for sizes where"):
        network(torch.ones(9))
    assert_equal(network(torch.ones(8)), torch.full((8,), 2.0))


def holes_of(function, limits):
    found = opcarve.check(Fn(function), (torch.randn(4),), dynamic=[f"inputs_0:0={limits}"], targets="native")
    return [remark.reason for remark in found.targets["native"].remarks]


def test_a_hole_says_why_it_is_one():
    assert holes_of(lambda x: x.view(-1, 2), "2..9") == []
    (hole,) = holes_of(lambda x: x if x.shape[0] < 8 else x.long(), "2..9")
    assert "inputs_0:0=8; inputs_0:0=9: the model returns other types" in hole


def test_a_python_loop_over_an_axis_gets_a_variant_a_length_up_to_the_limit():
    assert holes_of(lambda x: sum(x[i] * i for i in range(len(x))), "2..5") == []
    model = Fn(lambda x: sum(x[i] * i for i in range(len(x))))
    found = opcarve.check(model, (torch.randn(4),), dynamic=["inputs_0:0=2..50"], targets="native")
    assert not found.ok and "holds only where inputs_0.shape[0] is 4" in found.targets["native"].gaps[0].reason


GUARDS = [
    "math.ceil(N / 2) * 2 - N == 0",
    "math.trunc(0.7 * float(N)) > N // 2 + 3",
    "(4 - N % 4) % 4 != 0 or not N > 40",
    "max(1, (N - 3) // 5) <= min(N, 7)",
    "2 <= round(N / 4) < 9",
]


@given(st.sampled_from(GUARDS), st.integers(0, 100))
def test_a_guard_means_what_python_makes_of_it(guard, length):
    condition = guard_condition(guard.replace("N", "L['x'].size()[0]"), {"x:0": Size(0, 0, 100, 5)})
    assert bool(evaluate(condition, lambda _: length)) == eval(guard, {"math": math, "N": length})
