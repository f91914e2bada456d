"""Finds what a model needs of a PyTorch runtime: its own operators and those that their kernels call."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Node

from opcarve.capture.eager.failures import failure
from opcarve.capture.export.tracing import quiet_torch
from opcarve.capture.graph.calls import Call
from opcarve.capture.model import Captured
from opcarve.common.records.select import Need, Requirements
from opcarve.common.records.verdicts import Site
from opcarve.common.torch_private.graphs import OpOverload, pytree
from opcarve.common.torch_private.profiling import called_operators
from opcarve.errors import InputError, first_line
from opcarve.operators.vendors.pytorch.scenarios import BATCHES, GIVEN, SETTINGS, AxisResize, Inputs, other_inputs

log = logging.getLogger(__name__)

_FURTHEST_GROWTH = 4
"""A dynamic axis is traced at up to this many times its example size."""
_DATA_DEPENDENT_SIZE = 2


@contextmanager
def _state_kept(model: Any) -> Iterator[None]:
    """Undo what the block does to the user's buffers, such as running statistics and caches, and to the seed."""
    buffers = dict(model.named_buffers()) if isinstance(model, torch.nn.Module) else {}
    saved = {name: buffer.clone() for name, buffer in buffers.items()}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        try:
            yield
        finally:
            for name, buffer in buffers.items():
                *path, attribute = name.split(".")
                owner = reduce(getattr, path, model)
                if getattr(owner, attribute) is not buffer:
                    setattr(owner, attribute, buffer)
                if not torch.equal(buffer, saved[name]):
                    buffer.copy_(saved[name])


def _run_once(model: Callable[..., Any], inputs: Inputs) -> Iterable[tuple[str, str]]:
    """Run the model on copies of the inputs, and return each operator that it called with its root call."""
    copies = inputs.changed(inputs.label, torch.clone)
    with _state_kept(model), called_operators() as pairs:
        model(*copies.args, **copies.kwargs)
    return pairs


