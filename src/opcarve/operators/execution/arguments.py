"""From a caller's arguments to the leaves that the graph takes, checked against what it was traced for."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opcarve.capture.eager.failures import readable_guard
from opcarve.capture.export.size_one import size_one_error, wrong_at_size_one
from opcarve.capture.graph.overlap import first_overlap
from opcarve.capture.graph.signature import changed_placeholders, user_inputs
from opcarve.capture.model import Captured
from opcarve.capture.sources.devices import is_elsewhere
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import size_checker
from opcarve.errors import InputError

_REMEMBERED = 4096


class SharedMemoryError(InputError):
    """An input that the model writes to overlaps another."""


def _in_key_order(value: Any, example: Any) -> Any:
    """The order of a dict's keys, and list or tuple, are no difference to a model."""
    if type(example) is dict and isinstance(value, Mapping) and value.keys() == example.keys():
        return {key: _in_key_order(value[key], example[key]) for key in example}
    if type(example) in (list, tuple) and isinstance(value, list | tuple) and len(value) == len(example):
        return type(example)(map(_in_key_order, value, example))
    return value


def _tensor(name: str, value: Any, traced: torch.Tensor) -> torch.Tensor:
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if not array.flags.writeable or not array.dtype.isnative or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        if array.dtype.kind in "biufc":
            value = torch.from_numpy(array)
            if (value.dtype, traced.dtype) == (torch.float32, torch.bfloat16):  # NumPy has no bfloat16.
                value = value.bfloat16()
    if not isinstance(value, torch.Tensor):
        raise InputError(f"the input {name} is a {type(value).__name__}; pass a tensor or an array of numbers")
    return value


class TracedSizes:
    """What a program assumes of its inputs' sizes. `or_untried` is as for `wrong_at_size_one`."""

    def __init__(self, captured: Captured, *, or_untried: bool = False) -> None:
        nodes = user_inputs(captured.program)
        self._names = list(captured.inputs)
        self._names_by_node = {node.name: name for node, name in zip(nodes, self._names, strict=True)}
        self._check = size_checker(captured.program, nodes)
        self._dynamic_axes = list(captured.ranges)
        wrong = wrong_at_size_one(captured, or_untried=or_untried)
        self._not_at_one = [(axes, str(size_one_error(captured, axes))) for axes in wrong]

    def refusal(self, leaves: Sequence[Any]) -> str | None:
        inputs = dict(zip(self._names, leaves, strict=True))
        for name, axis in self._dynamic_axes:
            if inputs[name].shape[axis] == 0:
                return f"the model was not traced for an empty axis {axis} of {name}; resize the inputs"
        for axes, problem in self._not_at_one:
            if all(inputs[name].shape[axis] == 1 for name, axis in axes):
                return problem
        try:
            self._check(leaves)
        except (RuntimeError, AssertionError) as error:
            return f"{self._in_own_names(str(error))}; resize the inputs, or compile the module and not its program"
        return None

    def _in_own_names(self, message: str) -> str:
        """torch writes a guard's inputs without their `L`, and other checks name the graph's placeholders."""
        if (guard := message.removeprefix("Guard failed: ")) != message:
            guard = re.sub(r"(?<![\w.'])(\w+)(?=(\[[^]]*\]|\.\w+)*\.size\()", r"L['\1']", guard)
            return f"the model was traced for sizes where {readable_guard(guard)}"
        named = re.sub(r"\*args\.(\w+)", lambda found: self._names_by_node[found[1]], message)
        return f"the model was not exported for these sizes: {named}"


