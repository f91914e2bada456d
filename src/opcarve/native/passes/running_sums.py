"""What a core with little memory, one thread and no vectors of floats wants done otherwise."""

from dataclasses import fields, replace

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import loops, positions
from opcarve.native.ir.program import DriverCall, Map, Program, Store
from opcarve.native.ir.steps import Convolution, Embedding, MatMul
from opcarve.native.ir.terms import rewrite, substitute, walk
from opcarve.native.ir.values import Reduce, Value, identity
from opcarve.native.ir.weights import Weights
from opcarve.native.kernels.formats.filters import Int8Filters
from opcarve.native.kernels.formats.panels import Panels
from opcarve.native.kernels.formats.small import RowFilters
from opcarve.native.passes.fuse import reader_variables, readers_of


def unpack_weights(weights: Weights) -> None:
    """Plain loops read a weight as the model has it, and int8 convolutions read it in rows."""
    for weight in weights:
        by_loops = all(isinstance(step, MatMul | Convolution | Embedding) for step in weight.readers)
        if isinstance(weight.format, Int8Filters):
            weight.format = RowFilters(**{own.name: getattr(weight.format, own.name) for own in fields(RowFilters)})
        elif by_loops and isinstance(weight.format, Panels):
            weight.format = None


def _replaced(value: Value, old: Value, new: Value) -> Value:
    return rewrite(value, lambda term: new if term is old else term)


def _sum_as_it_comes(template: DriverCall, reader: Map) -> Map | None:
    """Let the template add each result into the reader's sums. Returns the step that first clears those."""
    head, tail = template.store, reader.store
    sums = [term for term in walk(tail.value) if isinstance(term, Reduce)]
    loads = [load for load in reader.loads() if load.buffer.storage is head.out]
    if len(sums) != 1 or len(loads) != 1 or sums[0].combine != "add" or loads[0] not in walk(sums[0].body):
        return None
    (total,), (load,) = sums, loads
    zero = identity("add", total.dtype)
    every = replace(tail, variables=(*tail.variables, *total.variables))
    others = [term for term in walk(total.body) if isinstance(term, Load) and term is not load]
    if any(each.buffer.role != "weight" for each in others) or load in walk(_replaced(tail.value, total, zero)):
        return None
    if (variables := reader_variables(every, load, head.out.locate(head.index)[1])) is None:
        return None
    running, own = Buffer(tail.out.shape, total.dtype, pinned=True), tuple(positions(tail.variables))
    index, term = substitute((own, _replaced(total.body, load, head.value)), variables)
    template.store = replace(head, out=running, index=index, value=running[index] + term)
    template.accumulates = True
    reader.store = replace(tail, value=_replaced(tail.value, total, running[own]))
    each = loops(running.shape)
    clear = Map(Store(each, running, tuple(positions(each)), zero))
    clear.origins, clear.region = reader.origins, reader.region
    return clear


def fuse_sums(program: Program) -> None:
    """A convolution that is only pooled by its mean never stores its floats, which are four times its levels."""
    readers = readers_of(program)
    for template in program.kernels:
        # This driver hands over one pixel at a time, on one thread.
        if (
            not isinstance(template, DriverCall)
            or not template.driver.startswith("small_")
            or template.driver_writes_output
        ):
            continue
        reader, *others = readers[template.out] or [None]
        is_only = isinstance(reader, Map) and not others and reader.region == template.region
        if is_only and template.out.role == "temporary" and not (template.out.pinned or template.out.watched):
            assert isinstance(reader, Map)
            if clear := _sum_as_it_comes(template, reader):
                program.steps.insert(program.steps.index(template), clear)
