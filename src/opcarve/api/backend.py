"""`torch.compile(model, backend="opcarve")`, for inference."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule

from opcarve.api.compile import compile_captured, make_options, ordered_handlers
from opcarve.capture.export import quiet_torch
from opcarve.capture.model import capture
from opcarve.errors import InputError, OpcarveError
from opcarve.execution.compiled import Compiled
from opcarve.torch_private.programs import version_of

_DEFAULTS: dict[str, Any] = {"handlers": None, "static_kernels": True, "threads": 0, "freeze": False}
_KEPT = 16


class _NoGradient(torch.autograd.Function):
    """Without it, `backward` would pass over this graph in silence and train only the rest."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise OpcarveError('backend="opcarve" is for inference and has no gradients; train with another backend')


class _Frozen(torch.nn.Module):
    """Dynamo passes parameters as inputs. This holds the chosen ones as weights."""

    def __init__(self, graph: GraphModule, weights: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.graph, self.places = graph, sorted(weights)
        for place, weight in weights.items():
            self.register_buffer(f"weight_{place}", weight.detach())

    def forward(self, *inputs: Any) -> Any:
        arguments = list(inputs)
        for place in self.places:
            arguments.insert(place, getattr(self, f"weight_{place}"))
        return self.graph(*arguments)


def _dynamic_axes(traced: Any) -> Any:
    if isinstance(traced, torch.Tensor):
        return {axis: Dim.AUTO for axis, size in enumerate(traced.shape) if not isinstance(size, int)}
    return Dim.AUTO if isinstance(traced, torch.SymInt) else None


class _Graph:
    """One of Dynamo's graphs. It is compiled at its first call, and again for inputs that no version takes."""

    def __init__(self, graph: GraphModule, settings: Mapping[str, Any]) -> None:
        self._graph, self._handlers = graph, ordered_handlers(settings["handlers"])
        self._options = make_options(settings["static_kernels"], settings["threads"])
        traced = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        self._axes = list(map(_dynamic_axes, traced))
        self._frozen = {
            n for n, each in enumerate(traced) if settings["freeze"] and isinstance(each, torch.nn.Parameter)
        }
        self._versions: list[tuple[Any, Any, Compiled]] = []
        self._lock = threading.Lock()

    def _compile(self, weights: Mapping[int, torch.Tensor], inputs: Sequence[Any]) -> Compiled:
        examples = tuple(each.detach() if torch.is_tensor(each) else each for each in inputs)
        module, axes = _Frozen(self._graph, weights), tuple(a for n, a in enumerate(self._axes) if n not in weights)
        model: Any = module
        if any(axes):
            # Where export cannot keep the sizes symbolic, each gets a version of its own.
            with suppress(Exception), torch.no_grad(), quiet_torch():
                model = torch.export.export(module, examples, dynamic_shapes=(axes,), strict=False)
        return compile_captured(capture(model, examples), self._handlers, self._options, escaping=True)

    def _select(self, arguments: Sequence[Any]) -> tuple[Compiled, list[Any]]:
        weights = {place: arguments[place] for place in self._frozen}
        inputs = [each for place, each in enumerate(arguments) if place not in weights]
        stamp = [(id(each), each.data_ptr(), version_of(each)) for each in weights.values()]
        with self._lock:
            for other, _, compiled in self._versions:
                if other == stamp:
                    with suppress(InputError):
                        return compiled, compiled.arguments.checked(inputs)
            compiled = self._compile(weights, inputs)
            # The weights are kept so that no other tensor can take their ids.
            self._versions = [(stamp, weights, compiled), *self._versions[: _KEPT - 1]]
        return compiled, inputs

    def __call__(self, *arguments: Any) -> Any:
        compiled, leaves = self._select(arguments)
        results = compiled.run(leaves)
        if torch.is_grad_enabled() and (trained := [a for a in arguments if torch.is_tensor(a) and a.requires_grad]):
            results = [
                _NoGradient.apply(each.detach(), *trained)  # type: ignore[no-untyped-call]
                if torch.is_tensor(each) and (each.is_floating_point() or each.is_complex())
                else each
                for each in results
            ]
        return compiled.structure(results)


def backend(
    graph: GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """`options` may set `handlers`, `static_kernels`, `threads` and `freeze`."""
    for name in (options or {}).keys() - _DEFAULTS.keys():
        raise InputError(f"the opcarve backend has no option {name!r}; choose from {', '.join(_DEFAULTS)}")
    if mode not in (None, "default"):
        raise InputError(f"the opcarve backend has no mode {mode!r}; leave it out")
    return _Graph(graph, {**_DEFAULTS, **(options or {})}).__call__
