"""Makes one of Dynamo's graphs a callable, with a compiled version for each kind of arguments that it meets."""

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

_MAX_VERSIONS = 16
_SYMBOLIC_INTEGERS = range(1, 2**31)
"""Export takes a symbolic integer for a size. Any other value is compiled in."""


class _NoGradient(torch.autograd.Function):
    """This makes `backward` raise. It would otherwise pass over this graph in silence, and train only the rest."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise OpcarveError('backend="opcarve" is for inference and has no gradients; train with another backend')


class _WithConstants(torch.nn.Module):
    """This module holds some of a graph's arguments, by index. Dynamo passes even parameters and numbers as inputs."""

    def __init__(self, graph: GraphModule, constants: Mapping[int, Any]) -> None:
        super().__init__()
        self.graph = graph
        self.constant_indices = sorted(constants)
        for index, value in constants.items():
            if isinstance(value, torch.Tensor):
                self.register_buffer(f"constant_{index}", value)
            else:
                setattr(self, f"constant_{index}", value)

    def forward(self, *inputs: Any) -> Any:
        arguments = list(inputs)
        for index in self.constant_indices:
            arguments.insert(index, getattr(self, f"constant_{index}"))
        return self.graph(*arguments)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _dynamic_shape(traced: Any) -> Any:
    """Return the entry of `dynamic_shapes` that keeps symbolic what Dynamo traced so."""
    if isinstance(traced, torch.Tensor):
        return {axis: Dim.AUTO for axis, size in enumerate(traced.shape) if not isinstance(size, int)}
    return Dim.AUTO if isinstance(traced, torch.SymInt) else None


def _is_boxed_float(node: Node) -> bool:
    """Return whether an input is a float that Dynamo passes in a tensor, as each epsilon under `dynamic=True`."""
    traced = _example(node)
    is_scalar = isinstance(traced, torch.Tensor) and traced.dim() == 0 and traced.dtype == torch.float64
    return is_scalar and all(user.op == "call_method" and user.target == "item" for user in node.users)


def _can_freeze(traced: Any) -> bool:
    return isinstance(traced, torch.nn.Parameter) and is_strided(traced) and traced.is_cpu


def _number_text(number: Any) -> str:
    """Return a number, boxed or not, as text, in which NaN equals NaN."""
    return repr(number.item() if isinstance(number, torch.Tensor) else number)


@dataclass(frozen=True, kw_only=True)
class _Version:
    """A version is the graph compiled for certain numbers and frozen weights."""

    compiled: Compiled
    input_indices: list[int]
    """It takes the arguments at these indices."""
    numbers: dict[int, str]
    """These arguments are compiled in."""
    weights: FrozenWeights

    def inputs_in(self, arguments: Sequence[Any]) -> list[Any]:
        """Return those of the graph's arguments that this version takes."""
        return [arguments[index] for index in self.input_indices]


