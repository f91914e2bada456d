"""A planned model as a callable."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, Self

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from opcarve.capture.eager.layouts import axis_order, in_order, is_strided
from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.graph.signature import user_inputs, user_outputs
from opcarve.capture.sources.devices import is_elsewhere, on_cpu
from opcarve.common.records.profile import Span
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.openmp import limited_threads
from opcarve.common.torch_private.symbolic_sizes import example_size
from opcarve.errors import OpcarveError
from opcarve.operators.execution.arguments import Arguments
from opcarve.operators.execution.planner import Planner, Prepared, handler_failure
from opcarve.operators.execution.verification import FirstCallCheck
from opcarve.operators.plan import HasOwnThreads, HasState, Runner
from opcarve.runtime.locks import ForkSafeLock

SERIAL_ELEMENTS = 1 << 18
"""Beside native pieces, torch gets one thread for tensors up to this size. Its workers spin for milliseconds after
a parallel kernel, and would take the cores from the next piece."""

Timeline = list[tuple[Span, tuple[Span, ...]]]


@dataclass(frozen=True)
class _Step:
    handler: str
    where: str
    runner: Runner
    inputs: list[int]
    outputs: list[tuple[int, tuple[int, ...] | None, bool]]
    """Each result's slot, the order of axes to restore, and whether it is the new value of an input."""
    released: list[int]
    threads: int
    span: Span


def _largest(nodes: Sequence[Node]) -> int:
    values = pytree.tree_leaves([each.meta.get("val") for node in nodes for each in (node, *node.all_input_nodes)])
    return max((math.prod(map(example_size, each.shape)) for each in values if is_strided(each)), default=0)


