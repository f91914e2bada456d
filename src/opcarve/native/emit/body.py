"""Prints the statements of one C function. Each value is computed once, in the outermost loop where it is known."""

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
from opcarve.native.ir.lookups import Lookup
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
    NonNegative,
    Value,
    codes_in,
    identity,
)

VALUE_MARK = "\x01"
"""Marks where the runtime puts the offending value in a fault's message."""
_KERNEL_SIZES = "frame->sizes"
_VECTOR_STORES = {torch.float32: "oc_store", torch.float16: "oc_store_float16", torch.bfloat16: "oc_store_bfloat16"}
_ON_BOOLS: dict[Combine, Combine] = {"add": "maximum", "mul": "minimum"}
"""A sum of bools is `any`, and a product is `all`."""


@dataclass
class Bindings:
    """Bindings holds what a kernel's functions share: its buffers, in the order that a step passes them, and checks."""

    buffers: dict[Buffer, int] = field(default_factory=dict)
    checks: dict[tuple[str, Origin], int] = field(default_factory=dict)

    def buffer(self, buffer: Buffer) -> int:
        """Return a buffer's position in `frame->buffers`."""
        return self.buffers.setdefault(buffer, len(self.buffers))

    def check(self, problem: str, origin: Origin) -> int:
        """Return the number of a check. They count from 1, since 0 means no fault."""
        return self.checks.setdefault((problem, origin), len(self.checks) + 1)


@dataclass(frozen=True)
class Lanes:
    """Lanes holds a loop variable that advances by whole vectors, and the C for how many lanes are in range."""

    variable: Var
    count: str


@dataclass
class _Scope:
    """A _Scope is one open block of C."""

    variables: set[Var] = field(default_factory=set)
    sealed: bool = False
    """Whether nothing may be hoisted out of it, because it runs conditionally or reads what the loop writes."""
    lines: list[str] = field(default_factory=list)
    values: dict[tuple[Term, Lanes | None], str] = field(default_factory=dict)
    """The names of the terms that it has computed, as scalars or for the lanes of a loop."""


