"""The passes that change how loops go through memory, and attention that a model spells out."""

import math
import random

import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

from cases.edge_cases import Fn
from native.csrc.sanitized import assert_cases_are_clean
from native.harness import assert_each_matches_eager, assert_equal, assert_matches_eager, built, kinds
from opcarve.native.passes.pipeline import watching


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Branches(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.first, self.last = nn.Conv2d(2, 16, 1), nn.Conv2d(sum(widths), 3, 3, 2, 1)
        self.branches = nn.ModuleList(nn.Conv2d(16, width, 1) for width in widths)
        self.mix = nn.Conv2d(sum(widths), sum(widths), 1)

    def forward(self, x):
        x = self.first(x)
        return self.last(self.mix(torch.cat([branch(x).relu() for branch in self.branches], 1)))


def test_branches_are_written_straight_into_their_concatenation():
    model = Branches(5, 16, 27).eval()
    network = built(model, randn(2, 2, 12, 11), dynamic=["x:0=1..4"])
    copies = [kernel for kernel in network.manifest["kernels"] if kernel["kind"] != "convolution"]
    assert not [kernel for kernel in copies if "aten::cat" in kernel["operators"]]
    for batch in (1, 3):
        x = randn(batch, 2, 12, 11)
        assert_equal(network(x), model(x))


def concatenations(count):
    """Return concatenations and paddings of parts that drivers compute or others read too, in any order of axes."""
    rng = random.Random(0)

    def case():
        axis, order, before = rng.randrange(3), rng.sample(range(3), 3), rng.choice([0, 2, -1])
        layer, width = nn.Linear(21, 21), rng.choice([1, 7, 16])

        def joined(layer, x):
            y = layer(x)
            whole = torch.cat([y.tanh(), x.narrow(axis, 1, width), layer(y)], axis).permute(order)
            whole = F.pad(whole, (before, 1), value=0.5)
            return whole.softmax(-1), whole.amax(0)

        return Fn(joined, layer), randn(17, 18, 21)

    return [case() for _ in range(count)]


def transposes(count):
    rng = random.Random(0)

    def case():
        shape = [rng.choice(sizes) for sizes in ([2, 3], [8, 9, 17], [1, 5, 16], [15, 31, 300])]
        order, bias = rng.sample(range(3), 3), randn(1)
        order.insert(rng.randrange(3), 3)
        return (
            (lambda x, y: (x.permute(order) * 2 + y + bias).exp()),
            randn(shape),
            randn([shape[axis] for axis in order]),
        )

    return [case() for _ in range(count)]


def long_sums():
    last = randn(2, 23, 25, 20)
    return [
        (lambda x: x.permute(0, 3, 1, 2).mean((2, 3)), last + 100),
        (lambda x: x.var(0), randn(1024, 9)),
        (lambda x: torch.cat([x.sum(0), x.sum(1)]), randn(513, 40)),
        *(
            (nn.Sequential(nn.Conv2d(3, 24, 1), nn.GroupNorm(groups, 24)), randn(2, 3, 23, 25) + 3)
            for groups in (1, 4, 24)
        ),
        (nn.GroupNorm(2, 6), randn(3, 6, 5) * 9 + 50),
    ]


def test_rearranged_loops_match_eager():
    network = assert_each_matches_eager(concatenations(6) + transposes(8) + long_sums())
    assert kinds(network).count("transpose") >= 4


def test_transposes_and_long_sums_stay_within_their_buffers(tmp_path):
    assert_cases_are_clean(transposes(4) + long_sums()[:1], tmp_path, "address,undefined")


@pytest.mark.sweep
def test_concatenations_of_drivers_results_stay_within_their_buffers(tmp_path):
    assert_cases_are_clean(concatenations(1), tmp_path, "address,undefined")


def test_a_transpose_and_a_long_sum_of_any_size():
    def model(x):
        return x.mT.relu(), x.sum(1)

    network = built(model, randn(2, 600, 30), dynamic=["inputs_0:1=2..700", "inputs_0:2=2..300"])
    assert kinds(network) == ["transpose", "reduction", "reduction"]
    for shape in [(2, 2, 2), (2, 700, 300), (2, 17, 257), (2, 256, 16)]:
        x = randn(shape)
        assert_equal(network(x), model(x), atol=1e-4)


def test_sums_over_all_pairs_store_no_partial_sums():
    network = built(lambda a, b: (a[:, :, None] - b[:, None]).abs().sum(0), randn(512, 40), randn(512, 40))
    assert kinds(network) == ["reduction"]


def test_parts_and_transposes_of_a_size_that_the_data_decide():
    def model(layer, x):
        rows = x[x[:, 0] > 0]
        return torch.cat([layer(rows), rows], 1).softmax(-1), rows.T.relu(), rows.sum(0)

    net = Fn(model, nn.Linear(20, 37))
    network = built(net, randn(2000, 20))
    assert "transpose" in kinds(network)
    for shift in (-9, -2, 9):
        x = randn(2000, 20) + shift
        assert_equal(network(x), net(x), atol=1e-4)


def spelled(q, k, v, bias):
    return ((q @ k.mT / 4 + bias) * 0.5).softmax(-1) @ v


def test_spelled_out_attention_never_stores_its_scores():
    def windows(q, k, v, bias):
        scores = (q @ k.mT).view(2, 3, 2, 9, 11) + bias[None, :, None]
        return F.dropout(scores.view(6, 2, 9, 11).softmax(-1), training=False) @ v

    hidden = randn(7, 33)
    hidden[2], hidden[3, 5:] = -math.inf, -math.inf
    cases = [
        (spelled, randn(2, 3, 7, 16), randn(2, 3, 33, 16), randn(2, 3, 33, 5), hidden),
        (spelled, randn(2, 3, 1, 8), randn(2, 1, 70, 8), randn(70, 20), randn(3, 1, 70)),
        (spelled, randn(1, 8), randn(9, 8), randn(9, 4), torch.full((9,), -math.inf)),
        (windows, randn(6, 2, 9, 8), randn(6, 2, 11, 8), randn(6, 2, 11, 8), randn(3, 9, 11)),
    ]
    kernel_kinds = kinds(assert_each_matches_eager(cases))
    assert kernel_kinds.count("attention") == len(cases) and not {"softmax", "matmul"} & set(kernel_kinds)


def test_what_only_resembles_attention_is_left_as_it_is():
    models = [
        lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).log_softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
        lambda q, k, v: (q @ k.mT).mT.softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v,
    ]
    network = assert_each_matches_eager([(model, randn(2, 9, 9), randn(2, 9, 9), randn(2, 9, 9)) for model in models])
    assert "attention" not in kinds(network)


