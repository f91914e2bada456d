"""Describe how an entry is called, as the manifest states it: named buffers, and the Python structure around them.

A `spec` in this file is one of torch's pytree `TreeSpec`s.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from opcarve.capture.eager.model import unique
from opcarve.common.records.manifest import FROM_DATA, SOMETIMES, DynamicAxis, Signatures, TensorSpec, Tree
from opcarve.native.frontend.axes import Axis
from opcarve.native.frontend.lower import Lowered
from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index, depends_on_data, example


@dataclass(frozen=True)
class Signature:
    """An entry's inputs, outputs and dynamic axes, which are the same for all its variants."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    axes: tuple[DynamicAxis, ...]
    parameters: list[tuple[str, Tree]]
    """Each parameter of the Python function, with the structure of its argument."""
    result: Tree


def as_json(signatures: Mapping[str, Signature]) -> Signatures:
    return {name: asdict(signature) for name, signature in signatures.items()}


def _keys(spec: Any) -> Sequence[Any] | None:
    """Return the keys of a mapping, a ModelOutput or a dataclass, and None for a sequence."""
    if not isinstance(spec.type, type):
        return None
    if issubclass(spec.type, tuple | list | deque) or "namedtuple" in spec.type.__name__:
        return None
    # Each type keeps its keys in its own way: as the whole context, or as one item of it.
    if isinstance(spec.context, list | tuple):
        for candidate in (spec.context, *spec.context):
            has_one_for_each_child = isinstance(candidate, list | tuple) and len(candidate) == spec.num_children
            if has_one_for_each_child and all(isinstance(key, str | int) for key in candidate):
                return list(candidate)
    return range(spec.num_children)


def _tree(spec: Any, leaves: Iterator[Tree]) -> Tree:
    """Return a spec's structure as JSON, taking its leaves from `leaves` in order."""
    if spec.is_leaf():
        return next(leaves)
    children = [_tree(child, leaves) for child in spec.children()]
    if (keys := _keys(spec)) is not None:
        return {"dict": [list(pair) for pair in zip(keys, children, strict=True)]}
    return {"list" if spec.type in (list, deque) else "tuple": children}


def _leaf_paths(spec: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Yield the keys and the positions that lead to each leaf."""
    if spec.is_leaf():
        yield path
        return
    for key, child in zip(_keys(spec) or itertools.count(), spec.children(), strict=False):
        yield from _leaf_paths(child, (*path, key))


def _constant_leaf(value: Any) -> Tree:
    """Return the leaf for a constant. JSON has no NaN or infinity, and nothing for a dtype or a device."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return {"constant": value if value is None or isinstance(value, int | float | str) else str(value)}


def _result_names(lowered: Lowered) -> list[str]:
    """Name each leaf of the result after its path, and unlike any input."""
    out_spec = lowered.captured.program.call_spec.out_spec
    paths = [path if path and isinstance(path[0], str) else ("output", *path) for path in _leaf_paths(out_spec)]
    names = ["_".join(map(str, path)) for path in paths]
    return unique([*lowered.inputs, *names])[len(lowered.inputs) :]


def io_buffers(lowered: Lowered) -> dict[str, Buffer]:
    """Return every input and output by its name, in the order of the C API."""
    results = zip(_result_names(lowered), lowered.outputs, strict=True)
    return lowered.inputs | {name: output for name, output in results if isinstance(output, Buffer)}


def _dynamic_axis(axis: Axis) -> DynamicAxis:
    size = axis.size
    low, high, example_length = axis.length(size.low), axis.length(size.high), axis.length(size.example)
    return DynamicAxis(axis.name, size.slot, axis.scale, axis.offset, low, high, example_length)


def _input_spec(name: str, variants: Sequence[Lowered]) -> TensorSpec:
    first = variants[0]
    buffer = first.inputs[name]
    dynamic = {axis.name for axis in first.axes}
    shape = tuple(
        f"{name}:{axis}" if f"{name}:{axis}" in dynamic else example(size) for axis, size in enumerate(buffer.shape)
    )
    is_mutated = any(name in variant.mutated for variant in variants)
    return TensorSpec(name, dtypes.name_of(buffer.dtype), shape, is_mutated, first.captured.defaults.get(name))


def _output_size(sizes: Sequence[Index | None]) -> int | str | None:
    """Describe one axis of an output from its size in each variant, which is None where a variant lacks the axis."""
    if depends_on_data(*sizes):
        return FROM_DATA
    if None in sizes:
        return SOMETIMES
    return sizes[0] if isinstance(sizes[0], int) and len(set(sizes)) == 1 else None


def _output_spec(name: str, buffers: Sequence[Buffer]) -> TensorSpec:
    """Describe an output from its buffer in each variant."""
    sizes_by_axis = itertools.zip_longest(*(buffer.shape for buffer in buffers))
    return TensorSpec(name, dtypes.name_of(buffers[0].dtype), tuple(map(_output_size, sizes_by_axis)))


def _parameters(lowered: Lowered) -> list[tuple[str, Tree]]:
    captured = lowered.captured
    dynamic = {axis.name for axis in lowered.axes}

    def leaf(name: str, value: Any) -> Tree:
        if name in lowered.inputs:
            return {"tensor": name}
        return {"size": name} if name in dynamic else _constant_leaf(value)

    leaves = (leaf(name, value) for name, value in captured.inputs.items())
    args, kwargs = _tree(captured.program.call_spec.in_spec, leaves)["tuple"]
    return [*zip(captured.positional_names, args["tuple"], strict=True), *map(tuple, kwargs["dict"])]


def _result_tree(lowered: Lowered, names: Sequence[str]) -> Tree:
    def leaf(name: str, output: Any) -> Tree:
        if not isinstance(output, Buffer):
            return _constant_leaf(output)
        return {"number" if output in lowered.numbers else "tensor": name}

    leaves = (leaf(name, output) for name, output in zip(names, lowered.outputs, strict=True))
    return _tree(lowered.captured.program.call_spec.out_spec, leaves)


def describe(variants: Sequence[Lowered]) -> Signature:
    """Return the one signature of an entry's variants."""
    first = variants[0]
    names = _result_names(first)
    outputs = zip(names, *(variant.outputs for variant in variants), strict=True)
    return Signature(
        inputs=tuple(_input_spec(name, variants) for name in first.inputs),
        outputs=tuple(_output_spec(name, buffers) for name, *buffers in outputs if isinstance(buffers[0], Buffer)),
        axes=tuple(map(_dynamic_axis, first.axes)),
        parameters=_parameters(first),
        result=_result_tree(first, names),
    )
