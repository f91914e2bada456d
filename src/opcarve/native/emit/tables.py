"""The programs of a build as the functions and tables that csrc/run.h runs."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opcarve.native.emit import text
from opcarve.native.emit.body import Bindings, Body
from opcarve.native.emit.kernels import NAME, KernelCode, emit_kernel
from opcarve.native.frontend.lower import Lowered
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index, depends_on_data, example
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.program import DriverCall, Jump, Kernel, Label, Program
from opcarve.native.memory.arena import Arena, aligned


@dataclass
class Function:
    """The code that identical kernels share."""

    number: int
    code: KernelCode
    kernels: list[Kernel] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.code.kind}_{self.number}"

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(origin for kernel in self.kernels for origin in kernel.origins))

    @property
    def source(self) -> str:
        lines = [f"{origin.op}  {origin.site}  {origin.site.module}".rstrip() for origin in self.kernels[0].origins]
        lines += [f"Shared by {len(self.kernels)} steps."] * (len(self.kernels) > 1)
        comment = "/* " + "\n * ".join(map(text.comment, lines or ["A copy or a check that the build adds."])) + " */\n"
        return comment + self.code.text.replace(NAME, self.name)


@dataclass(frozen=True)
class Row:
    """One step: a function or a jump, and the buffers that it is given."""

    function: Function | None
    buffers: list[Buffer]
    detail: int
    kernel: Kernel | None = None


@dataclass
class Tables:
    functions: list[Function]
    rows: list[Row]
    faults: list[str]
    spans: dict[str, range]
    """Which rows each entry runs."""

    def buffers(self, role: str) -> list[Buffer]:
        return list(dict.fromkeys(buffer for row in self.rows for buffer in row.buffers if buffer.role == role))


def _fault_message(problem: str, origin: Origin) -> str:
    if not origin.op:
        return problem
    where = f"{origin.op} at {origin.site}" + f" ({origin.site.module})" * bool(origin.site.module)
    return f"{problem} in {where}; check the inputs"


def tabulate(programs: Mapping[str, Program]) -> Tables:
    """The entries' steps one after another, over one list of functions."""
    functions: dict[str, Function] = {}
    rows: list[Row] = []
    faults: list[str] = []
    spans = {}
    for entry, program in programs.items():
        first = len(rows)
        counts = itertools.accumulate((not isinstance(step, Label) for step in program.steps), initial=first)
        numbers = dict(zip(program.steps, counts, strict=False))
        for step in program.steps:
            if isinstance(step, Jump):
                rows.append(Row(None, [step.unless] if step.unless else [], numbers[step.target]))
            elif isinstance(step, Kernel):
                code = emit_kernel(step)
                function = functions.setdefault(code.text, Function(len(functions), code))
                function.kernels.append(step)
                rows.append(Row(function, list(code.bindings.buffers), len(faults), step))
                faults += [_fault_message(*check) for check in code.bindings.checks]
        spans[entry] = range(first, len(rows))
    return Tables(list(functions.values()), rows, faults, spans)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where one variant of an entry keeps its buffers."""

    entry: str
    lowered: Lowered
    ports: dict[str, Buffer]
    """What a caller passes, in the order of the C API."""
    arena: Arena


def by_entry(layouts: Collection[Layout], count: Callable[[Layout], int]) -> dict[str, int]:
    """An entry's variants never run together, so they share as many sizes or slots as the neediest has."""
    most: dict[str, int] = {}
    for layout in layouts:
        most[layout.entry] = max(most.get(layout.entry, 0), count(layout))
    return most


def size_counts(layouts: Collection[Layout]) -> dict[str, int]:
    return by_entry(layouts, lambda each: len(each.lowered.axes) + len(each.lowered.program.size_slots))


def slot_counts(layouts: Collection[Layout]) -> dict[str, int]:
    return by_entry(layouts, lambda each: len(each.arena.slots))


def data_dependent_count(layouts: Collection[Layout]) -> int:
    """All entries share the late slots. The last is for scratch."""
    if not any(each.lowered.program.size_slots for each in layouts):
        return 0
    return max(len(each.arena.late) for each in layouts) + 1


def scratch_floats(program: Program, *, late: bool = False) -> list[Index]:
    """The needs that the caller's sizes decide, or else the `late` ones, which depend on the data."""
    needs = dict.fromkeys(kernel.scratch for kernel in program.kernels if isinstance(kernel, DriverCall))
    return [floats for floats in needs if depends_on_data(floats) == late]


def arena_bytes(layouts: Collection[Layout], value_of: Callable[[Index], int] = example) -> int:
    """The working memory of one thread, by default at the example sizes. Entries take turns in the same memory."""

    def slot_bytes(slot: list[Buffer]) -> int:
        return aligned(max(value_of(buffer.count) * buffer.dtype.itemsize for buffer in slot))

    buffers = max(each.arena.bytes + sum(map(slot_bytes, each.arena.slots)) for each in layouts)
    scratch = [value_of(floats) for each in layouts for floats in scratch_floats(each.lowered.program)]
    return buffers + aligned(4 * max(scratch, default=0))


def _product_text(body: Body, factors: Iterable[Index]) -> str:
    return " * ".join(f"(double)({body.index(factor)})" for factor in factors)


def room_body(rows: Mapping[int, Row], arena: Arena) -> str | None:
    """For csrc/data_dependent.h: what each step needs that depends on the data. `rows` are by number. None if none does."""
    slots = {buffer: number for number, slot in enumerate(arena.late) for buffer in slot}
    cases: dict[tuple[Buffer, Index], list[str]] = {}
    for number, row in rows.items():
        scratch = (
            row.kernel.scratch if isinstance(row.kernel, DriverCall) and depends_on_data(row.kernel.scratch) else 0
        )
        if row.kernel and (row.kernel.out.storage in slots or scratch != 0):
            cases.setdefault((row.kernel.out.storage, scratch), []).append(f"case {number}:")
    body = Body(Bindings(), sizes="sizes")
    with body.block("switch (step)"):
        for (out, scratch), labels in cases.items():
            with body.block(" ".join(labels), sealed=True):
                body.line(f"bytes[0] = {_product_text(body, (out.dtype.itemsize, *out.shape))};")
                if scratch != 0:
                    body.line(f"bytes[1] = {_product_text(body, (4, scratch))};")
                body.line(f"return {slots.get(out, -1)};")
    return body.text() if cases else None


def measure_body(program: Program, arena: Arena) -> str:
    body = Body(Bindings(), sizes="sizes")
    groups: list[list[Any]] = [[(buffer.dtype.itemsize, *buffer.shape) for buffer in slot] for slot in arena.slots]
    for number, products in enumerate([*groups, [(4, floats) for floats in scratch_floats(program)]]):
        body.line(f"bytes[{number}] = 0;")
        for factors in dict.fromkeys(products):
            size = body.let("double", _product_text(body, factors))
            body.line(f"if ({size} > bytes[{number}]) bytes[{number}] = {size};")
    return body.text()


def shape_body(ports: list[Buffer]) -> str:
    body = Body(Bindings(), sizes="sizes")
    for number, port in enumerate(ports):
        if port.role == "output" and port.rank:
            with body.block(f"if (port == {number})"):
                for axis, size in enumerate(port.shape):
                    body.line(f"shape[{axis}] = {body.index(size)};")
    return body.text()
