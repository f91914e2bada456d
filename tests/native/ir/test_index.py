"""Simplifying random index arithmetic."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from opcarve.native.ir import index
from opcarve.native.ir.offsets import recombined
from opcarve.native.ir.terms import rewrite, substitute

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
    """Evaluate a tree of (operator, left, right), passing each of its leaves through `leaf`."""
    if not isinstance(formula, tuple):
        return leaf(formula)
    operation, left, right = formula
    return operation(_compute(left, leaf), _compute(right, leaf))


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
