"""After a failed verification, find the first kernel whose result differs from eager's.

A kernel's output is often a node's value transposed, reshaped or padded. So the views between the two are evaluated
here, in whichever direction they run, until both sides describe the same tensor.
"""

import ctypes
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from opcarve.capture.eager.runs import clone_tensors
from opcarve.common.compare import compare
from opcarve.common.records.build import Divergence
from opcarve.errors import InputError
from opcarve.native.emit.folder import GeneratedSources
from opcarve.native.emit.tables import Row
from opcarve.native.frontend.lower import Lowered, variant_for
from opcarve.native.frontend.signature import io_buffers
from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import Maximum, Quotient, Remainder, Size, Sum, Var
from opcarve.native.ir.program import Store
from opcarve.native.ir.terms import walk
from opcarve.native.ir.values import Apply, Branch, Constant, NonNegative
from opcarve.native.verify.random_numbers import BuildRandomNumbers
from opcarve.reference.samples import Sample
from opcarve.reference.snapshot import save_state
from opcarve.runtime import Network


class _NotAView(Exception):
    pass


class _Views:
    """Evaluates buffers that only rearrange those which `given` knows."""

    def __init__(
        self, definitions: Mapping[Buffer, Store], sizes: Mapping[int, int], given: Callable[[Buffer], Any]
    ) -> None:
        self.definitions, self.sizes, self.given = definitions, sizes, given

    def shape(self, buffer: Buffer) -> list[int]:
        return [int(self._value(size, {})) for size in buffer.shape]

    def tensor(self, buffer: Buffer) -> torch.Tensor:
        if isinstance(found := self.given(buffer), torch.Tensor):
            return found
        if buffer not in self.definitions:
            raise _NotAView
        store, shape = self.definitions[buffer], self.shape(buffer)
        axes = [torch.arange(size).view(-1, *[1] * (len(shape) - axis - 1)) for axis, size in enumerate(shape)]
        return torch.as_tensor(self._value(store.value, dict(zip(store.variables, axes, strict=True)))).expand(shape)

    def _value(self, term: Any, variables: Mapping[Var, torch.Tensor]) -> Any:
        def of(part: Any) -> torch.Tensor:
            return torch.as_tensor(self._value(part, variables))

        match term:
            case int():
                return term
            case Var() | Size():
                return variables[term] if isinstance(term, Var) else self.sizes[term.slot]
            case Sum(terms):
                return sum(scale * _product([of(atom) for atom in monomial]) for monomial, scale in terms)
            case Quotient(a, b) | Remainder(a, b):
                return of(a) // of(b) if isinstance(term, Quotient) else of(a) % of(b)
            case Maximum(a, b):
                return torch.maximum(of(a), of(b))
            case Constant(number, dtype):
                return torch.tensor(number, dtype=dtype)
            case NonNegative(index):
                return of(index) >= 0
            case Apply("and" | "cast" as name, dtype, operands):
                return of(operands[0]).to(dtype) if name == "cast" else of(operands[0]) & of(operands[1])
            case Branch(condition, then, otherwise):
                return torch.where(of(condition), of(then), of(otherwise))
            case Load(buffer, index):
                source = self.tensor(buffer)
                return source[tuple(of(i).clamp(0, n - 1) for i, n in zip(index, source.shape, strict=True))]
        raise _NotAView


def _product(factors: Sequence[Any]) -> Any:
    return factors[0] * _product(factors[1:]) if factors else 1


def _read(buffer: Buffer, shape: Sequence[int], address: int) -> torch.Tensor:
    order = list(buffer.order or range(buffer.rank))
    stored = torch.empty([shape[axis] for axis in order], dtype=buffer.dtype)
    ctypes.memmove(stored.data_ptr(), address, stored.nbytes)
    return stored.permute([order.index(axis) for axis in range(buffer.rank)])


def _has_traced_rank(node: Node, value: Any) -> bool:
    """After `squeeze` at a dynamic size of 1, eager's value no longer lines up with the build's buffer."""
    return getattr(value, "ndim", None) == getattr(node.meta.get("val"), "ndim", None)


def _eager_nodes(module: GraphModule, sample: Sample) -> dict[str, Any]:
    """The value of every node of a decomposed graph. If it does not run, which the verification has said, of none."""
    interpreter = Interpreter(module, garbage_collect_values=False)
    try:
        with torch.no_grad():
            interpreter.run(*clone_tensors(sample.inputs).values(), enable_io_processing=False)
    except Exception:
        return {}
    calls = {node: value for node, value in interpreter.env.items() if node.op == "call_function"}
    return {node.name: clone_tensors(value) for node, value in calls.items() if _has_traced_rank(node, value)}


