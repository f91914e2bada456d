"""Finds the first kernel whose result differs from eager's, after a verification has failed.

A kernel's output is often a node's value transposed, reshaped or padded. So the views between the two are evaluated
here, in whichever direction they run, until both sides describe the same tensor.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from opcarve.capture.eager.runs import clone_tensors
from opcarve.common.compare import compare
from opcarve.common.records.build import Divergence
from opcarve.errors import InputError
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.emit.tables import Row, Tables
from opcarve.native.frontend.lower import Lowered, variant_for
from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import Maximum, Quotient, Remainder, Size, Sum, Var
from opcarve.native.ir.program import Store
from opcarve.native.ir.terms import walk
from opcarve.native.ir.values import Apply, Branch, Constant, NonNegative
from opcarve.native.verify.observing import read_buffer, size_set_by
from opcarve.native.verify.random_numbers import BuildRandomNumbers
from opcarve.reference.samples import Sample
from opcarve.reference.snapshot import save_state
from opcarve.runtime import Network


class _NotAView(Exception):
    """A buffer does more than rearrange the tensors that are known."""


class _ViewEvaluator:
    """A _ViewEvaluator computes, in torch, the buffers that only rearrange some known tensors."""

    def __init__(
        self, definitions: Mapping[Buffer, Store], sizes: Mapping[int, int], known: Mapping[Buffer, Any]
    ) -> None:
        self._definitions, self._sizes, self._known = definitions, sizes, known

    def shape(self, buffer: Buffer) -> list[int]:
        return [int(self._value(size, {})) for size in buffer.shape]

    def tensor(self, buffer: Buffer) -> torch.Tensor:
        """Return a buffer's value, or raise _NotAView."""
        if isinstance(known := self._known.get(buffer), torch.Tensor):
            return known
        if buffer not in self._definitions:
            raise _NotAView
        store, shape = self._definitions[buffer], self.shape(buffer)
        axes = [torch.arange(size).view(-1, *[1] * (len(shape) - axis - 1)) for axis, size in enumerate(shape)]
        return torch.as_tensor(self._value(store.value, dict(zip(store.variables, axes, strict=True)))).expand(shape)

    def _value(self, term: Any, variables: Mapping[Var, torch.Tensor]) -> Any:
        """Evaluate a term for all values of its variables at once, by broadcasting."""

        def of(part: Any) -> torch.Tensor:
            return torch.as_tensor(self._value(part, variables))

        match term:
            case int():
                return term
            case Var():
                return variables[term]
            case Size():
                return self._sizes[term.slot]
            case Sum(terms):
                return sum(scale * math.prod(map(of, monomial)) for monomial, scale in terms)
            case Quotient(dividend, divisor):
                return of(dividend) // of(divisor)
            case Remainder(dividend, divisor):
                return of(dividend) % of(divisor)
            case Maximum(left, right):
                return torch.maximum(of(left), of(right))
            case Constant(number, dtype):
                return torch.tensor(number, dtype=dtype)
            case NonNegative(index):
                return of(index) >= 0
            case Apply("cast", dtype, (operand,)):
                return of(operand).to(dtype)
            case Apply("and", _, (left, right)):
                return of(left) & of(right)
            case Branch(condition, then, otherwise):
                return torch.where(of(condition), of(then), of(otherwise))
            case Load(buffer, index):
                # Both sides of a branch are evaluated, so an index may be out of range where it is not used.
                source = self.tensor(buffer)
                return source[tuple(of(at).clamp(0, size - 1) for at, size in zip(index, source.shape, strict=True))]
        raise _NotAView


class _BufferChecker:
    """A _BufferChecker compares the buffers of one run with the values of eager's nodes."""

    def __init__(
        self, lowered: Lowered, expected: Mapping[Buffer, Any], sizes: Mapping[int, int], rtol: float | None
    ) -> None:
        self._definitions = lowered.program.definitions
        self._expected, self._sizes, self._rtol = expected, sizes, rtol
        self._readers: dict[Buffer, list[Buffer]] = defaultdict(list)
        for out, store in self._definitions.items():
            for buffer in {term.buffer for term in walk(store.value) if isinstance(term, Load)}:
                self._readers[buffer].append(out)

    def problem(self, out: Buffer, address: int) -> str | None:
        """Return how `out` differs from eager's, or None. Raise _NotAView if eager has nothing to compare it with."""
        from_eager = _ViewEvaluator(self._definitions, self._sizes, self._expected)
        actual = read_buffer(out, from_eager.shape(out), address)
        with suppress(_NotAView):
            return compare(actual, from_eager.tensor(out).to(out.dtype), rtol=self._rtol).problem
        # It is no view of a node's value, so look for a node whose value is a view of it.
        from_build = _ViewEvaluator(self._definitions, self._sizes, {out: actual})
        pending, seen = [out], {out}
        while pending:
            for reader in self._readers[pending.pop()]:
                if reader in self._expected:
                    with suppress(_NotAView):
                        return compare(from_build.tensor(reader), self._expected[reader], rtol=self._rtol).problem
                elif reader not in seen:
                    seen.add(reader)
                    pending.append(reader)
        raise _NotAView