class Tracer:
    """A tracer collects the operators of many runs, and remembers the first run that needed each.

    `calls` give the needs their source lines. With `warm_up`, each run follows one that is not recorded.
    """

    def __init__(self, calls: Sequence[Call] = (), *, warm_up: bool = False) -> None:
        self._calls = calls
        self._warm_up = warm_up
        self._first_runs: dict[tuple[str, str], tuple[str, bool]] = {}
        """For an operator and the root call that reached it, it holds the run's label and whether that is usual."""
        self.covered: list[str] = []
        self.caveats: list[str] = []
        with called_operators():  # The profiler prints an error if it is first started on another thread.
            pass

    def record(self, pairs: Iterable[tuple[str, str]], label: str, *, usual: bool) -> None:
        """Add the operators of one run, each paired with the root call that reached it."""
        for pair in sorted(pairs):
            self._first_runs.setdefault(pair, (label, usual))

    def trace(self, model: Callable[..., Any], inputs: Inputs) -> None:
        """Run under every setting. What the model raises is the caller's to handle."""
        # OpenMP's threads belong to the thread that started them, and in a forked process waiting for those hangs.
        with ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(self._trace, model, inputs).result()

    def _trace(self, model: Callable[..., Any], inputs: Inputs) -> None:
        for setting in SETTINGS:
            # TorchScript's optimising executor would fuse what the interpreter on a device calls one by one.
            with quiet_torch(), setting.applied(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                if self._warm_up:
                    _run_once(model, inputs)
                pairs = _run_once(model, inputs)
            usual = inputs.label == GIVEN and setting is SETTINGS[0]
            self.record(pairs, f"{inputs.label}, {setting.label}", usual=usual)

    def trace_all(self, model: Callable[..., Any], all_inputs: Iterable[Inputs]) -> None:
        """Trace each set of inputs. A failure is bad input on the given ones, and only a caveat on the others."""
        for inputs in all_inputs:
            log.info("tracing %s", inputs.label)
            try:
                self.trace(model, inputs)
            except Exception as error:
                if inputs.label == GIVEN:
                    raise InputError(f"the model does not run on its inputs: {failure(error)}; check them") from error
                self.caveats.append(f"not traced with {inputs.label}, where the model raises {first_line(error, 100)}")
            else:
                self.covered.append(inputs.label)

    def requirements(self, named_by_model: Iterable[Need]) -> Requirements:
        """Return what was traced, after the operators that the model names whether or not a trace reached them."""
        sites: dict[str, dict[Site, None]] = {}
        for call in self._calls:
            sites.setdefault(call.op, {})[call.site] = None
        needs = list(named_by_model)
        for (name, root), (label, usual) in self._first_runs.items():
            why = "the model calls it" if name == root else f"the kernel of {root} calls it"
            if not usual:
                why += f" with {label}"
            needs.append(Need(name, why, root=name == root, usual=usual, sites=tuple(sites.get(root, ()))))
        return Requirements(tuple(needs), tuple(self.covered), tuple(self.caveats))


def _stand_in(node: Node, fill: int) -> Any:
    """Return a real value of a node's type and example size, whose tensors hold `fill`."""

    def make(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.full([make(size) for size in value.shape], fill, dtype=value.dtype)
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value.node.hint or _DATA_DEPENDENT_SIZE
        return value

    return pytree.tree_map(make, node.meta["val"])


def _trace_alone(tracer: Tracer, call: Call) -> None:
    """Trace a call inside control flow by itself, since a branch that no run took needs its kernels too."""
    target: Any = call.node.target
    # Ones suit a divisor, and zeros an index.
    for fill in (1, 0):
        with suppress(Exception):
            args, kwargs = pytree.tree_map_only(Node, partial(_stand_in, fill=fill), (call.node.args, call.node.kwargs))
            tracer.trace(target, Inputs("a branch of its control flow", tuple(args), dict(kwargs)))
            return
    tracer.caveats.append(f"{call.op} at {call.site} is inside control flow and could not be traced alone")


def graph_needs(model: Captured, *, usual: bool = True) -> list[Need]:
    """Return the operators of the exported graph."""
    calls = [call for call in model.calls if isinstance(call.node.target, OpOverload)]
    return [Need(call.op, "the exported graph calls it", usual=usual, sites=(call.site,)) for call in calls]


def _tracer(model: Captured) -> Tracer:
    # Eager control flow compiles its branches at first use, and the compiler's calls are not the model's.
    return Tracer(model.calls, warm_up=any(call.parent for call in model.calls))


def usual_needs(model: Captured) -> list[Need]:
    """Return what one run on the given inputs calls."""
    tracer = _tracer(model)
    tracer.trace_all(model.eager, [Inputs(GIVEN, model.args, model.kwargs)])
    return [need for need in tracer.requirements(()).needs if need.usual]


def _axis_resizes(model: Captured) -> list[AxisResize]:
    """Return a small and a large size to try for each dynamic axis."""
    resizes = []
    for (name, axis), (low, high) in model.ranges.items():
        size = model.inputs[name].shape[axis]
        for new_size in sorted({low, min(high, _FURTHEST_GROWTH * size)} - {size}):
            resizes.append(AxisResize(axis, size, new_size))
    return list(dict.fromkeys(resizes))


def requirements(model: Captured, batches: Sequence[int] = ()) -> Requirements:
    """Return the needs of the model and of its exported graph in every scenario, with `batches` as further sizes."""
    tracer = _tracer(model)
    given = Inputs(GIVEN, model.args, model.kwargs)
    derived = other_inputs(given, (*BATCHES, *batches), list(model.defaults), _axis_resizes(model))
    tracer.trace_all(model.eager, [given, *derived])
    if model.module is not None:
        graph = model.program.module(check_guards=False)
        tracer.trace_all(graph, [Inputs("the exported graph", model.args, model.kwargs)])
    for call in model.calls:
        if call.parent and isinstance(call.node.target, OpOverload):
            _trace_alone(tracer, call)
    return tracer.requirements(graph_needs(model, usual=False))
