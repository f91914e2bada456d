"""Decides every kernel's loops: their order, which are joined, which are vectorised, and how threads share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from opcarve.native.ir import lanes
from opcarve.native.ir.buffers import Load
from opcarve.native.ir.index import Var, example, free, loop, product
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.offsets import stride
from opcarve.native.ir.program import DriverCall, Program, Serial, Store
from opcarve.native.ir.schedule import LONG_SUM, LONG_SUM_WITHOUT_DOUBLES, Loop, Nest, ScheduledReduce, Tasks
from opcarve.native.ir.terms import Term, rewrite, walk
from opcarve.native.ir.values import Apply, Reduce, Value

TASK_COST = 16384
"""The scalar operations in a task: a few microseconds, against the tens of nanoseconds that claiming it takes."""
_ONE_TASK = 2**40
"""A chunk that holds any loop whole."""
_MAX_UNROLLED_WINDOW = 9
_MAX_UNROLLED_EXTENT = 4
_MAX_UNROLLED_COST = 8
"""An innermost loop that is this short and this cheap, such as one over a pixel's colours, is unrolled."""


def _iterations(variables: Sequence[Var]) -> int:
    return example(product(variable.extent for variable in variables))


def _cost(value: Value) -> int:
    """Return roughly how many operations one element takes."""
    cost = 1
    for term in walk(value):
        if isinstance(term, Reduce) and term.free >= value.free:
            cost += _iterations(term.variables)
        elif isinstance(term, Apply):
            cost += 1
    return cost


def _with_offsets(store: Store) -> Nest:
    """Return the store as a nest with no loops yet, and with offsets in place of its indices."""
    if store.out.role == "tile":
        return Nest(loops=(), out=store.out, index=store.index, value=lanes.with_offsets(store.value))
    element, value = lanes.with_offsets((Load(store.out, store.index), store.value))
    return Nest(loops=(), out=element.buffer, index=element.index, value=value)


def _in_result_order(store: Store) -> tuple[list[Var], Nest]:
    """Return a map's variables in the order of its result in memory, joined where they can be, and its bare nest."""
    nest = _with_offsets(store)
    order = store.out.order or range(len(store.variables))
    variables, (index, value) = lanes.joined([store.variables[axis] for axis in order], (nest.index, nest.value))
    return variables, replace(nest, index=index, value=value)


def _max_serial_tasks(vector: bool) -> int:
    """Return up to how many tasks the calling thread is done before another could help."""
    return 3 if vector else 1