def _has_traced_rank(node: Node, value: Any) -> bool:
    """After `squeeze` at a dynamic size of 1, eager's value no longer lines up with the build's buffer."""
    return getattr(value, "ndim", None) == getattr(node.meta.get("val"), "ndim", None)


def _node_values(module: GraphModule, sample: Sample) -> dict[str, Any]:
    """Return the value of every node of a decomposed graph, or nothing if it fails, which verification has said."""
    interpreter = Interpreter(module, garbage_collect_values=False)
    try:
        with torch.no_grad():
            interpreter.run(*clone_tensors(sample.inputs).values(), enable_io_processing=False)
    except Exception:
        return {}
    calls = {node: value for node, value in interpreter.env.items() if node.op == "call_function"}
    return {node.name: clone_tensors(value) for node, value in calls.items() if _has_traced_rank(node, value)}


def _divergence(suspects: Sequence[Row], problem: str) -> Divergence:
    origins = [origin for row in suspects if row.kernel for origin in row.kernel.origins]
    names = " or ".join(dict.fromkeys(row.function.name for row in suspects if row.function))
    operators = tuple(dict.fromkeys(origin.op for origin in origins))
    sites = tuple(dict.fromkeys(origin.site for origin in origins))
    return Divergence(names, operators, sites, problem)


def _dependencies(tables: Tables, result: Buffer) -> set[Buffer]:
    """Return the memory that a result is computed from, in this call or, by way of the state, in an earlier one."""
    dependencies, count_before = {result.storage}, 0
    while len(dependencies) > count_before:
        count_before = len(dependencies)
        for row in reversed(tables.rows):
            if row.kernel and row.kernel.out.storage in dependencies:
                dependencies.update(row.buffers)
    return dependencies


def _observe_run(
    sources: GeneratedSources,
    network: Network,
    sample: Sample,
    expected: Mapping[Buffer, Any],
    relevant: set[Buffer],
    rtol: float | None,
) -> Divergence | None:
    """Run one sample, and compare after each step that writes to a `relevant` buffer."""
    entry, rows = network.entries[sample.entry], sources.tables.rows
    variant = variant_for(sample.entry, sample.inputs, sources.graphs)
    data_sizes: dict[int, int] = {}
    checker = _BufferChecker(sources.graphs[variant], expected, ChainMap(data_sizes, entry.sizes), rtol)
    variant_rows = [rows[step] for step in sources.tables.spans[variant]]
    last_writes = {row.kernel.out: row for row in variant_rows if row.kernel}
    unchecked: dict[Buffer, list[Row]] = {}
    divergences: list[Divergence] = []

    def after_step(step: int, addresses: Any) -> None:
        row = rows[step]
        data_sizes.update(size_set_by(sources, row, addresses))
        if divergences or row.kernel is None or row.kernel.out.storage not in relevant:
            return
        out = row.kernel.out
        # A step that could not be checked alone shares the blame of the first one that reads it.
        blamed = [suspect for buffer in row.buffers for suspect in [*unchecked.get(buffer, ()), row]]
        suspects = unchecked[out.storage] = list({id(suspect): suspect for suspect in blamed}.values())
        if last_writes[out] is row:
            with suppress(_NotAView):
                if problem := checker.problem(out, addresses[row.buffers.index(out.storage)]):
                    divergences.append(_divergence(suspects, problem))
                del unchecked[out.storage]

    network.observe(after_step)
    with suppress(InputError):
        entry.run(clone_tensors(sample.inputs))
    network.observe(None)
    return divergences[0] if divergences else None


def first_divergence(
    sources: GeneratedSources, network: Network, history: Sequence[Sample], output: str, rtol: float | None
) -> Divergence | None:
    """Return the first wrong kernel on the way to `output`, which is wrong on the last sample of `history`.

    An earlier sample may have spoiled the state. The result is None if every kernel agrees with the decomposed graph:
    then export or a decomposition made the difference.
    """
    graphs = sources.graphs
    programs = {key: lowered.decomposed for key, lowered in graphs.items()}
    modules = {key: program.module(check_guards=False) for key, program in programs.items()}
    restore = save_state(zip(programs.values(), modules.values(), strict=True))
    failed = history[-1]
    layout = sources.memory.layouts[variant_for(failed.entry, failed.inputs, graphs)]
    relevant = _dependencies(sources.tables, layout.io[output])
    samples = history if any(lowered.state or lowered.generator for lowered in graphs.values()) else [failed]
    network.reset()
    random_numbers = BuildRandomNumbers()
    try:
        for sample in samples:
            variant = variant_for(sample.entry, sample.inputs, graphs)
            lowered, top_graph = graphs[variant], programs[variant].graph
            with random_numbers.run() if lowered.generator else nullcontext():
                values = _node_values(modules[variant], sample)
            names = {buffer: node.name for buffer, node in lowered.nodes.items() if node.graph is top_graph}
            expected = {buffer: values[name] for buffer, name in names.items() if name in values}
            expected |= {buffer: sample.inputs[name] for name, buffer in lowered.inputs.items()}
            if divergence := _observe_run(sources, network, sample, expected, relevant, rtol):
                return divergence
    finally:
        restore()
    return None