class Arguments:
    def __init__(self, captured: Captured, *, has_variants: bool = False) -> None:
        """If the model `has_variants`, any sizes in its ranges pass, whether or not this program holds at them."""
        nodes = user_inputs(captured.program)
        self.names = list(captured.inputs)
        self._traced = [node.meta.get("val") for node in nodes]
        self._positional = len(captured.args)
        self._examples = {**dict(zip(captured.positional_names, captured.args, strict=True)), **captured.kwargs}
        self._structure = pytree.tree_structure(self._examples)
        self._flat = all(pytree.tree_structure(each).is_leaf() for each in self._examples.values())
        self._defaults, self._linked, self._ranges = captured.defaults, captured.linked, captured.ranges
        self._sizes = None if has_variants else TracedSizes(captured)
        self._accepted: set[Any] = set()
        self.has_seen_accelerator = False
        """Whether an input was ever on an accelerator, though the program is on the CPU."""
        changed = changed_placeholders(captured.program)
        self.written = [name for name, node in zip(self.names, nodes, strict=True) if node in changed]

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        simple = self._flat and not kwargs and len(args) == len(self.names)
        return self.checked(args if simple else self._flatten(args, kwargs))

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self._examples, args, strict=False))
        if len(args) > len(given) or not given.keys().isdisjoint(kwargs):
            raise InputError(f"the model takes {', '.join(self._examples) or 'no arguments'}; pass each once")
        given = self._completed({**given, **kwargs}, list(self._examples))
        if self._flat:
            return list(given.values())
        leaves, structure = pytree.tree_flatten(_in_key_order(given, self._examples))
        if structure != self._structure:
            raise InputError(f"the inputs are not nested as the examples were; give {', '.join(self.names)}")
        return list(leaves)

    def by_name(self, given: Mapping[str, Any]) -> list[Any]:
        """For a file of arrays, which names leaves and need not repeat the constants."""
        constants = {
            n: v
            for n, v in zip(self.names, self._traced, strict=True)
            if not isinstance(v, torch.Tensor | torch.SymInt)
        }
        tensors = {name for name, traced in zip(self.names, self._traced, strict=True) if torch.is_tensor(traced)}
        given = {name: v.item() if name not in tensors and v.size == 1 else v for name, v in given.items()}
        return self.checked(list(self._completed(constants | given, self.names).values()))

    def _completed(self, given: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
        for name in given.keys() - names:
            raise InputError(f"the model has no input {name!r}; its inputs are {', '.join(names)}")
        for name in names:
            if given.get(name) is None and name in self._defaults:
                example = self._examples[name]
                like = given.get(self._linked[0], example) if name in self._linked else example
                given[name] = torch.full(like.shape, self._defaults[name], dtype=example.dtype)
            elif name not in given:
                raise InputError(f"the input {name} is missing; the model's inputs are {', '.join(names)}")
        return {name: given[name] for name in names}

    def checked(self, values: Sequence[Any]) -> list[Any]:
        """The full check runs once for each combination of shapes and types."""
        leaves, kinds = list(values), list[Any]()
        for place, traced in enumerate(self._traced):
            value = leaves[place]
            if isinstance(traced, torch.Tensor):
                if not isinstance(value, torch.Tensor):
                    value = leaves[place] = _tensor(self.names[place], value, traced)
                kinds.append((value.shape, value.dtype, value.device, value.layout))
            else:
                kinds.append(repr(value))
        if (key := tuple(kinds)) not in self._accepted:
            self._check(leaves)
            if len(self._accepted) < _REMEMBERED:
                self._accepted.add(key)
        return leaves

    def overlap(self, leaves: Sequence[Any]) -> tuple[str, str] | None:
        """An input that the model writes to, and another that shares its memory."""
        return first_overlap(dict(zip(self.names, leaves, strict=True)), self.written) if self.written else None

    def require_separate(self, leaves: Sequence[Any]) -> None:
        if pair := self.overlap(leaves):
            raise SharedMemoryError(
                f"the model writes to the input {pair[0]}, which shares memory with {pair[1]}; pass a copy of one"
            )

    def _check(self, leaves: Sequence[Any]) -> None:
        for name, value, traced in zip(self.names, leaves, self._traced, strict=True):
            if isinstance(traced, torch.Tensor):
                is_moved = is_elsewhere(value) and traced.device.type == "cpu"
                self.has_seen_accelerator |= is_moved
                for trait in ("dtype", "layout") if is_moved else ("dtype", "device", "layout"):
                    if (own := getattr(value, trait)) != (wanted := getattr(traced, trait)):
                        raise InputError(f"the input {name} has {trait} {own}, not {wanted}; convert it")
                sizes = zip(value.shape, traced.shape, strict=False)
                if value.dim() != traced.dim() or any(isinstance(b, int) and a != b for a, b in sizes):
                    shapes = f"{list(value.shape)}, not {list(traced.shape)}"
                    raise InputError(f"the input {name} has shape {shapes}; resize it, or use --shape or --dynamic")
            elif not isinstance(traced, torch.SymInt) and repr(value) != repr(traced) and (value == traced) is not True:
                raise InputError(f"{name} was fixed at {traced!r} when the model was exported; pass that")
        for (name, axis), limits in self._ranges.items():
            size = leaves[self.names.index(name)].shape[axis]
            if not limits[0] <= size <= limits[1]:
                raise InputError(f"axis {axis} of {name} has size {size}; keep it in {limits}, or widen --dynamic")
            if size % limits.step:
                raise InputError(
                    f"axis {axis} of {name} has size {size}; pad or resize it to a multiple of {limits.step}"
                )
        if self._sizes and (refusal := self._sizes.refusal(leaves)):
            raise InputError(refusal)