class Compiled:
    """Call it as the model is called. It holds its own copy of the weights and the state, and records no gradients."""

    def __init__(self, planner: Planner, arguments: Arguments, threads: int) -> None:
        self.plan, prepared = planner.settle()
        self.first_call_check: FirstCallCheck | None = None
        """What its next result is compared with. Once one has matched there is none."""
        self.arguments = arguments
        program = planner.program
        whole = any(each.piece.whole for each in prepared)
        self._slots: dict[Any, int] = {node: place for place, node in enumerate(user_inputs(program))}
        self._result_spec = program.call_spec.out_spec
        self._single = self._result_spec.is_leaf()
        results = [
            self._slot(each if isinstance(each, Node) else ("result", n))
            for n, each in enumerate(user_outputs(program))
        ]
        self._results = results
        self._changes = [] if whole else self._mutations(planner)
        aliasing = all(getattr(planner.handlers[each.handler], "keeps_aliases", False) for each in prepared)
        self._separates_inputs = bool(self._changes) or not aliasing
        kept = {*results, *(slot for pair in self._changes for slot in pair)}
        self._steps = [self._step(each, prepared, planner, kept, threads) for each in prepared]

        self._initial = {} if whole else {self._slot(n): v.detach().clone() for n, v in planner.state.items()}
        self._state_slots = {} if whole else {name: self._slot(node) for node, name in planner.state_names.items()}
        self._values: list[Any] = [None] * len(self._slots)
        for slot, result in zip(results, user_outputs(program), strict=True):
            value = planner.known.get(result) if isinstance(result, Node) else result
            self._values[slot] = value.detach().clone() if torch.is_tensor(value) else value
        self._lock: AbstractContextManager[Any] = ForkSafeLock() if self._initial else nullcontext()
        self._first_call = ForkSafeLock()
        self.reset()
        del self._slots  # Its nodes would keep the graph and the original weights alive.

    def _slot(self, node: Any) -> int:
        return self._slots.setdefault(node, len(self._slots))

    def _mutations(self, planner: Planner) -> list[tuple[int, int]]:
        """A functional program returns the new values of what it changes."""
        graph, signature = planner.program.graph, planner.program.graph_signature
        inputs = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
        targets = {spec.target or spec.arg.name: node for node, spec in inputs}
        outputs = zip(graph.output_node().args[0], signature.output_specs, strict=True)
        return [
            (self._slot(targets[str(spec.target)]), self._slot(node))
            for node, spec in outputs
            if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN)
        ]

    def _step(self, own: Prepared, every: list[Prepared], planner: Planner, kept: set[int], threads: int) -> _Step:
        piece, handler = own.piece, planner.handlers[own.handler]
        outputs = []
        for place, node in enumerate(piece.outputs):
            traced: Any = node.meta.get("val") if isinstance(node, Node) else None
            # A later `view` is valid only for the strides that eager PyTorch would have given.
            order = axis_order(traced) if is_strided(traced) and not getattr(handler, "keeps_aliases", False) else ()
            slot = self._results[place] if piece.whole else self._slot(node)
            outputs.append((slot, order if list(order) != sorted(order) else None, node in piece.shielded))
        inputs = [self._slot(node) for node in piece.inputs]
        later = {self._slot(node) for each in every[every.index(own) + 1 :] for node in each.piece.inputs}
        if isinstance(own.runner, HasOwnThreads):
            threads = 0
        elif any(isinstance(each.runner, HasOwnThreads) for each in every) and _largest(piece.nodes) <= SERIAL_ELEMENTS:
            threads = 1
        operators, sites = (tuple(dict.fromkeys(getattr(c, part) for c in piece.calls)) for part in ("op", "site"))
        span = Span(own.handler, operators, sites, 0, 0)
        released = [slot for slot in inputs if slot not in later and slot not in kept]
        return _Step(own.handler, f"{operators[0]} at {sites[0]}", own.runner, inputs, outputs, released, threads, span)

    @property
    def runners(self) -> list[Runner]:
        return [step.runner for step in self._steps]

    def _replace(self, values: Mapping[int, Any]) -> None:
        """In one assignment, so that an interrupt cannot leave some of them old."""
        self._values = [values.get(slot, value) for slot, value in enumerate(self._values)]

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """The buffers that the model changes, by name, unless a handler keeps them."""
        return {name: self._values[slot] for name, slot in self._state_slots.items()}

    @state.setter
    def state(self, buffers: Mapping[str, torch.Tensor]) -> None:
        self._replace({slot: buffers[name] for name, slot in self._state_slots.items()})

    def reset(self) -> None:
        """Put the buffers that the model changes back to their first values."""
        with self._lock:
            self._reset()

    def _reset(self) -> None:
        self._replace({slot: value.clone() for slot, value in self._initial.items()})
        for runner in self.runners:
            if isinstance(runner, HasState):
                runner.reset()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_checked(self.arguments.leaves(args, kwargs))

    def graph_for(self, leaves: list[Any]) -> Self:
        return self

    def call_checked(self, leaves: list[Any]) -> Any:
        if self.arguments.has_seen_accelerator and any(map(is_elsewhere, leaves)):
            return self.unflatten(self._run_for_device(leaves))
        return self.unflatten(self.run(leaves))

    def _run_for_device(self, leaves: list[Any]) -> list[Any]:
        """The work is done on the CPU, and results and writes go back to where the inputs are."""
        device = next(each.device for each in leaves if is_elsewhere(each))
        copies = on_cpu(leaves)
        results = self.run(copies)
        for name, leaf, copy in zip(self.arguments.names, leaves, copies, strict=True):
            if name in self.arguments.written and copy is not leaf:
                leaf.detach().copy_(copy)
        return [each.to(device) if torch.is_tensor(each) else each for each in results]

    def unflatten(self, leaves: list[Any]) -> Any:
        return leaves[0] if self._single else pytree.tree_unflatten(leaves, self._result_spec)

    def run(self, leaves: list[Any], timeline: Timeline | None = None) -> list[Any]:
        """From checked leaves to the result's leaves. `timeline` receives each piece's times."""
        if self._separates_inputs:
            self.arguments.require_separate(leaves)
        if self.first_call_check:
            with self._first_call:
                if self.arguments.overlap(leaves):  # Eager gets copies, which share no memory.
                    self.verify_on_copies(leaves)
                elif self.first_call_check:
                    return self._run_compared(self.first_call_check, leaves)
        return self._run(leaves, timeline)

    def _run_compared(self, first_call_check: FirstCallCheck, leaves: list[Any]) -> list[Any]:
        try:
            results = first_call_check.compared(self._run, leaves)
            self.first_call_check = None
        except BaseException:
            self.reset()  # The next call is the first again.
            raise
        return results

    def verify_on_copies(self, leaves: list[Any]) -> None:
        """Make the comparison with eager now, on copies of the inputs. It leaves no trace in the state or the seed."""
        with self._first_call:
            if self.first_call_check:
                self.reset()  # Another graph may have taken over its buffers.
                with torch.random.fork_rng(devices=[]):
                    self._run_compared(self.first_call_check, clone_tensors(on_cpu(leaves)))
                self.reset()

    def _run(self, leaves: list[Any], timeline: Timeline | None = None) -> list[Any]:
        with self._lock:  # An interrupt at a loop's jump can skip a `with` block's exit, so the loop is in a function.
            return self._run_steps(leaves, timeline)

    def _run_steps(self, leaves: list[Any], timeline: Timeline | None) -> list[Any]:
        values = self._values.copy()
        values[: len(leaves)] = leaves
        for step in self._steps:
            runner = step.runner if timeline is None else _timed(step, timeline)
            try:
                if step.threads:
                    with limited_threads(step.threads):
                        results = runner(*[values[slot] for slot in step.inputs])
                else:
                    results = runner(*[values[slot] for slot in step.inputs])
                if not isinstance(results, tuple | list) or len(results) != len(step.outputs):
                    raise TypeError(f"its runner must return a tuple of {len(step.outputs)}")
                for (slot, order, is_input), result in zip(step.outputs, results, strict=True):
                    if is_input:
                        values[slot].detach().copy_(result)
                    else:
                        values[slot] = in_order(result, order) if order else result
            except OpcarveError:
                raise
            except Exception as error:
                raise handler_failure(step.handler, step.where, error) from error
            for slot in step.released:
                values[slot] = None
        if self._changes:
            # One new value may be a view of another's target, so all are read before any is written.
            for target, value in [(values[to], values[source].clone()) for to, source in self._changes]:
                target.detach().copy_(value)
        return [values[slot] for slot in self._results]


def _timed(step: _Step, timeline: Timeline) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        profile = getattr(step.runner, "profile", None)
        start = perf_counter_ns()
        results, kernels = profile(*inputs) if profile else (step.runner(*inputs), None)
        span = Span(step.handler, step.span.operators, step.span.sites, start, perf_counter_ns())
        timeline.append((span, (span,) if kernels is None else tuple(kernels)))
        return results

    return run
