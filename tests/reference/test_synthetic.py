"""Synthetic inputs keep what the examples show, at any size."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases.edge_cases import Fn
from opcarve.reference.synthetic import probe_inputs, sample_candidates


def most_varied(examples, lengths):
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
        inputs = candidate.inputs
        assert [tensor.dtype for tensor in inputs.values()] == [tensor.dtype for tensor in examples.values()]
        assert is_sorted(inputs["starts"]) and inputs["starts"][0] == 0 and inputs["starts"][-1] < count
        assert is_sorted(inputs["bounds"]) and inputs["bounds"][0] == 0 and inputs["bounds"][-1] <= count
        assert inputs["picks"].shape == (bags, 1) and inputs["picks"].max() < count
        assert (
            is_sorted(inputs["lengths"].flip(0)) and inputs["lengths"].min() >= 1 and inputs["lengths"].max() <= count
        )
        assert inputs["tokens"].min() >= 20 and inputs["tokens"].max() <= 999
    inputs = most_varied(examples, lengths)
    assert inputs["bounds"][-1] == inputs["lengths"][0] == count
    assert sorted(inputs["order"].tolist()) == inputs["positions"][0].tolist() == list(range(count))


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
    inputs = most_varied(examples, lengths | {"causal:0": length})
    for visible in (
        inputs["right"],
        inputs["left"].flip(1),
        ~inputs["padding"],
        inputs["unpadded"],
        inputs["scores"] / 1e9 + 1,
    ):
        assert visible.shape == (rows, length) and visible[:, 0].all() and is_sorted(-visible.long())
        assert set(visible.flatten().tolist()) == ({0, 1} if length > 1 else {1})
    assert torch.equal(inputs["causal"], torch.full((length, length), -torch.inf).triu(1))


@settings(max_examples=20)
@given(st.integers(2, 30))
def test_floats_change_within_their_range_and_keep_their_order_and_sum(length):
    examples = {
        "above_one": torch.tensor([4.0, 1.5, 9.0, 2.0]),
        "edges": torch.tensor([-2.0, 0.5, 1.0, 8.0]),
        "shares": torch.tensor([0.5, 0.1, 0.3, 0.1]),
    }
    inputs = most_varied(examples, {f"{name}:0": length for name in examples})
    assert inputs["above_one"].min() >= 1.5 and inputs["above_one"].max() < 9
    assert is_sorted(inputs["edges"]) and len(inputs["edges"].unique()) == length
    assert abs(inputs["shares"].sum() - 1) < 1e-6 and inputs["shares"].min() > 0


def test_a_derived_axis_keeps_its_relation_and_its_range():
    rows = torch.export.Dim("rows", min=2, max=3)
    args = torch.rand(3), torch.rand(6)
    program = torch.export.export(Fn(lambda a, b: a.repeat(2) + b), args, dynamic_shapes=(({0: rows}, {0: 2 * rows}),))
    samples = probe_inputs(program, dict(zip("ab", args, strict=True)))
    assert [[len(leaf) for leaf in sample] for sample in samples] == [[3, 6], [2, 4]]


def test_a_cache_keeps_its_values_while_the_other_inputs_vary():
    examples = {"x": torch.randn(4), "pool": torch.randn(2, 8)}
    varied = sample_candidates("run", examples, [{"pool:0": 3}], caches=["pool"])[-1][0].inputs
    assert torch.equal(varied["pool"], examples["pool"][[0, 1, 0]])
    assert not torch.equal(varied["x"], examples["x"])
