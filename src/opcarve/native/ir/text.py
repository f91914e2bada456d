"""Print a program as text, for people to read."""

from collections import Counter
from dataclasses import fields
from typing import Any

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.formulas import Rounded
from opcarve.native.ir.index import DataSize, Maximum, Quotient, Remainder, Size, Sum, Var
from opcarve.native.ir.lookups import Lookup
from opcarve.native.ir.program import (
    Computation,
    DriverCall,
    Jump,
    Kernel,
    Label,
    Pointer,
    Program,
    Serial,
    Step,
    Store,
)
from opcarve.native.ir.schedule import Loop, Nest
from opcarve.native.ir.steps import Window
from opcarve.native.ir.terms import substitute
from opcarve.native.ir.values import Apply, Branch, Checked, Constant, Count, NonNegative, Reduce
from opcarve.native.ir.weights import Weight

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "less": "<", "less_equal": "<=", "and": "&", "or": "|"}
_PREFIXES = {"temporary": "t", "input": "in", "output": "out", "weight": "w", "state": "state", "size": "found"}


class _Printer:
    """Prints steps. It numbers buffers and labels as they first appear, and loop variables anew in each step."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._counts = Counter[str]()

    def _name(self, thing: object, prefix: str) -> str:
        if thing not in self._names:
            self._names[thing] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[thing]

    def _list(self, items: Any) -> str:
        return ", ".join(map(self.text, items))

    def _operand(self, term: Any) -> str:
        """Print a term, in parentheses if it has an infix operator."""
        compound = isinstance(term, Sum | Quotient | Remainder) or (isinstance(term, Apply) and term.name in _INFIX)
        return f"({self.text(term)})" if compound else self.text(term)

    def _sum(self, total: Sum) -> str:
        """Print a polynomial with its largest coefficients first, and its constant last."""
        parts = []
        for monomial, scale in sorted(total.terms, key=lambda term: (not term[0], -abs(term[1]))):
            factors = [self._operand(atom) for atom in monomial]
            if abs(scale) != 1 or not factors:
                factors.append(str(abs(scale)))
            parts.append(("- " if scale < 0 else "+ ") + " * ".join(factors))
        return " ".join(parts).removeprefix("+ ")

    def _ranges(self, variables: Any) -> str:
        looped = [variable for variable in variables if variable.extent != 1]
        return ", ".join(f"{self.text(variable)} < {self.text(variable.extent)}" for variable in looped)

    def text(self, thing: Any) -> str:
        """Print anything that a step can hold."""
        match thing:
            case Buffer():
                return "tile" if thing.role == "tile" else self._name(thing, _PREFIXES[thing.role])
            case Load(buffer, _) if buffer.alias:
                return self.text(_unaliased(thing))
            case Load(buffer, index):
                return f"{self.text(buffer)}[{self._list(index)}]"
            case Pointer(_, element):
                return f"&{self.text(element)}"
            case Var():
                return self._name(thing, "i")
            case DataSize(cell=cell):
                return self.text(cell)
            case Size(slot):
                return f"size{slot}"
            case Sum():
                return self._sum(thing)
            case Quotient(a, b):
                return f"{self._operand(a)} // {self._operand(b)}"
            case Remainder(a, b):
                return f"{self._operand(a)} % {self._operand(b)}"
            case Maximum(a, b):
                return f"max({self._list((a, b))})"
            case Rounded(value):
                return self.text(value)
            case Lookup(value, size):
                return f"lookup({self._list((value, size))})"
            case Constant(number):
                return f"{number:g}"
            case Count(index):
                return self._operand(index)
            case NonNegative(index):
                return f"({self.text(index)} >= 0)"
            case Apply(name, _, (a, b)) if name in _INFIX:
                return f"{self._operand(a)} {_INFIX[name]} {self._operand(b)}"
            case Apply(name, dtype, operands):
                return f"{dtypes.name_of(dtype) if name == 'cast' else name}({self._list(operands)})"
            case Branch(condition, then, otherwise):
                return f"({self.text(then)} if {self.text(condition)} else {self.text(otherwise)})"
            case Checked(condition, value):
                return f"checked({self._list((condition, value))})"
            case Reduce(combine, variables, body):
                return f"{combine}({self.text(body)} for {self._ranges(variables)})"
            case Store(_, out, index, value):
                return f"{self.text(Load(out, index))} = {self.text(value)}"
            case Weight():
                return thing.format.name if thing.format else "plain"
            case Window():
                return f"({self._fields(thing)})"
            case tuple() | list():
                return f"[{self._list(thing)}]"
        return str(thing)

    def _fields(self, record: Any) -> str:
        """Print the fields that are set, the positional ones first, without those that every step has."""
        inherited = {field.name for field in fields(Computation)}
        shown = [field for field in fields(record) if field.name not in inherited]
        shown.sort(key=lambda field: field.kw_only is True)
        values = {field.name: getattr(record, field.name) for field in shown}
        return ", ".join(f"{name}={self.text(value)}" for name, value in values.items() if value is not None)

    def _loop(self, loop: Loop) -> str:
        manner = " by vectors" if loop.vector else ""
        return f"for {self.text(loop.variable)} < {self.text(loop.variable.extent)}{manner}"

    def _nest(self, nest: Nest) -> str:
        loops = []
        if tasks := nest.tasks:
            joined = f" as ({self._list(tasks.joins)})" if tasks.joins else ""
            loops.append(f"{self._loop(tasks.loop)}{joined} in tasks of {tasks.chunk}")
        loops += map(self._loop, nest.loops)
        return ": ".join([*loops, self.text(Store((), nest.out, nest.index, nest.value))])

    def _store(self, kernel: Kernel, name: str) -> str:
        if kernel.nests:
            return self._nest(kernel.nests[name])
        store = kernel.stores()[name]
        ranges = self._ranges(store.variables)
        return f"for {ranges}: {self.text(store)}" if ranges else self.text(store)

    def _body(self, step: Computation) -> list[str]:
        if not isinstance(step, Kernel):
            return [f"{type(step).__name__}({self._fields(step)})"]
        lines = [self._store(step, name) for name in step.stores()]
        if isinstance(step, DriverCall):
            operands = ", ".join(f"{name}={self.text(pointer)}" for name, pointer in step.pointers().items())
            return [f"oc_{step.driver}({operands})", *lines]
        return [f"in order, {line}" for line in lines] if isinstance(step, Serial) else lines

    def step(self, step: Step) -> str:
        if isinstance(step, Label):
            return f"{self._name(step, 'label')}:"
        if isinstance(step, Jump):
            condition = f" unless {self.text(step.unless)}" if step.unless else ""
            return f"goto {self._name(step.target, 'label')}{condition}"
        self._names = {thing: name for thing, name in self._names.items() if not isinstance(thing, Var)}
        self._counts["i"] = 0
        out = step.out.storage
        calls = " ".join(dict.fromkeys(origin.op for origin in step.origins))
        head = f"{self.text(out)}: {dtypes.name_of(out.dtype)}{self.text(out.shape)}"
        return "\n    ".join([f"{head}  # {calls}" if calls else head, *self._body(step)])


def _unaliased(load: Load) -> Load:
    assert load.buffer.alias
    variables, target = load.buffer.alias
    return substitute(target, dict(zip(variables, load.index, strict=True)))


def program_text(program: Program) -> str:
    """Return a listing of a program: each step's buffer and the calls that it comes from, and then its body."""
    return "\n".join(map(_Printer().step, program.steps))
