"""What a model needs of a PyTorch runtime: its own operators and those that their kernels call."""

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
from opcarve.common.torch_private.graphs import OpOverload, pytree
from opcarve.common.torch_private.profiling import called_operators
from opcarve.errors import InputError, first_line
from opcarve.operators.vendors.pytorch.scenarios import BATCHES, SETTINGS, Inputs, input_variants

log = logging.getLogger(__name__)

GIVEN = "the given inputs"


@contextmanager
def _state_kept(model: Any) -> Iterator[None]:
    """Tracing must not advance the user's running statistics, caches or random numbers."""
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


class Tracer:
    """Unites the operators of many runs, and remembers the first run that needed each."""

    def __init__(self, calls: Sequence[Call] = (), *, warm_up: bool = False) -> None:
        self._calls = calls
        self._warm_up = warm_up
        self._seen: dict[tuple[str, str], tuple[str, bool]] = {}
        self.covered: list[str] = []
        self.caveats: list[str] = []
        with called_operators():  # The profiler prints an error if it is first started on another thread.
            pass

    def record(self, pairs: Iterable[tuple[str, str]], label: str, *, usual: bool) -> None:
        for pair in sorted(pairs):
            self._seen.setdefault(pair, (label, usual))

    def trace(self, model: Callable[..., Any], inputs: Inputs) -> None:
        """Run under every setting. What the model raises is the caller's to handle."""
        # OpenMP's threads belong to the thread that started them, and in a forked process waiting for those hangs.
        with ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(self._trace, model, inputs).result()

    def _trace(self, model: Callable[..., Any], inputs: Inputs) -> None:
        for setting in SETTINGS:
            # TorchScript's optimising executor would fuse what the interpreter on a device calls one by one.
            with quiet_torch(), setting.applied(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                for measured in (False, True) if self._warm_up else (True,):
                    fresh = inputs.changed(inputs.label, torch.clone)
                    with _state_kept(model), called_operators() as pairs:
                        model(*fresh.args, **fresh.kwargs)
                    if measured:
                        usual = inputs.label == GIVEN and setting is SETTINGS[0]
                        self.record(pairs, f"{inputs.label}, {setting.label}", usual=usual)

    def trace_all(self, model: Callable[..., Any], variants: Iterable[Inputs]) -> None:
        for inputs in variants:
            log.info("tracing %s", inputs.label)
            try:
                self.trace(model, inputs)
            except Exception as error:
                if inputs.label == GIVEN:
                    raise InputError(f"the model does not run on its inputs: {failure(error)}; check them") from error
                self.caveats.append(f"not traced with {inputs.label}, where the model raises {first_line(error, 100)}")
            else:
                self.covered.append(inputs.label)

    def requirements(self, own: Iterable[Need]) -> Requirements:
        """`own` are the operators that the model names, whether or not a trace reached them."""
        sites: dict[str, dict[Any, None]] = {}
        for call in self._calls:
            sites.setdefault(call.op, {})[call.site] = None
        needs = list(own)
        for (name, root), (label, usual) in self._seen.items():
            why = "the model calls it" if name == root else f"the kernel of {root} calls it"
            why += "" if usual else f" with {label}"
            needs.append(Need(name, why, name == root, usual=usual, sites=tuple(sites.get(root, ()))))
        return Requirements(tuple(needs), tuple(self.covered), tuple(self.caveats))


def _stand_in(node: Node, fill: int) -> Any:
    def make(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.full([make(size) for size in value.shape], fill, dtype=value.dtype)
        return value.node.hint or 2 if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value

    return pytree.tree_map(make, node.meta["val"])


def _trace_alone(tracer: Tracer, call: Call) -> None:
    """A branch that no trace took still needs its kernels' operators."""
    target: Any = call.node.target
    # Ones suit a divisor, and zeros an index.
    for fill in (1, 0):
        with suppress(Exception):
            args, kwargs = pytree.tree_map_only(Node, partial(_stand_in, fill=fill), (call.node.args, call.node.kwargs))
            tracer.trace(target, Inputs("a branch of its control flow", tuple(args), dict(kwargs)))
            return
    tracer.caveats.append(f"{call.op} at {call.site} is inside control flow and could not be traced alone")


def own_needs(model: Captured, *, usual: bool = True) -> list[Need]:
    """The operators of the exported graph."""
    calls = [call for call in model.calls if isinstance(call.node.target, OpOverload)]
    return [Need(call.op, "the exported graph calls it", usual=usual, sites=(call.site,)) for call in calls]


def _tracer(model: Captured) -> Tracer:
    # Eager control flow compiles its branches at first use, and the compiler's calls are not the model's.
    return Tracer(model.calls, warm_up=any(call.parent for call in model.calls))


def usual_needs(model: Captured) -> list[Need]:
    """What one run on the given inputs calls."""
    tracer = _tracer(model)
    tracer.trace_all(model.eager, [Inputs(GIVEN, model.args, model.kwargs)])
    return [need for need in tracer.requirements(()).needs if need.usual]


def requirements(model: Captured, batches: Sequence[int] = ()) -> Requirements:
    tracer = _tracer(model)
    given = Inputs(GIVEN, model.args, model.kwargs)
    axes = [
        (axis, size, other)
        for (name, axis), (low, high) in model.ranges.items()
        for size in [model.inputs[name].shape[axis]]
        for other in sorted({low, min(high, 4 * size)} - {size})
    ]
    variants = input_variants(given, (*BATCHES, *batches), list(model.defaults), list(dict.fromkeys(axes)))
    tracer.trace_all(model.eager, [given, *variants])
    if model.module is not None:
        graph = model.program.module(check_guards=False)
        tracer.trace_all(graph, [Inputs("the exported graph", model.args, model.kwargs)])
    for call in model.calls:
        if call.parent and isinstance(call.node.target, OpOverload):
            _trace_alone(tracer, call)
    return tracer.requirements(own_needs(model, usual=False))
