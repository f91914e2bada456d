"""Values at the edges, where a decomposition or a faster algorithm parts from eager."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_equal, in_sweeps, kinds
from native.shared_build import SharedBuild
from opcarve.native.frontend import decompose

R = torch.randn
LOWEST = torch.finfo(torch.float32).min

BY_POSITION = {
    "index_add": lambda at: torch.zeros(3).index_add(0, at, torch.ones(1), alpha=2),
    "index_copy": lambda at: torch.zeros(2, 3).index_copy(1, at, torch.ones(2, 1)),
    "index_fill": lambda at: torch.zeros(3).index_fill(0, at, 5),
    "index_reduce": lambda at: torch.ones(3).index_reduce(0, at, torch.full((1,), 2.0), "prod"),
    "index_put": lambda at: torch.zeros(3).index_put((at,), torch.ones(1)),
    "one_hot": lambda at: F.one_hot(at, 3),
    "max_unpool": lambda at: F.max_unpool2d(torch.ones(1, 1, 1, 1), at.view(1, 1, 1, 1), (1, 3)),
    "nll_loss": lambda at: F.nll_loss(torch.arange(3.0)[None], at),
    "take_along_dim": lambda at: torch.take_along_dim(torch.arange(3.0), at, 0),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_a_position_is_refused_exactly_where_eager_raises():
    run = SharedBuild({function: [torch.tensor([1])] for function in BY_POSITION.values()})
    for (name, function), position in itertools.product(BY_POSITION.items(), (-4, -1, 2, 3)):
        try:
            expected = function(torch.tensor([position]))
        except (IndexError, RuntimeError):
            with pytest.raises(opcarve.InputError, match="out of range"):
                pytest.fail(f"{name} answered {run(function, torch.tensor([position]))} for {position}")
        else:
            assert_equal(run(function, torch.tensor([position])), expected)


def resize(x):
    sizes = [{"size": (4, 5)}, {"size": (4, 9)}, {"scale_factor": 2}, {"scale_factor": 0.7}, {"scale_factor": 1.1}]
    images = [F.interpolate(x, mode="bilinear", align_corners=a, **size) for size in sizes for a in (False, True)]
    return *images, F.interpolate(x[0], 11, mode="linear"), F.interpolate(x[None], (3, 4, 7), mode="trilinear")


def sample(x, grid):
    paddings = "zeros", "border", "reflection"
    images = [F.grid_sample(x, grid, mode, padding, False) for mode in ("bilinear", "nearest") for padding in paddings]
    volumes = [F.grid_sample(x[None], F.pad(grid, (0, 1))[None], "bilinear", padding, True) for padding in paddings]
    return *images, *volumes, F.grid_sample(x, grid, "bicubic", "zeros", True)


def norms(x):
    return F.layer_norm(x, (64,)), F.group_norm(x[:, None], 1), F.instance_norm(x[None]), F.rms_norm(x, (64,))


def spreads(x):
    pairs = torch.complex(x[:2], x[2:])
    return x.std(-1), x.std(0), x.std(), x.var(-1), torch.var_mean(x, 0), torch.std_mean(pairs, -1), pairs.var(-1)


def attend(query, key, value, mask):
    causal = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return causal, F.scaled_dot_product_attention(query, key, value, mask)


def attention_inputs():
    return [R(1, 1, 40, 16), R(1, 1, 40, 16), R(1, 1, 40, 16), torch.arange(40).expand(40, 40) < 30]


@pytest.fixture(scope="module")
def run():
    torch.manual_seed(0)
    return SharedBuild(
        {
            resize: [R(1, 2, 4, 5)],
            sample: [R(1, 1, 3, 3), R(1, 1, 4, 2)],
            norms: [R(4, 64)],
            spreads: [R(4, 64)],
            attend: attention_inputs(),
        }
    )


def test_resizing_keeps_infinities_and_nans_where_eager_does(run):
    x = R(1, 2, 4, 5)
    x[0, 0, :2, :2], x[0, 1, 2, 3], x[0, 1, 0, 0] = -math.inf, math.nan, math.inf
    assert_equal(run(resize, x), resize(x))


def test_grid_sample_follows_eager_on_coordinates_that_are_not_finite(run):
    x = R(1, 1, 3, 3)
    grid = torch.tensor([[[[math.nan, 0], [0, math.nan], [math.inf, 0], [0, -math.inf]]]])
    assert_equal(run(sample, x, grid), sample(x, grid))


def test_norms_take_rows_that_hold_the_lowest_float(run):
    x = R(4, 64)
    x[0, 5] = x[1, 3::4] = x[2, 40:] = LOWEST
    for actual, expected in zip(run(norms, x), norms(x), strict=True):
        # Eager's own sums overflow on some of these rows, and then it has no answer to compare with.
        answered = expected.isfinite()
        assert answered.sum() >= 2 * 64 and torch.from_numpy(actual).isfinite().all()
        assert_equal(actual[answered], expected[answered])


def test_std_and_var_take_values_whose_squares_leave_float32(run):
    x = R(4, 64)
    for scale in (1e-25, 1e19, 1e20, 1e35):
        assert_equal(run(spreads, x * scale), spreads(x * scale))


def test_attention_gives_nan_wherever_a_query_sees_one(run):
    """A NaN among the values that a causal mask hides may be left out, where eager multiplies it by zero."""
    clean = attention_inputs()
    for operand in range(3):
        inputs = [tensor.clone() for tensor in clean]
        inputs[operand][0, 0, 35, 0] = math.nan
        causal, masked = run(attend, *inputs)
        eager_causal, eager_masked = attend(*inputs)
        assert_equal((causal[..., 35:, :], masked), (eager_causal[..., 35:, :], eager_masked))
        finite = torch.from_numpy(causal[..., :35, :]).isfinite()
        assert_equal(causal[..., :35, :][finite], attend(*clean)[0][..., :35, :][finite])


def test_winograd_keeps_an_outlier_inside_its_window():
    images = {nn.Conv2d(32, 32, 3, padding=1): [R(2, 32, size, size)] for size in (8, 18, 26)}
    run = SharedBuild(images)
    assert kinds(run.network).count("winograd") == len(images)
    outliers, pixels = (1e3, 1e6, 1e30), [(0, 0), (3, 4), (5, 6)]
    for (layer, (x,)), outlier, (row, column) in itertools.product(images.items(), outliers, pixels):
        spiked = x.clone()
        spiked[1, 3, row, column] = outlier
        outside = torch.ones_like(x, dtype=torch.bool)
        outside[1, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = False
        with torch.no_grad():
            assert_equal(run(layer, spiked)[outside], layer(spiked)[outside], rtol=5e-4, atol=2e-4)


@pytest.mark.parametrize("precision", ["float32", in_sweeps("float16")])
def test_winograd_can_be_switched_off(cli, tmp_path, precision):
    torch.export.save(torch.export.export(nn.Conv2d(32, 32, 3), (R(1, 32, 18, 18),)), tmp_path / "conv.pt2")
    done = cli("build", tmp_path / "conv.pt2", "-o", tmp_path / "out", "--no-winograd", "--precision", precision)
    assert done.returncode == 0
    assert kinds(opcarve.load(tmp_path / "out")) == ["transpose", "convolution", "transpose"]


def test_a_decomposition_that_fails_costs_only_its_own_call_and_says_why(monkeypatch, tmp_path):
    def broken(*_):
        raise RuntimeError("it cannot be traced")

    further, airy = decompose.further_decompositions(), torch.ops.aten.special_airy_ai.default
    monkeypatch.setattr(decompose, "further_decompositions", lambda: further | {airy: broken})
    with pytest.raises(opcarve.UnservedError) as caught:
        opcarve.build(Fn(lambda x: (airy(x), torch.logaddexp2(x, x))), (R(9),), out=tmp_path)
    (gap,) = caught.value.gaps
    assert gap.op == "aten::special_airy_ai" and "it cannot be traced" in gap.reason
