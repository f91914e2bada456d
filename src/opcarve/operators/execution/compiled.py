"""Makes a planned model a callable, which runs its partitions in order over one table of values."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count
from time import perf_counter_ns
from typing import Any, NamedTuple, Self

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from opcarve.capture.eager.layouts import axis_order, in_order, is_strided
from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.graph.signature import user_inputs, user_outputs
from opcarve.capture.sources.devices import is_elsewhere, on_cpu
from opcarve.common.records.profile import Span
from opcarve.common.records.verdicts import Site
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.openmp import limited_threads
from opcarve.common.torch_private.symbolic_sizes import example_size
from opcarve.errors import OpcarveError
from opcarve.operators.execution.arguments import Arguments
from opcarve.operators.execution.planner import Planner, Prepared, handler_failure
from opcarve.operators.execution.verification import FirstCallCheck
from opcarve.operators.plan import HasOwnThreads, HasState, Runner
from opcarve.runtime.locks import ForkSafeLock

_MAX_SERIAL_ELEMENTS = 1 << 18
"""Beside native partitions, torch gets one thread for tensors up to this size. Its workers spin for milliseconds after
a parallel kernel, and would take the cores from the next partition."""

Timeline = list[tuple[Span, tuple[Span, ...]]]
"""A timeline holds each partition's span, with those of its kernels."""

_Slots = Mapping[Any, int]
"""It gives each node its slot, which is an index in the table of values."""


class _Output(NamedTuple):
    """An output says where one of a partition's results goes."""

    slot: int
    axis_order: tuple[int, ...] | None
    """The result is laid out with its axes in this order. None leaves it as it is."""
    updates_input: bool
    """The result is the new value of an input, and is copied into that."""


@dataclass(frozen=True)
class _Step:
    """A step runs one partition. It holds no node, which would keep the graph and the original weights alive."""

    handler: str
    runner: Runner
    operators: tuple[str, ...]
    sites: tuple[Site, ...]
    inputs: list[int]
    outputs: list[_Output]
    released: list[int]
    """No later step reads these slots, so their tensors are freed."""
    threads: int
    """This is the limit on torch's threads, or 0 for none."""


def _largest_tensor(nodes: Sequence[Node]) -> int:
    """Return the number of elements in the largest tensor that the nodes read or make, at the examples' sizes."""
    values = pytree.tree_leaves([value.meta.get("val") for node in nodes for value in (node, *node.all_input_nodes)])
    return max((math.prod(map(example_size, value.shape)) for value in values if is_strided(value)), default=0)


def _thread_limit(prepared: Prepared, all_prepared: Sequence[Prepared], threads: int) -> int:
    if isinstance(prepared.runner, HasOwnThreads):
        return 0
    has_second_pool = any(isinstance(neighbour.runner, HasOwnThreads) for neighbour in all_prepared)
    if has_second_pool and _largest_tensor(prepared.partition.nodes) <= _MAX_SERIAL_ELEMENTS:
        return 1
    return threads


def _eager_axis_order(node: Any) -> tuple[int, ...] | None:
    """Return the order of a result's axes in eager PyTorch, unless it is the usual one. A later `view` relies on it."""
    traced: Any = node.meta.get("val") if isinstance(node, Node) else None
    if not is_strided(traced):
        return None
    order = axis_order(traced)
    return None if list(order) == sorted(order) else order


def _mutations(program: ExportedProgram, slots: _Slots) -> list[tuple[int, int]]:
    """Return the slot of each value that a functional program changes, with that of the new value that it returns."""
    graph, signature = program.graph, program.graph_signature
    inputs = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    placeholders = {spec.target or spec.arg.name: node for node, spec in inputs}
    outputs = zip(graph.output_node().args[0], signature.output_specs, strict=True)
    return [
        (slots[placeholders[str(spec.target)]], slots[node])
        for node, spec in outputs
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN)
    ]


