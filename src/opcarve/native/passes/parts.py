"""Write a concatenation or a padding part by part, each straight to its place.

A part that a driver computes then becomes that driver's epilogue and is never copied, and a part that starts in the
middle of a vector is still read by vectors.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import Index, Var, example, loop, loops, positions, product, stride
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import DriverCall, Kernel, Map, Program, Step, Store
from opcarve.native.ir.terms import substitute, walk
from opcarve.native.ir.values import Branch, NonNegative, Value
from opcarve.native.passes.fuse import readers_of

MOST_PARTS = 8
"""Each is a kernel and a step."""
FEWEST_ELEMENTS = 4096


@dataclass(frozen=True)
class _Part:
    """A box of a tensor. Its axes are in the order of memory."""

    variables: tuple[Var, ...]
    starts: tuple[int, ...]
    value: Value


def _cuts(value: Value, variable: Var) -> list[int]:
    """The places along an axis at which a branch changes sides."""
    cuts: set[int] = set()
    for term in walk(*(each.condition for each in walk(value) if isinstance(each, Branch))):
        if isinstance(term, NonNegative) and (slope := stride(term.index, variable)) in (1, -1):
            offset = substitute(term.index, {variable: 0})
            if isinstance(offset, int) and isinstance(variable.extent, int):
                cuts.add(-offset if slope == 1 else offset + 1)
    return sorted(cuts)


def _cut(part: _Part, axis: int = 0) -> list[_Part]:
    """At every place, from `axis` on."""
    if axis == len(part.variables):
        return [part]
    whole = part.variables[axis]
    if not (cuts := _cuts(part.value, whole)):
        return _cut(part, axis + 1)
    parts = []
    for start, end in pairwise([0, *cuts, example(whole.extent)]):
        own = loop(end - start)
        variables = *part.variables[:axis], own, *part.variables[axis + 1 :]
        starts = *part.starts[:axis], start, *part.starts[axis + 1 :]
        value = substitute(part.value, {whole: positions([own])[0] + start})
        parts += _cut(_Part(variables, starts, value), axis + 1)
    return parts


def _pays(whole: _Part, parts: Sequence[_Part], sources: set[Buffer]) -> bool:
    """`sources` are the results of drivers that nothing else reads."""
    inner = next(each for each in reversed(whole.variables) if each.extent != 1)
    if any(cut % PANEL for cut in _cuts(whole.value, inner)):
        return True
    for part in parts:
        count = product(each.extent for each in part.variables)
        read = (term.buffer.storage for term in walk(part.value) if isinstance(term, Load))
        if any(each in sources and each.count == count for each in read):
            return True
    return False


def _storage_of(out: Buffer) -> Buffer:
    """Only a pinned buffer may have several writers, and it is row-major. So `out` becomes a view of one."""
    if out.pinned:
        return out
    order, variables = out.order or range(out.rank), loops(out.shape)
    storage = Buffer(tuple(out.shape[axis] for axis in order), out.dtype, pinned=True)
    out.order, out.alias = None, (variables, Load(storage, positions(variables[axis] for axis in order)))
    return storage


def _writing(part: _Part, storage: Buffer, like: Map) -> Map:
    index = positions(part.variables)
    place: tuple[Index, ...] = tuple(at + start for at, start in zip(index, part.starts, strict=True))
    shape = tuple(each.extent for each in part.variables)
    window = Buffer(shape, storage.dtype, pinned=True, alias=(part.variables, Load(storage, place)))
    return Map(
        Store(part.variables, window, index, part.value), kind=like.kind, origins=like.origins, region=like.region
    )


def _in_parts(step: Map, results: set[Buffer], readers: Mapping[Buffer, Mapping[Kernel, None]]) -> list[Map]:
    store, out = step.store, step.out
    is_free = out.role == "temporary" and not (out.watched or out.alias)
    if not is_free or out.dtype not in (torch.float32, torch.bfloat16) or example(out.count) < FEWEST_ELEMENTS:
        return [step]
    whole = _Part(tuple(store.variables[axis] for axis in out.order or range(out.rank)), (0,) * out.rank, store.value)
    if sum(len(_cuts(whole.value, each)) for each in whole.variables) >= MOST_PARTS:
        return [step]
    sources = {each.storage for each in step.reads() if each.storage in results and len(readers[each.storage]) == 1}
    if not 1 < len(parts := _cut(whole)) <= MOST_PARTS or not _pays(whole, parts, sources):
        return [step]
    storage = _storage_of(out)
    return [_writing(part, storage, step) for part in parts]


def write_in_parts(program: Program) -> None:
    readers = readers_of(program)
    results = {each.out for each in program.kernels if isinstance(each, DriverCall) and not each.driver_writes_output}
    steps: list[Step] = []
    for step in program.steps:
        steps += _in_parts(step, results, readers) if isinstance(step, Map) else [step]
    program.steps = steps
