"""Every size in a range: exporting again, and the holes that remain."""

import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_equal, in_sweeps
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.native.frontend import coverage
from opcarve.native.frontend.axes import Axis
from opcarve.native.frontend.cache import FrontendCache
from opcarve.native.frontend.guards import guard_condition
from opcarve.native.frontend.holes import refuse_holes
from opcarve.native.frontend.served_ranges import ranges_without_holes
from opcarve.native.frontend.variants import lower_entries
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
    with pytest.raises(opcarve.InputError, match=r"export it again with inputs_0:0=7\.\.8;"):
        opcarve.build(program, out=tmp_path)
    network = opcarve.load(tmp_path)
    with pytest.raises(opcarve.InputError, match="traced for sizes where"):
        network(torch.ones(9))
    assert_equal(network(torch.ones(8)), torch.full((8,), 2.0))


def refusal_of(function, example, *dynamic):
    """Return what `build` says of the holes in these ranges, or None. Nothing is compiled."""
    entries = capture_entries(ModelRequest(Fn(function), (example,), dynamic=dynamic), may_specialise=True)
    try:
        refuse_holes(lower_entries(entries.captured, FrontendCache()))
    except opcarve.InputError as error:
        return str(error)
    return None


def padded_unless_a_multiple(x):
    return x if x.shape[1] % 32 == 0 else nn.functional.pad(x, (0, 1)).long()


@pytest.mark.parametrize(
    ("function", "dynamic", "cause", "remedy"),
    [
        in_sweeps(lambda x: x[:, : int(x.shape[1] * 0.7)] + 1, ["1=8..400"], "more than 16 exports", ["1=53..75"]),
        (lambda x: x if x.shape[0] < 8 else x.long(), ["0=2..9"], "0=9: the model returns other types", ["0=2..7"]),
        # Eager refuses the sizes that are nearest to the example's, and takes some further on.
        (lambda x: x.view(4, -1, 37).long() if x.shape[1] > 120 else x, ["1=2..400"], "1=148", ["1=2..120"]),
        (padded_unless_a_multiple, ["0=1..4", "1=50..640"], "% 32 == 0", ["0=1..4", "1=64..640/32"]),
    ],
)
def test_a_hole_is_refused_with_its_line_and_a_range_that_does(function, dynamic, cause, remedy):
    example = torch.randn(4, 64)
    refusal = refusal_of(function, example, *(f"inputs_0:{limits}" for limits in dynamic))
    assert cause in refusal and re.search(r"\(at \S*test_variants.py:\d+\)", refusal)
    offered = re.findall(r"--dynamic (\S+\d)", refusal)
    assert offered == [f"inputs_0:{limits}" for limits in remedy]
    assert refusal_of(function, example, *offered) is None


def test_a_python_loop_over_an_axis_gets_a_variant_a_length_up_to_the_limit(monkeypatch):
    def weighted_sum(x):
        return sum(x[row] * row for row in range(len(x)))

    monkeypatch.setattr(coverage, "MAX_VARIANTS", 3)
    assert refusal_of(weighted_sum, torch.randn(3), "inputs_0:0=2..4") is None
    assert "needs more than 3 exports" in refusal_of(weighted_sum, torch.randn(3), "inputs_0:0=2..5")


def test_a_cache_exports_and_decomposes_a_model_only_once():
    model = Fn(lambda x: x * 2 if x.shape[0] < 4 else x - 1)
    entries = capture_entries(ModelRequest(model, (torch.ones(3),), dynamic=["inputs_0:0=2..9"]), may_specialise=True)
    cache = FrontendCache()
    first, second = (lower_entries(entries.captured, cache) for _ in range(2))
    assert len(first) == 2
    for key, lowered in first.items():
        assert second[key].decomposed is lowered.decomposed and second[key].program is not lowered.program


def test_a_refused_range_leaves_an_earlier_build_and_exits_with_2(tmp_path, cli):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x + 1 if x.shape[0] < 8 else x.long()\n"
        "def model():\n"
        "    return Net(), (torch.ones(4),)\n"
    )
    command = "build", f"{tmp_path}/net.py:model", "-o", tmp_path / "out", "--dynamic", "x:0=2..9"
    assert cli(*command, "--allow-holes").returncode == 0
    refused = cli(*command)
    assert refused.returncode == 2 and "net.py:4" in refused.stderr and "--dynamic x:0=2..7" in refused.stderr
    assert_equal(opcarve.load(tmp_path / "out")(torch.ones(7)), torch.full((7,), 2.0))


def u_net(x):
    coarse = nn.functional.avg_pool1d(nn.functional.avg_pool1d(x, 2), 2)
    return torch.cat([coarse.repeat_interleave(4, -1), x], 1)


def test_sizes_that_eager_refuses_are_no_hole(tmp_path):
    result = opcarve.build(Fn(u_net), (torch.randn(1, 2, 16),), dynamic=["inputs_0:2=8..90"], out=tmp_path)
    assert not result.holes
    with pytest.raises(opcarve.InputError, match=r"inputs_0.shape\[2\] % 4 == 0; pad or resize .* multiple of 4"):
        opcarve.load(tmp_path)(torch.randn(1, 2, 18))


def test_declared_multiples_hold_for_tied_axes_too(tmp_path):
    model, examples = Fn(lambda x, y: u_net(torch.cat([x, y], 1))), (torch.randn(1, 2, 16), torch.randn(1, 1, 16))
    dynamic = {"inputs_0:2": (5, 90, 8), "inputs_1:2": (5, 90)}
    result = opcarve.build(model, examples, dynamic=dynamic, out=tmp_path)
    assert not result.variants and not result.verification.skipped
    for network in (opcarve.load(tmp_path), opcarve.compile(model, examples, dynamic=dynamic, handlers="aten")):
        for length in (8, 40, 88):
            inputs = torch.randn(1, 2, length), torch.randn(1, 1, length)
            assert_equal(network(*inputs), model(*inputs))
        with pytest.raises(opcarve.InputError, match="of 8"):
            network(torch.randn(1, 2, 12), torch.randn(1, 1, 12))


@given(st.lists(st.booleans(), min_size=48, max_size=48), st.integers(0, 47))
def test_the_offered_ranges_have_no_hole(is_hole, example):
    sizes = np.indices((4, 12)).reshape(2, -1) + 1
    is_hole = np.array(is_hole) & (np.arange(48) != example)
    axes = [Axis(f"x:{slot}", Size(slot, 1, high, sizes[slot, example]), 1, 0) for slot, high in enumerate((4, 12))]
    rows, columns = ranges_without_holes(axes, sizes[:, ~is_hole], sizes[:, is_hole]).values()
    assert not any(rows.takes(row) and columns.takes(column) for row, column in sizes[:, is_hole].T)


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
