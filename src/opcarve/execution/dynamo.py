"""One of Dynamo's graphs as a callable, with a compiled version for each kind of arguments that it meets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import Dim
from torch.fx import GraphModule, Node

from opcarve.capture.export import quiet_torch
from opcarve.capture.layouts import is_strided
from opcarve.capture.model import Captured, capture
from opcarve.capture.signature import state_of
from opcarve.errors import InputError, OpcarveError
from opcarve.execution.arguments import SharedMemoryError
from opcarve.execution.compiled import Compiled
from opcarve.execution.frozen import as_weight, current_copy
from opcarve.runtime.turns import Turns
from opcarve.torch_private.graphs import pytree
from opcarve.torch_private.programs import grad_mode_left_by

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


@dataclass(frozen=True)
class _Version:
    compiled: Compiled
    numbers: dict[int, str]
    """The arguments that are compiled in, as text, in which NaN equals NaN."""
    inputs: list[int]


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
        self._copies: list[torch.Tensor] = []
        self._stamp: list[Any] = []
        self._versions: list[_Version] = []
        self._lock = Turns()

    def _capture(self, arguments: Sequence[Any], numbers: Sequence[int], symbolic: bool) -> tuple[Captured, list[int]]:
        constants: dict[int, Any] = {
            n: as_weight(copy, arguments[n]) for n, copy in zip(self._frozen, self._copies, strict=True)
        }
        # A NumPy float has the `item` that the graph calls.
        constants |= {n: np.float64(arguments[n].item()) if n in self._floats else arguments[n] for n in numbers}
        inputs = [place for place in range(len(arguments)) if place not in constants]
        # Copies, since export would take two examples that share memory to do so in every call.
        examples = pytree.tree_map_only(
            torch.Tensor, lambda each: each.detach().clone(), [arguments[n] for n in inputs]
        )
        model: Any = _WithConstants(self._graph, constants)
        axes = tuple(_dynamic_axes(self._traced[place]) for place in inputs)
        if symbolic and any(axes):
            with torch.no_grad(), quiet_torch():
                model = torch.export.export(model, tuple(examples), dynamic_shapes=(axes,), strict=False)
        return capture(model, examples), inputs

    def _most_general(self, arguments: Sequence[Any], integers: list[int]) -> tuple[Captured, list[int]]:
        """What export cannot keep symbolic gets a version for each value: first the floats, and then the sizes."""
        for floats in ([], self._floats) if self._floats else ([],):
            with suppress(Exception):
                return self._capture(arguments, [*integers, *floats], symbolic=True)
        return self._capture(arguments, [*integers, *self._floats], symbolic=False)

    def _new_version(self, arguments: Sequence[Any], integers: list[int]) -> _Version:
        captured, inputs = self._most_general(arguments, integers)
        if self._frozen and state_of(captured.program):
            # The graph writes to a parameter, which must then be the caller's own.
            self._frozen, self._copies, self._stamp = [], [], []
            captured, inputs = self._most_general(arguments, integers)
        numbers = {n: _text(arguments[n]) for n in (*self._integers, *self._floats) if n not in inputs}
        return _Version(self._compile(captured), numbers, inputs)

    def _follow_weights(self, arguments: Sequence[Any]) -> None:
        """Drop the versions whose weights are out of date."""
        weights = [arguments[place] for place in self._frozen]
        copies = list(map(current_copy, weights))
        stamp = [(id(copy), each.storage_offset()) for copy, each in zip(copies, weights, strict=True)]
        if stamp != self._stamp:
            self._copies, self._stamp, self._versions = copies, stamp, []

    def _select(self, arguments: Sequence[Any]) -> tuple[Compiled, list[Any]]:
        integers = [place for place in self._integers if arguments[place] not in _SIZES]
        with self._lock:
            self._follow_weights(arguments)
            for version in self._versions:
                compiled_in = all(place in version.numbers for place in integers)
                if compiled_in and all(_text(arguments[place]) == text for place, text in version.numbers.items()):
                    with suppress(InputError):
                        return version.compiled, version.compiled.arguments.checked(
                            [arguments[n] for n in version.inputs]
                        )
            version = self._new_version(arguments, integers)
            self._versions = [version, *self._versions[: _KEPT - 1]]
        return version.compiled, [arguments[place] for place in version.inputs]

    def __call__(self, *arguments: Any) -> Any:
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
        return compiled.structure(results)