class DynamoGraph:
    """Dynamo calls this in the place of its graph. With `freeze`, the parameters are compiled in as weights."""

    def __init__(self, graph: GraphModule, compile: Callable[[Captured], Compiled], *, freeze: bool) -> None:
        self._graph = graph
        self._compile = compile
        nodes = graph.graph.find_nodes(op="placeholder")
        self._traced = list(map(_example, nodes))
        self._integer_indices = [index for index, traced in enumerate(self._traced) if isinstance(traced, torch.SymInt)]
        self._float_indices = [index for index, node in enumerate(nodes) if _is_boxed_float(node)]
        self._frozen_indices = [index for index, traced in enumerate(self._traced) if freeze and _can_freeze(traced)]
        results = map(_example, pytree.tree_leaves(graph.graph.output_node().args))
        self._requires_grad = [isinstance(result, torch.Tensor) and result.requires_grad for result in results]
        self._final_grad_mode = grad_mode_left_by(graph)
        self._versions: list[_Version] = []
        self._lock = ForkSafeLock()

    def _capture(self, arguments: Sequence[Any], constants: Mapping[int, Any], *, symbolic: bool) -> Captured:
        input_indices = [index for index in range(len(arguments)) if index not in constants]
        inputs = tuple(arguments[index] for index in input_indices)
        examples = without_aliasing(pytree.tree_map_only(torch.Tensor, torch.detach, inputs))
        model: Any = _WithConstants(self._graph, constants)
        shapes = tuple(_dynamic_shape(self._traced[index]) for index in input_indices)
        dynamic_shapes = (shapes,) if symbolic and any(shapes) else None
        # Dynamo writes a device's name into its graph, and only a program can be moved off it.
        if dynamic_shapes or any(map(is_elsewhere, arguments)):
            with torch.no_grad(), quiet_torch():
                model = torch.export.export(model, examples, dynamic_shapes=dynamic_shapes, strict=False)
        return capture(model, examples)

    def _most_general(self, arguments: Sequence[Any], constants: dict[int, Any]) -> tuple[Captured, dict[int, Any]]:
        """Capture with as much symbolic as export allows, fixing floats before sizes. Return the constants too."""
        with suppress(Exception):
            return self._capture(arguments, constants, symbolic=True), constants
        if self._float_indices:
            # A NumPy float has the `item` that the graph calls.
            constants = constants | {index: np.float64(arguments[index].item()) for index in self._float_indices}
            with suppress(Exception):
                return self._capture(arguments, constants, symbolic=True), constants
        return self._capture(arguments, constants, symbolic=False), constants

    def _new_version(self, arguments: Sequence[Any], integers: dict[int, int], weights: FrozenWeights) -> _Version:
        captured, constants = self._most_general(arguments, {**weights.tensors(), **integers})
        if self._frozen_indices and state_of(captured.program):
            self._frozen_indices = []  # The graph writes to a parameter, which must then be the caller's own.
            return self._new_version(arguments, integers, FrozenWeights({}))
        return _Version(
            compiled=self._compile(captured),
            input_indices=[index for index in range(len(arguments)) if index not in constants],
            numbers={index: _number_text(arguments[index]) for index in constants if index not in self._frozen_indices},
            weights=weights,
        )

    def _select(self, arguments: Sequence[Any]) -> tuple[Compiled, list[Any]]:
        """Return the version that serves the arguments, compiled now if need be, with the leaves that it takes."""
        fixed_integers = {
            index: arguments[index] for index in self._integer_indices if arguments[index] not in _SYMBOLIC_INTEGERS
        }
        weights = FrozenWeights({index: arguments[index] for index in self._frozen_indices})
        for version in self._versions:
            numbers = {index: _number_text(arguments[index]) for index in (*fixed_integers, *version.numbers)}
            if version.weights.identity == weights.identity and version.numbers == numbers:
                with suppress(InputError):
                    return version.compiled, version.compiled.arguments.checked(version.inputs_in(arguments))
        version = self._new_version(arguments, fixed_integers, weights)
        # Modules of one class share a graph, so other weights do not mean that the earlier ones are gone.
        still_valid = [earlier for earlier in self._versions if not weights.supersede(earlier.weights)]
        self._versions = [version, *still_valid][:_MAX_VERSIONS]
        return version.compiled, version.inputs_in(arguments)

    def _refusing_gradients(self, results: list[Any], arguments: Sequence[Any]) -> list[Any]:
        """Return the results, in which those that would have a gradient in eager PyTorch raise on `backward`."""
        trained = [argument for argument in arguments if torch.is_tensor(argument) and argument.requires_grad]
        with torch.enable_grad():
            return [
                _NoGradient.apply(result.detach(), *trained) if requires_grad else result  # type: ignore[no-untyped-call]
                for result, requires_grad in zip(results, self._requires_grad, strict=True)
            ]

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            compiled, leaves = self._select(arguments)
        try:
            results = compiled.run(leaves)
        except SharedMemoryError:
            return self._graph(*arguments)
        if any(self._requires_grad):
            results = self._refusing_gradients(results, arguments)
        if self._final_grad_mode is not None:
            torch.set_grad_enabled(self._final_grad_mode)
        return compiled.unflatten(results)