def test_spelled_out_attention_of_any_length():
    def model(x):
        return spelled(x, x * 2, x + 1, torch.arange(x.shape[1]) / 9)

    network = assert_matches_eager(model, randn(2, 9, 16), dynamic=["inputs_0:1=1..80"])
    assert "attention" in kinds(network)
    for length in (1, 80):
        x = randn(2, length, 16)
        assert_equal(network(x), model(x))


def test_work_on_an_expanded_tensor_is_done_once_for_each_distinct_element():
    def scaled(x, rates):
        return x * rates[:, None, None].expand_as(x).exp().sin()

    programs = []
    with watching(lambda _, program: programs.append(program)):
        assert_matches_eager(scaled, randn(3, 50, 40), randn(3))
    assert [kernel.out.count for kernel in programs[-1].kernels] == [3, 6000]


def test_a_convolution_writes_straight_into_an_image_that_is_padded_on_one_side():
    """With a stride of 2 and an even size, the next window reaches past only the top and the left."""
    net = nn.Sequential(nn.Conv2d(16, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1, groups=2))
    network = built(net, randn(1, 16, 16, 16))
    first = next(kernel for kernel in network.manifest["kernels"] if kernel["kind"] == "convolution")
    assert "1" in [site["module"] for site in first["sites"]]
