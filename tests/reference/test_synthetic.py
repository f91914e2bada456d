"""Invented inputs keep what the examples show, at any size."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opcarve.reference.synthetic import sample_candidates


def boldest(examples, lengths):
    return sample_candidates("run", examples, [lengths])[-1][0].inputs


def is_sorted(values):
    return torch.equal(values, values.sort().values)


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(2, 40))
def test_offsets_and_indices_follow_the_axis_that_they_point_into(count, bags):
    examples = {
        "values": torch.zeros(12, 3),
        "starts": torch.tensor([0, 2, 2, 9]),
        "bounds": torch.tensor([0, 3, 4, 12], dtype=torch.int32),
        "picks": torch.tensor([[7], [1], [7], [3]]),
        "order": torch.randperm(12, generator=torch.Generator().manual_seed(0)),
        "positions": torch.arange(12)[None],
        "lengths": torch.tensor([12, 9, 9, 2]),
        "tokens": torch.tensor([500, 20, 999, 20]),
    }
    lengths = {f"{name}:0": bags for name in ("starts", "bounds", "picks", "lengths", "tokens")}
    lengths |= {"values:0": count, "order:0": count, "positions:1": count}
    for candidate in sample_candidates("run", examples, [lengths])[-1]:
        made = candidate.inputs
        assert [each.dtype for each in made.values()] == [each.dtype for each in examples.values()]
        assert is_sorted(made["starts"]) and made["starts"][0] == 0 and made["starts"][-1] < count
        assert is_sorted(made["bounds"]) and made["bounds"][0] == 0 and made["bounds"][-1] <= count
        assert made["picks"].shape == (bags, 1) and made["picks"].max() < count
        assert is_sorted(made["lengths"].flip(0)) and made["lengths"].min() >= 1 and made["lengths"].max() <= count
        assert made["tokens"].min() >= 20 and made["tokens"].max() <= 999
    made = boldest(examples, lengths)
    assert made["bounds"][-1] == made["lengths"][0] == count
    assert sorted(made["order"].tolist()) == made["positions"][0].tolist() == list(range(count))


@settings(max_examples=40)
@given(st.integers(1, 9), st.integers(1, 20))
def test_masks_stay_masks_of_their_kind(rows, length):
    kept = torch.arange(5) < torch.tensor([[5], [3], [4]])
    examples = {
        "right": kept.long(),
        "left": kept.flip(1).float(),
        "padding": ~kept,
        "unpadded": torch.ones(3, 5, dtype=torch.int64),
        "scores": torch.zeros(3, 5).masked_fill(~kept, -1e9),
        "causal": torch.full((5, 5), -torch.inf).triu(1),
    }
    lengths = {f"{name}:{axis}": size for name in examples for axis, size in enumerate((rows, length))}
    made = boldest(examples, lengths | {"causal:0": length})
    for visible in (made["right"], made["left"].flip(1), ~made["padding"], made["unpadded"], made["scores"] / 1e9 + 1):
        assert visible.shape == (rows, length) and visible[:, 0].all() and is_sorted(-visible.long())
        assert set(visible.flatten().tolist()) == ({0, 1} if length > 1 else {1})
    assert torch.equal(made["causal"], torch.full((length, length), -torch.inf).triu(1))


@settings(max_examples=20)
@given(st.integers(2, 30))
def test_floats_change_within_their_range_and_keep_their_order_and_sum(length):
    examples = {
        "above_one": torch.tensor([4.0, 1.5, 9.0, 2.0]),
        "edges": torch.tensor([-2.0, 0.5, 1.0, 8.0]),
        "shares": torch.tensor([0.5, 0.1, 0.3, 0.1]),
    }
    made = boldest(examples, {f"{name}:0": length for name in examples})
    assert made["above_one"].min() >= 1.5 and made["above_one"].max() < 9
    assert is_sorted(made["edges"]) and len(made["edges"].unique()) == length
    assert abs(made["shares"].sum() - 1) < 1e-6 and made["shares"].min() > 0
