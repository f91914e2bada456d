"""One entry of a loaded build as a Python callable."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from opcarve.errors import InputError
from opcarve.records.manifest import FROM_DATA, UNNAMED, DynamicAxis, Port, qualified
from opcarve.runtime import trees
from opcarve.runtime.arrays import Array, address, readable, require_writable, write_back
from opcarve.runtime.context import Context


def _ports(listed: Any) -> tuple[Port, ...]:
    return tuple(Port(**{**port, "shape": tuple(port["shape"])}) for port in listed)


class Entry:
    """A graph with its own inputs, outputs and axes. The entries of a network share its weights, state and threads."""

    def __init__(self, name: str, signature: Mapping[str, Any], context: Context) -> None:
        self.name = name
        self.inputs, self.outputs = _ports(signature["inputs"]), _ports(signature["outputs"])
        self.axes = {each["name"]: DynamicAxis(**each) for each in signature["axes"]}
        self.sizes = {axis.slot: (axis.example - axis.offset) // axis.scale for axis in self.axes.values()}
        """The present value of each size that axes share, by slot."""
        self._signature, self._context = signature, context
        self._parameters, self._result = dict(signature["parameters"]), signature["result"]
        self._numbers = [name for name in self.axes if ":" not in name]
        """The inputs that are a size themselves."""
        self._names = [*(port.name for port in self.inputs), *self._numbers]
        self.keywords = list(dict.fromkeys([*self._names, *self._parameters]))
        """Every name by which an argument can be given, the tensors first."""
        self.required = [port.name for port in self.inputs if port.default is None]
        self._dtypes = {port.name: np.dtype(port.dtype) for port in self.inputs}
        self._written = [port.name for port in self.inputs if port.mutated]
        self._owned = [port for port in self.outputs if FROM_DATA in port.shape]
        """The outputs that the context holds, since their size is known only after a run."""
        self._buffers = (ctypes.c_void_p * (len(self.inputs) + len(self.outputs) + 1))()
        # The libraries of the first release have run_buffers alone.
        self._invocation = ("run_buffers",) if name == UNNAMED else ("run_entry", name.encode())
        self._input_shapes: dict[str, tuple[int, ...]] | None = None
        """None while the outputs' shapes are not known for the present sizes."""
        self._note_shapes()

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
        arrays, shapes, outputs, buffers = {}, {}, {}, self._buffers
        for name, dtype in self._dtypes.items():
            if (value := inputs.get(name)) is not None:
                arrays[name] = array = readable(name, value, dtype)
                shapes[name] = array.shape
        for name in self._written:
            if name in arrays:
                require_writable(name, {each: inputs[each] for each in arrays}, self._dtypes[name])
                arrays[name] = arrays[name].copy()  # A failed run must leave the caller's whole.
        with self._context.lock:
            if shapes != self._input_shapes or self._numbers:
                arrays = self._fit(arrays, inputs)
            for place, array in enumerate(arrays.values()):
                buffers[place] = address(array)
            for place, name, shape, dtype in self._output_layouts:
                outputs[name] = array = np.empty(shape, dtype)
                buffers[place] = address(array)
            self._context.call(*self._invocation, buffers)
            if self._owned:
                outputs |= {port.name: self._fetch(port) for port in self._owned}
                outputs = {port.name: outputs[port.name] for port in self.outputs}
        for name in self._written:
            write_back(inputs.get(name), arrays[name])
        return outputs

    def shape_of(self, port: Port) -> tuple[int, ...]:
        """An input's shape at the present sizes."""
        return tuple(self._length(size) if isinstance(size, str) else size or 0 for size in port.shape)

    def _length(self, name: str) -> int:
        axis = self.axes[name]
        return axis.scale * self.sizes[axis.slot] + axis.offset

    def _fit(self, arrays: Mapping[str, Array], inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Take the sizes from these inputs, and return them with the ones that were left out filled in."""
        lengths = {name: inputs[name] for name in self._numbers if name in inputs}
        for port in self.inputs:
            if port.name in arrays:
                lengths |= _dynamic_lengths(port, arrays[port.name].shape)
            elif port.default is None:
                raise InputError(f"the input {port.name} is missing; the model's inputs are {', '.join(self._names)}")
        self._resize(lengths)
        fitted = {}
        for port in self.inputs:
            shape = self.shape_of(port)
            array = arrays[port.name] if port.name in arrays else np.full(shape, port.default, port.dtype)
            if array.shape != shape:
                raise InputError(
                    f"the input {port.name} has shape {list(array.shape)}, not {list(shape)}; "
                    "axes that share a size must agree"
                )
            fitted[port.name] = array
        return fitted

    def _resize(self, lengths: Mapping[str, int]) -> None:
        """The first axis of a slot sets its size."""
        settled = set()
        for name, length in lengths.items():
            axis = self.axes[name]
            if axis.slot not in settled and length != self._length(name):
                self._context.call("set_size", qualified(self.name, name).encode(), min(int(length), 2**62))
                self.sizes[axis.slot] = (int(length) - axis.offset) // axis.scale
                self._input_shapes = None
            settled.add(axis.slot)
        if self._input_shapes is None:  # Not before all are set, since the sizes on the way may be a hole.
            self._note_shapes()

    def _shape_from(self, function: str, port: Port, *more: Any) -> tuple[int, ...]:
        shape, rank = (ctypes.c_int64 * len(port.shape))(), ctypes.c_int()
        self._context.call(function, qualified(self.name, port.name).encode(), *more, shape, ctypes.byref(rank))
        return tuple(max(size, 0) for size in shape[: rank.value])

    def _note_shapes(self) -> None:
        self._output_layouts = [
            (place, port.name, self._shape_from("output_shape", port), np.dtype(port.dtype))
            for place, port in enumerate(self.outputs, len(self.inputs))
            if port not in self._owned
        ]
        self._input_shapes = {port.name: self.shape_of(port) for port in self.inputs}

    def _fetch(self, port: Port) -> Array:
        data = ctypes.c_void_p()
        array = np.empty(self._shape_from("output", port, ctypes.byref(data)), port.dtype)
        ctypes.memmove(address(array), data, array.nbytes)
        return array


def _dynamic_lengths(port: Port, shape: tuple[int, ...]) -> dict[str, int]:
    """The lengths of an input's dynamic axes, once its fixed ones are known to be right."""
    pairs = list(zip(port.shape, shape, strict=False))
    if len(shape) != len(port.shape) or any(size != length for size, length in pairs if isinstance(size, int)):
        wanted = ", ".join("*" if isinstance(size, str) else str(size) for size in port.shape)
        raise InputError(
            f"the input {port.name} has shape {list(shape)}, not [{wanted}]; "
            "resize it, or build with --shape or --dynamic"
        )
    return {size: length for size, length in pairs if isinstance(size, str)}
