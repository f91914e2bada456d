"""Finds the typed steps that models spell out in small operators: RMSNorm and rotary embedding.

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
from opcarve.native.passes.dataflow import merged_origins


class _Match:
    """A _Match is one attempt to see a typed step in the loops that lead to `last`."""

    def __init__(self, last: Map, producers: Mapping[Buffer, Map]) -> None:
        self.last, self.producers = last, producers
        self.column = last.store.variables[-1]
        self.loops = [last]
        """The loops that the step would stand for."""

    def _unfolded(self, value: Value, through: list[Map]) -> Value:
        """Return the first real operation behind views and lossless casts, adding the loops on the way to `through`."""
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
        """Return the operation behind a value, and count the loops on the way as part of the match."""
        return self._unfolded(value, self.loops)

    def operands(self, name: str, value: Value) -> Iterator[tuple[Value, ...]]:
        """Yield the operands of `value` if it is the primitive `name`, and for a sum or a product, both orders."""
        operation = self.inside(value)
        if isinstance(operation, Apply) and operation.name == name:
            yield operation.operands
            if name in ("add", "mul"):
                yield operation.operands[::-1]

    def is_element(self, value: Value, x: Value, column: Index) -> bool:
        """Return whether `value` is `x` at another column of the same row."""
        return self._unfolded(value, []) is self._unfolded(substitute(x, {self.column: column}), [])

    def tensor(self, value: Value) -> Buffer:
        """Return a new buffer, in the result's shape, whose elements are `value`."""
        variables = self.last.store.variables
        return compute(self.last.out.shape, lambda *at: substitute(value, dict(zip(variables, at, strict=True))))


def _quotients_by_roots(match: _Match) -> Iterator[tuple[Value, Value]]:
    """Yield each `x` and `y` for which the result is `x / sqrt(y)` or `x * (1 / sqrt(y))`."""
    result = match.last.store.value
    quotients = list(match.operands("div", result))
    for x, factor in match.operands("mul", result):
        quotients += [(x, root) for one, root in match.operands("div", factor) if is_constant(one, 1)]
    for x, root in quotients:
        yield from ((x, y) for (y,) in match.operands("sqrt", root))


def _is_mean_square(match: _Match, mean: Value, x: Value) -> bool:
    """Return whether `mean` is the mean of the squares of the row of `x`."""
    width = match.column.extent
    for total, divisor in match.operands("div", mean):
        summed = match.inside(total)
        if not isinstance(summed, Reduce) or summed.combine != "add" or len(summed.variables) != 1:
            continue
        (column,) = summed.variables
        if isinstance(width, int) and column.extent == width and is_constant(divisor, width):
            factors = match.operands("mul", summed.body)
            return any(all(match.is_element(factor, x, column) for factor in pair) for pair in factors)
    return False


def _rms_norm(match: _Match) -> TypedStep | None:
    for x, radicand in _quotients_by_roots(match):
        for mean, epsilon in match.operands("add", radicand):
            if isinstance(epsilon, Constant) and _is_mean_square(match, mean, x):
                return RmsNorm(match.tensor(x), epsilon.number)
    return None


def _is_rotate_half(match: _Match, rotated: Value, x: Value) -> bool:
    """Return whether `rotated` is `cat(-second half of x, first half of x)`, which transformers calls rotate_half."""
    column, half = match.column, match.column.extent // 2
    joined = match.inside(rotated)
    if column.extent != 2 * half or not isinstance(joined, Branch) or joined.condition is not ordered(half, column):
        return False
    if not match.is_element(joined.then, x, column - half):
        return False
    return any(match.is_element(negated, x, column + half) for (negated,) in match.operands("neg", joined.otherwise))


def _rotary(match: _Match) -> TypedStep | None:
    for straight, crossed in match.operands("add", match.last.store.value):
        for x, cos in match.operands("mul", straight):
            for rotated, sin in match.operands("mul", crossed):
                if _is_rotate_half(match, rotated, x):
                    return Rotary(match.tensor(x), match.tensor(cos), match.tensor(sin))
    return None


def _is_arithmetic(step: Map) -> bool:
    """Return whether a loop computes floats. A mere view or cast of a pattern's result would match it again."""
    value = step.store.value
    while isinstance(value, Apply) and value.name == "cast":
        value = value.operands[0]
    return isinstance(value, Apply) and step.out.rank > 0 and step.out.dtype in dtypes.FLOATS


def recognise_steps(program: Program) -> None:
    """Add a typed step for each pattern. Its loops stay for whatever else reads them, and are otherwise dead."""
    steps, program.steps = program.steps, []
    producers: dict[Buffer, Map] = {}
    with building(program) as builder:
        for step in steps:
            if isinstance(step, Map) and step.out.role == "temporary" and not step.out.pinned:
                builder.inherit_from(step)
                if _is_arithmetic(step) and _replace_by_typed_step(step, producers, builder):
                    continue
                producers[step.out] = step
            program.steps.append(step)


def _replace_by_typed_step(step: Map, producers: Mapping[Buffer, Map], builder: Builder) -> bool:
    """Add the typed step that computes the loop's result, and return whether there is one."""
    for pattern in (_rms_norm, _rotary):
        match = _Match(step, producers)
        if typed := pattern(match):
            builder.origins = merged_origins(reversed(match.loops))
            assign(step.out, result_of(typed))
            return True
    return False
