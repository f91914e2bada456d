"""Find the steps that models spell out in small operators: RMSNorm and rotary embedding.

Matching is on what the loops compute, so it does not matter which operators, views or order of operands spelled it.
"""

from collections.abc import Iterator, Mapping

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.building import Builder, assign, building, compute, result_of
from opcarve.native.ir.index import Index
from opcarve.native.ir.program import Map, Program
from opcarve.native.ir.steps import RmsNorm, Rotary, TypedStep
from opcarve.native.ir.terms import substitute
from opcarve.native.ir.values import Apply, Branch, Constant, Reduce, Value, is_constant, ordered


class _Match:
    """One attempt to see a typed step in the loops that lead to `last`."""

    def __init__(self, last: Map, producers: Mapping[Buffer, Map]) -> None:
        self.last, self.producers = last, producers
        self.column = last.store.variables[-1]
        self.parts = [last]
        """The loops that the step would stand for."""

    def _unfolded(self, value: Value, through: list[Map]) -> Value:
        """The first real operation behind views, and behind conversions that a step's own arithmetic makes needless."""
        while True:
            if isinstance(value, Load) and (producer := self.producers.get(value.buffer)):
                through.append(producer)
                value = producer.store.value_at(value.index)
            elif isinstance(value, Apply) and value.name == "cast" and self._loses_nothing(value):
                value = value.operands[0]
            else:
                return value

    def _loses_nothing(self, cast: Apply) -> bool:
        working = dtypes.computed_in(self.last.out.dtype)
        return cast.dtype in (working, self.last.out.dtype) and dtypes.computed_in(cast.operands[0].dtype) == working

    def inside(self, value: Value) -> Value:
        return self._unfolded(value, self.parts)

    def operands(self, name: str, value: Value) -> Iterator[tuple[Value, ...]]:
        """The operands of `value`, if it is that primitive; of a sum or a product, in both orders."""
        if isinstance(found := self.inside(value), Apply) and found.name == name:
            yield found.operands
            if name in ("add", "mul"):
                yield found.operands[::-1]

    def is_element(self, value: Value, x: Value, column: Index) -> bool:
        """Whether `value` is `x` at another column of the same row."""
        return self._unfolded(value, []) is self._unfolded(substitute(x, {self.column: column}), [])

    def tensor(self, value: Value) -> Buffer:
        variables = self.last.store.variables
        return compute(self.last.out.shape, lambda *i: substitute(value, dict(zip(variables, i, strict=True))))


def _quotients_by_roots(match: _Match) -> Iterator[tuple[Value, Value]]:
    """`x` and `y`, where the result is `x / sqrt(y)` or `x * (1 / sqrt(y))`."""
    result = match.last.store.value
    quotients = list(match.operands("div", result))
    for x, factor in match.operands("mul", result):
        quotients += [(x, root) for one, root in match.operands("div", factor) if is_constant(one, 1)]
    for x, root in quotients:
        yield from ((x, y) for (y,) in match.operands("sqrt", root))


def _is_mean_square(match: _Match, mean: Value, x: Value) -> bool:
    width = match.column.extent
    for total, divisor in match.operands("div", mean):
        summed = match.inside(total)
        if not isinstance(summed, Reduce) or summed.combine != "add" or len(summed.variables) != 1:
            continue
        (column,) = summed.variables
        if isinstance(width, int) and column.extent == width and is_constant(divisor, width):
            factors = match.operands("mul", summed.body)
            return any(all(match.is_element(each, x, column) for each in pair) for pair in factors)
    return False


def _rms_norm(match: _Match) -> TypedStep | None:
    for x, padded_mean in _quotients_by_roots(match):
        for mean, epsilon in match.operands("add", padded_mean):
            if isinstance(epsilon, Constant) and _is_mean_square(match, mean, x):
                return RmsNorm(match.tensor(x), epsilon.number)
    return None


def _has_halves_turned(match: _Match, turned: Value, x: Value) -> bool:
    """Whether `turned` is `cat(-second half of x, first half of x)`."""
    column, half, joined = match.column, match.column.extent // 2, match.inside(turned)
    if column.extent != 2 * half or not isinstance(joined, Branch) or joined.condition is not ordered(half, column):
        return False
    negated = match.operands("neg", joined.otherwise)
    return match.is_element(joined.then, x, column - half) and any(
        match.is_element(second, x, column + half) for (second,) in negated
    )


def _rotary(match: _Match) -> TypedStep | None:
    for straight, crossed in match.operands("add", match.last.store.value):
        for x, cos in match.operands("mul", straight):
            for turned, sin in match.operands("mul", crossed):
                if _has_halves_turned(match, turned, x):
                    return Rotary(match.tensor(x), match.tensor(cos), match.tensor(sin))
    return None


def _is_arithmetic(step: Map) -> bool:
    """A view or a conversion of a pattern's result would match too, and repeat it."""
    value = step.store.value
    while isinstance(value, Apply) and value.name == "cast":
        value = value.operands[0]
    return isinstance(value, Apply) and step.out.rank > 0 and step.out.dtype in dtypes.FLOATS


def recognise_steps(program: Program) -> None:
    """The loops that a step replaces stay for whatever else reads them, and are otherwise dead."""
    steps, program.steps = program.steps, []
    producers: dict[Buffer, Map] = {}
    with building(program) as builder:
        for step in steps:
            if isinstance(step, Map) and step.out.role == "temporary" and not step.out.pinned:
                builder.inherit_from(step)
                if _is_arithmetic(step) and _replace(step, producers, builder):
                    continue
                producers[step.out] = step
            program.steps.append(step)


def _replace(step: Map, producers: Mapping[Buffer, Map], builder: Builder) -> bool:
    for pattern in (_rms_norm, _rotary):
        match = _Match(step, producers)
        if found := pattern(match):
            builder.origins = tuple(dict.fromkeys(each for part in reversed(match.parts) for each in part.origins))
            assign(step.out, result_of(found))
            return True
    return False
