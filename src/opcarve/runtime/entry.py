"""One entry of a loaded build as a Python callable."""

import ctypes
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opcarve.common.records.manifest import FROM_DATA, UNNAMED_ENTRY, DynamicAxis, TensorSpec, qualified_name
from opcarve.errors import InputError
from opcarve.runtime import trees
from opcarve.runtime.arrays import Array, address, readable, require_writable, write_back
from opcarve.runtime.context import Context


def _ports(listed: Any) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(**{**port, "shape": tuple(port["shape"])}) for port in listed)


@dataclass(frozen=True, kw_only=True)
class _Layout:
    """An entry's sizes and all that follows from them, in one record so that an interrupt cannot split them."""

    sizes: dict[int, int]
    """The value of each size that axes share, by slot."""
    size_arguments: list[tuple[bytes, int]]
    """The arguments of `set_size` for each slot."""
    input_shapes: dict[str, tuple[int, ...]]
    outputs: list[tuple[int, str, tuple[int, ...], np.dtype[Any]]]
    """The place among the buffers, the name, the shape and the dtype of each output that the caller provides."""


class Entry:
    """A graph with its own inputs, outputs and axes. The entries of a network share its weights, state and threads.

    The sizes are kept here alone. Every run gives them to the library afresh, and assumes nothing of those it had.
    """

    def __init__(self, name: str, signature: Mapping[str, Any], context: Context) -> None:
        self.name = name
        self.inputs, self.outputs = _ports(signature["inputs"]), _ports(signature["outputs"])
        self.axes = {fields["name"]: DynamicAxis(**fields) for fields in signature["axes"]}
        self._leading_axes: dict[int, DynamicAxis] = {}
        """The first axis of each slot. The library is told of a size by that name alone."""
        for axis in self.axes.values():
            self._leading_axes.setdefault(axis.slot, axis)
        self._signature, self._context = signature, context
        self._parameters, self._result = dict(signature["parameters"]), signature["result"]
        self._numbers = [name for name in self.axes if ":" not in name]
        """The inputs that are a size themselves."""
        self._names = [*(port.name for port in self.inputs), *self._numbers]
        self.keywords = list(dict.fromkeys([*self._names, *self._parameters]))
        """Every name by which an argument can be given, the tensors first."""
        self._dtypes = {port.name: np.dtype(port.dtype) for port in self.inputs}
        self._written = [port.name for port in self.inputs if port.mutated]
        self._owned = [port for port in self.outputs if FROM_DATA in port.shape]
        """The outputs that the context holds, since their size is known only after a run."""
        self._buffers = (ctypes.c_void_p * (len(self.inputs) + len(self.outputs) + 1))()
        # The libraries of the first release have run_buffers alone.
        self._invocation = ("run_buffers",) if name == UNNAMED_ENTRY else ("run_entry", name.encode())
        self._layout = self._lay_out({slot: axis.example for slot, axis in self._leading_axes.items()})

    @property
    def sizes(self) -> dict[int, int]:
        """The value of each size that axes share, by slot, as the last call had them."""
        return self._layout.sizes

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy's context starts at the example sizes."""
        return Entry, (self.name, self._signature, self._context)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Arrays or tensors in, as the model takes them; NumPy arrays out, as it returns them."""
        return trees.assemble(self._result, self.run(trees.gather(self._parameters, self._names, args, kwargs)))

    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The model's arguments as buffers by name."""
        return trees.gather(self._parameters, self._names, args, kwargs)

    def structure(self, outputs: Mapping[str, Array]) -> Any:
        """Outputs by name in the tuples, lists and dicts that the model returns."""
        return trees.assemble(self._result, outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run on buffers by name, and return the outputs by name."""
        arrays, shapes, context = {}, {}, self._context
        for name, dtype in self._dtypes.items():
            if (value := inputs.get(name)) is not None:
                arrays[name] = array = readable(name, value, dtype)
                shapes[name] = array.shape
        for name in self._written:
            if name in arrays:
                require_writable(name, {given: inputs[given] for given in arrays}, self._dtypes[name])
                arrays[name] = arrays[name].copy()  # A failed run must leave the caller's whole.
        with context.lock:
            if context.running_in == (process := os.getpid()):
                raise InputError(
                    "the network was called from a signal handler or an observer during its own run; "
                    "load the build once more for such calls"
                )
            try:
                context.running_in = process
                if shapes != self._layout.input_shapes or self._numbers:
                    arrays = self._fit(arrays, inputs)
                else:
                    self._set_sizes(self._layout.size_arguments)
                outputs = self._invoke(arrays)
            finally:
                context.running_in = None
        for name in self._written:
            write_back(inputs.get(name), arrays[name])
        return outputs

    def shape_of(self, port: TensorSpec) -> tuple[int, ...]:
        """An input's shape at the present sizes."""
        return self._shape_at(port, self.sizes)

    def _shape_at(self, port: TensorSpec, sizes: Mapping[int, int]) -> tuple[int, ...]:
        return tuple(
            self.axes[size].length_at(sizes[self.axes[size].slot]) if isinstance(size, str) else size or 0
            for size in port.shape
        )

    def _invoke(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        outputs, buffers = {}, self._buffers
        for place, array in enumerate(arrays.values()):
            buffers[place] = address(array)
        for place, name, shape, dtype in self._layout.outputs:
            outputs[name] = array = np.empty(shape, dtype)
            buffers[place] = address(array)
        self._context.call(*self._invocation, buffers)
        if not self._owned:
            return outputs
        return {port.name: self._fetch(port) if port in self._owned else outputs[port.name] for port in self.outputs}

    def _fit(self, arrays: Mapping[str, Array], inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Take the sizes from these inputs, and return them with the ones that were left out filled in."""
        lengths = {name: int(inputs[name]) for name in self._numbers if name in inputs}
        for port in self.inputs:
            if port.name in arrays:
                lengths |= _dynamic_lengths(port, arrays[port.name].shape)
            elif port.default is None:
                raise InputError(f"the input {port.name} is missing; the model's inputs are {', '.join(self._names)}")
        self._resize(lengths)
        for name, length in lengths.items():
            axis = self.axes[name]
            if length != (wanted := axis.length_at(self.sizes[axis.slot])):
                sharing = next(other for other in lengths if self.axes[other].slot == axis.slot)
                raise InputError(
                    f"{name} is {length}, not {wanted} as {sharing} makes it; axes that share a size must agree, "
                    "so expand an axis that eager would broadcast"
                )
        shapes = self._layout.input_shapes
        return {
            port.name: arrays[port.name]
            if port.name in arrays
            else np.full(shapes[port.name], port.default, port.dtype)
            for port in self.inputs
        }

    def _resize(self, lengths: Mapping[str, int]) -> None:
        """The first of these axes in each slot sets its size. A slot that has none of them keeps the size it had."""
        sizes = dict(self.sizes)
        for name, length in reversed(list(lengths.items())):
            sizes[self.axes[name].slot] = self.axes[name].size_at(length)
        leading = {
            slot: lengths.get(axis.name, axis.length_at(sizes[slot])) for slot, axis in self._leading_axes.items()
        }
        if leading == {slot: axis.length_at(self.sizes[slot]) for slot, axis in self._leading_axes.items()}:
            self._set_sizes(self._layout.size_arguments)
        else:
            self._layout = self._lay_out(leading)

    def _set_sizes(self, size_arguments: list[tuple[bytes, int]]) -> None:
        for name, length in size_arguments:
            self._context.call("set_size", name, length)

    def _lay_out(self, lengths: Mapping[int, int]) -> _Layout:
        """Give the library the length of each slot's leading axis, and ask it for the outputs' shapes."""
        size_arguments = [
            (qualified_name(self.name, self._leading_axes[slot].name).encode(), min(length, 2**62))
            for slot, length in lengths.items()
        ]
        self._set_sizes(size_arguments)
        sizes = {slot: self._leading_axes[slot].size_at(length) for slot, length in lengths.items()}
        return _Layout(
            sizes=sizes,
            size_arguments=size_arguments,
            input_shapes={port.name: self._shape_at(port, sizes) for port in self.inputs},
            outputs=[
                (place, port.name, self._shape_from("output_shape", port), np.dtype(port.dtype))
                for place, port in enumerate(self.outputs, len(self.inputs))
                if port not in self._owned
            ],
        )

    def _shape_from(self, function: str, port: TensorSpec, *more: Any) -> tuple[int, ...]:
        shape, rank = (ctypes.c_int64 * len(port.shape))(), ctypes.c_int()
        self._context.call(function, qualified_name(self.name, port.name).encode(), *more, shape, ctypes.byref(rank))
        return tuple(max(size, 0) for size in shape[: rank.value])

    def _fetch(self, port: TensorSpec) -> Array:
        data = ctypes.c_void_p()
        array = np.empty(self._shape_from("output", port, ctypes.byref(data)), port.dtype)
        ctypes.memmove(address(array), data, array.nbytes)
        return array


def _dynamic_lengths(port: TensorSpec, shape: tuple[int, ...]) -> dict[str, int]:
    """The lengths of an input's dynamic axes, once its fixed ones are known to be right."""
    pairs = list(zip(port.shape, shape, strict=False))
    if len(shape) != len(port.shape) or any(size != length for size, length in pairs if isinstance(size, int)):
        wanted = ", ".join("*" if isinstance(size, str) else str(size) for size in port.shape)
        raise InputError(
            f"the input {port.name} has shape {list(shape)}, not [{wanted}]; "
            "resize it, or build with --shape or --dynamic"
        )
    return {size: length for size, length in pairs if isinstance(size, str)}
