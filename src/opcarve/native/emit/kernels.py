"""One kernel as C functions. The text names no buffer and no layer, so identical layers give identical text."""

from contextlib import ExitStack
from dataclasses import dataclass

from opcarve.native.emit import lanes
from opcarve.native.emit.body import Bindings, Body
from opcarve.native.emit.primitives import literal
from opcarve.native.ir import dtypes
from opcarve.native.ir.index import Index, Var, ceil_divide, example, loop, product, unflatten
from opcarve.native.ir.program import Buffer, Kernel, Pointer, Serial, Store, Template
from opcarve.native.ir.terms import Term, walk
from opcarve.native.ir.values import Apply, Constant, Load, Reduce, Value
from opcarve.native.kernels.tiles import PANEL

NAME = "@KERNEL@"
"""Stands for the kernel's name until identical texts have been merged."""
TASK_COST = 16384
"""Scalar operations in a task: a few microseconds, against the tens of nanoseconds that claiming it takes."""


@dataclass(frozen=True)
class KernelCode:
    kind: str
    text: str
    bindings: Bindings
    vectorised: bool


def _function(header: str, body: Body) -> str:
    return f"static {header} {{\n{body.text()}\n}}\n"


def _flat(store: Store) -> tuple[Buffer, tuple[Index, ...], Value]:
    if store.out.role == "tile":
        return store.out, store.index, lanes.with_offsets(store.value)
    element, value = lanes.with_offsets((Load(store.out, store.index), store.value))
    return element.buffer, element.index, value


def _cost(value: Term) -> int:
    """Roughly how many operations one element takes."""
    cost = 1
    for term in walk(value):
        if isinstance(term, Reduce) and term.free >= value.free:
            cost += example(product(each.extent for each in term.variables))
        cost += isinstance(term, Apply)
    return cost


