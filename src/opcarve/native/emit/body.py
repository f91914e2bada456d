"""The statements of one C function. Each value is computed once, in the outermost loop where it is known."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch

from opcarve.native.emit import primitives
from opcarve.native.emit.primitives import scalar_type, vector_type
from opcarve.native.ir import dtypes, lanes
from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.formulas import Rounded
from opcarve.native.ir.index import (
    Atom,
    DataSize,
    Index,
    Maximum,
    Quotient,
    Remainder,
    Size,
    Var,
    at_most,
    loop,
    terms_of,
)
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.schedule import ScheduledReduce
from opcarve.native.ir.terms import Term, substitute
from opcarve.native.ir.values import (
    Apply,
    Branch,
    Checked,
    Combine,
    Constant,
    Count,
    Lookup,
    NonNegative,
    Value,
    codes_in,
    identity,
)

VALUE_MARK = "\x01"
"""Where the runtime puts the offending value in a fault's message."""
_KERNEL_SIZES = "frame->sizes"
_VECTOR_STORES = {torch.float32: "oc_store", torch.float16: "oc_store_float16", torch.bfloat16: "oc_store_bfloat16"}
_ON_BOOLS: dict[Combine, Combine] = {"add": "maximum", "mul": "minimum"}


@dataclass
class Bindings:
    """What a kernel's functions share: its buffers in the order that a step passes them, and its checks."""

    buffers: dict[Buffer, int] = field(default_factory=dict)
    checks: dict[tuple[str, Origin], int] = field(default_factory=dict)

    def check(self, problem: str, origin: Origin) -> int:
        return self.checks.setdefault((problem, origin), len(self.checks) + 1)


@dataclass(frozen=True)
class Lanes:
    """A loop variable that advances by whole vectors, and how many lanes are in range."""

    variable: Var
    count: str


@dataclass
class _Scope:
    variables: set[Var] = field(default_factory=set)
    sealed: bool = False
    """Nothing moves out of it: it runs conditionally, or reads what the loop writes."""
    lines: list[str] = field(default_factory=list)
    values: dict[tuple[Term, Lanes | None], str] = field(default_factory=dict)


