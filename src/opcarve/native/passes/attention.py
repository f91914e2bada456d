"""Recovers what a model's attention does not state: grouped-query heads, a float16 KV cache, and a banded mask.

Models repeat each key head for its group of queries, widen a float16 KV cache, and spell "causal" or "sliding window"
as a mask that compares positions. All three show in the loops that define the operands, whichever operators wrote them.
"""

import math
from collections.abc import Iterator

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.building import building, compute
from opcarve.native.ir.index import Index, at_most, free, loop, loops, maximum, minimum, positions
from opcarve.native.ir.offsets import stride
from opcarve.native.ir.program import Program
from opcarve.native.ir.steps import Attention
from opcarve.native.ir.terms import substitute
from opcarve.native.ir.unfold import Definitions
from opcarve.native.ir.values import Apply, Constant, Count, Value, constant, is_constant, where
from opcarve.native.ir.views import broadcast


def _as_stored(element: Value, definitions: Definitions) -> Value:
    """Return an element as memory holds it: behind views, and behind a widening from float16."""
    element = definitions.behind_views(element)
    cast = definitions.unfolded(element)
    if isinstance(cast, Apply) and cast.name == "cast" and cast.dtype == torch.float32:
        (source,) = cast.operands
        if source.dtype == torch.float16:
            return definitions.behind_views(source)
    return element


def _head_repeats(x: Buffer, definitions: Definitions) -> int:
    """Return how many neighbouring heads of [..., heads, rows, depth] are copies of one head."""
    heads = x.shape[-3] if x.rank >= 3 else 1
    if not isinstance(heads, int):
        return 1
    index = positions(loops(x.shape))
    for count in range(heads, 1, -1):
        if heads % count == 0:
            (group,) = positions([loop(heads // count)])
            member = loop(count)
            element = x[(*index[:-3], group * count + member, *index[-2:])]
            if member not in _as_stored(element, definitions).free:
                return count
    return 1


def _distinct_heads(x: Buffer, repeats: int, definitions: Definitions) -> Buffer:
    """Return the keys or values as they are stored, with one head of each run of `repeats`."""
    if repeats == 1:
        return compute(x.shape, lambda *index: _as_stored(x[index], definitions))

    def element(*index: Index) -> Value:
        *batch, head, row, column = index
        return _as_stored(x[(*batch, head * repeats, row, column)], definitions)

    *batch, heads, rows, depth = x.shape
    return compute((*batch, heads // repeats, rows, depth), element)


def _has_adjacent_rows(x: Buffer, definitions: Definitions) -> bool:
    """Return whether each head is contiguous, in a buffer whose layout no later pass chooses."""
    variables = loops(x.shape)
    *_, row, column = variables
    element = _as_stored(x[positions(variables)], definitions)
    if not isinstance(element, Load) or not (element.buffer.pinned or element.buffer.role in ("state", "input")):
        return False
    _, address = element.buffer.locate(element.index)
    return stride(address, row) == column.extent and stride(address, column) == 1


def _conjuncts(condition: Value, definitions: Definitions) -> Iterator[Value]:
    """Yield the terms of an `and`, leaving out those that are always true."""
    unfolded = definitions.unfolded(condition)
    if isinstance(unfolded, Apply) and unfolded.name == "and":
        for operand in unfolded.operands:
            yield from _conjuncts(operand, definitions)
    elif not is_constant(unfolded, True):
        yield condition


def _as_index(value: Value, definitions: Definitions) -> Index | None:
    """Return an integer value as an index, if it comes from positions and sizes alone."""
    value = definitions.unfolded(value)
    if isinstance(value, Apply) and value.name in ("add", "sub", "mul"):
        indices = {operand: _as_index(operand, definitions) for operand in value.operands}
        if None not in indices.values():
            numbers = {operand: constant(index or 0, torch.int64) for operand, index in indices.items()}
            value = value.rebuilt(lambda operands: tuple(map(numbers.get, operands)))
    if value.dtype != torch.int64:
        return None
    if isinstance(value, Count):
        return value.index
    return int(value.number) if isinstance(value, Constant) else None


def _margin(condition: Value, definitions: Definitions) -> Index | None:
    """Return an index that is negative exactly where the condition fails, if it compares two indices."""
    comparison = definitions.unfolded(condition)
    if not isinstance(comparison, Apply) or comparison.name not in ("less", "less_equal"):
        return None
    low, high = (_as_index(operand, definitions) for operand in comparison.operands)
    return None if low is None or high is None else high - low - int(comparison.name == "less")


def _mask_parts(entry: Value, definitions: Definitions) -> tuple[Value, Value | None]:
    """Split an element of a mask into whether the key is visible, and the bias that is then added to its score."""
    if entry.dtype == torch.bool:
        return entry, None
    unfolded = definitions.unfolded(entry)
    if isinstance(unfolded, Apply) and unfolded.name == "where":
        visible, bias, hidden = unfolded.operands
        if is_constant(definitions.unfolded(hidden), -math.inf):
            return visible, None if is_constant(definitions.unfolded(bias), 0) else bias
    return constant(True, torch.bool), None if is_constant(unfolded, 0) else entry


def _absorb_into_band(step: Attention, margin: Index, distance: Index) -> bool:
    """Let the step's band enforce `margin >= 0`, and return whether it can. `distance` is the key less the query."""
    if at_most(0, margin):
        return True
    if not free(latest := margin + distance):
        step.latest = latest if step.latest is None else minimum(step.latest, latest)
        return True
    if not free(earliest := distance - margin):
        step.earliest = earliest if step.earliest is None else maximum(step.earliest, earliest)
        return True
    return False


def _simplify_mask(step: Attention, mask: Buffer, definitions: Definitions) -> None:
    """Move the conditions on a key's distance from its query out of the mask, and into the step's band."""
    variables = loops((*step.batch, step.query.shape[-2], step.key.shape[-2]))
    index = positions(variables)
    *_, row, column = index
    visible, bias = _mask_parts(broadcast(mask, index), definitions)
    remaining, has_changed = constant(True, torch.bool), False
    for condition in _conjuncts(visible, definitions):
        margin = _margin(condition, definitions)
        if margin is not None and _absorb_into_band(step, margin, column - row):
            has_changed = True
        else:
            remaining &= condition

    def element(*at: Index) -> Value:
        entry = remaining if bias is None else where(remaining, bias, -math.inf)
        return substitute(entry, dict(zip(variables, at, strict=True)))

    if bias is None and is_constant(remaining, True):
        step.mask = None
    elif has_changed:
        step.mask = compute([variable.extent for variable in variables], element)


def _simplify(step: Attention, definitions: Definitions) -> None:
    operands = step.key, step.value
    repeats = math.gcd(*(_head_repeats(x, definitions) for x in operands))
    step.adjacent_rows = all(_has_adjacent_rows(x, definitions) for x in operands)
    step.key, step.value = (_distinct_heads(x, repeats, definitions) for x in operands)
    if step.mask:
        _simplify_mask(step, step.mask, definitions)


def simplify_attention(program: Program) -> None:
    """Let each attention step read its keys and values as they are stored, and drop what it can of its mask."""
    definitions = Definitions(program)
    steps, program.steps = program.steps, []
    with building(program) as builder:
        for step in steps:
            if isinstance(step, Attention) and all(x.count != 0 for x in step.reads()):
                builder.inherit_from(step)
                _simplify(step, definitions)
            program.steps.append(step)
