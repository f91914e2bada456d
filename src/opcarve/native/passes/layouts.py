"""Chooses the order of each buffer's axes in memory, and drops the copies that this makes needless."""

import math

from opcarve.native.ir.buffers import Load
from opcarve.native.ir.index import example, free, positions
from opcarve.native.ir.lookups import Lookup
from opcarve.native.ir.offsets import flatten, stride
from opcarve.native.ir.program import Kernel, Map, Program, Store
from opcarve.native.ir.terms import walk
from opcarve.native.ir.values import Reduce
from opcarve.native.passes.dataflow import merged_origins


def _order_of_reads(kernel: Map) -> tuple[int, ...]:
    """Return the axis order in which a kernel reads its widest operand, so that channels-last stays channels-last."""
    variables = kernel.store.variables
    moving = {variable for variable in variables if variable.extent != 1}
    row_major = tuple(range(len(variables)))
    if any(isinstance(term, Reduce) and not term.free >= moving for term in walk(kernel.store.value)):
        return row_major  # Fusion put that reduction here to be computed once for each row.
    for load in sorted(kernel.loads(), key=lambda load: load.buffer.role == "weight"):
        if load.free >= moving:
            _, address = load.buffer.locate(load.index)
            strides = [stride(address, variable) for variable in variables]
            if None not in strides:
                distances = [abs(example(distance or 0)) or math.inf for distance in strides]
                return tuple(sorted(row_major, key=lambda axis: -distances[axis]))
    return row_major


def _is_needless_copy(store: Store) -> bool:
    """Return whether a store copies a driver's operand that the driver could read where it already is."""
    dense_axes = store.out.dense_axes
    if dense_axes is None or not isinstance(store.value, Load):
        return False
    if any(isinstance(term, Lookup) for term in walk(store.value)):
        return False
    inner = store.variables[-dense_axes:]
    start = store.value.address - flatten(positions(inner), store.out.shape[-dense_axes:])
    return free(start).isdisjoint(inner)


def _credit_first_reader(program: Program, copy: Kernel) -> None:
    """Hand a dropped copy's calls, which are the model's views, to the driver call that reads it."""
    for step in program.steps[program.steps.index(copy) + 1 :]:
        if isinstance(step, Kernel) and any(load.buffer is copy.out for load in step.loads()):
            step.origins = merged_origins([copy, step])
            return


def choose_layouts(program: Program) -> None:
    """Give each free temporary its axis order, and turn needless copies of operands into aliases."""
    kept = []
    for step in program.steps:
        if isinstance(step, Map):
            out = step.out
            if _is_needless_copy(step.store):
                assert isinstance(step.store.value, Load)
                out.alias = step.store.variables, step.store.value
                _credit_first_reader(program, step)
                continue
            if out.role == "temporary" and out.order is None and not out.pinned:
                out.order = _order_of_reads(step)
        kept.append(step)
    program.steps = kept
