"""Fusion: views and producers go into the loops that read them, and pointwise epilogues into driver calls."""

from dataclasses import replace

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import Index, Var, example, positions, product, total
from opcarve.native.ir.lookups import Lookup
from opcarve.native.ir.offsets import flatten, stride, unflatten
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.program import DriverCall, Kernel, Map, Program, Store
from opcarve.native.ir.terms import rewrite, substitute, walk
from opcarve.native.ir.unfold import copied
from opcarve.native.ir.values import Apply, Branch, Checked, Reduce, Value
from opcarve.native.passes.dataflow import merged_origins, readers_of, remove_dead
from opcarve.native.passes.transposes import as_tiled_transpose

MAX_OPERATIONS = 64
"""Fusion stops here: past it registers spill, and the C compiler's time grows faster than the gain."""
_MAX_REPEATED_OPERATIONS = 4
"""The longest arithmetic on indices or on one byte that is cheaper to repeat than to store."""
_MAX_READS_PER_ELEMENT = 1.5
"""A consumer that reads each element more often than this, on average, would repeat an inlined producer's work."""


def _operation_count(*roots: object) -> int:
    return sum(isinstance(term, Apply | Branch | Reduce | Checked | Lookup) for term in walk(*roots))


def _reduces(value: Value) -> bool:
    return any(isinstance(term, Reduce) for term in walk(value))


def replaced(value: Value, old: Value, new: Value) -> Value:
    """Return `value` with `new` wherever it has the term `old`."""
    return rewrite(value, lambda term: new if term is old else term)


def _can_be_inlined(kernel: Kernel) -> bool:
    """Return whether nothing needs the kernel's result to exist in memory."""
    out = kernel.out
    return isinstance(kernel, Map) and out.role == "temporary" and not (out.pinned or out.watched)


def _inline(producers: dict[Buffer, Kernel], consumer: Kernel) -> None:
    """Replace the consumer's loads of these buffers by the expressions that define them."""
    origins: list[Origin] = []

    def rule(term: object) -> object:
        if not isinstance(term, Load) or term.buffer not in producers:
            return term
        producer = producers[term.buffer]
        origins.extend(producer.origins)
        return producer.store.value_at(term.index)

    consumer.rewrite(lambda root: rewrite(root, rule))
    consumer.origins = tuple(dict.fromkeys((*origins, *consumer.origins)))


def _is_free_to_repeat(kernel: Kernel) -> bool:
    """Return whether it is a view, a constant, or short arithmetic on indices or one byte, such as dequantisation."""
    operations = _operation_count(kernel.store.value)
    if operations == 0:
        return True
    # One number from the weights, such as a scale, is loaded once for the whole loop.
    loads = [load for load in kernel.loads() if load.free or load.buffer.role != "weight"]
    loads_little = [load.buffer.dtype for load in loads] in ([], [torch.uint8])
    return operations <= _MAX_REPEATED_OPERATIONS and loads_little and not _reduces(kernel.store.value)


def _factor_out_broadcast(kernel: Kernel) -> Map | None:
    """Make a loop whose value repeats along some axes a view of a smaller one, and return that.

    Such a loop comes of a model that expands a tensor before it computes with it.
    """
    store = kernel.store
    kept = tuple(axis for axis in store.variables if axis in store.value.free or not isinstance(axis.extent, int))
    smaller = Buffer(tuple(axis.extent for axis in kept), store.out.dtype)
    if smaller.count == store.out.count:
        return None
    kernel.store = replace(store, value=Load(smaller, positions(kept)))
    smaller_store = Store(kept, smaller, positions(kept), store.value)
    return Map(smaller_store, kind=kernel.kind, origins=kernel.origins, region=kernel.region)


def inline_views(program: Program) -> None:
    """Give every reader its own copy of each loop that costs less to repeat than to store."""
    views: dict[Buffer, Kernel] = {}
    steps, program.steps = program.steps, []
    for step in steps:
        if isinstance(step, Kernel):
            _inline(views, step)
            if _can_be_inlined(step) and _is_free_to_repeat(step):
                views[step.out] = step
            elif _can_be_inlined(step) and (smaller := _factor_out_broadcast(step)):
                program.steps.append(smaller)
                views[step.out] = step
        program.steps.append(step)
    remove_dead(program)


def _is_padding(consumer: Kernel, load: Load) -> bool:
    """Return whether the consumer reads the tensor under a branch, with one loop variable for each axis."""
    has_plain_index = all(isinstance(position, int) or len(position.free) <= 1 for position in load.index)
    return isinstance(consumer.store.value, Branch) and has_plain_index