def _map(kernel: Kernel, bindings: Bindings) -> tuple[str, bool]:
    out, index, value = _flat(kernel.store)
    order = kernel.store.out.order or range(len(kernel.store.variables))
    variables, (index, value) = lanes.joined([kernel.store.variables[axis] for axis in order], (index, value))
    *outer, inner = variables or [loop(1)]
    vector = lanes.worth_vectorising(value, inner)
    cost = _cost(value)
    tiny = not vector and isinstance(inner.extent, int) and inner.extent <= 4 and cost <= 8  # A pixel's colours.
    body = Body(bindings, out)

    # A task is a run of rows, a row being as many of the inner loops as fit; or a piece of the only loop.
    shared = next(
        (n for n in range(1, len(outer)) if cost * example(product(v.extent for v in variables[n:])) <= TASK_COST),
        len(outer),
    )
    row_cost = cost * example(product(each.extent for each in variables[shared:])) if outer else cost
    chunk = max(1, TASK_COST // max(row_cost, 1))
    if not outer:
        hoists = any(isinstance(term, Reduce) and inner not in term.free for term in walk(value))
        chunk = 2**40 if hoists else -(-chunk // PANEL) * PANEL
    split: Var = loop(product(each.extent for each in outer[:shared])) if outer else inner
    end = body.let("int64_t", f"oc_min({body.index(split.extent)}, (task + 1) * {chunk})")
    with ExitStack() as stack:
        within = stack.enter_context(body.loop(split, f"task * {chunk}", end, vector=vector and not outer))
        for variable, position in zip(outer, unflatten(split, [each.extent for each in outer[:shared]]), strict=False):
            body.bind(variable, body.let("int64_t", body.index(position)) if shared > 1 else body.index(split))
        for variable in variables[shared:] if outer else ():
            last = variable is inner
            within = stack.enter_context(body.loop(variable, vector=vector and last, unrolled=tiny and last))
        body.store(out, index, value, within)

    entry = Body(bindings)
    tasks = entry.let("int64_t", entry.index(ceil_divide(split.extent, chunk)))
    entry.line(f"frame->run(frame, {NAME}_task, NULL, {tasks}, {tasks} > {3 if vector else 1});")
    task = _function(f"void {NAME}_task(oc_frame *frame, const void *job, int64_t task, float *scratch)", body)
    return task + _function(f"void {NAME}(oc_frame *frame)", entry), body.vectorised


def _serial(kernel: Kernel, bindings: Bindings) -> tuple[str, bool]:
    out, index, value = _flat(kernel.store)
    variables = [each for each in kernel.store.variables if each.extent != 1]
    body = Body(bindings, out)
    with ExitStack() as stack:
        for variable in variables:
            stack.enter_context(body.loop(variable, sealed=variable is variables[-1]))
        body.store(out, index, value, None)
    return _function(f"void {NAME}(oc_frame *frame)", body), body.vectorised


def _tile_loop(name: str, store: Store, bindings: Bindings) -> str:
    out, index, value = _flat(store)
    batch, row, column = store.variables
    tile = next((term.buffer for term in walk(value) if isinstance(term, Load) and term.buffer.role == "tile"), out)
    body, kind = Body(bindings, out), dtypes.C_TYPES[tile.dtype]
    body.line("const oc_tile tile = *handed;")
    body.bind(batch, "tile.batch")
    with body.loop(row, "tile.row", "tile.row + tile.rows"):
        body.line(f"{kind} *tile_row = ({kind} *)tile.values + ({body.index(row)} - tile.row) * tile.stride;")
        with body.loop(
            column, "tile.column", "tile.column + tile.columns", vector=lanes.worth_vectorising(value, column)
        ) as within:
            body.store(out, index, value, within)
    return _function(f"void {NAME}_{name}(oc_frame *frame, const oc_tile *handed)", body)


def _pointer(name: str, pointer: Pointer, bindings: Bindings) -> str:
    body, parameters = Body(bindings), ("batch", "row")[: len(pointer.variables)]
    for variable, parameter in zip(pointer.variables, parameters, strict=True):
        body.bind(variable, parameter)
    element = lanes.with_offsets(pointer.element)
    body.line(f"return &{body.element(element.buffer, element.index)};")
    return _function(
        f"const void *{NAME}_{name}(oc_frame *frame{''.join(f', int64_t {each}' for each in parameters)})", body
    )


def _template(kernel: Template, bindings: Bindings) -> str:
    functions, fields, entry = [], [], Body(bindings)
    for name, setting in {**kernel.job, "finish": kernel.store}.items():
        if isinstance(setting, Pointer | Store):
            functions.append(
                _pointer(name, setting, bindings)
                if isinstance(setting, Pointer)
                else _tile_loop(name, setting, bindings)
            )
            fields.append(f".{name} = {NAME}_{name}")
        else:
            text = literal(Constant(setting, dtypes.DOUBLE)) if isinstance(setting, float) else entry.index(setting)
            fields.append(f".{name} = {text}")
    with entry.block(f"oc_{kernel.driver}_job job ="):
        for start in range(0, len(fields), 4):
            entry.line(", ".join(fields[start : start + 4]) + ",")
    entry.append(";")
    entry.line(f"oc_{kernel.driver}(frame, &job);")
    return "".join(functions) + _function(f"void {NAME}(oc_frame *frame)", entry)


def emit_kernel(kernel: Kernel) -> KernelCode:
    bindings = Bindings()
    if isinstance(kernel, Template):
        return KernelCode(kernel.kind or kernel.driver, _template(kernel, bindings), bindings, kernel.driver != "sort")
    if isinstance(kernel, Serial):
        text, vectorised = _serial(kernel, bindings)
        return KernelCode("serial", text, bindings, vectorised)
    text, vectorised = _map(kernel, bindings)
    reduces = any(isinstance(term, Reduce) for term in walk(kernel.store.value))
    return KernelCode("reduction" if reduces else "pointwise", text, bindings, vectorised)
