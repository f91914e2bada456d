"""Prints one scheduled kernel as C functions.

The text names no buffer and no layer, so identical layers give the same text and share it.
"""

from contextlib import ExitStack
from dataclasses import dataclass

from opcarve.native.emit.body import Bindings, Body
from opcarve.native.emit.primitives import literal
from opcarve.native.emit.text import packed_lines
from opcarve.native.ir import dtypes, lanes
from opcarve.native.ir.buffers import Load
from opcarve.native.ir.index import Var
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.program import DriverCall, Kernel, PartialMap, Pointer, Serial, Store
from opcarve.native.ir.schedule import Nest
from opcarve.native.ir.terms import walk
from opcarve.native.ir.values import Constant, Reduce, Value

NAME = "@KERNEL@"
"""Stands for the kernel's name until identical texts have been merged."""
_JOB_WIDTH = 96
"""The width of a line of a job's fields. It leaves room for the indent, and for the kernel's real name."""


@dataclass(frozen=True)
class KernelCode:
    """A KernelCode holds one kernel's C, and the buffers and checks that a step must pass to it."""

    kind: str
    text: str
    bindings: Bindings
    vectorised: bool


def _function(header: str, body: Body) -> str:
    return f"static {header} {{\n{body.text()}\n}}\n"


def _reduces(value: Value) -> bool:
    return any(isinstance(term, Reduce) for term in walk(value))


def _in_tasks(nest: Nest, bindings: Bindings) -> tuple[str, bool]:
    """Return a function for one task and the kernel that shares the tasks out, and whether they are vectorised."""
    tasks, body = nest.tasks, Body(bindings, nest.out)
    assert tasks is not None
    shared = tasks.loop.variable
    end = body.let("int64_t", f"oc_min({body.index(shared.extent)}, (task + 1) * {tasks.chunk})", "end")
    with ExitStack() as stack:
        within = stack.enter_context(body.loop(shared, f"task * {tasks.chunk}", end, vector=tasks.loop.vector))
        joined_positions = unflatten(shared, [variable.extent for variable in tasks.joins])
        for variable, position in zip(tasks.joins, joined_positions, strict=True):
            text = body.index(position)
            body.bind(variable, body.let("int64_t", text) if len(tasks.joins) > 1 else text)
        for loop in nest.loops:
            within = stack.enter_context(body.loop(loop.variable, vector=loop.vector, unrolled=loop.unrolled))
        body.store(nest.out, nest.index, nest.value, within)
    task = _function(f"void {NAME}_task(oc_frame *frame, const void *job, int64_t task, float *scratch)", body)

    kernel = Body(bindings)
    count = kernel.let("int64_t", kernel.index(tasks.count), "tasks")
    kernel.line(f"frame->run(frame, {NAME}_task, NULL, {count}, {count} > {tasks.max_serial_tasks});")
    return task + _function(f"void {NAME}(oc_frame *frame)", kernel), body.vectorised


def _on_one_thread(nest: Nest, bindings: Bindings, *, in_order: bool) -> tuple[str, bool]:
    """Return the kernel and whether it is vectorised. `in_order` keeps loads in the loop, which may overwrite them."""
    body = Body(bindings, nest.out)
    with ExitStack() as stack:
        for loop in nest.loops:
            stack.enter_context(body.loop(loop.variable, sealed=in_order and loop is nest.loops[-1]))
        body.store(nest.out, nest.index, nest.value, None)
    return _function(f"void {NAME}(oc_frame *frame)", body), body.vectorised


def _tile_callback(field: str, grid: tuple[Var, ...], nest: Nest, bindings: Bindings) -> str:
    """Return the function to which a driver hands each tile."""
    batch, row, _ = grid
    tiles = (term.buffer for term in walk(nest.value) if isinstance(term, Load) and term.buffer.role == "tile")
    c_type = dtypes.C_TYPES[next(tiles, nest.out).dtype]
    body = Body(bindings, nest.out)
    body.line("const oc_tile tile = *handed;")
    body.bind(batch, "tile.batch")
    with ExitStack() as stack:
        for loop in nest.loops:
            if loop.variable is row:
                stack.enter_context(body.loop(row, "tile.row", "tile.row + tile.rows"))
                offset = f"({body.index(row)} - tile.row) * tile.stride"
                body.line(f"{c_type} *tile_row = ({c_type} *)tile.values + {offset};")
            else:
                columns = body.loop(loop.variable, "tile.column", "tile.column + tile.columns", vector=loop.vector)
                within = stack.enter_context(columns)
        body.store(nest.out, nest.index, nest.value, within)
    return _function(f"void {NAME}_{field}(oc_frame *frame, const oc_tile *handed)", body)