def _is_computed_once(producer: Kernel, consumer: Kernel, load: Load) -> bool:
    """Return whether inlining at `load` would compute no element more often than storing it does."""
    variables = [variable for variable in consumer.store.variables if variable.extent != 1]
    reads = example(product(variable.extent for variable in load.free))
    if reads > _MAX_READS_PER_ELEMENT * example(producer.out.count):
        # Padding around a tensor reads it once; only overlapping windows repeat.
        return isinstance(consumer, Map) and load.free == set(variables) and _is_padding(consumer, load)
    broadcast_over = [variable for variable in variables if variable not in load.free]
    if not broadcast_over:
        return True
    # A reduction that is the same along a whole row is hoisted out of the innermost loop.
    is_per_row = isinstance(consumer, Map) and broadcast_over == variables[-1:] and load.free.issubset(variables)
    return is_per_row and _reduces(producer.store.value) and consumer.out.order is None


def inline_producers(program: Program) -> None:
    """Inline each buffer that is read at one place, where that repeats no work."""
    readers = readers_of(program)
    # Going backwards, the two sides of a diamond are already in one kernel when their source is reached.
    for producer in reversed(program.kernels):
        out = producer.out
        if not _can_be_inlined(producer) or len(readers[out]) != 1:
            continue
        (consumer,) = readers[out]
        if isinstance(consumer, DriverCall) or consumer.region != producer.region:
            continue
        loads = [load for load in consumer.loads() if load.buffer is out]
        if len(loads) != 1 or not _is_computed_once(producer, consumer, loads[0]):
            continue
        if _operation_count(*consumer.expressions()) + _operation_count(producer.store.value) > MAX_OPERATIONS:
            continue
        _inline({out: producer}, consumer)
        for load in producer.loads():
            readers[load.buffer].pop(producer, None)
            readers[load.buffer][consumer] = None
    remove_dead(program)


def reader_variables(reader: Store, load: Load, offset: Index) -> dict[Var, Index] | None:
    """Return the values of the reader's variables at which `load` reads `offset`.

    The result is None unless it reads each element of the buffer exactly once.
    """
    _, address = load.buffer.locate(load.index)
    strides = {variable: stride(address, variable) for variable in reader.variables if variable.extent != 1}
    if any(distance is None for distance in strides.values()):
        return None
    slowest_first = sorted(strides, key=lambda variable: -example(strides[variable] or 0))
    extents = [variable.extent for variable in slowest_first]
    if total((address, -flatten(slowest_first, extents))) != 0 or product(extents) != load.buffer.count:
        return None
    return dict(zip(slowest_first, unflatten(offset, extents), strict=True))


def _with_epilogue(call: DriverCall, reader: Map) -> Store | None:
    """Return a store that does the reader's work on the call's tiles, or None if the reader is not pointwise."""
    store = call.store
    loads = [load for load in reader.loads() if load.buffer.storage is store.out]
    if len(loads) != 1 or _reduces(reader.store.value):
        return None
    _, offset = store.out.locate(store.index)
    if (variables := reader_variables(reader.store, loads[0], offset)) is None:
        return None
    index, value = substitute((reader.store.index, replaced(reader.store.value, loads[0], store.value)), variables)
    return replace(store, out=reader.out, index=index, value=value)


def _first_drafts(program: Program) -> dict[Buffer, int]:
    """Return the position of the first pinned copy of each buffer that may be a version of some state."""
    drafts: dict[Buffer, int] = {}
    for position, kernel in enumerate(program.kernels):
        source = copied(kernel) if kernel.out.pinned else None
        if source and (source.role in ("state", "input") or source.pinned):
            drafts.setdefault(source, position)
    return drafts


def fuse_epilogues(program: Program, leaves_transposes: bool) -> None:
    """Let a driver call write its only reader's result, while each tile is still in the L1 cache.

    With `leaves_transposes`, a reader that the `transposes` pass would speed up is left for it.
    """
    readers = readers_of(program)
    fused_into: dict[object, DriverCall] = {}
    order, drafts = {kernel: position for position, kernel in enumerate(program.kernels)}, _first_drafts(program)
    # The latest call goes first, so that the others' results have the shortest wait in memory.
    for call in reversed(program.kernels):
        if not isinstance(call, DriverCall) or call.driver_writes_output or len(readers[call.out]) != 1:
            continue
        if call.out.watched:  # Verification reads this result, so it must reach memory.
            continue
        (reader,) = readers[call.out]
        if not isinstance(reader, Map) or reader in fused_into or reader.region != call.region:
            continue
        # Moved past the next write to a cache that it reads, the call would keep that write from being made in place.
        if any(order[call] < drafts.get(buffer, -1) < order[reader] for buffer in call.reads()):
            continue
        store = _with_epilogue(call, reader)
        if store is None or (leaves_transposes and as_tiled_transpose(reader)):
            continue
        call.store, call.origins = store, merged_origins([call, reader])
        fused_into[reader] = call
    # A call moves to its epilogue's place, where the epilogue's other operands are ready.
    moved = set(fused_into.values())
    program.steps = [fused_into.get(step, step) for step in program.steps if step not in moved]
