"""Turns a caller's arguments into the leaves that the graph takes, and checks them against what it was traced for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opcarve.capture.graph.overlap import first_overlap
from opcarve.capture.graph.signature import changed_placeholders, user_inputs
from opcarve.capture.model import Captured
from opcarve.capture.sources.devices import is_elsewhere
from opcarve.common.torch_private.graphs import pytree
from opcarve.errors import InputError
from opcarve.operators.execution.traced_sizes import TracedSizes

MAX_REMEMBERED_SHAPES = 4096


class SharedMemoryError(InputError):
    """An input that the model writes to overlaps another."""


def _nested_like(value: Any, example: Any) -> Any:
    """Give a value the example's order of keys, and its choice of list or tuple. Neither matters to a model."""
    if type(example) is dict and isinstance(value, Mapping) and value.keys() == example.keys():
        return {key: _nested_like(value[key], example[key]) for key in example}
    if type(example) in (list, tuple) and isinstance(value, list | tuple) and len(value) == len(example):
        return type(example)(map(_nested_like, value, example))
    return value


def _as_tensor(name: str, value: Any, traced: torch.Tensor) -> torch.Tensor:
    """Return a NumPy array of numbers as a tensor, which shares its memory where torch can."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biufc":
        raise InputError(f"the input {name} is a {type(value).__name__}; pass a tensor or an array of numbers")
    array = np.asarray(value)
    if not array.flags.writeable or not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    tensor = torch.from_numpy(array)
    if tensor.dtype == torch.float32 and traced.dtype == torch.bfloat16:  # NumPy has no bfloat16.
        return tensor.bfloat16()
    return tensor


def _check_constant(name: str, value: Any, traced: Any) -> None:
    # NaN equals itself only as text, and `==` on an array gives no bool.
    if repr(value) != repr(traced) and (value == traced) is not True:
        raise InputError(f"{name} was fixed at {traced!r} when the model was exported; pass that")


class Arguments:
    """`Arguments` knows a model's signature, and flattens and checks the arguments of each call."""

    def __init__(self, captured: Captured, *, has_variants: bool = False) -> None:
        """If the model `has_variants`, any sizes in its ranges pass, whether or not this program holds at them."""
        nodes = user_inputs(captured.program)
        changed = changed_placeholders(captured.program)
        self.names = list(captured.inputs)
        self.written = [name for name, node in zip(self.names, nodes, strict=True) if node in changed]
        """The model writes to these inputs."""
        self.has_seen_accelerator = False
        """An input was once on an accelerator, though the program is on the CPU."""
        self._traced = [node.meta.get("val") for node in nodes]
        self._examples = {**dict(zip(captured.positional_names, captured.args, strict=True)), **captured.kwargs}
        self._structure = pytree.tree_structure(self._examples)
        self._is_flat = all(pytree.tree_structure(example).is_leaf() for example in self._examples.values())
        self._defaults = captured.defaults
        self._linked = captured.linked
        self._ranges = captured.ranges
        self._sizes = None if has_variants else TracedSizes(captured)
        self._accepted_signatures: set[Any] = set()

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return the checked leaves of a call as Python makes it."""
        are_leaves = self._is_flat and not kwargs and len(args) == len(self.names)
        return self.checked(args if are_leaves else self._flatten(args, kwargs))

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self._examples, args, strict=False))
        if len(args) > len(given) or not given.keys().isdisjoint(kwargs):
            raise InputError(f"the model takes {', '.join(self._examples) or 'no arguments'}; pass each once")
        given = self._with_defaults({**given, **kwargs}, list(self._examples))
        if self._is_flat:
            return list(given.values())
        leaves, structure = pytree.tree_flatten(_nested_like(given, self._examples))
        if structure != self._structure:
            raise InputError(f"the inputs are not nested as the examples were; give {', '.join(self.names)}")
        return list(leaves)

    def by_name(self, arrays: Mapping[str, Any]) -> list[Any]:
        """Return the checked leaves from a file of arrays, which names leaves and need not repeat the constants."""
        traced_by_name = dict(zip(self.names, self._traced, strict=True))
        given = {
            name: traced
            for name, traced in traced_by_name.items()
            if not isinstance(traced, torch.Tensor | torch.SymInt)
        }
        for name, array in arrays.items():
            is_number = not torch.is_tensor(traced_by_name.get(name)) and array.size == 1
            given[name] = array.item() if is_number else array
        return self.checked(list(self._with_defaults(given, self.names).values()))

    def _with_defaults(self, given: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
        """Return a value for each name, in order. An optional input that was left out is filled with its default."""
        for name in given:
            if name not in names:
                raise InputError(f"the model has no input {name!r}; its inputs are {', '.join(names)}")
        for name in names:
            if given.get(name) is None and name in self._defaults:
                example = self._examples[name]
                same_shape = given.get(self._linked[0], example) if name in self._linked else example
                given[name] = torch.full(same_shape.shape, self._defaults[name], dtype=example.dtype)
            elif name not in given:
                raise InputError(f"the input {name} is missing; the model's inputs are {', '.join(names)}")
        return {name: given[name] for name in names}

    def checked(self, values: Sequence[Any]) -> list[Any]:
        """Return the leaves with arrays made tensors. The full check runs once for each set of shapes and types."""
        leaves = list(values)
        traits: list[Any] = []
        for index, traced in enumerate(self._traced):
            value = leaves[index]
            if isinstance(traced, torch.Tensor):
                if not isinstance(value, torch.Tensor):
                    value = leaves[index] = _as_tensor(self.names[index], value, traced)
                traits.append((value.shape, value.dtype, value.device, value.layout))
            else:
                traits.append(repr(value))
        signature = tuple(traits)
        if signature not in self._accepted_signatures:
            self._check(leaves)
            if len(self._accepted_signatures) < MAX_REMEMBERED_SHAPES:
                self._accepted_signatures.add(signature)
        return leaves

    def overlap(self, leaves: Sequence[Any]) -> tuple[str, str] | None:
        """Return an input that the model writes to and another that shares its memory, if there are such."""
        return first_overlap(dict(zip(self.names, leaves, strict=True)), self.written) if self.written else None

    def require_separate(self, leaves: Sequence[Any]) -> None:
        """Raise a SharedMemoryError if an input that the model writes to overlaps another."""
        if pair := self.overlap(leaves):
            written, overlapping = pair
            raise SharedMemoryError(
                f"the model writes to the input {written}, which shares memory with {overlapping}; pass a copy of one"
            )

    def _check(self, leaves: Sequence[Any]) -> None:
        for name, value, traced in zip(self.names, leaves, self._traced, strict=True):
            if isinstance(traced, torch.Tensor):
                self._check_tensor(name, value, traced)
            elif not isinstance(traced, torch.SymInt):
                _check_constant(name, value, traced)
        self._check_ranges(leaves)
        if self._sizes and (refusal := self._sizes.refusal(leaves)):
            raise InputError(refusal)

    def _check_tensor(self, name: str, tensor: torch.Tensor, traced: torch.Tensor) -> None:
        will_be_moved = is_elsewhere(tensor) and traced.device.type == "cpu"
        self.has_seen_accelerator |= will_be_moved
        traits = ("dtype", "layout") if will_be_moved else ("dtype", "device", "layout")
        for trait in traits:
            actual, expected = getattr(tensor, trait), getattr(traced, trait)
            if actual != expected:
                raise InputError(f"the input {name} has {trait} {actual}, not {expected}; convert it")
        sizes = zip(tensor.shape, traced.shape, strict=False)
        if tensor.dim() != traced.dim() or any(isinstance(fixed, int) and size != fixed for size, fixed in sizes):
            shapes = f"{list(tensor.shape)}, not {list(traced.shape)}"
            raise InputError(f"the input {name} has shape {shapes}; resize it, or use --shape or --dynamic")

    def _check_ranges(self, leaves: Sequence[Any]) -> None:
        for (name, axis), limits in self._ranges.items():
            size = leaves[self.names.index(name)].shape[axis]
            low, high = limits
            if not low <= size <= high:
                raise InputError(f"axis {axis} of {name} has size {size}; keep it in {limits}, or widen --dynamic")
            if size % limits.step:
                raise InputError(
                    f"axis {axis} of {name} has size {size}; pad or resize it to a multiple of {limits.step}"
                )
