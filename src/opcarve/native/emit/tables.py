"""Turns the programs of a build into one list of distinct functions, and one table of the steps that call them."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from opcarve.common.records.build import KernelInfo
from opcarve.native.emit import text
from opcarve.native.emit.kernels import NAME, KernelCode, describe_kernel, emit_kernel
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.program import Jump, Kernel, Label, Program
from opcarve.native.memory.arena import aligned, byte_count


@dataclass
class Function:
    """A Function is the code that identical kernels share."""

    number: int
    code: KernelCode
    kernels: list[Kernel] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.code.kind}_{self.number}"

    @property
    def info(self) -> KernelInfo:
        """What the user is told of it."""
        origins = [origin for kernel in self.kernels for origin in kernel.origins]
        operators = tuple(dict.fromkeys(origin.op for origin in origins))
        sites = tuple(dict.fromkeys(origin.site for origin in origins))
        return KernelInfo(self.name, self.code.kind, operators, sites, len(self.kernels))

    @property
    def source(self) -> str:
        """Its C, under a comment that says what its first kernel computes, and for which calls of the model."""
        first = self.kernels[0]
        lines = [f"{self.name} {describe_kernel(first)}."]
        lines += [f"  {origin.op}  {origin.site}  {origin.site.module}".rstrip() for origin in first.origins]
        if not first.origins:
            lines.append("It is a copy or a check that the build adds.")
        if len(self.kernels) > 1:
            lines.append(f"{len(self.kernels)} steps share it.")
        return "/* " + "\n * ".join(map(text.comment, lines)) + " */\n" + self.code.text.replace(NAME, self.name)


@dataclass(frozen=True)
class Row:
    """A Row is one step of a run: a call of a function, or a jump."""

    function: Function | None
    """None for a jump."""
    buffers: list[Buffer]
    detail: int
    """The number of a kernel's first fault message, or of the row that a jump goes to."""
    kernel: Kernel | None = None


@dataclass
class Tables:
    """Tables holds the steps of all graphs, one graph after another, over one list of functions."""

    functions: list[Function]
    rows: list[Row]
    faults: list[str]
    """The messages of the kernels' checks."""
    spans: dict[str, range]
    """The rows that each graph runs."""

    def buffers(self, role: str) -> list[Buffer]:
        """Return the buffers that have a role, in the order of their first use."""
        return list(dict.fromkeys(buffer for row in self.rows for buffer in row.buffers if buffer.role == role))

    @property
    def max_places(self) -> int:
        """The most buffers that one step has."""
        return max((len(row.buffers) for row in self.rows), default=0)

    @property
    def state_bytes(self) -> int:
        return sum(aligned(byte_count(buffer)) for buffer in self.buffers("state"))


def _fault_message(problem: str, origin: Origin) -> str:
    if not origin.op:
        return problem
    module = f" ({origin.site.module})" if origin.site.module else ""
    return f"{problem} in {origin.op} at {origin.site}{module}; check the inputs"


def tabulate(programs: Mapping[str, Program]) -> Tables:
    """Print every kernel, and let those whose C is the same share one function."""
    functions: dict[str, Function] = {}
    rows: list[Row] = []
    faults: list[str] = []
    spans = {}
    for key, program in programs.items():
        first = len(rows)
        # A label takes no row, so it has the number of the step after it.
        numbers = itertools.accumulate((not isinstance(step, Label) for step in program.steps), initial=first)
        row_of = dict(zip(program.steps, numbers, strict=False))
        for step in program.steps:
            if isinstance(step, Jump):
                rows.append(Row(None, step.reads(), row_of[step.target]))
            elif isinstance(step, Kernel):
                code = emit_kernel(step)
                function = functions.setdefault(code.text, Function(len(functions), code))
                function.kernels.append(step)
                rows.append(Row(function, list(code.bindings.buffers), len(faults), step))
                faults += [_fault_message(problem, origin) for problem, origin in code.bindings.checks]
        spans[key] = range(first, len(rows))
    return Tables(list(functions.values()), rows, faults, spans)
