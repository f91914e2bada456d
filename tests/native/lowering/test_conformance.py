"""A seeded slice of `make conformance`."""

import random
from pathlib import Path

import pytest

from native.lowering.conformance import entries, run_entry
from native.lowering.operator_page import page
from torches import on_recorded_torch

ALWAYS = ["div.floor_rounding", "index_put", "nn.functional.avg_pool2d", "scatter_reduce.mean"]
DTYPES = ["float32", "float32", "float64", "int64", "uint8", "bool", "bfloat16"]


@pytest.mark.parametrize("name", ALWAYS)
def test_entries_that_must_match(name):
    assert {kind for kind, _ in run_entry(name, "float32", limit=8)} == {"match"}


@pytest.mark.parametrize("count", [4, pytest.param(30, marks=pytest.mark.sweep)])
def test_a_seeded_slice_has_nothing_wrong(count):
    rng = random.Random(0)
    outcomes = [
        (name, kind, detail)
        for name in rng.sample(sorted(entries()), count)
        for kind, detail in run_entry(name, rng.choice(DTYPES), limit=4)
    ]
    assert [(name, kind, detail) for name, kind, detail in outcomes if kind not in ("match", "drawn", "refused")] == []
    assert sum(kind == "match" for _, kind, _ in outcomes) > len(outcomes) / 2


@on_recorded_torch
def test_the_operator_page_is_current():
    assert (Path(__file__).parents[3] / "docs/operators.md").read_text() == page(), "run `make docs`"