class Body:
    def __init__(self, bindings: Bindings, written: Buffer | None = None, sizes: str = _KERNEL_SIZES) -> None:
        self._bindings, self._written, self._sizes = bindings, written, sizes
        self._scopes = [_Scope()]
        self._names: dict[Var, str] = {}
        self._declarations: dict[str, None] = {}
        self._uniform: dict[tuple[Value, Var], bool] = {}
        self._count = 0
        self.vectorised = False

    def text(self) -> str:
        return "\n".join(f"    {line}" for line in (*self._declarations, *self._scopes[0].lines))

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def append(self, text: str) -> None:
        self._scopes[-1].lines[-1] += text

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def let(self, kind: str, text: str) -> str:
        name = self._fresh("v")
        self.line(f"const {kind} {name} = {text};")
        return name

    def bind(self, variable: Var, name: str) -> None:
        self._names[variable] = name
        self._scopes[-1].variables.add(variable)

    @contextmanager
    def block(self, header: str, *, sealed: bool = False) -> Iterator[None]:
        self._scopes.append(_Scope(sealed=sealed))
        yield
        lines = self._scopes.pop().lines
        self._scopes[-1].lines += [f"{header} {{", *(f"    {line}" for line in lines), "}"]

    @contextmanager
    def loop(
        self,
        variable: Var,
        start: str = "0",
        end: str | None = None,
        *,
        vector: bool = False,
        sealed: bool = False,
        unrolled: bool = False,
    ) -> Iterator[Lanes | None]:
        """With `vector`, `start` is a multiple of a panel, and so is `end` unless it is the variable's extent."""
        name, end = self._fresh("i"), end or self.index(variable.extent)
        advance = f"{name} += OC_LANES" if vector else f"{name}++"
        unroll = "OC_UNROLL " if unrolled else ""
        with self.block(f"{unroll}for (int64_t {name} = {start}; {name} < {end}; {advance})", sealed=sealed):
            self.bind(variable, name)
            whole = not vector or variable.extent % PANEL == 0
            self.vectorised |= vector
            yield (
                Lanes(variable, "OC_LANES" if whole else self.let("int64_t", f"oc_min(OC_LANES, {end} - {name})"))
                if vector
                else None
            )

    def _once(self, term: Term, within: Lanes | None, make: Callable[[], str]) -> str:
        for scope in self._scopes:
            if (term, within) in scope.values:
                return scope.values[term, within]
        depth = max(
            (d for d, scope in enumerate(self._scopes) if scope.sealed or not term.free.isdisjoint(scope.variables)),
            default=0,
        )
        inner = self._scopes[depth + 1 :]
        del self._scopes[depth + 1 :]
        name = self._scopes[depth].values[term, within] = make()
        self._scopes += inner
        return name

    def pointer(self, buffer: Buffer) -> str:
        number = self._bindings.buffers.setdefault(buffer, len(self._bindings.buffers))
        kind = ("" if buffer is self._written else "const ") + dtypes.C_TYPES[buffer.dtype]
        self._declarations[f"{kind} *restrict p{number} = frame->buffers[{number}];"] = None
        return f"p{number}"

    def element(self, buffer: Buffer, index: Sequence[Index]) -> str:
        """An element as an lvalue. A tile is seen through the row pointer that its loop declares."""
        if buffer.role == "tile":
            return f"tile_row[{self.index(index[-1])} - tile.column]"
        return f"{self.pointer(buffer)}[{self.index(index[0])}]"

    def index(self, index: Index) -> str:
        terms = []
        for monomial, scale in terms_of(index).items():
            factors = sorted(self._atom(atom) for atom in monomial)
            if abs(scale) != 1 or not factors:
                factors.append(str(abs(scale)))
            # The order depends on the text alone, so that identical layers are spelled alike.
            rank = scale < 0, not monomial, -abs(scale)
            terms.append((rank, "-" if scale < 0 else "+", " * ".join(factors)))
        if not terms:
            return "0"
        (_, first_sign, first), *rest = sorted(terms)
        return first_sign.strip("+") + first + "".join(f" {sign} {term}" for _, sign, term in rest)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self._names[atom]
        if isinstance(atom, DataSize) and self._sizes == _KERNEL_SIZES:
            number = self._bindings.buffers.setdefault(atom.cell, len(self._bindings.buffers))
            self._declarations[f"const int64_t d{number} = *(const int64_t *)frame->buffers[{number}];"] = None
            return f"d{number}"
        if isinstance(atom, Size):
            self._declarations[f"const int64_t s{atom.slot} = {self._sizes}[{atom.slot}];"] = None
            return f"s{atom.slot}"
        return self._once(atom, None, lambda: self.let("int64_t", self._compound(atom)))

    def _compound(self, atom: Atom) -> str:
        if isinstance(atom, Maximum):
            return f"oc_max({self.index(atom.left)}, {self.index(atom.right)})"
        if isinstance(atom, Rounded):
            return f"oc_to_int64({self.scalar(atom.value)})"
        if isinstance(atom, Lookup):
            span = f"a size of {atom.size}" if isinstance(atom.size, int) else "its axis"
            check = self._bindings.check(f"index {VALUE_MARK} is out of range for {span}", atom.origin)
            wraps = str(atom.wraps).lower()
            return f"oc_lookup(frame, {check}, {self.scalar(atom.value)}, {self.index(atom.size)}, {wraps})"
        assert isinstance(atom, Quotient | Remainder)
        a, b = self.index(atom.dividend), self.index(atom.divisor)
        if at_most(0, atom.dividend) and at_most(1, atom.divisor):
            return f"(int64_t)((uint64_t)({a}) {'/' if isinstance(atom, Quotient) else '%'} (uint64_t)({b}))"
        return f"oc_floor_{'divide' if isinstance(atom, Quotient) else 'remainder'}({a}, {b})"

    def scalar(self, value: Value) -> str:
        if isinstance(value, Constant):
            return primitives.literal(value)
        return self._once(value, None, lambda: self._scalar(value))

    def _scalar(self, value: Value) -> str:
        kind = scalar_type(value.dtype)
        match value:
            case Load(buffer, index):
                return self.let(kind, primitives.from_storage(value.dtype, self.element(buffer, index)))
            case Count(index):
                return self.let(kind, self.index(index))
            case NonNegative(index):
                return self.let(kind, f"{self.index(index)} >= 0")
            case Apply(operands=operands):
                return self.let(kind, primitives.scalar(value, [self.scalar(each) for each in operands]))
            case Checked(condition, inner, problem, origin):
                holds = self.scalar(condition)
                self.line(f"if (!{holds}) oc_fail(frame, {self._bindings.check(problem, origin)}, 0);")
                return self.let(kind, f"{holds} ? {self.scalar(inner)} : 1")
            case Branch():
                return self._branch(value, kind, self.scalar)
        assert isinstance(value, ScheduledReduce)
        return self._reduce(value, None)

    def _branch(self, value: Branch, kind: str, emit: Callable[[Value], str]) -> str:
        holds, name = self.scalar(value.condition), self._fresh("v")
        self.line(f"{kind} {name};")
        for header, side in ((f"if ({holds})", value.then), ("else", value.otherwise)):
            with self.block(header, sealed=True):
                self.line(f"{name} = {emit(side)};")
        return name

    def vector(self, value: Value, within: Lanes) -> str:
        return self._once(value, within, lambda: self._vector(value, within))

    def _vector(self, value: Value, within: Lanes) -> str:
        kind, variable = vector_type(value.dtype), within.variable
        assert kind is not None
        suffix = "_mask" if kind == "oc_mask" else ""
        if lanes.is_uniform(value, variable, self._uniform):
            return self.let(kind, f"oc_splat{suffix}({self.scalar(value)})")
        match value:
            case Load(buffer, index) if lanes.step(index[-1], variable) == 1:
                count = "OC_LANES" if buffer.role == "tile" else within.count
                suffix = f"_{dtypes.name_of(value.dtype)}" if value.dtype in dtypes.HALVES else suffix
                return self.let(kind, f"oc_load{suffix}(&{self.element(buffer, index)}, {count})")
            case Apply() if isinstance(stored := codes_in(value), Load) and lanes.step(stored.index[-1], variable) == 1:
                return self.let(kind, f"oc_load_uint8(&{self.element(stored.buffer, stored.index)}, {within.count})")
            case Apply() if (power := primitives.power_beside_one(value)) is not None:
                return self.let(kind, f"oc_one_plus_exp({self.vector(power, within)})")
            case Apply() if (argument := primitives.argument_of_gelu(value)) is not None:
                return self.let(kind, f"oc_gelu({self.vector(argument, within)})")
            case Apply(operands=operands) if all(vector_type(each.dtype) for each in operands):
                vectors = [self.vector(each, within) for each in operands]
                if (text := primitives.vector(value, vectors)) is not None:
                    return self.let(kind, text)
                reads = [
                    f"({name}[@] != 0)" if each.dtype == torch.bool else f"{name}[@]"
                    for name, each in zip(vectors, operands, strict=True)
                ]
                return self._by_lane(
                    kind, within, lambda lane: primitives.scalar(value, reads).replace("@", self.index(lane))
                )
            case Branch(condition) if lanes.is_uniform(condition, variable, self._uniform):
                return self._branch(value, kind, lambda side: self.vector(side, within))
            case ScheduledReduce() if kind == "oc_vector":
                return self._reduce(value, within)
        return self._by_lane(kind, within, lambda lane: self.scalar(substitute(value, {variable: variable + lane})))

    @contextmanager
    def each_lane(self, within: Lanes) -> Iterator[Var]:
        lane = loop(PANEL)
        with self.loop(lane, end=within.count):
            yield lane

    def _by_lane(self, kind: str, within: Lanes, element: Callable[[Var], str]) -> str:
        name = self._fresh("v")
        self.line(f"{kind} {name} = {{0}};")
        with self.each_lane(within) as lane:
            text = element(lane)
            self.line(f"{name}[{self.index(lane)}] = {f'({text}) ? -1 : 0' if kind == 'oc_mask' else text};")
        return name

    def _reduce(self, value: ScheduledReduce, within: Lanes | None) -> str:
        """A vector of reductions if `within`; otherwise one reduction, which may itself go by vectors."""
        variables, body, dtype = value.variables, value.body, value.dtype
        combine = _ON_BOOLS.get(value.combine, value.combine) if dtype == torch.bool else value.combine
        across = within is None and value.vector
        start, total = self.scalar(identity(combine, dtype)), self._fresh("v")
        wide = value.needs_float64(by_vectors=across)
        if within or across:
            self.line(f"oc_wide {total} = oc_wide_zero();" if wide else f"oc_vector {total} = oc_splat({start});")
        else:
            self.line(f"{'double' if wide else scalar_type(dtype)} {total} = {start};")
        with ExitStack() as stack:
            own = None
            for variable in variables:
                by_vectors = across and variable is variables[-1]
                own = stack.enter_context(
                    self.loop(variable, vector=by_vectors, unrolled=value.unrolled and not across)
                )
            if active := own or within:
                term = self.vector(body, active)
                if own and own.count != "OC_LANES":
                    term = self.let("oc_vector", f"oc_select(oc_first_lanes({own.count}), {term}, oc_splat({start}))")
                joined = (
                    f"oc_add_wide({total}, {term})" if wide else primitives.vector_combination(combine, total, term)
                )
                self.line(f"{total} = {joined};")
            else:
                self.line(f"{total} = {primitives.combination(combine, dtype, total, self.scalar(body))};")
        if not within and not across:
            return self.let("float", f"(float){total}") if wide else total
        if wide:
            total = self.let("oc_vector", f"oc_wide_to_float({total})")
        return self.let("float", f"oc_{combine}_lanes({total})") if across else total

    def store(self, out: Buffer, index: Sequence[Index], value: Value, within: Lanes | None) -> None:
        if within is None:
            self.line(f"{self.element(out, index)} = {primitives.to_storage(out.dtype, self.scalar(value))};")
            return
        levels = value.operands[0] if isinstance(value, Apply) and value.name == "level" else None
        vector = self.vector(value if levels is None else levels, within)
        if (out.dtype in _VECTOR_STORES or levels is not None) and lanes.step(index[-1], within.variable) == 1:
            function = _VECTOR_STORES[out.dtype] if levels is None else "oc_store_codes"
            count = "OC_LANES" if out.role == "tile" else within.count
            self.line(f"{function}(&{self.element(out, index)}, {vector}, {count});")
            return
        with self.each_lane(within) as lane:
            place = substitute(tuple(index), {within.variable: within.variable + lane})
            self.line(
                f"{self.element(out, place)} = {primitives.to_storage(out.dtype, f'{vector}[{self.index(lane)}]')};"
            )
