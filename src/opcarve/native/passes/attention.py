"""Find what a model knows of its attention and does not say: which heads share their keys, and which keys are seen.

Models repeat each key head for its group of queries, widen a float16 cache, and spell "causal" as a mask that compares
positions. All three show in the loops that define the operands, whichever operators wrote them.
"""

import math
from collections.abc import Iterator, Sequence

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.building import building, compute
from opcarve.native.ir.index import Index, at_most, free, loop, loops, maximum, minimum, positions, stride
from opcarve.native.ir.program import Program
from opcarve.native.ir.steps import Attention
from opcarve.native.ir.terms import substitute
from opcarve.native.ir.unfold import Definitions
from opcarve.native.ir.values import Apply, Constant, Count, Value, constant, is_constant, where
from opcarve.native.ir.views import broadcast


def _stored(element: Value, definitions: Definitions) -> Value:
    """An element as memory holds it: behind views, and behind a widening from float16."""
    element = definitions.behind_views(element)
    cast = definitions.unfolded(element)
    if isinstance(cast, Apply) and (cast.name, cast.dtype) == ("cast", torch.float32):
        (narrow,) = cast.operands
        if narrow.dtype == torch.float16:
            return definitions.behind_views(narrow)
    return element


def _repeats(x: Buffer, definitions: Definitions) -> int:
    """How many neighbouring heads are one and the same."""
    heads = x.shape[-3] if x.rank >= 3 else 1
    index = positions(loops(x.shape))
    for count in range(heads, 1, -1) if isinstance(heads, int) else ():
        if heads % count == 0:
            (group,), member = positions([loop(heads // count)]), loop(count)
            if member not in _stored(x[(*index[:-3], group * count + member, *index[-2:])], definitions).free:
                return count
    return 1


def _without_repeats(x: Buffer, count: int, definitions: Definitions) -> Buffer:
    if count == 1:
        return compute(x.shape, lambda *index: _stored(x[index], definitions))
    shape = *x.shape[:-3], x.shape[-3] // count, *x.shape[-2:]
    return compute(shape, lambda *i: _stored(x[(*i[:-3], i[-3] * count, *i[-2:])], definitions))


def _has_adjacent_rows(x: Buffer, definitions: Definitions) -> bool:
    """Whether each head is one stretch of a buffer whose layout no later pass chooses."""
    *_, row, column = variables = loops(x.shape)
    element = _stored(x[positions(variables)], definitions)
    if not isinstance(element, Load) or not (element.buffer.pinned or element.buffer.role in ("state", "input")):
        return False
    address = element.buffer.locate(element.index)[1]
    return (stride(address, row), stride(address, column)) == (column.extent, 1)


def _conditions(visible: Value, definitions: Definitions) -> Iterator[Value]:
    """The terms of an `and`."""
    found = definitions.unfolded(visible)
    if isinstance(found, Apply) and found.name == "and":
        for each in found.operands:
            yield from _conditions(each, definitions)
    elif not is_constant(found, True):
        yield visible


def _position(value: Value, definitions: Definitions) -> Index | None:
    """An integer as an index, if it comes from positions and sizes alone."""
    found = definitions.unfolded(value)
    if isinstance(found, Apply) and found.name in ("add", "sub", "mul"):
        parts = [_position(each, definitions) for each in found.operands]
        if None not in parts:
            numbers = {each: constant(part or 0, torch.int64) for each, part in zip(found.operands, parts, strict=True)}
            found = found.rebuilt(lambda operands: tuple(map(numbers.get, operands)))
    if found.dtype != torch.int64:
        return None
    return found.index if isinstance(found, Count) else int(found.number) if isinstance(found, Constant) else None


def _margin(condition: Value, definitions: Definitions) -> Index | None:
    """An index that is negative exactly where the condition fails."""
    found = definitions.unfolded(condition)
    if not isinstance(found, Apply) or found.name not in ("less", "less_equal"):
        return None
    low, high = (_position(each, definitions) for each in found.operands)
    return None if low is None or high is None else high - low - int(found.name == "less")


def _mask_parts(entry: Value, definitions: Definitions) -> tuple[Value, Value | None]:
    """Where a key is seen, and what is then added to its score."""
    if entry.dtype == torch.bool:
        return entry, None
    found = definitions.unfolded(entry)
    if isinstance(found, Apply) and found.name == "where":
        visible, added, hidden = found.operands
        if is_constant(definitions.unfolded(hidden), -math.inf):
            return visible, None if is_constant(definitions.unfolded(added), 0) else added
    return constant(True, torch.bool), None if is_constant(found, 0) else entry


def _narrow_to_band(step: Attention, mask: Buffer, definitions: Definitions) -> None:
    """Move the conditions on a key's distance from its query out of the mask."""
    variables = loops((*step.batch, step.query.shape[-2], step.key.shape[-2]))
    *_, row, column = index = positions(variables)
    visible, added = _mask_parts(broadcast(mask, index), definitions)
    rest, has_moved = constant(True, torch.bool), False
    for condition in _conditions(visible, definitions):
        margin = _margin(condition, definitions)
        if margin is not None and at_most(0, margin):
            has_moved = True
        elif margin is not None and not free(latest := margin + (column - row)):
            step.latest, has_moved = latest if step.latest is None else minimum(step.latest, latest), True
        elif margin is not None and not free(earliest := (column - row) - margin):
            step.earliest, has_moved = earliest if step.earliest is None else maximum(step.earliest, earliest), True
        else:
            rest &= condition

    def element(*at: Index) -> Value:
        entry = rest if added is None else where(rest, added, -math.inf)
        return substitute(entry, dict(zip(variables, at, strict=True)))

    if added is None and is_constant(rest, True):
        step.mask = None
    elif has_moved:
        step.mask = compute([each.extent for each in variables], element)


def _simplify(step: Attention, operands: Sequence[Buffer], definitions: Definitions) -> None:
    repeats = math.gcd(*(_repeats(x, definitions) for x in operands))
    step.adjacent_rows = all(_has_adjacent_rows(x, definitions) for x in operands)
    step.key, step.value = (_without_repeats(x, repeats, definitions) for x in operands)
    if step.mask:
        _narrow_to_band(step, step.mask, definitions)


def simplify_attention(program: Program) -> None:
    definitions = Definitions(program)
    steps, program.steps = program.steps, []
    with building(program) as builder:
        for step in steps:
            if isinstance(step, Attention) and all(x.count != 0 for x in step.reads()):
                builder.inherit_from(step)
                _simplify(step, (step.key, step.value), definitions)
            program.steps.append(step)
