"""How a model is called, as the manifest states it: named buffers, and the Python structure around them."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from opcarve.capture.eager.model import unique
from opcarve.common.records.manifest import FROM_DATA, SOMETIMES, DynamicAxis, Signatures, TensorSpec, Tree
from opcarve.native.frontend.lower import Lowered
from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index, depends_on_data, example


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    axes: tuple[DynamicAxis, ...]
    parameters: list[tuple[str, Tree]]
    result: Tree


def as_json(signatures: Mapping[str, Signature]) -> Signatures:
    return {name: asdict(signature) for name, signature in signatures.items()}


def _keys(spec: Any) -> Sequence[Any] | None:
    """The keys of a mapping, a ModelOutput or a dataclass. A sequence has none."""
    if issubclass(spec.type, tuple | list | deque) or "namedtuple" in spec.type.__name__:
        return None
    candidates = [spec.context, *(spec.context if isinstance(spec.context, list | tuple) else ())]
    fitting = (each for each in candidates if isinstance(each, list | tuple) and len(each) == spec.num_children)
    return next((each for each in fitting if all(isinstance(key, str | int) for key in each)), range(spec.num_children))


def _tree(spec: Any, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    children = [_tree(child, leaves) for child in spec.children()]
    if isinstance(spec.type, type) and (keys := _keys(spec)) is not None:
        return {"dict": [list(pair) for pair in zip(keys, children, strict=True)]}
    return {"list" if spec.type in (list, deque) else "tuple": children}


def _paths(spec: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if spec.is_leaf():
        yield path
        return
    keys = _keys(spec) if isinstance(spec.type, type) else None
    for key, child in zip(keys or itertools.count(), spec.children(), strict=False):
        yield from _paths(child, (*path, key))


def _constant(value: Any) -> Tree:
    """JSON has no NaN or infinity, and nothing for a dtype or a device."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return {"constant": value if value is None or isinstance(value, int | float | str) else str(value)}


def _output_size(sizes: Sequence[Index | None]) -> int | str | None:
    """One axis of an output, from its size in each variant. It is None in those that lack the axis."""
    if depends_on_data(*sizes):
        return FROM_DATA
    if None in sizes:
        return SOMETIMES
    return sizes[0] if isinstance(sizes[0], int) and len(set(sizes)) == 1 else None


def _result_names(lowered: Lowered) -> list[str]:
    out_spec = lowered.captured.program.call_spec.out_spec
    paths = [path if path and isinstance(path[0], str) else ("output", *path) for path in _paths(out_spec)]
    return unique([*lowered.inputs, *("_".join(map(str, path)) for path in paths)])[len(lowered.inputs) :]


def io_buffers(lowered: Lowered) -> dict[str, Buffer]:
    """Every input and output by its name, in the order of the C API."""
    results = zip(_result_names(lowered), lowered.outputs, strict=True)
    return lowered.inputs | {name: each for name, each in results if isinstance(each, Buffer)}


def describe(variants: Sequence[Lowered]) -> Signature:
    """The one signature of an entry's variants."""
    lowered, captured = variants[0], variants[0].captured
    dynamic = {axis.name for axis in lowered.axes}
    axes = tuple(
        DynamicAxis(a.name, a.size.slot, a.scale, a.offset, *map(a.length, (a.size.low, a.size.high, a.size.example)))
        for a in lowered.axes
    )
    inputs = tuple(
        TensorSpec(
            name,
            dtypes.name_of(buffer.dtype),
            tuple(
                f"{name}:{axis}" if f"{name}:{axis}" in dynamic else example(size)
                for axis, size in enumerate(buffer.shape)
            ),
            any(name in each.mutated for each in variants),
            captured.defaults.get(name),
        )
        for name, buffer in lowered.inputs.items()
    )
    given = (
        {"tensor": name}
        if name in lowered.inputs
        else {"size": name}
        if name in (a.name for a in axes)
        else _constant(value)
        for name, value in captured.inputs.items()
    )
    in_spec, out_spec = captured.program.call_spec
    args, kwargs = _tree(in_spec, given)["tuple"]
    parameters = [*zip(captured.positional_names, args["tuple"], strict=True), *map(tuple, kwargs["dict"])]

    names = _result_names(lowered)
    outputs = tuple(
        TensorSpec(
            name,
            dtypes.name_of(results[0].dtype),
            tuple(map(_output_size, itertools.zip_longest(*(each.shape for each in results)))),
        )
        for name, *results in zip(names, *(each.outputs for each in variants), strict=True)
        if isinstance(results[0], Buffer)
    )
    returned = (
        {"number" if each in lowered.numbers else "tensor": name} if isinstance(each, Buffer) else _constant(each)
        for name, each in zip(names, lowered.outputs, strict=True)
    )
    return Signature(inputs, outputs, axes, parameters, _tree(out_spec, returned))