class Compiled:
    """Call it as the model is called. It holds its own copy of the weights and the state, and records no gradients."""

    def __init__(self, planner: Planner, arguments: Arguments, threads: int) -> None:
        self.plan, prepared = planner.settle()
        self.arguments = arguments
        self.first_call_check: FirstCallCheck | None = None
        """It compares the next result with eager's. Once one has matched there is none."""
        program = planner.program
        # A handler that takes the whole model keeps its state and makes its writes itself.
        is_whole = any(ready.partition.whole for ready in prepared)

        # The inputs take the first slots, and every other node the next free one when it is first looked up.
        input_nodes = user_inputs(program)
        slots: dict[Any, int] = defaultdict(count(len(input_nodes)).__next__)
        slots.update({node: slot for slot, node in enumerate(input_nodes)})
        results = user_outputs(program)
        self._result_slots = [
            slots[result if isinstance(result, Node) else ("constant result", index)]
            for index, result in enumerate(results)
        ]
        self._result_spec = program.call_spec.out_spec
        self._has_single_result = self._result_spec.is_leaf()
        self._mutations = [] if is_whole else _mutations(program, slots)
        self._needs_separate_inputs = bool(self._mutations) or not all(ready.keeps_aliases for ready in prepared)
        self._steps = [self._make_step(prepared, index, slots, threads) for index in range(len(prepared))]
        state = {} if is_whole else planner.state
        self._initial_state = {slots[node]: value.detach().clone() for node, value in state.items()}
        self._state_slots = {planner.state_names[node]: slots[node] for node in state}

        self._values: list[Any] = [None] * len(slots)
        for slot, result in zip(self._result_slots, results, strict=True):
            constant = planner.constants.get(result) if isinstance(result, Node) else result
            self._values[slot] = constant.detach().clone() if torch.is_tensor(constant) else constant
        self._state_lock: AbstractContextManager[Any] = ForkSafeLock() if self._initial_state else nullcontext()
        self._first_call_lock = ForkSafeLock()
        self.reset()

    def _make_step(self, all_prepared: list[Prepared], index: int, slots: _Slots, threads: int) -> _Step:
        prepared = all_prepared[index]
        partition = prepared.partition
        outputs = [
            _Output(
                slot=self._result_slots[position] if partition.whole else slots[node],
                axis_order=None if prepared.keeps_aliases else _eager_axis_order(node),
                updates_input=node in partition.shielded,
            )
            for position, node in enumerate(partition.outputs)
        ]
        inputs = [slots[node] for node in partition.inputs]
        needed_later = {slots[node] for later in all_prepared[index + 1 :] for node in later.partition.inputs}
        needed_later.update(self._result_slots, *self._mutations)
        return _Step(
            handler=prepared.handler,
            runner=prepared.runner,
            operators=tuple(dict.fromkeys(call.op for call in partition.calls)),
            sites=tuple(dict.fromkeys(call.site for call in partition.calls)),
            inputs=inputs,
            outputs=outputs,
            released=[slot for slot in inputs if slot not in needed_later],
            threads=_thread_limit(prepared, all_prepared, threads),
        )

    @property
    def runners(self) -> list[Runner]:
        """Return each partition's runner, in order."""
        return [step.runner for step in self._steps]

    def _set_values(self, new_values: Mapping[int, Any]) -> None:
        """Set some slots in one assignment, so that an interrupt cannot leave a part of them old."""
        self._values = [new_values.get(slot, value) for slot, value in enumerate(self._values)]

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """Return the buffers that the model changes, by name, unless a handler keeps them."""
        return {name: self._values[slot] for name, slot in self._state_slots.items()}

    @state.setter
    def state(self, buffers: Mapping[str, torch.Tensor]) -> None:
        self._set_values({slot: buffers[name] for name, slot in self._state_slots.items()})

    def reset(self) -> None:
        """Put the buffers that the model changes back to their first values."""
        with self._state_lock:
            self._reset_locked()

    def _reset_locked(self) -> None:
        self._set_values({slot: value.clone() for slot, value in self._initial_state.items()})
        for runner in self.runners:
            if isinstance(runner, HasState):
                runner.reset()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_checked(self.arguments.leaves(args, kwargs))

    def graph_for(self, leaves: list[Any]) -> Self:
        """Return the graph that serves these inputs, as `Variants` does. Here there is only one."""
        return self

    def call_checked(self, leaves: list[Any]) -> Any:
        """Run on checked leaves, wherever they are, and return the result as the model does."""
        if self.arguments.has_seen_accelerator and any(map(is_elsewhere, leaves)):
            return self.unflatten(self._run_for_accelerator(leaves))
        return self.unflatten(self.run(leaves))

    def _run_for_accelerator(self, leaves: list[Any]) -> list[Any]:
        """Run on the CPU, and send the results and the writes back to where the inputs are."""
        device = next(leaf.device for leaf in leaves if is_elsewhere(leaf))
        copies = on_cpu(leaves)
        results = self.run(copies)
        for name, leaf, copy in zip(self.arguments.names, leaves, copies, strict=True):
            if name in self.arguments.written and copy is not leaf:
                leaf.detach().copy_(copy)
        return [result.to(device) if torch.is_tensor(result) else result for result in results]

    def unflatten(self, leaves: list[Any]) -> Any:
        """Return the result's leaves nested as the model returns them."""
        return leaves[0] if self._has_single_result else pytree.tree_unflatten(leaves, self._result_spec)

    def run(self, leaves: list[Any], timeline: Timeline | None = None) -> list[Any]:
        """Run on checked leaves, and return the result's leaves. `timeline` receives each partition's times."""
        if self._needs_separate_inputs:
            self.arguments.require_separate(leaves)
        if self.first_call_check:
            with self._first_call_lock:
                if self.arguments.overlap(leaves):  # Eager gets copies, which share no memory.
                    self.verify_on_copies(leaves)
                elif self.first_call_check:  # Another thread may have made the first call meanwhile.
                    return self._run_verified(self.first_call_check, leaves)
        return self._run(leaves, timeline)

    def _run_verified(self, check: FirstCallCheck, leaves: list[Any]) -> list[Any]:
        try:
            results = check.run_and_compare(self._run, leaves)
            self.first_call_check = None
        except BaseException:
            self.reset()  # The next call is the first again.
            raise
        return results

    def verify_on_copies(self, leaves: list[Any]) -> None:
        """Make the comparison with eager now, on copies of the inputs. It leaves no trace in the state or the seed."""
        with self._first_call_lock:
            if self.first_call_check:
                self.reset()  # Another graph may have taken over its buffers.
                with torch.random.fork_rng(devices=[]):
                    self._run_verified(self.first_call_check, clone_tensors(on_cpu(leaves)))
                self.reset()

    def _run(self, leaves: list[Any], timeline: Timeline | None = None) -> list[Any]:
        # An interrupt at a loop's jump can skip a `with` block's exit, so the loop is in a function of its own.
        with self._state_lock:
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
                for (slot, order, updates_input), result in zip(step.outputs, results, strict=True):
                    if updates_input:
                        values[slot].detach().copy_(result)
                    else:
                        values[slot] = in_order(result, order) if order else result
            except OpcarveError:
                raise
            except Exception as error:
                raise handler_failure(step.handler, step.operators[0], step.sites[0], error) from error
            for slot in step.released:
                values[slot] = None
        if self._mutations:
            # One new value may be a view of another's target, so all are read before any is written.
            updates = [(values[target], values[source].clone()) for target, source in self._mutations]
            for tensor, new_value in updates:
                tensor.detach().copy_(new_value)
        return [values[slot] for slot in self._result_slots]


def _timed(step: _Step, timeline: Timeline) -> Callable[..., Any]:
    """Wrap a step's runner so that it adds to the timeline. One without a `profile` method counts as one kernel."""

    def run(*inputs: Any) -> Any:
        profile = getattr(step.runner, "profile", None)
        start = perf_counter_ns()
        results, kernels = profile(*inputs) if profile else (step.runner(*inputs), None)
        span = Span(step.handler, step.operators, step.sites, start, perf_counter_ns())
        timeline.append((span, (span,) if kernels is None else tuple(kernels)))
        return results

    return run
