"""One scheduled kernel as C functions. The text names no buffer and no layer, so identical layers give one text."""

from contextlib import ExitStack
from dataclasses import dataclass

from opcarve.native.emit.body import Bindings, Body
from opcarve.native.emit.primitives import literal
from opcarve.native.ir import dtypes, lanes
from opcarve.native.ir.buffers import Load
from opcarve.native.ir.index import Var, unflatten
from opcarve.native.ir.program import DriverCall, Kernel, Pointer, Serial, Store
from opcarve.native.ir.schedule import Nest
from opcarve.native.ir.terms import walk
from opcarve.native.ir.values import Constant, Reduce

NAME = "@KERNEL@"
"""Stands for the kernel's name until identical texts have been merged."""


@dataclass(frozen=True)
class KernelCode:
    kind: str
    text: str
    bindings: Bindings
    vectorised: bool


def _function(header: str, body: Body) -> str:
    return f"static {header} {{\n{body.text()}\n}}\n"


def _map(nest: Nest, bindings: Bindings) -> tuple[str, bool]:
    tasks, body = nest.tasks, Body(bindings, nest.out)
    assert tasks is not None
    shared = tasks.loop.variable
    end = body.let("int64_t", f"oc_min({body.index(shared.extent)}, (task + 1) * {tasks.chunk})")
    with ExitStack() as stack:
        within = stack.enter_context(body.loop(shared, f"task * {tasks.chunk}", end, vector=tasks.loop.vector))
        for variable, position in zip(tasks.joins, unflatten(shared, [v.extent for v in tasks.joins]), strict=True):
            text = body.index(position)
            body.bind(variable, body.let("int64_t", text) if len(tasks.joins) > 1 else text)
        for each in nest.loops:
            within = stack.enter_context(body.loop(each.variable, vector=each.vector, unrolled=each.unrolled))
        body.store(nest.out, nest.index, nest.value, within)

    entry = Body(bindings)
    count = entry.let("int64_t", entry.index(tasks.count))
    entry.line(f"frame->run(frame, {NAME}_task, NULL, {count}, {count} > {tasks.max_serial_tasks});")
    task = _function(f"void {NAME}_task(oc_frame *frame, const void *job, int64_t task, float *scratch)", body)
    return task + _function(f"void {NAME}(oc_frame *frame)", entry), body.vectorised


def _on_one_thread(nest: Nest, bindings: Bindings, *, in_order: bool) -> tuple[str, bool]:
    body = Body(bindings, nest.out)
    with ExitStack() as stack:
        for each in nest.loops:
            stack.enter_context(body.loop(each.variable, sealed=in_order and each is nest.loops[-1]))
        body.store(nest.out, nest.index, nest.value, None)
    return _function(f"void {NAME}(oc_frame *frame)", body), body.vectorised


def _tile_loop(name: str, grid: tuple[Var, ...], nest: Nest, bindings: Bindings) -> str:
    batch, row, _ = grid
    tiles = (term.buffer for term in walk(nest.value) if isinstance(term, Load) and term.buffer.role == "tile")
    body, kind = Body(bindings, nest.out), dtypes.C_TYPES[next(tiles, nest.out).dtype]
    body.line("const oc_tile tile = *handed;")
    body.bind(batch, "tile.batch")
    with ExitStack() as stack:
        for each in nest.loops:
            if each.variable is row:
                stack.enter_context(body.loop(row, "tile.row", "tile.row + tile.rows"))
                body.line(f"{kind} *tile_row = ({kind} *)tile.values + ({body.index(row)} - tile.row) * tile.stride;")
            else:
                columns = body.loop(each.variable, "tile.column", "tile.column + tile.columns", vector=each.vector)
                within = stack.enter_context(columns)
        body.store(nest.out, nest.index, nest.value, within)
    return _function(f"void {NAME}_{name}(oc_frame *frame, const oc_tile *handed)", body)


def _pointer(name: str, pointer: Pointer, bindings: Bindings) -> str:
    body, parameters = Body(bindings), ("batch", "row")[: len(pointer.variables)]
    for variable, parameter in zip(pointer.variables, parameters, strict=True):
        body.bind(variable, parameter)
    element = lanes.with_offsets(pointer.element)
    body.line(f"return &{body.element(element.buffer, element.index)};")
    declared = "".join(f", int64_t {each}" for each in parameters)
    return _function(f"const void *{NAME}_{name}(oc_frame *frame{declared})", body)


def _template(kernel: DriverCall, bindings: Bindings) -> str:
    functions, fields, entry = [], [], Body(bindings)
    for name, setting in (kernel.job | kernel.stores()).items():
        text = f"{NAME}_{name}"
        if isinstance(setting, Pointer):
            functions.append(_pointer(name, setting, bindings))
        elif isinstance(setting, Store):
            functions.append(_tile_loop(name, setting.variables, kernel.nests[name], bindings))
        elif isinstance(setting, float):
            text = literal(Constant(setting, dtypes.DOUBLE))
        else:
            text = setting if isinstance(setting, str) else entry.index(setting)
        fields.append(f".{name} = {text}")
    with entry.block(f"oc_{kernel.driver}_job job ="):
        for start in range(0, len(fields), 4):
            entry.line(", ".join(fields[start : start + 4]) + ",")
    entry.append(";")
    entry.line(f"oc_{kernel.driver}(frame, &job);")
    return "".join(functions) + _function(f"void {NAME}(oc_frame *frame)", entry)


def emit_kernel(kernel: Kernel) -> KernelCode:
    bindings = Bindings()
    if isinstance(kernel, DriverCall):
        return KernelCode(
            kernel.kind,
            _template(kernel, bindings),
            bindings,
            vectorised=kernel.flops != 0 or kernel.kind == "transpose",
        )
    (nest,) = kernel.nests.values()
    if isinstance(kernel, Serial):
        text, vectorised = _on_one_thread(nest, bindings, in_order=True)
        return KernelCode("serial", text, bindings, vectorised)
    text, vectorised = _map(nest, bindings) if nest.tasks else _on_one_thread(nest, bindings, in_order=False)
    plain_kind = "reduction" if any(isinstance(term, Reduce) for term in walk(nest.value)) else "pointwise"
    return KernelCode(kernel.kind or plain_kind, text, bindings, vectorised)
