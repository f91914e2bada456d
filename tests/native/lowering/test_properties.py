"""Random graphs and random index arithmetic."""

import itertools
import operator
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from native.harness import assert_each_matches_eager
from native.kernels import driver_cases
from native.lowering.random_graphs import random_graph
from opcarve.native.ir import index
from opcarve.native.ir.offsets import recombined
from opcarve.native.ir.terms import rewrite, substitute

BATCHES = int(os.environ.get("GRAPH_BATCHES", "3"))
"""`make graphs` runs many more."""


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_graphs_match_eager(batch):
    cases = [random_graph(seed) for seed in range(batch * 20, (batch + 1) * 20)]
    assert_each_matches_eager(cases, cpu=driver_cases.CPUS[batch % len(driver_cases.CPUS)], atol=2e-5)


SIZE = index.Size(0, 1, 5, 3)
VARIABLES = index.loops((4, 6, SIZE, SIZE + 1))
ATOMS = st.sampled_from([*VARIABLES, SIZE]) | st.integers(-9, 30)
DIVISORS = st.sampled_from([2, 3, 4, 6, 8, 12, 24, SIZE, SIZE + 1, 2 * SIZE, 4 * SIZE, SIZE * SIZE])
FORMULAS = st.recursive(
    ATOMS,
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.add, operator.sub, index.maximum]), inner, inner)
        | st.tuples(st.sampled_from([operator.mul, operator.mul, operator.floordiv, operator.mod]), inner, DIVISORS)
    ),
    max_leaves=6,
)


def _compute(formula, leaf):
    return (
        formula[0](_compute(formula[1], leaf), _compute(formula[2], leaf))
        if isinstance(formula, tuple)
        else leaf(formula)
    )


@settings(max_examples=300)
@given(FORMULAS, st.integers(1, 5), st.randoms())
def test_simplifying_an_index_never_changes_its_value(formula, size, rng):
    simplified = recombined(_compute(formula, lambda leaf: leaf))
    points = list(itertools.product(range(4), range(6), range(size), range(size + 1)))
    for point in [points[0], points[-1], *rng.sample(points, 4)]:
        values = {SIZE: size, **dict(zip(VARIABLES, point, strict=True))}

        def at_point(term, values=values):
            # Variables go first: their extents mention the size.
            return rewrite(substitute(term, {v: values[v] for v in VARIABLES}), lambda t: size if t is SIZE else t)

        exact = _compute(formula, at_point)
        assert at_point(simplified) == exact
        assert index.interval(simplified)[0] <= exact <= index.interval(simplified)[1]