class _Search:
    def __init__(
        self, lowered: Lowered, expected: Mapping[Buffer, Any], sizes: Mapping[int, int], rtol: float | None
    ) -> None:
        self.definitions, self.expected, self.sizes, self.rtol = lowered.program.definitions, expected, sizes, rtol
        self.readers: dict[Buffer, list[Buffer]] = {}
        for out, store in self.definitions.items():
            for buffer in {term.buffer for term in walk(store.value) if isinstance(term, Load)}:
                self.readers.setdefault(buffer, []).append(out)

    def problem(self, out: Buffer, address: int) -> str | None:
        """How `out` differs from eager's. Raises _NotAView if eager has nothing to compare it with."""
        eager = _Views(self.definitions, self.sizes, self.expected.get)
        actual = _read(out, eager.shape(out), address)
        with suppress(_NotAView):
            return compare(actual, eager.tensor(out).to(out.dtype), rtol=self.rtol).problem
        ours, pending = _Views(self.definitions, self.sizes, {out: actual}.get), [out]
        seen = {out}
        while pending:
            for reader in self.readers.get(pending.pop(), ()):
                if reader in self.expected:
                    with suppress(_NotAView):
                        return compare(ours.tensor(reader), self.expected[reader], rtol=self.rtol).problem
                elif reader not in seen:
                    seen.add(reader)
                    pending.append(reader)
        raise _NotAView


def _divergence(rows: Sequence[Row], problem: str) -> Divergence:
    origins = [origin for row in rows if row.kernel for origin in row.kernel.origins]
    names = " or ".join(dict.fromkeys(row.function.name for row in rows if row.function))
    operators, sites = dict.fromkeys(each.op for each in origins), dict.fromkeys(each.site for each in origins)
    return Divergence(names, tuple(operators), tuple(sites), problem)


def _sources(written: GeneratedSources, result: Buffer) -> set[Buffer]:
    """The memory that a result is computed from, in this call or, by way of the state, in an earlier one."""
    found, known = {result.storage}, 0
    while len(found) > known:
        known = len(found)
        for row in reversed(written.tables.rows):
            if row.kernel and row.kernel.store.out.storage in found:
                found.update(row.buffers)
    return found


def _variant_for(written: GeneratedSources, sample: Sample) -> str:
    return variant_for(sample.entry, sample.inputs, written.entries)


def _watch(
    written: GeneratedSources,
    network: Network,
    sample: Sample,
    expected: Mapping[Buffer, Any],
    watched: set[Buffer],
    rtol: float | None,
) -> Divergence | None:
    """Run one sample, and compare after each step that writes to `watched`."""
    entry, tables = network.entries[sample.entry], written.tables
    variant = _variant_for(written, sample)
    lowered, from_data = written.entries[variant], dict[int, int]()
    search = _Search(lowered, expected, ChainMap(from_data, entry.sizes), rtol)
    own_rows = [tables.rows[step] for step in tables.spans[variant]]
    last_writes = {row.kernel.store.out: row for row in own_rows if row.kernel}
    unchecked: dict[Buffer, list[Row]] = {}
    found: list[Divergence] = []

    def after(step: int, addresses: Any) -> None:
        row = tables.rows[step]
        from_data.update(written.size_set_by(row, addresses))
        if found or row.kernel is None or row.kernel.store.out.storage not in watched:
            return
        out = row.kernel.store.out
        # A step that could not be checked alone shares the blame of the first one that reads it.
        suspects = list(
            {id(each): each for buffer in row.buffers for each in [*unchecked.get(buffer, ()), row]}.values()
        )
        unchecked[out.storage] = suspects
        if last_writes[out] is row:
            with suppress(_NotAView):
                if problem := search.problem(out, addresses[row.buffers.index(out.storage)]):
                    found.append(_divergence(suspects, problem))
                del unchecked[out.storage]

    network.observe(after)
    with suppress(InputError):
        entry.run(clone_tensors(sample.inputs))
    network.observe(None)
    return found[0] if found else None


def first_divergence(
    written: GeneratedSources, network: Network, history: Sequence[Sample], output: str, rtol: float | None
) -> Divergence | None:
    """`history` ends with the sample on which `output` is wrong. An earlier one may have spoiled the state.

    None if every kernel agrees with the decomposed graph: then export or a decomposition made the difference.
    """
    entries = written.entries
    programs = {name: lowered.decomposed for name, lowered in entries.items()}
    modules = {name: program.module(check_guards=False) for name, program in programs.items()}
    restore = save_state(zip(programs.values(), modules.values(), strict=True))
    watched = _sources(written, io_buffers(entries[_variant_for(written, history[-1])])[output])
    network.reset()
    numbers = BuildRandomNumbers()
    try:
        for sample in history if any(each.state or each.generator for each in entries.values()) else history[-1:]:
            variant = _variant_for(written, sample)
            lowered, top = entries[variant], programs[variant].graph
            with numbers.run() if lowered.generator else nullcontext():
                values = _eager_nodes(modules[variant], sample)
            nodes = {buffer: node.name for buffer, node in lowered.nodes.items() if node.graph is top}
            expected = {buffer: values[name] for buffer, name in nodes.items() if name in values}
            expected |= {buffer: sample.inputs[name] for name, buffer in lowered.inputs.items()}
            if divergence := _watch(written, network, sample, expected, watched, rtol):
                return divergence
    finally:
        restore()
    return None