class Body:
    """A Body gathers the statements of one C function.

    `index`, `scalar` and `vector` add the statements that a term needs, and return the C that names its value.
    """

    def __init__(self, bindings: Bindings, written: Buffer | None = None, sizes: str = _KERNEL_SIZES) -> None:
        """`written` is the buffer that the function stores into, and `sizes` the C for the array of dynamic sizes."""
        self._bindings, self._written, self._sizes = bindings, written, sizes
        self._scopes = [_Scope()]
        self._names: dict[Var, str] = {}
        self._declarations: dict[str, None] = {}
        self._uniform: dict[tuple[Value, Var], bool] = {}
        self._name_count = 0
        self.vectorised = False

    def text(self) -> str:
        """Return the finished statements, indented."""
        return "\n".join(f"    {line}" for line in (*self._declarations, *self._scopes[0].lines))

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def append(self, text: str) -> None:
        """Add text to the end of the last line."""
        self._scopes[-1].lines[-1] += text

    def _fresh(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def let(self, c_type: str, text: str, prefix: str = "v") -> str:
        """Declare a constant with the value `text`, and return its name."""
        name = self._fresh(prefix)
        self.line(f"const {c_type} {name} = {text};")
        return name

    def bind(self, variable: Var, name: str) -> None:
        """Say that from this block on, a loop variable has the value of the C expression `name`."""
        self._names[variable] = name
        self._scopes[-1].variables.add(variable)

    @contextmanager
    def block(self, header: str, *, sealed: bool = False) -> Iterator[None]:
        """Put what is added inside into braces after `header`."""
        self._scopes.append(_Scope(sealed=sealed))
        yield
        lines = self._scopes.pop().lines
        outer = self._scopes[-1].lines
        if header == "else":
            header = f"{outer.pop()} else"  # It goes on the line that closes the `if`.
        outer += [f"{header} {{", *(f"    {line}" for line in lines), "}"]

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
        """Open a loop, and yield its lanes if it goes by vectors.

        With `vector`, `start` is a multiple of a panel, and so is `end` unless it is the variable's extent.
        """
        name = self._fresh("i")
        end = end or self.index(variable.extent)
        advance = f"{name} += OC_LANES" if vector else f"{name}++"
        unroll = "OC_UNROLL " if unrolled else ""
        with self.block(f"{unroll}for (int64_t {name} = {start}; {name} < {end}; {advance})", sealed=sealed):
            self.bind(variable, name)
            self.vectorised |= vector
            if not vector:
                yield None
            elif variable.extent % PANEL == 0:
                yield Lanes(variable, "OC_LANES")
            else:
                yield Lanes(variable, self.let("int64_t", f"oc_min(OC_LANES, {end} - {name})", "lanes"))

    def _once(self, term: Term, within: Lanes | None, emit: Callable[[], str]) -> str:
        """Return a term's name. The first time, `emit` it in the outermost block where it can be computed."""
        for scope in self._scopes:
            if (term, within) in scope.values:
                return scope.values[term, within]
        depth = len(self._scopes) - 1
        while depth and not self._scopes[depth].sealed and term.free.isdisjoint(self._scopes[depth].variables):
            depth -= 1
        inner = self._scopes[depth + 1 :]
        del self._scopes[depth + 1 :]
        name = self._scopes[depth].values[term, within] = emit()
        self._scopes += inner
        return name

    def pointer(self, buffer: Buffer) -> str:
        """Return the name of a buffer's pointer, which is declared at the top of the function."""
        number, c_type = self._bindings.buffer(buffer), dtypes.C_TYPES[buffer.dtype]
        name, qualifier = (f"out{number}", "") if buffer is self._written else (f"in{number}", "const ")
        self._declarations[f"{qualifier}{c_type} *restrict {name} = frame->buffers[{number}];"] = None
        return name

    def element(self, buffer: Buffer, index: Sequence[Index]) -> str:
        """Return an element as an lvalue. A tile is seen through the row pointer that its loop declares."""
        if buffer.role == "tile":
            return f"tile_row[{self.index(index[-1])} - tile.column]"
        return f"{self.pointer(buffer)}[{self.index(index[0])}]"

    def index(self, index: Index) -> str:
        """Return an index as a sum of products."""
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
            number = self._bindings.buffer(atom.cell)
            self._declarations[f"const int64_t data_size{number} = *(const int64_t *)frame->buffers[{number}];"] = None
            return f"data_size{number}"
        if isinstance(atom, Size):
            self._declarations[f"const int64_t size{atom.slot} = {self._sizes}[{atom.slot}];"] = None
            return f"size{atom.slot}"
        return self._once(atom, None, lambda: self.let("int64_t", self._compound(atom)))

    def _compound(self, atom: Atom) -> str:
        if isinstance(atom, Maximum):
            return f"oc_max({self.index(atom.left)}, {self.index(atom.right)})"
        if isinstance(atom, Rounded):
            return f"oc_to_int64({self.scalar(atom.value)})"
        if isinstance(atom, Lookup):
            if atom.origin is None:
                return self.scalar(atom.value)
            span = f"a size of {atom.size}" if isinstance(atom.size, int) else "its axis"
            check = self._bindings.check(f"index {VALUE_MARK} is out of range for {span}", atom.origin)
            wraps = str(atom.wraps).lower()
            return f"oc_lookup(frame, {check}, {self.scalar(atom.value)}, {self.index(atom.size)}, {wraps})"
        assert isinstance(atom, Quotient | Remainder)
        dividend, divisor = self.index(atom.dividend), self.index(atom.divisor)
        operator, function = ("/", "oc_floor_divide") if isinstance(atom, Quotient) else ("%", "oc_floor_remainder")
        if at_most(0, atom.dividend) and at_most(1, atom.divisor):  # Unsigned division is the quicker.
            return f"(int64_t)((uint64_t)({dividend}) {operator} (uint64_t)({divisor}))"
        return f"{function}({dividend}, {divisor})"

    def scalar(self, value: Value) -> str:
        """Return the C for one value."""
        if isinstance(value, Constant):
            return primitives.literal(value)
        return self._once(value, None, lambda: self._scalar(value))

    def _scalar(self, value: Value) -> str:
        c_type = scalar_type(value.dtype)
        match value:
            case Load(buffer, index):
                return self.let(c_type, primitives.from_storage(value.dtype, self.element(buffer, index)))
            case Count(index):
                return self.let(c_type, self.index(index))
            case NonNegative(index):
                return self.let(c_type, f"{self.index(index)} >= 0")
            case Apply(operands=operands):
                return self.let(c_type, primitives.scalar(value, [self.scalar(operand) for operand in operands]))
            case Checked(condition, inner, problem, origin):
                holds = self.scalar(condition)
                self.line(f"if (!{holds}) oc_fail(frame, {self._bindings.check(problem, origin)}, 0);")
                return self.let(c_type, f"{holds} ? {self.scalar(inner)} : 1")
            case Branch():
                return self._branch(value, c_type, self.scalar)
        assert isinstance(value, ScheduledReduce)
        return self._reduce(value, None)

    def _branch(self, value: Branch, c_type: str, emit: Callable[[Value], str]) -> str:
        holds, name = self.scalar(value.condition), self._fresh("v")
        self.line(f"{c_type} {name};")
        for header, side in ((f"if ({holds})", value.then), ("else", value.otherwise)):
            with self.block(header, sealed=True):
                self.line(f"{name} = {emit(side)};")
        return name

    def vector(self, value: Value, within: Lanes) -> str:
        """Return the C for a vector that holds a value at every lane of a loop."""
        return self._once(value, within, lambda: self._vector(value, within))

    def _vector(self, value: Value, within: Lanes) -> str:
        c_type, variable = vector_type(value.dtype), within.variable
        assert c_type is not None
        suffix = "_mask" if c_type == "oc_mask" else ""
        if lanes.is_uniform(value, variable, self._uniform):
            return self.let(c_type, f"oc_splat{suffix}({self.scalar(value)})")
        match value:
            case Load(buffer, index) if lanes.step(index[-1], variable) == 1:
                count = "OC_LANES" if buffer.role == "tile" else within.count
                suffix = f"_{dtypes.name_of(value.dtype)}" if value.dtype in dtypes.HALVES else suffix
                return self.let(c_type, f"oc_load{suffix}(&{self.element(buffer, index)}, {count})")
            case Apply() if (name := self._vector_operation(value, c_type, within)) is not None:
                return name
            case Branch(condition) if lanes.is_uniform(condition, variable, self._uniform):
                return self._branch(value, c_type, lambda side: self.vector(side, within))
            case ScheduledReduce() if c_type == "oc_vector":
                return self._reduce(value, within)
        return self._by_lane(c_type, within, lambda lane: self.scalar(substitute(value, {variable: variable + lane})))

    def _vector_operation(self, value: Apply, c_type: str, within: Lanes) -> str | None:
        """Compute an operation from vectors of its operands, or return None if one of them has no vector type."""
        codes = codes_in(value)
        if isinstance(codes, Load) and lanes.step(codes.index[-1], within.variable) == 1:
            return self.let(c_type, f"oc_load_uint8(&{self.element(codes.buffer, codes.index)}, {within.count})")
        if (exponent := primitives.argument_of_one_plus_exp(value)) is not None:
            return self.let(c_type, f"oc_one_plus_exp({self.vector(exponent, within)})")
        if (argument := primitives.argument_of_gelu(value)) is not None:
            return self.let(c_type, f"oc_gelu({self.vector(argument, within)})")
        if not all(vector_type(operand.dtype) for operand in value.operands):
            return None
        vectors = [self.vector(operand, within) for operand in value.operands]
        if (text := primitives.vector(value, vectors)) is not None:
            return self.let(c_type, text)

        def at_lane(lane: Var) -> str:
            elements = []
            for vector, operand in zip(vectors, value.operands, strict=True):
                element = f"{vector}[{self.index(lane)}]"
                elements.append(f"({element} != 0)" if operand.dtype == torch.bool else element)
            return primitives.scalar(value, elements)

        return self._by_lane(c_type, within, at_lane)

    @contextmanager
    def _loop_over_lanes(self, within: Lanes) -> Iterator[Var]:
        lane = loop(PANEL)
        with self.loop(lane, end=within.count):
            yield lane

    def _by_lane(self, c_type: str, within: Lanes, element: Callable[[Var], str]) -> str:
        """Fill a vector one lane at a time, for what has no form on vectors."""
        name = self._fresh("v")
        self.line(f"{c_type} {name} = {{0}};")
        with self._loop_over_lanes(within) as lane:
            text = element(lane)
            if c_type == "oc_mask":
                text = f"({text}) ? -1 : 0"
            self.line(f"{name}[{self.index(lane)}] = {text};")
        return name

    def _reduce(self, value: ScheduledReduce, within: Lanes | None) -> str:
        """Compute a vector of reductions if `within`, and otherwise one reduction, which may itself go by vectors."""
        combine = _ON_BOOLS.get(value.combine, value.combine) if value.dtype == torch.bool else value.combine
        start = self.scalar(identity(combine, value.dtype))
        if within:
            return self._reduce_in_vectors(value, combine, start, within)
        if value.vector:
            partial_results = self._reduce_in_vectors(value, combine, start, None)
            return self.let("float", f"oc_{combine}_lanes({partial_results})")
        total, is_wide = self._fresh("total"), value.needs_float64(by_vectors=False)
        self.line(f"{'double' if is_wide else scalar_type(value.dtype)} {total} = {start};")
        with ExitStack() as stack:
            for variable in value.variables:
                stack.enter_context(self.loop(variable, unrolled=value.unrolled))
            self.line(f"{total} = {primitives.combination(combine, value.dtype, total, self.scalar(value.body))};")
        return self.let("float", f"(float){total}") if is_wide else total

    def _reduce_in_vectors(self, value: ScheduledReduce, combine: Combine, start: str, within: Lanes | None) -> str:
        """Reduce into a vector, whose lanes are those of the loop `within`, or else of the reduction's last loop."""
        has_own_lanes = within is None
        total, is_wide = self._fresh("total"), value.needs_float64(by_vectors=has_own_lanes)
        self.line(f"oc_wide {total} = oc_wide_zero();" if is_wide else f"oc_vector {total} = oc_splat({start});")
        with ExitStack() as stack:
            for variable in value.variables:
                by_vectors = has_own_lanes and variable is value.variables[-1]
                opened = self.loop(variable, vector=by_vectors, unrolled=value.unrolled and not has_own_lanes)
                within = stack.enter_context(opened) or within
            assert within
            term = self.vector(value.body, within)
            if has_own_lanes and within.count != "OC_LANES":
                term = self.let("oc_vector", f"oc_select(oc_first_lanes({within.count}), {term}, oc_splat({start}))")
            if is_wide:
                self.line(f"{total} = oc_add_wide({total}, {term});")
            else:
                self.line(f"{total} = {primitives.vector_combination(combine, total, term)};")
        return self.let("oc_vector", f"oc_wide_to_float({total})") if is_wide else total

    def _stored_scalar(self, dtype: torch.dtype, value: Value) -> str:
        """Return a value as it lies in memory. A 16-bit float is not widened, or rounded twice, on its way there."""
        if dtype in dtypes.HALVES and value.dtype == dtype:
            match value:
                case Load(buffer, index):
                    return self.element(buffer, index)
                case Apply("cast", _, (source,)) if source.dtype == torch.float32:
                    value = source
        return primitives.to_storage(dtype, self.scalar(value))

    def store(self, out: Buffer, index: Sequence[Index], value: Value, within: Lanes | None) -> None:
        """Add the statements that store a value, or if `within`, the value at every lane of that loop."""
        if within is None:
            self.line(f"{self.element(out, index)} = {self._stored_scalar(out.dtype, value)};")
            return
        function = _VECTOR_STORES.get(out.dtype)
        if isinstance(value, Apply) and value.name == "to_code":  # Codes are computed as floats, and stored as bytes.
            function, (value,) = "oc_store_codes", value.operands
        vector = self.vector(value, within)
        if function and lanes.step(index[-1], within.variable) == 1:
            count = "OC_LANES" if out.role == "tile" else within.count
            self.line(f"{function}(&{self.element(out, index)}, {vector}, {count});")
            return
        with self._loop_over_lanes(within) as lane:
            target = self.element(out, substitute(tuple(index), {within.variable: within.variable + lane}))
            element = f"{vector}[{self.index(lane)}]"
            self.line(f"{target} = {primitives.to_storage(out.dtype, element)};")
