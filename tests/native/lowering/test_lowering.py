"""Operators against eager, on the values and arguments where runtimes tend to differ."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opcarve
from cases import edge_cases
from native.harness import assert_each_matches_eager, assert_matches_eager, built

R = torch.randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_edge_cases_match_eager():
    cases = [factory() for factory in edge_cases.CASES.values()]
    assert_each_matches_eager([(model, *args) for model, args in cases])


def all_pairs(values):
    return torch.cartesian_prod(values, values).T.contiguous()


def test_special_values():
    values = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -1.5, 2.5, 3, -7]
    binary = (
        torch.maximum,
        torch.minimum,
        torch.fmax,
        torch.floor_divide,
        torch.remainder,
        torch.pow,
        torch.le,
        torch.ne,
    )
    unary = torch.relu, torch.round, torch.sign, torch.sigmoid, torch.isinf, torch.rsqrt, F.hardtanh, F.elu

    def forward(a, b):
        table = torch.stack([a, b], 1)
        return (
            [function(a, b) for function in binary],
            [function(a) for function in unary],
            [*table.max(1), table.argmin(1), table.sum(1), a.clamp(b, b + 1), *a.sort(stable=True, descending=True)],
            F.max_pool2d(table[None], (1, 2), return_indices=True),
        )

    dtypes = torch.float32, torch.float64, torch.bfloat16
    assert_each_matches_eager([(forward, *all_pairs(torch.tensor(values, dtype=dtype))) for dtype in dtypes])


def test_integers_wrap_divide_and_truncate_as_in_eager():
    def extreme_pairs(dtype):
        limits = torch.iinfo(dtype)
        values = [limits.min, limits.max, limits.max // 2 + 1, 1, 3, 7, -3 if limits.min else 9]
        a, b = all_pairs(torch.tensor(values, dtype=dtype))
        return a[b != 0], b[b != 0]

    def arithmetic(a, b):
        return (
            (a + b, a * b, a - b, -a, a.abs(), a // b, a % b, a / b, a**3),
            (a << (b & 7), a >> (b & 7), ~a ^ b, a.sum(), a.cumsum(0)),
        )

    def linspaces(end):
        """Eager truncates the ends before it finds the step."""
        return torch.linspace(4.3, end, 50, dtype=torch.int64), torch.linspace(4.3, -3, 50, dtype=torch.int64) + end

    cases = [(arithmetic, *extreme_pairs(dtype)) for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64)]
    assert_each_matches_eager([*cases, (linspaces, torch.tensor(-3))])


def test_order_statistics_running_extremes_and_searches_with_ties_and_nan():
    def running_extremes_and_modes(x, gaps):
        return gaps.cummax(1), gaps.cummin(0), x.long().cummax(-1), x.mode(1), x.mode(0).values, gaps.kthvalue(7)[0]

    x = torch.randint(4, (6, 11)).float()
    x[0, 3] = x[1, 2:6] = x[2] = math.nan
    x[3, :2] = -math.inf
    sought = torch.tensor([-1, 0, 1.5, 3, math.inf, math.nan]).repeat(6, 1)
    ties = torch.randint(4, (5, 9), generator=torch.Generator().manual_seed(0)).float()
    assert_each_matches_eager(
        [
            (lambda x: (*x.median(1), x.nanmedian(1).values, x.median(), x.nanmedian(), x.logcumsumexp(1)), x),
            (lambda x: x.nanmedian(1).indices, x[[0, 1, 3, 4, 5]]),  # Of a row of NaN, eager's index is arbitrary.
            (lambda x: torch.searchsorted(x, 1.5), torch.arange(5)),
            (lambda x, v: [torch.searchsorted(x, v, right=right) for right in (False, True)], x.sort().values, sought),
            (lambda x, v: torch.searchsorted(x, v, sorter=x.argsort(stable=True)), x, sought),
            (running_extremes_and_modes, ties, ties.where(ties != 2, math.nan)),
        ]
    )


def test_resampling():
    image, volume = R(2, 3, 9, 14), R(1, 2, 4, 5, 3)

    def resize(**options):
        return lambda x: F.interpolate(x, **options)

    def sample(*options):
        return lambda x, grid: F.grid_sample(x, grid, *options)

    sizes = {"size": (4, 19)}, {"scale_factor": 0.4}, {"size": (2, 3), "align_corners": True}
    cases = [(resize(mode=mode, antialias=True, **size), image) for mode in ("bilinear", "bicubic") for size in sizes]
    cases += [(resize(mode=mode, size=(5, 17)), image) for mode in ("nearest", "nearest-exact", "area", "bicubic")]
    cases += [(resize(mode="trilinear", scale_factor=1.5), volume), (resize(mode="linear", size=4), image[0])]
    for padding, corners in itertools.product(("zeros", "border", "reflection"), (False, True)):
        cases += [(sample("bicubic" if corners else "nearest", padding, corners), image, R(2, 3, 4, 2))]
        cases += [(sample("bilinear", padding, corners), volume, R(1, 2, 3, 2, 3))]
    # Bytes are resized in fixed point, and must equal eager's.
    picture = torch.randint(256, (1, 3, 23, 37), dtype=torch.uint8, generator=torch.manual_seed(0))
    sliver = picture[:, :, :2, :1].repeat(1, 2, 1, 1)
    sizes = {"size": (9, 50)}, {"size": (23, 20), "align_corners": True}, {"scale_factor": (1.02, 0.3)}
    for mode in ("bilinear", "bicubic"):
        cases += [(resize(mode=mode, **size), picture) for size in sizes]
        cases.append((resize(mode=mode, size=(7, 5)), sliver))
    assert_each_matches_eager(cases)


def test_layers():
    ids, offsets = torch.tensor([3, 1, 0, 1, 5, 2, 1]), torch.tensor([0, 2, 2, 6])

    class Bag(nn.Module):
        def __init__(self, mode):
            super().__init__()
            self.bag = nn.EmbeddingBag(6, 5, mode=mode, padding_idx=1)

        def forward(self, ids):
            return self.bag(ids, offsets)

    assert_each_matches_eager(
        [
            *((Bag(mode), ids) for mode in ("sum", "mean", "max")),
            *(
                (nn.Conv2d(2, 3, 3, padding=2, padding_mode=mode), R(1, 2, 4, 5))
                for mode in ("reflect", "replicate", "circular")
            ),
            (nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), R(1, 3, 6, 6)),
            (nn.AdaptiveAvgPool2d(1), R(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)),
            (nn.InstanceNorm2d(3, affine=True), R(2, 3, 5, 5)),
            (nn.AdaptiveMaxPool2d((3, 2), return_indices=True), R(1, 2, 7, 5)),
            (nn.Linear(20, 30).half(), R(4, 20).half()),
            (nn.Sequential(nn.Linear(20, 30), nn.LayerNorm(30), nn.GELU()).bfloat16(), R(4, 20).bfloat16()),
            (lambda x: (x.topk(3, 0), x.sort(1), F.pdist(x), torch.cdist(x, x[:2] + 1, 3)), R(9, 40)),
            (lambda x: x.sum(), torch.full((3_000_000,), 0.1)),
        ]
    )


@pytest.mark.parametrize(
    ("model", "op", "reason"),
    [
        (lambda x: torch.poisson(x.abs()), "aten::poisson", "make the numbers an input"),
        (lambda x: F.dropout(x, 0.5, training=True), "aten::dropout", "eval"),
        (
            lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
            "aten::scaled_dot_product_attention",
            "random",
        ),
        (lambda x: F.batch_norm(x, torch.zeros(4), torch.ones(4), training=True), "aten::batch_norm", "training mode"),
        (lambda x: x.repeat(1, 20).unique(dim=0), "aten::unique_dim", "more than 64 elements"),
        (
            lambda x: torch.no_grad()(torch.special.bessel_y0)(
                torch.enable_grad()(torch.special.airy_ai)(x.abs())
            ).sin(),
            "aten::special_airy_ai",
            "no native kernel",
        ),
    ],
)
def test_refusals_name_the_call_and_the_cause(model, op, reason):
    with pytest.raises(opcarve.UnservedError) as caught:
        built(model, R(4, 4))
    assert reason in {gap.op: gap.reason for gap in caught.value.gaps}[op]


def test_what_is_constant_needs_no_kernel():
    class Whiten(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(R(4, 4) + 4 * torch.eye(4))

        def forward(self, x):
            return x @ torch.linalg.pinv(self.matrix) + torch.special.airy_ai(self.matrix.abs())

    assert assert_matches_eager(Whiten(), R(4, 4)).manifest["operators"] == ["aten::add.Tensor", "aten::matmul"]


def test_bad_values_name_their_line_and_leave_the_context_usable():
    def forward(table, ids, divisor):
        rows = F.embedding(ids, table)
        return rows, table.index_put((ids - 5,), rows), ids // divisor

    table, ids, two = R(5, 3), torch.tensor([4, 0]), torch.tensor(2)
    network = built(forward, table, ids, two)
    first = forward.__code__.co_firstlineno
    for bad in (5, -1, 2**62, -(2**63)):
        with pytest.raises(
            opcarve.InputError, match=rf"index {bad} is out of range .* aten::embedding at test_lowering.py:{first + 1}"
        ):
            network(table, torch.tensor([0, bad]), two)
    with pytest.raises(
        opcarve.InputError, match=rf"division by zero in aten::floor_divide at test_lowering.py:{first + 2}"
    ):
        network(table, ids, torch.tensor(0))
    assert network(table, ids, two)[2].tolist() == [2, 0]
