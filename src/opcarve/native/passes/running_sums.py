"""Saves a microcontroller's memory by pooling a convolution's results as they are computed.

A convolution that is only averaged then never stores its floats, which are four times as large as its codes.
"""

from dataclasses import replace

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import loops, positions
from opcarve.native.ir.program import DriverCall, Map, Program, Store
from opcarve.native.ir.terms import substitute, walk
from opcarve.native.ir.values import Reduce, identity
from opcarve.native.passes.dataflow import readers_of
from opcarve.native.passes.fuse import reader_variables, replaced


def _only_sum(reader: Map, result: Buffer) -> tuple[Reduce, Load] | None:
    """Return the reader's one sum and its load of `result`, if nothing else in the reader depends on the result."""
    sums = [term for term in walk(reader.store.value) if isinstance(term, Reduce)]
    loads = [load for load in reader.loads() if load.buffer.storage is result]
    if len(sums) != 1 or len(loads) != 1:
        return None
    (total,), (load,) = sums, loads
    if total.combine != "add" or load not in walk(total.body):
        return None
    # The sum's terms move to an earlier step, where only weights are sure to be ready.
    other_loads = [term for term in walk(total.body) if isinstance(term, Load) and term is not load]
    if any(other.buffer.role != "weight" for other in other_loads):
        return None
    outside_sum = replaced(reader.store.value, total, identity("add", total.dtype))
    return None if load in walk(outside_sum) else (total, load)


def _accumulate_in_call(call: DriverCall, reader: Map) -> Map | None:
    """Let the call add each result into the reader's sums, and return the step that must first clear those."""
    if (summed := _only_sum(reader, call.out)) is None:
        return None
    total, load = summed
    all_loops = replace(reader.store, variables=(*reader.store.variables, *total.variables))
    _, offset = call.out.locate(call.store.index)
    if (variables := reader_variables(all_loops, load, offset)) is None:
        return None
    sums = Buffer(reader.out.shape, total.dtype, pinned=True)
    reader_index = tuple(positions(reader.store.variables))
    index, term = substitute((reader_index, replaced(total.body, load, call.store.value)), variables)
    call.store = replace(call.store, out=sums, index=index, value=sums[index] + term)
    call.accumulates = True
    reader.store = replace(reader.store, value=replaced(reader.store.value, total, sums[reader_index]))
    axes = loops(sums.shape)
    zeros = Store(axes, sums, tuple(positions(axes)), identity("add", total.dtype))
    return Map(zeros, origins=reader.origins, region=reader.region)


def fuse_sums(program: Program) -> None:
    """Fuse a sum into each convolution of which it is the only reader."""
    readers = readers_of(program)
    for call in program.kernels:
        # Only the microcontroller's drivers hand over one pixel at a time, on one thread.
        if not isinstance(call, DriverCall) or not call.driver.startswith("small_") or call.driver_writes_output:
            continue
        out = call.out
        if len(readers[out]) != 1 or out.role != "temporary" or out.pinned or out.watched:
            continue
        (reader,) = readers[out]
        if isinstance(reader, Map) and reader.region == call.region and (clear := _accumulate_in_call(call, reader)):
            program.steps.insert(program.steps.index(call), clear)
