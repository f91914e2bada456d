"""Fusion: producers into their consumers, and pointwise tails into templates."""

from collections import defaultdict
from dataclasses import replace

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import Index, Var, example, flatten, product, stride, total, unflatten
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.program import Computation, DriverCall, Kernel, Map, Program, Step, Store
from opcarve.native.ir.terms import rewrite, substitute, walk
from opcarve.native.ir.values import Apply, Branch, Checked, Lookup, Reduce, Value
from opcarve.native.passes.transposes import transposing

MAX_OPERATIONS = 64
"""Fusion stops here: past it registers spill, and the C compiler's time grows faster than the gain."""


def _operations(*roots: object) -> int:
    return sum(isinstance(term, Apply | Branch | Reduce | Checked | Lookup) for term in walk(*roots))


def _reduces(value: Value) -> bool:
    return any(isinstance(term, Reduce) for term in walk(value))


def readers_of(program: Program) -> defaultdict[Buffer, dict[Kernel, None]]:
    readers: defaultdict[Buffer, dict[Kernel, None]] = defaultdict(dict)
    for kernel in program.kernels:
        for load in kernel.loads():
            readers[load.buffer.storage][kernel] = None
    return readers


def _movable(kernel: Kernel) -> bool:
    out = kernel.store.out
    return isinstance(kernel, Map) and out.role == "temporary" and not (out.pinned or out.watched)


def _inline(producers: dict[Buffer, Kernel], consumer: Kernel) -> None:
    origins: list[Origin] = []

    def rule(term: object) -> object:
        if not isinstance(term, Load) or term.buffer not in producers:
            return term
        producer = producers[term.buffer]
        origins.extend(producer.origins)
        return producer.store.value_at(term.index)

    consumer.rewrite(lambda root: rewrite(root, rule))
    consumer.origins = tuple(dict.fromkeys((*origins, *consumer.origins)))


def remove_dead(program: Program) -> None:
    """Drop what no output, state or check needs."""
    writers = defaultdict(list)
    for step in program.computations:
        writers[step.out.storage].append(step)
    pending = [step for step in program.steps if not _is_optional(step)]
    live = set(pending)
    while pending:
        for buffer in pending.pop().reads():
            found = [step for step in writers.pop(buffer.storage, []) if step not in live]
            live.update(found)
            pending.extend(found)
    program.steps = [step for step in program.steps if step in live]


def _is_optional(step: Step) -> bool:
    if not isinstance(step, Computation) or step.out.role != "temporary":
        return False
    return not (isinstance(step, Kernel) and step.out.pinned and isinstance(step.store.value, Checked))


def _is_free_to_repeat(kernel: Kernel) -> bool:
    """Views and constants are, and so is short arithmetic on indices or on one byte, such as dequantisation."""
    operations = _operations(kernel.store.value)
    if operations == 0:
        return True
    loaded_dtypes = [load.buffer.dtype for load in kernel.loads()]
    return operations <= 4 and loaded_dtypes in ([], [torch.uint8]) and not _reduces(kernel.store.value)


def inline_views(program: Program) -> None:
    """Give every reader its own copy of each loop that costs less to repeat than to store."""
    views: dict[Buffer, Kernel] = {}
    for kernel in program.kernels:
        _inline(views, kernel)
        if _movable(kernel) and _is_free_to_repeat(kernel):
            views[kernel.store.out] = kernel
    remove_dead(program)


def _computed_once(producer: Kernel, consumer: Kernel, load: Load) -> bool:
    """Whether inlining at `load` would compute no element more often than storing it does."""
    variables = [each for each in consumer.store.variables if each.extent != 1]
    if example(product(each.extent for each in load.free)) > 1.5 * example(producer.store.out.count):
        # Padding around a tensor reads it once; only overlapping windows repeat.
        return isinstance(consumer, Map) and load.free == set(variables) and _is_padded(consumer, load)
    missing = [each for each in variables if each not in load.free]
    # What is the same along a whole row is hoisted out of the innermost loop.
    per_row = isinstance(consumer, Map) and missing == variables[-1:] and load.free.issubset(variables)
    return not missing or (per_row and _reduces(producer.store.value) and consumer.store.out.order is None)


def _is_padded(consumer: Kernel, load: Load) -> bool:
    return isinstance(consumer.store.value, Branch) and all(isinstance(i, int) or len(i.free) <= 1 for i in load.index)


def inline_producers(program: Program) -> None:
    """Inline each buffer that is read at one place. Going backwards, the branches of a diamond have met by then."""
    readers = readers_of(program)
    for producer in reversed(program.kernels):
        out = producer.store.out
        if not _movable(producer) or len(readers[out]) != 1:
            continue
        (consumer,) = readers[out]
        if isinstance(consumer, DriverCall) or consumer.region != producer.region:
            continue
        loads = [load for load in consumer.loads() if load.buffer is out]
        if len(loads) != 1 or not _computed_once(producer, consumer, loads[0]):
            continue
        if _operations(*consumer.expressions()) + _operations(producer.store.value) > MAX_OPERATIONS:
            continue
        _inline({out: producer}, consumer)
        for load in producer.loads():
            readers[load.buffer].pop(producer, None)
            readers[load.buffer][consumer] = None
    remove_dead(program)


def reader_variables(tail: Store, load: Load, offset: Index) -> dict[Var, Index] | None:
    """The tail's variables at which it reads `offset`, if it reads each element of the buffer exactly once."""
    address = load.buffer.locate(load.index)[1]
    steps = {each: stride(address, each) for each in tail.variables if each.extent != 1}
    if any(step is None for step in steps.values()):
        return None
    order = sorted(steps, key=lambda each: -example(steps[each] or 0))
    extents = [each.extent for each in order]
    if total((address, -flatten(order, extents))) != 0 or product(extents) != load.buffer.count:
        return None
    return dict(zip(order, unflatten(offset, extents), strict=True))


def fuse_epilogues(program: Program, small: bool = False) -> None:
    """Let a template write its only reader's result, while each tile is still in the first-level cache."""
    readers = readers_of(program)
    tails: dict[object, DriverCall] = {}
    # The latest template goes first, so that the others' results have the shortest wait in memory.
    for template in reversed(program.kernels):
        head = template.store
        if not isinstance(template, DriverCall) or template.driver_writes_output or len(readers[head.out]) != 1:
            continue
        (tail,) = readers[head.out]
        loads = [load for load in tail.loads() if load.buffer.storage is head.out]
        if not isinstance(tail, Map) or tail in tails or tail.region != template.region:
            continue
        if len(loads) != 1 or _reduces(tail.store.value) or (not small and transposing(tail)):
            continue
        variables = reader_variables(tail.store, loads[0], head.out.locate(head.index)[1])
        if variables is None:
            continue
        fused = rewrite(tail.store.value, lambda term, read=loads[0], tile=head.value: tile if term is read else term)  # type: ignore[misc]
        index, value = substitute((tail.store.index, fused), variables)
        template.store = replace(head, out=tail.store.out, index=index, value=value)
        template.origins = tuple(dict.fromkeys(template.origins + tail.origins))
        tails[tail] = template
    moved = set(tails.values())
    program.steps = [tails.get(step, step) for step in program.steps if step not in moved]
