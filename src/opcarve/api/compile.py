"""This module holds `compile`, which turns a model into a callable that runs through ordered handlers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from opcarve.api.recordings import record_library
from opcarve.capture.model import Captured, Model
from opcarve.capture.pipeline import capture_graph
from opcarve.capture.request import ModelRequest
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
from opcarve.operators.plan import DELEGATE_CALL, Executes, Options, Runner
from opcarve.operators.probe import NeedsExtra
from opcarve.runtime.network import MAX_THREADS

HandlerOrder = str | Iterable[str] | None
"""An order is the handlers' names, as a list or with commas between them. None is the default order."""


def _executing_handler(name: str) -> Executes:
    """Return the handler of this name, or raise `InputError` unless it runs models and is installed."""
    choices = [handler.name for handler in registry.handlers() if isinstance(handler, Executes)]
    handler = registry.get(name) if name.partition(":")[0] in choices else None
    if not isinstance(handler, Executes):
        raise InputError(f"no handler named {name!r} runs models; choose from {', '.join(choices)}")
    if isinstance(handler, NeedsExtra):
        extras.require(handler.extra, f"the handler {name}")
    return handler


def ordered_handlers(order: HandlerOrder) -> dict[str, Executes]:
    """Return the handlers by name, in the order in which each call is offered to them."""
    if order is None:
        order = default_order()
    listed = order.split(",") if isinstance(order, str) else order
    names = [name.strip() for name in listed if name.strip()]
    handlers: dict[str, Executes] = {}
    for name in names or [""]:  # An empty order is refused as an unknown name is, with the choices.
        if name in handlers:
            raise InputError(f"the handler {name} is in the order twice; name it once")
        handlers[name] = _executing_handler(name)
    return handlers


def make_options(static_kernels: bool, threads: int) -> Options:
    """Return the options that every handler is given, or raise `InputError` if the thread count is out of range."""
    if not isinstance(threads, int) or not 0 <= threads <= MAX_THREADS:
        raise InputError(f"threads is {threads!r}; give 1 to {MAX_THREADS}, or 0 for one on each core")
    return Options(static_kernels, threads)


def capture_with_delegates(
    request: ModelRequest, options: Options, package: str | os.PathLike[str] | None
) -> tuple[Captured, Options]:
    """Capture a model, and add to the options the compiled code that its delegate calls need.

    The code comes from `package`, and from the model's own file if that is a package. Of such a file this gives the
    graph that calls the compiled code, where a plain capture would give the original graph.
    """
    delegates: dict[str, Runner] = {}
    if package is not None:
        _, delegates = load_package(package)
    if isinstance(request.model, str | os.PathLike) and is_package(request.model):
        program, bundled = load_package(request.model)
        delegates = bundled | delegates
        captured = replace(capture_graph(replace(request, model=program)), label=os.fspath(request.model))
    else:
        captured = capture_graph(request)
    return captured, replace(options, delegates=delegates)


def _can_run_eagerly(captured: Captured) -> bool:
    """Return whether every delegate call has its original module. One read from a package has only a name."""
    return all(
        isinstance(call.node.args[0], Node) and call.node.args[0].op == "get_attr"
        for call in captured.calls
        if call.op == DELEGATE_CALL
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
    """Return the callable for a captured graph.

    With `escaping`, an output that is a view of an input, or of another output, stays a real view. Unless the callable
    `is_called_at_once`, the module's weights may change before eager is needed, so they are copied until then.
    """
    verify = verify and _can_run_eagerly(captured)
    has_variants = needs_variants(captured)
    needs_eager_later = (verify or has_variants) and not is_called_at_once
    original = OriginalModule(captured.eager if needs_eager_later else None)

    def compile_graph(graph: Captured) -> Compiled:
        program = revised(graph.program)
        planner = Planner(program, handlers, options, escaping, shares_state=has_variants)
        compiled = Compiled(planner, Arguments(graph, has_variants=has_variants), options.threads)
        if verify:
            handlers_used = list(dict.fromkeys(partition.handler for partition in compiled.plan.pieces))
            # A program that was edited by hand may hold calls that torch can run only once they are revised.
            reference = graph if graph.module is not None else replace(graph, program=program)
            compiled.first_call_check = FirstCallCheck(reference, original, compiled.arguments.written, handlers_used)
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
    handlers: HandlerOrder = None,
    static_kernels: bool = True,
    threads: int = 0,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
    delegates: str | os.PathLike[str] | None = None,
    verify: bool = True,
) -> Compiled | Variants:
    """Return a callable that takes the model's arguments, and runs each call on the first handler that accepts it.

    `model`, `args`, `kwargs`, `shapes`, `dynamic` and `entry` name the model, as `help(opcarve)` describes.

    `handlers` is the order, by default `delegate,native,aten` with any registered handler in its place. With
    `static_kernels=False`, `native` declines every call. `threads` is the size of the thread pool, or with 0 one
    thread for each core. `delegates` names the package with the compiled code of a program's delegate calls.

    The callable's `plan` says which handler got each call, and why the earlier ones declined it. `UnservedError` is
    raised if no handler takes some calls. With `verify`, the callable compares the first result of each graph with
    eager's, and raises `VerificationError` if they differ.
    """
    chosen_handlers = ordered_handlers(handlers)
    options = make_options(static_kernels, threads)
    request = ModelRequest(model, args, kwargs, shapes, dynamic, entry)
    captured, options = capture_with_delegates(request, options, delegates)
    return compile_captured(captured, chosen_handlers, options, verify=verify)
