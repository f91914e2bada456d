"""`compile`: a model to a callable that runs through ordered handlers."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from opcarve.api.recordings import record_library
from opcarve.capture.model import Captured, Model
from opcarve.capture.pipeline import capture
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.common import extras
from opcarve.errors import InputError
from opcarve.native.partitions import NativeRunner
from opcarve.operators.execution.arguments import Arguments
from opcarve.operators.execution.compiled import Compiled
from opcarve.operators.execution.packages import is_package, load_package
from opcarve.operators.execution.planner import Planner
from opcarve.operators.execution.revise import revised
from opcarve.operators.execution.variants import Variants, needs_variants
from opcarve.operators.execution.verification import FirstCallCheck, OriginalModule
from opcarve.operators.handlers import default_order, registry
from opcarve.operators.plan import Executes, Options, Runner
from opcarve.operators.probe import NeedsExtra
from opcarve.runtime.network import MAX_THREADS

Order = str | Iterable[str] | None


def ordered_handlers(order: Order) -> dict[str, Executes]:
    if order is None:
        order = default_order()
    names = [name.strip() for name in (order.split(",") if isinstance(order, str) else order)]
    choices = [handler.name for handler in registry.handlers() if isinstance(handler, Executes)]
    handlers: dict[str, Executes] = {}
    for name in [name for name in names if name] or [""]:
        if name.partition(":")[0] not in choices or not isinstance(handler := registry.get(name), Executes):
            raise InputError(f"no handler named {name!r} runs models; choose from {', '.join(choices)}")
        if name in handlers:
            raise InputError(f"the handler {name} is in the order twice; name it once")
        if isinstance(handler, NeedsExtra):
            extras.require(handler.extra, f"the handler {name}")
        handlers[name] = handler
    return handlers


def make_options(static_kernels: bool, threads: int) -> Options:
    if not isinstance(threads, int) or not 0 <= threads <= MAX_THREADS:
        raise InputError(f"threads is {threads!r}; give 1 to {MAX_THREADS}, or 0 for one on each core")
    return Options(static_kernels, threads)


def with_delegates(
    model: Model | Captured,
    args: Any,
    kwargs: Any,
    shapes: Shapes,
    dynamic: Dynamic,
    entry: str | None,
    options: Options,
    package: str | os.PathLike[str] | None,
) -> tuple[Captured, Options]:
    """`capture` gives a delegate package's original graph; this gives the one that calls the compiled code."""
    code: dict[str, Runner] = {} if package is None else load_package(package)[1]
    if isinstance(model, str | os.PathLike) and is_package(model):
        program, own = load_package(model)
        captured = capture(program, args, kwargs, shapes=shapes, dynamic=dynamic, entry=entry)
        captured, code = dataclasses.replace(captured, label=os.fspath(model)), own | code
    else:
        captured = capture(model, args, kwargs, shapes=shapes, dynamic=dynamic, entry=entry)
    return captured, dataclasses.replace(options, delegates=code)


def _has_eager(captured: Captured) -> bool:
    """A delegate that was read from a package is only a name, and its compiled code is all there is of it."""
    return all(
        isinstance(call.node.args[0], Node) and call.node.args[0].op == "get_attr"
        for call in captured.calls
        if call.op == "higher_order::executorch_call_delegate"
    )


def compile_captured(
    captured: Captured,
    handlers: Mapping[str, Executes],
    options: Options,
    *,
    verify: bool = True,
    escaping: bool = False,
    is_called_at_once: bool = False,
) -> Compiled | Variants:
    """`escaping` keeps an output that is a view of an input, or of another output, a real view.

    Unless it `is_called_at_once`, the weights are copied for as long as eager may be needed.
    """
    verify, has_variants = verify and _has_eager(captured), needs_variants(captured)
    original = OriginalModule(captured.eager if (verify or has_variants) and not is_called_at_once else None)

    def compile_graph(graph: Captured) -> Compiled:
        program = revised(graph.program)
        planner = Planner(program, handlers, options, escaping, shares_state=has_variants)
        compiled = Compiled(planner, Arguments(graph, has_variants=has_variants), options.threads)
        if verify:
            used = list(dict.fromkeys(piece.handler for piece in compiled.plan.pieces))
            # torch cannot run some of the calls that are revised, which only an edited program holds.
            subject = graph if graph.module is not None else dataclasses.replace(graph, program=program)
            compiled.first_call_check = FirstCallCheck(subject, original, compiled.arguments.written, used)
        for runner in compiled.runners:
            if isinstance(runner, NativeRunner):
                record_library(runner.metrics)
        return compiled

    return Variants(captured, original, compile_graph) if has_variants else compile_graph(captured)


def compile(
    model: Model | Captured,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    handlers: Order = None,
    static_kernels: bool = True,
    threads: int = 0,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
    delegates: str | os.PathLike[str] | None = None,
    verify: bool = True,
) -> Compiled | Variants:
    """Give each call to the first of `handlers` that takes it, and return a callable with that `plan`.

    `delegates` names the package with the compiled code for a program that holds delegate calls.
    Raises UnservedError if no handler takes some calls. With `verify`, the callable compares the first result of
    each graph with eager's, and raises VerificationError if they differ.
    """
    chosen, options = ordered_handlers(handlers), make_options(static_kernels, threads)
    captured, options = with_delegates(model, args, kwargs, shapes, dynamic, entry, options, delegates)
    return compile_captured(captured, chosen, options, verify=verify)