def _pointer_callback(field: str, pointer: Pointer, bindings: Bindings) -> str:
    """Return the function that a driver calls for the address of an operand's matrix or row."""
    body = Body(bindings)
    parameters = ("batch", "row")[: len(pointer.variables)]
    for variable, parameter in zip(pointer.variables, parameters, strict=True):
        body.bind(variable, parameter)
    element = lanes.with_offsets(pointer.element)
    body.line(f"return &{body.element(element.buffer, element.index)};")
    declared = "".join(f", int64_t {parameter}" for parameter in parameters)
    return _function(f"const void *{NAME}_{field}(oc_frame *frame{declared})", body)


def _driver_call(kernel: DriverCall, bindings: Bindings) -> str:
    """Return the job's callbacks, and the kernel that fills in the job and calls the driver."""
    callbacks, initialisers, body = [], [], Body(bindings)
    for field, value in (kernel.job | kernel.stores()).items():
        suffix = field.replace(".", "_")
        text = f"{NAME}_{suffix}"
        if isinstance(value, Pointer):
            callbacks.append(_pointer_callback(suffix, value, bindings))
        elif isinstance(value, Store):
            callbacks.append(_tile_callback(suffix, value.variables, kernel.nests[field], bindings))
        elif isinstance(value, Value):
            text = body.scalar(lanes.with_offsets(value))
        elif isinstance(value, float):
            text = literal(Constant(value, dtypes.DOUBLE))
        else:
            text = value if isinstance(value, str) else body.index(value)
        initialisers.append(f".{field} = {text},")
    with body.block(f"oc_{kernel.driver}_job job ="):
        for line in packed_lines(initialisers, _JOB_WIDTH):
            body.line(line)
    body.append(";")
    body.line(f"oc_{kernel.driver}(frame, &job);")
    return "".join(callbacks) + _function(f"void {NAME}(oc_frame *frame)", body)


def emit_kernel(kernel: Kernel) -> KernelCode:
    """Return a scheduled kernel's C."""
    bindings = Bindings()
    if isinstance(kernel, DriverCall):
        vectorised = kernel.flops != 0 or kernel.kind == "transpose"
        return KernelCode(kernel.kind, _driver_call(kernel, bindings), bindings, vectorised)
    (nest,) = kernel.nests.values()
    if isinstance(kernel, Serial):
        # A load may leave the innermost loop only if that loop always runs, and cannot overwrite it.
        reads_output = any(buffer.storage is kernel.out.storage for buffer in kernel.reads())
        may_be_empty = any(not isinstance(loop.variable.extent, int) for loop in nest.loops[-1:])
        text, vectorised = _on_one_thread(nest, bindings, in_order=reads_output or may_be_empty)
        return KernelCode("serial", text, bindings, vectorised)
    text, vectorised = _in_tasks(nest, bindings) if nest.tasks else _on_one_thread(nest, bindings, in_order=False)
    kind = kernel.kind or ("reduction" if _reduces(nest.value) else "pointwise")
    return KernelCode(kind, text, bindings, vectorised)


def describe_kernel(kernel: Kernel) -> str:
    """Return what a kernel computes, as a phrase to follow its name. A dynamic size is shown as `*`."""
    sizes = ", ".join(str(size) if isinstance(size, int) else "*" for size in kernel.out.shape)
    result = f"{dtypes.name_of(kernel.out.dtype)}[{sizes}]"
    if isinstance(kernel, DriverCall):
        has_epilogue = not kernel.driver_writes_output and not isinstance(kernel.store.value, Load)
        epilogue = ", with a fused epilogue" if has_epilogue else ""
        return f"computes {result} by the driver oc_{kernel.driver}{epilogue}"
    if isinstance(kernel, Serial):
        return f"updates {result} in place, one element after another"
    if isinstance(kernel, PartialMap):
        return f"writes a part of {result} in place"
    if isinstance(kernel.store.value, Load):
        return f"copies elements into {result}"
    return f"computes {result} {'with a reduction' if _reduces(kernel.store.value) else 'element by element'}"
