"""One of Dynamo's graphs as a callable, with a compiled version for each kind of arguments that it meets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import Dim
from torch.fx import GraphModule, Node

from opcarve.capture.eager.layouts import is_strided
from opcarve.capture.export.tracing import quiet_torch
from opcarve.capture.graph.overlap import without_aliasing
from opcarve.capture.graph.signature import state_of
from opcarve.capture.model import Captured
from opcarve.capture.pipeline import capture
from opcarve.capture.sources.devices import is_elsewhere
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import grad_mode_left_by
from opcarve.errors import InputError, OpcarveError
from opcarve.operators.execution.arguments import SharedMemoryError
from opcarve.operators.execution.compiled import Compiled
from opcarve.operators.execution.frozen import FrozenWeights
from opcarve.runtime.locks import ForkSafeLock

_KEPT = 16
_SIZES = range(1, 2**31)
"""Export takes a symbolic integer for a size. Any other value is compiled in."""


class _NoGradient(torch.autograd.Function):
    """Without it, `backward` would pass over this graph in silence and train only the rest."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise OpcarveError('backend="opcarve" is for inference and has no gradients; train with another backend')


class _WithConstants(torch.nn.Module):
    """Dynamo passes parameters and numbers as inputs. This holds the chosen ones as weights and constants."""

    def __init__(self, graph: GraphModule, constants: Mapping[int, Any]) -> None:
        super().__init__()
        self.graph, self.places = graph, sorted(constants)
        for place, value in constants.items():
            if isinstance(value, torch.Tensor):
                self.register_buffer(f"constant_{place}", value)
            else:
                setattr(self, f"constant_{place}", value)

    def forward(self, *inputs: Any) -> Any:
        arguments = list(inputs)
        for place in self.places:
            arguments.insert(place, getattr(self, f"constant_{place}"))
        return self.graph(*arguments)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _dynamic_axes(traced: Any) -> Any:
    if isinstance(traced, torch.Tensor):
        return {axis: Dim.AUTO for axis, size in enumerate(traced.shape) if not isinstance(size, int)}
    return Dim.AUTO if isinstance(traced, torch.SymInt) else None


def _is_boxed_float(node: Node) -> bool:
    """Dynamo passes a float that may vary, such as every layer's epsilon under `dynamic=True`, in a tensor."""
    traced = _example(node)
    boxed = isinstance(traced, torch.Tensor) and (traced.dim(), traced.dtype) == (0, torch.float64)
    return boxed and all(user.op == "call_method" and user.target == "item" for user in node.users)


@dataclass(frozen=True, kw_only=True)
class _Version:
    compiled: Compiled
    inputs: list[int]
    """The places of the arguments that it takes."""
    numbers: dict[int, str]
    """The arguments that are compiled in, as text, in which NaN equals NaN."""
    weights: FrozenWeights


def _text(number: Any) -> str:
    return repr(number.item() if isinstance(number, torch.Tensor) else number)


class DynamoGraph:
    def __init__(self, graph: GraphModule, compile: Callable[[Captured], Compiled], *, freeze: bool) -> None:
        self._graph, self._compile = graph, compile
        nodes = graph.graph.find_nodes(op="placeholder")
        self._traced = list(map(_example, nodes))
        self._integers = [place for place, each in enumerate(self._traced) if isinstance(each, torch.SymInt)]
        self._floats = [place for place, node in enumerate(nodes) if _is_boxed_float(node)]
        self._frozen = [
            place
            for place, each in enumerate(self._traced)
            if freeze and isinstance(each, torch.nn.Parameter) and is_strided(each) and each.is_cpu
        ]
        results = map(_example, pytree.tree_leaves(graph.graph.output_node().args))
        self._differentiable = [isinstance(each, torch.Tensor) and each.requires_grad for each in results]
        self._grad_mode = grad_mode_left_by(graph)
        self._versions: list[_Version] = []
        self._lock = ForkSafeLock()

    def _capture(self, arguments: Sequence[Any], constants: Mapping[int, Any], *, symbolic: bool) -> Captured:
        inputs = [place for place in range(len(arguments)) if place not in constants]
        examples = without_aliasing(
            tuple(pytree.tree_map_only(torch.Tensor, torch.detach, arguments[place]) for place in inputs)
        )
        model: Any = _WithConstants(self._graph, constants)
        axes = tuple(_dynamic_axes(self._traced[place]) for place in inputs)
        dynamic = (axes,) if symbolic and any(axes) else None
        # Dynamo writes a device's name into its graph, and only a program can be moved off it.
        if dynamic or any(map(is_elsewhere, arguments)):
            with torch.no_grad(), quiet_torch():
                model = torch.export.export(model, examples, dynamic_shapes=dynamic, strict=False)
        return capture(model, examples)

    def _most_general(self, arguments: Sequence[Any], constants: dict[int, Any]) -> tuple[Captured, dict[int, Any]]:
        """What export cannot keep symbolic gets a version for each value: first the floats, and then the sizes."""
        # A NumPy float has the `item` that the graph calls.
        with_floats = constants | {place: np.float64(arguments[place].item()) for place in self._floats}
        for chosen in (constants, with_floats) if self._floats else (constants,):
            with suppress(Exception):
                return self._capture(arguments, chosen, symbolic=True), chosen
        return self._capture(arguments, with_floats, symbolic=False), with_floats

    def _new_version(self, arguments: Sequence[Any], integers: dict[int, int], weights: FrozenWeights) -> _Version:
        captured, constants = self._most_general(arguments, {**weights.tensors(), **integers})
        if self._frozen and state_of(captured.program):
            self._frozen = []  # The graph writes to a parameter, which must then be the caller's own.
            return self._new_version(arguments, integers, FrozenWeights({}))
        return _Version(
            compiled=self._compile(captured),
            inputs=[place for place in range(len(arguments)) if place not in constants],
            numbers={place: _text(arguments[place]) for place in constants if place not in self._frozen},
            weights=weights,
        )

    def _select(self, arguments: Sequence[Any]) -> tuple[Compiled, list[Any]]:
        integers = {place: arguments[place] for place in self._integers if arguments[place] not in _SIZES}
        # Modules of one class share a graph, so other weights do not mean that the earlier ones are gone.
        weights = FrozenWeights({place: arguments[place] for place in self._frozen})
        for version in self._versions:
            numbers = {place: _text(arguments[place]) for place in (*integers, *version.numbers)}
            if version.weights.stamp == weights.stamp and version.numbers == numbers:
                with suppress(InputError):
                    leaves = version.compiled.arguments.checked([arguments[place] for place in version.inputs])
                    return version.compiled, leaves
        version = self._new_version(arguments, integers, weights)
        current = [each for each in self._versions if not weights.replace(each.weights)]
        self._versions = [version, *current[: _KEPT - 1]]
        return version.compiled, [arguments[place] for place in version.inputs]

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            compiled, leaves = self._select(arguments)
        try:
            results = compiled.run(leaves)
        except SharedMemoryError:
            return self._graph(*arguments)
        if any(self._differentiable):
            trained = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
            with torch.enable_grad():
                results = [
                    _NoGradient.apply(each.detach(), *trained) if differentiable else each  # type: ignore[no-untyped-call]
                    for each, differentiable in zip(results, self._differentiable, strict=True)
                ]
        if self._grad_mode is not None:
            torch.set_grad_enabled(self._grad_mode)
        return compiled.unflatten(results)
