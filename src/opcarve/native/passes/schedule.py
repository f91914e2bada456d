"""Decide every kernel's loops: their order, which are joined, which go by vectors, and how threads share them."""

from dataclasses import replace
from functools import partial

from opcarve.native.ir import lanes
from opcarve.native.ir.buffers import Load
from opcarve.native.ir.index import Var, example, free, loop, product, stride
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import DriverCall, Program, Serial, Store
from opcarve.native.ir.schedule import LONG_SUM, LONG_SUM_WITHOUT_DOUBLES, Loop, Nest, ScheduledReduce, Tasks
from opcarve.native.ir.terms import Term, rewrite, walk
from opcarve.native.ir.values import Apply, Reduce, Value

TASK_COST = 16384
"""Scalar operations in a task: a few microseconds, against the tens of nanoseconds that claiming it takes."""
_ONE_TASK = 2**40
_MOST_UNROLLED = 9


def _by_offsets(store: Store) -> Nest:
    """The store with no loops yet."""
    if store.out.role == "tile":
        return Nest(loops=(), out=store.out, index=store.index, value=lanes.with_offsets(store.value))
    element, value = lanes.with_offsets((Load(store.out, store.index), store.value))
    return Nest(loops=(), out=element.buffer, index=element.index, value=value)


def _turns(variables: list[Var] | tuple[Var, ...]) -> int:
    return example(product(each.extent for each in variables))


def _cost(value: Value) -> int:
    """Roughly how many operations one element takes."""
    cost = 1
    for term in walk(value):
        if isinstance(term, Reduce) and term.free >= value.free:
            cost += _turns(term.variables)
        elif isinstance(term, Apply):
            cost += 1
    return cost


def _in_pieces(only: Loop, value: Value) -> Tasks:
    """A task is a piece of the only loop, unless each piece would then repeat a reduction."""
    repeats = any(isinstance(term, Reduce) and only.variable not in term.free for term in walk(value))
    chunk = _ONE_TASK if repeats else -(-max(1, TASK_COST // _cost(value)) // PANEL) * PANEL
    return Tasks(loop=only, joins=(), chunk=chunk, max_serial_tasks=3 if only.vector else 1)


def _in_rows(variables: list[Var], value: Value, vector: bool) -> Tasks:
    """A task is a run of rows, a row being as many of the inner loops as fit in one."""
    cost, outer = _cost(value), len(variables) - 1
    joined = next((count for count in range(1, outer) if cost * _turns(variables[count:]) <= TASK_COST), outer)
    rows = loop(product(each.extent for each in variables[:joined]))
    chunk = max(1, TASK_COST // max(cost * _turns(variables[joined:]), 1))
    return Tasks(loop=Loop(rows), joins=tuple(variables[:joined]), chunk=chunk, max_serial_tasks=3 if vector else 1)


def _map(store: Store) -> Nest:
    nest, order = _by_offsets(store), store.out.order or range(len(store.variables))
    variables, (index, value) = lanes.joined([store.variables[axis] for axis in order], (nest.index, nest.value))
    nest, inner = replace(nest, index=index, value=value), variables[-1] if variables else loop(1)
    vector = lanes.worth_vectorising(value, inner)
    if len(variables) <= 1:
        return replace(nest, tasks=_in_pieces(Loop(inner, vector), value))
    tiny = (
        not vector and isinstance(inner.extent, int) and inner.extent <= 4 and _cost(value) <= 8
    )  # A pixel's colours.
    tasks = _in_rows(variables, value, vector)
    loops = *map(Loop, variables[len(tasks.joins) : -1]), Loop(inner, vector, unrolled=tiny)
    return replace(nest, tasks=tasks, loops=loops)


def _serial(store: Store) -> Nest:
    return replace(_by_offsets(store), loops=tuple(Loop(each) for each in store.variables if each.extent != 1))


def _tile(store: Store) -> Nest:
    """The driver gives the batch, and the ranges of the other two."""
    nest, (_, row, column) = _by_offsets(store), store.variables
    loops = Loop(row), Loop(column, lanes.worth_vectorising(nest.value, column))
    # Where each column of the result has cache lines of its own, a whole row of them would evict one another.
    is_transposed = store.out.role != "tile" and lanes.step(nest.index[-1], row) == 1 and column in free(nest.index[-1])
    return replace(nest, loops=loops[::-1] if is_transposed else loops)


def _plain(store: Store) -> Nest:
    """With no tasks and no vectors, in the order of the result in memory."""
    nest, order = _by_offsets(store), store.out.order or range(len(store.variables))
    variables, (index, value) = lanes.joined([store.variables[axis] for axis in order], (nest.index, nest.value))
    return replace(nest, index=index, value=value, loops=tuple(map(Loop, variables)))


def _plain_tile(store: Store) -> Nest:
    return replace(_by_offsets(store), loops=tuple(map(Loop, store.variables[1:])))


def _in_memory_order(term: Reduce) -> list[Var]:
    """The reduction's variables, the one that moves least through its widest operand last."""
    moving = {each for each in term.variables if each.extent != 1}
    for load in walk(term.body):
        if isinstance(load, Load) and load.free >= moving:
            steps = {each: stride(load.index[-1], each) for each in term.variables}
            if None not in steps.values():
                return sorted(term.variables, key=lambda each: -abs(example(steps[each] or 0)))
    return list(term.variables)


def _reduction(term: Term, small: bool) -> Term:
    if type(term) is not Reduce:
        return term
    variables, body = lanes.joined(_in_memory_order(term), term.body)
    if small:
        return ScheduledReduce(term.combine, tuple(variables), body, False, False, LONG_SUM_WITHOUT_DOUBLES)
    vector = lanes.worth_vectorising(body, variables[-1])
    is_window = len(variables) > 1 and all(isinstance(each.extent, int) for each in variables)
    unrolled = is_window and _turns(variables) <= _MOST_UNROLLED
    return ScheduledReduce(term.combine, tuple(variables), body, vector, unrolled, LONG_SUM)


def schedule_loops(program: Program, small: bool = False) -> None:
    """A `small` core has one thread, and would run a vector lane by lane in four times the code."""
    for kernel in program.kernels:
        if isinstance(kernel, DriverCall):
            arrange = _plain_tile if small else _tile
        elif isinstance(kernel, Serial):
            arrange = _serial
        else:
            arrange = _plain if small else _map
        for name, store in kernel.stores().items():
            nest = arrange(store)
            index, value = rewrite((nest.index, nest.value), partial(_reduction, small=small))
            kernel.nests[name] = replace(nest, index=index, value=value)
