"""Writes a concatenation or a padding part by part, each straight to its place.

A part that a driver computes then becomes that driver's epilogue and is never copied, and a part that starts in the
middle of a vector is still read by vectors.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import Index, Var, example, loop, loops, positions, product
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.offsets import stride
from opcarve.native.ir.program import DriverCall, Kernel, Map, Program, Step, Store
from opcarve.native.ir.terms import substitute, walk
from opcarve.native.ir.values import Branch, NonNegative, Value
from opcarve.native.passes.dataflow import readers_of

_MAX_PARTS = 8
"""Every part costs a kernel and a step."""
_MIN_ELEMENTS = 4096


@dataclass(frozen=True)
class _Part:
    """A _Part is a box of a tensor, with its axes in the order of memory."""

    variables: tuple[Var, ...]
    starts: tuple[int, ...]
    value: Value


def _cuts(value: Value, variable: Var) -> list[int]:
    """Return the positions along an axis at which a branch changes sides."""
    conditions = [term.condition for term in walk(value) if isinstance(term, Branch)]
    cuts: set[int] = set()
    for term in walk(*conditions):
        if isinstance(term, NonNegative) and (slope := stride(term.index, variable)) in (1, -1):
            offset = substitute(term.index, {variable: 0})
            if isinstance(offset, int) and isinstance(variable.extent, int):
                cuts.add(-offset if slope == 1 else offset + 1)
    return sorted(cuts)


def _split(part: _Part, axis: int = 0) -> list[_Part]:
    """Return the boxes that come of cutting a part at every cut, along `axis` and the axes after it."""
    if axis == len(part.variables):
        return [part]
    whole = part.variables[axis]
    if not (cuts := _cuts(part.value, whole)):
        return _split(part, axis + 1)
    parts = []
    for start, end in pairwise([0, *cuts, example(whole.extent)]):
        segment = loop(end - start)
        variables = *part.variables[:axis], segment, *part.variables[axis + 1 :]
        starts = *part.starts[:axis], start, *part.starts[axis + 1 :]
        value = substitute(part.value, {whole: positions([segment])[0] + start})
        parts += _split(_Part(variables, starts, value), axis + 1)
    return parts


def _pays(whole: _Part, parts: Sequence[_Part], fusable: set[Buffer]) -> bool:
    """Return whether a cut falls inside a vector, or a part is all of a `fusable` result of a driver."""
    inner = next(variable for variable in reversed(whole.variables) if variable.extent != 1)
    if any(cut % PANEL for cut in _cuts(whole.value, inner)):
        return True
    for part in parts:
        count = product(variable.extent for variable in part.variables)
        sources = (term.buffer.storage for term in walk(part.value) if isinstance(term, Load))
        if any(source in fusable and source.count == count for source in sources):
            return True
    return False


def _pinned_storage(out: Buffer) -> Buffer:
    """Make `out` a view of a pinned, row-major buffer and return that. Only pinned buffers may have several writers."""
    if out.pinned:
        return out
    order, variables = out.order or range(out.rank), loops(out.shape)
    storage = Buffer(tuple(out.shape[axis] for axis in order), out.dtype, pinned=True)
    out.order = None
    out.alias = variables, Load(storage, positions(variables[axis] for axis in order))
    return storage


def _kernel_for(part: _Part, storage: Buffer, original: Map) -> Map:
    """Return the loop that writes one part into its place in `storage`."""
    index = positions(part.variables)
    place: tuple[Index, ...] = tuple(at + start for at, start in zip(index, part.starts, strict=True))
    shape = tuple(variable.extent for variable in part.variables)
    window = Buffer(shape, storage.dtype, pinned=True, alias=(part.variables, Load(storage, place)))
    store = Store(part.variables, window, index, part.value)
    return Map(store, kind=original.kind, origins=original.origins, region=original.region)


def _in_parts(step: Map, driver_results: set[Buffer], readers: Mapping[Buffer, Mapping[Kernel, None]]) -> list[Map]:
    """Return the loops that replace `step`, which is the step itself unless splitting it pays."""
    store, out = step.store, step.out
    has_free_layout = out.role == "temporary" and not (out.watched or out.alias)
    if not has_free_layout or out.dtype not in (torch.float32, torch.bfloat16) or example(out.count) < _MIN_ELEMENTS:
        return [step]
    in_memory_order = tuple(store.variables[axis] for axis in out.order or range(out.rank))
    whole = _Part(in_memory_order, (0,) * out.rank, store.value)
    if sum(len(_cuts(whole.value, variable)) for variable in whole.variables) >= _MAX_PARTS:
        return [step]
    sources = {buffer.storage for buffer in step.reads()}
    fusable = {source for source in sources & driver_results if len(readers[source]) == 1}
    parts = _split(whole)
    if not 1 < len(parts) <= _MAX_PARTS or not _pays(whole, parts, fusable):
        return [step]
    storage = _pinned_storage(out)
    return [_kernel_for(part, storage, step) for part in parts]


def write_in_parts(program: Program) -> None:
    """Split the loops that branch on their position into one loop for each box, where that pays."""
    readers = readers_of(program)
    calls = [kernel for kernel in program.kernels if isinstance(kernel, DriverCall)]
    driver_results = {call.out for call in calls if not call.driver_writes_output}
    steps: list[Step] = []
    for step in program.steps:
        steps += _in_parts(step, driver_results, readers) if isinstance(step, Map) else [step]
    program.steps = steps
