"""One entry of a loaded build, as a Python callable."""

import ctypes
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..common.records.manifest import FROM_DATA, UNNAMED_ENTRY, DynamicAxis, TensorSpec, is_size_input, qualified_name
from ..errors import InputError
from . import trees
from .arrays import Array, address, readable, require_writable, write_back
from .context import Context

_MAX_C_LENGTH = 2**62
"""ctypes wraps a number past int64 around. Clamped to this, it reaches the library, which refuses it by name."""


def _tensor_specs(listed: Iterable[Mapping[str, Any]]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(**{**fields, "shape": tuple(fields["shape"])}) for fields in listed)


@dataclass(frozen=True, kw_only=True)
class _Shapes:
    """An entry's dynamic sizes and all that follows from them, in one record so that no interrupt can split them."""

    sizes: dict[int, int]
    """The value of each dynamic size, by slot."""
    set_size_arguments: list[tuple[bytes, int]]
    """The axis name and the length that the C API's `set_size` takes for each slot."""
    input_shapes: dict[str, tuple[int, ...]]
    outputs: list[tuple[int, str, tuple[int, ...], np.dtype[Any]]]
    """The buffer index, name, shape and dtype of each output that the caller allocates."""


class Entry:
    """A graph with its own inputs, outputs and axes. The entries of a network share its weights, state and threads.

    Only this object remembers the dynamic sizes. Every run sets them in the library again, whatever it had before.
    """

    def __init__(self, name: str, signature: Mapping[str, Any], context: Context) -> None:
        self.name = name
        self.inputs = _tensor_specs(signature["inputs"])
        self.outputs = _tensor_specs(signature["outputs"])
        self.axes = {fields["name"]: DynamicAxis(**fields) for fields in signature["axes"]}
        self._signature = signature
        self._context = context
        self._parameter_trees = dict(signature["parameters"])
        self._result_tree = signature["result"]

        self._leading_axes: dict[int, DynamicAxis] = {}
        """The first axis of each slot. The library is told of a slot's size through that axis alone."""
        for axis in self.axes.values():
            self._leading_axes.setdefault(axis.slot, axis)
        self._size_inputs = [axis_name for axis_name in self.axes if is_size_input(axis_name)]
        self._input_names = [*(spec.name for spec in self.inputs), *self._size_inputs]
        self.keywords = list(dict.fromkeys([*self._input_names, *self._parameter_trees]))
        """Every name by which an argument can be given, the tensors first."""

        self._input_dtypes = {spec.name: np.dtype(spec.dtype) for spec in self.inputs}
        self._mutated_inputs = [spec.name for spec in self.inputs if spec.mutated]
        self._data_dependent_outputs = [spec for spec in self.outputs if FROM_DATA in spec.shape]
        """The outputs that the context allocates, since their size is known only after a run."""
        self._buffers = (ctypes.c_void_p * (len(self.inputs) + len(self.outputs) + 1))()
        # `run_buffers` serves the unnamed entry in the libraries of every release, and `run_entry` does not.
        self._run_call = ("run_buffers",) if name == UNNAMED_ENTRY else ("run_entry", name.encode())
        self._shapes = self._shapes_at({slot: axis.example for slot, axis in self._leading_axes.items()})

    @property
    def sizes(self) -> dict[int, int]:
        """The value of each dynamic size in the latest call, by slot."""
        return self._shapes.sizes

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy the entry without its sizes, since the copy's context starts at the example sizes."""
        return Entry, (self.name, self._signature, self._context)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on arrays or tensors, given as the model takes them, and return NumPy arrays as it returns them."""
        inputs = trees.gather(self._parameter_trees, self._input_names, args, kwargs)
        return trees.assemble(self._result_tree, self.run(inputs))

    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the model's arguments as inputs by name, which `run` takes."""
        return trees.gather(self._parameter_trees, self._input_names, args, kwargs)

    def structure(self, outputs: Mapping[str, Array]) -> Any:
        """Arrange the outputs of `run` in the tuples, lists and dicts that the model returns."""
        return trees.assemble(self._result_tree, outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run on inputs by name, and return the outputs by name."""
        arrays = {}
        shapes = {}
        for name, dtype in self._input_dtypes.items():
            value = inputs.get(name)
            if value is not None:
                arrays[name] = array = readable(name, value, dtype)
                shapes[name] = array.shape
        for name in self._mutated_inputs:
            if name in arrays:
                require_writable(name, {given: inputs[given] for given in arrays}, self._input_dtypes[name])
                arrays[name] = arrays[name].copy()  # A failed run must leave the caller's array as it was.

        context = self._context
        with context.lock:
            process = os.getpid()
            context.refuse_reentry(process)
            try:
                context.running_in = process
                if shapes != self._shapes.input_shapes or self._size_inputs:
                    self._resize_for(arrays, inputs)
                    arrays = self._with_defaults(arrays)
                else:
                    self._set_sizes(self._shapes.set_size_arguments)
                outputs = self._invoke(arrays)
            finally:
                context.running_in = None

        for name in self._mutated_inputs:
            write_back(inputs.get(name), arrays[name])
        return outputs

    def shape_of(self, spec: TensorSpec) -> tuple[int, ...]:
        """Return an input's shape at the sizes of the latest call."""
        return spec.shape_at(self._axis_lengths(self.sizes))

    def _axis_lengths(self, sizes: Mapping[int, int]) -> dict[str, int]:
        return {name: axis.length_at(sizes[axis.slot]) for name, axis in self.axes.items()}

    def _invoke(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Allocate the outputs and run the library. `arrays` holds every input, in the C API's order."""
        outputs = {}
        buffers = self._buffers
        for index, array in enumerate(arrays.values()):
            buffers[index] = address(array)
        for index, name, shape, dtype in self._shapes.outputs:
            outputs[name] = array = np.empty(shape, dtype)
            buffers[index] = address(array)
        self._context.call(*self._run_call, buffers)
        if not self._data_dependent_outputs:
            return outputs
        for spec in self._data_dependent_outputs:
            outputs[spec.name] = self._copy_from_context(spec)
        return {spec.name: outputs[spec.name] for spec in self.outputs}

    def _resize_for(self, arrays: Mapping[str, Array], inputs: Mapping[str, Any]) -> None:
        """Take the dynamic sizes from these inputs, and refuse inputs that are missing or that disagree."""
        lengths = {name: int(inputs[name]) for name in self._size_inputs if name in inputs}
        for spec in self.inputs:
            if spec.name in arrays:
                lengths |= _dynamic_lengths(spec, arrays[spec.name].shape)
            elif spec.default is None:
                names = ", ".join(self._input_names)
                raise InputError(f"the input {spec.name} is missing; the model's inputs are {names}")
        self._resize(lengths)
        for name, length in lengths.items():
            axis = self.axes[name]
            expected = axis.length_at(self.sizes[axis.slot])
            if length != expected:
                deciding_axis = next(tied for tied in lengths if self.axes[tied].slot == axis.slot)
                raise InputError(
                    f"{name} is {length}, not {expected} as {deciding_axis} makes it; axes that share a size must "
                    "agree, so expand an axis that eager would broadcast"
                )

    def _with_defaults(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return every input in the C API's order, with those that were left out filled with their defaults."""
        complete = {}
        for spec in self.inputs:
            if spec.name in arrays:
                complete[spec.name] = arrays[spec.name]
            else:
                complete[spec.name] = np.full(self._shapes.input_shapes[spec.name], spec.default, spec.dtype)
        return complete

    def _resize(self, lengths: Mapping[str, int]) -> None:
        """Set each slot's size from the first of its axes in `lengths`. A slot with none there keeps its size."""
        sizes = dict(self.sizes)
        for name, length in reversed(list(lengths.items())):
            axis = self.axes[name]
            sizes[axis.slot] = axis.size_at(length)
        # A leading axis passes on its length as it was given, so that the library can refuse one that is off its step.
        new_lengths = {
            slot: lengths.get(axis.name, axis.length_at(sizes[slot])) for slot, axis in self._leading_axes.items()
        }
        old_lengths = {slot: axis.length_at(self.sizes[slot]) for slot, axis in self._leading_axes.items()}
        if new_lengths == old_lengths:
            self._set_sizes(self._shapes.set_size_arguments)
        else:
            self._shapes = self._shapes_at(new_lengths)

    def _set_sizes(self, set_size_arguments: list[tuple[bytes, int]]) -> None:
        for name, length in set_size_arguments:
            self._context.call("set_size", name, length)

    def _shapes_at(self, lengths: Mapping[int, int]) -> _Shapes:
        """Give the library the length of each slot's leading axis, and ask it for the outputs' shapes."""
        set_size_arguments = [
            (qualified_name(self.name, self._leading_axes[slot].name).encode(), min(length, _MAX_C_LENGTH))
            for slot, length in lengths.items()
        ]
        self._set_sizes(set_size_arguments)
        sizes = {slot: self._leading_axes[slot].size_at(length) for slot, length in lengths.items()}
        axis_lengths = self._axis_lengths(sizes)
        return _Shapes(
            sizes=sizes,
            set_size_arguments=set_size_arguments,
            input_shapes={spec.name: spec.shape_at(axis_lengths) for spec in self.inputs},
            outputs=[
                (index, spec.name, self._query_shape("output_shape", spec), np.dtype(spec.dtype))
                for index, spec in enumerate(self.outputs, len(self.inputs))
                if spec not in self._data_dependent_outputs
            ],
        )

    def _query_shape(self, function: str, spec: TensorSpec, *arguments: Any) -> tuple[int, ...]:
        """Return an output's shape from a C function that takes its name, `arguments`, a shape and a rank."""
        shape = (ctypes.c_int64 * len(spec.shape))()
        rank = ctypes.c_int()
        name = qualified_name(self.name, spec.name).encode()
        self._context.call(function, name, *arguments, shape, ctypes.byref(rank))
        return tuple(max(length, 0) for length in shape[: rank.value])

    def _copy_from_context(self, spec: TensorSpec) -> Array:
        """Return a copy of a data-dependent output, which the context holds until its next run."""
        source = ctypes.c_void_p()
        array = np.empty(self._query_shape("output", spec, ctypes.byref(source)), spec.dtype)
        ctypes.memmove(address(array), source, array.nbytes)
        return array


def _dynamic_lengths(spec: TensorSpec, shape: tuple[int, ...]) -> dict[str, int]:
    """Return the lengths of an input's dynamic axes by name, after checking its rank and its fixed axes."""
    axes = list(zip(spec.shape, shape, strict=False))
    has_wrong_axis = any(declared != length for declared, length in axes if isinstance(declared, int))
    if len(shape) != len(spec.shape) or has_wrong_axis:
        expected = ", ".join("*" if isinstance(declared, str) else str(declared) for declared in spec.shape)
        raise InputError(
            f"the input {spec.name} has shape {list(shape)}, not [{expected}]; "
            "resize it, or build with --shape or --dynamic"
        )
    return {declared: length for declared, length in axes if isinstance(declared, str)}