def _tasks_of_elements(only: Loop, value: Value) -> Tasks:
    """Make a task a stretch of the only loop, unless each stretch would then repeat a reduction."""
    repeats = any(isinstance(term, Reduce) and only.variable not in term.free for term in walk(value))
    elements = max(1, TASK_COST // _cost(value))
    chunk = _ONE_TASK if repeats else -(-elements // PANEL) * PANEL
    return Tasks(loop=only, joins=(), chunk=chunk, max_serial_tasks=_max_serial_tasks(only.vector))


def _tasks_of_rows(variables: list[Var], value: Value, vector: bool) -> Tasks:
    """Make a task a run of rows, where a row is as many of the inner loops as fit in one task."""
    cost, innermost = _cost(value), len(variables) - 1
    fitting = (start for start in range(1, innermost) if cost * _iterations(variables[start:]) <= TASK_COST)
    split = next(fitting, innermost)
    outer, row = variables[:split], variables[split:]
    rows = loop(product(variable.extent for variable in outer))
    chunk = max(1, TASK_COST // max(cost * _iterations(row), 1))
    return Tasks(loop=Loop(rows), joins=tuple(outer), chunk=chunk, max_serial_tasks=_max_serial_tasks(vector))


def _vector_map(store: Store) -> Nest:
    variables, nest = _in_result_order(store)
    inner = variables[-1] if variables else loop(1)
    vector = lanes.worth_vectorising(nest.value, inner)
    if len(variables) <= 1:
        return replace(nest, tasks=_tasks_of_elements(Loop(inner, vector), nest.value))
    is_short = isinstance(inner.extent, int) and inner.extent <= _MAX_UNROLLED_EXTENT
    unrolled = not vector and is_short and _cost(nest.value) <= _MAX_UNROLLED_COST
    tasks = _tasks_of_rows(variables, nest.value, vector)
    middle = map(Loop, variables[len(tasks.joins) : -1])
    return replace(nest, tasks=tasks, loops=(*middle, Loop(inner, vector, unrolled=unrolled)))


def _scalar_map(store: Store) -> Nest:
    variables, nest = _in_result_order(store)
    return replace(nest, loops=tuple(map(Loop, variables)))


def _vector_tile(store: Store) -> Nest:
    nest = _with_offsets(store)
    _, row, column = store.variables
    loops = Loop(row), Loop(column, lanes.worth_vectorising(nest.value, column))
    # Where each column of the result has cache lines of its own, a whole row of them would evict one another.
    is_transposed = store.out.role != "tile" and lanes.step(nest.index[-1], row) == 1 and column in free(nest.index[-1])
    return replace(nest, loops=loops[::-1] if is_transposed else loops)


def _scalar_tile(store: Store) -> Nest:
    _, row, column = store.variables
    return replace(_with_offsets(store), loops=(Loop(row), Loop(column)))


def _serial(store: Store) -> Nest:
    loops = tuple(Loop(variable) for variable in store.variables if variable.extent != 1)
    return replace(_with_offsets(store), loops=loops)


def _in_operand_order(term: Reduce) -> list[Var]:
    """Return a reduction's variables, with the one that moves least through its widest operand last."""
    moving = {variable for variable in term.variables if variable.extent != 1}
    for load in walk(term.body):
        if isinstance(load, Load) and load.free >= moving:
            strides = {variable: stride(load.index[-1], variable) for variable in term.variables}
            if None not in strides.values():
                return sorted(term.variables, key=lambda variable: -abs(example(strides[variable] or 0)))
    return list(term.variables)


def _vector_reduction(term: Reduce) -> ScheduledReduce:
    variables, body = lanes.joined(_in_operand_order(term), term.body)
    vector = lanes.worth_vectorising(body, variables[-1])
    is_window = len(variables) > 1 and all(isinstance(variable.extent, int) for variable in variables)
    unrolled = is_window and _iterations(variables) <= _MAX_UNROLLED_WINDOW
    return ScheduledReduce(term.combine, tuple(variables), body, vector, unrolled, LONG_SUM)


def _scalar_reduction(term: Reduce) -> ScheduledReduce:
    variables, body = lanes.joined(_in_operand_order(term), term.body)
    return ScheduledReduce(term.combine, tuple(variables), body, False, False, LONG_SUM_WITHOUT_DOUBLES)


@dataclass(frozen=True)
class LoopStyle:
    """A LoopStyle holds a backend's way to schedule each kind of loop."""

    map: Callable[[Store], Nest]
    tile: Callable[[Store], Nest]
    """Schedules the rows and columns of a tile. The driver gives their ranges, and the batch."""
    reduction: Callable[[Reduce], ScheduledReduce]


VECTOR_LOOPS = LoopStyle(_vector_map, _vector_tile, _vector_reduction)
SCALAR_LOOPS = LoopStyle(_scalar_map, _scalar_tile, _scalar_reduction)
"""The style for a core with one thread, which would run a vector lane by lane in four times the code."""


def schedule_loops(program: Program, style: LoopStyle) -> None:
    """Give every store of every kernel its nest of loops."""

    def schedule_reduction(term: Term) -> Term:
        return style.reduction(term) if type(term) is Reduce else term

    for kernel in program.kernels:
        if isinstance(kernel, DriverCall):
            arrange = style.tile
        elif isinstance(kernel, Serial):
            arrange = _serial
        else:
            arrange = style.map
        for name, store in kernel.stores().items():
            nest = arrange(store)
            index, value = rewrite((nest.index, nest.value), schedule_reduction)
            kernel.nests[name] = replace(nest, index=index, value=value)
