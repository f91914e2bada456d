"""How a model is called, as the manifest states it: named buffers, and the Python structure around them."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from opcarve.capture.source import unique
from opcarve.native.frontend.lower import Lowered
from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.records.manifest import DynamicAxis, Port, Signatures, Tree


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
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


def describe(lowered: Lowered) -> tuple[Signature, dict[str, Buffer]]:
    """The signature, and every buffer that a caller passes by its name, in the order of the C API."""
    captured = lowered.captured
    axes = tuple(
        DynamicAxis(a.name, a.size.slot, a.scale, a.offset, *map(a.length, (a.size.low, a.size.high, a.size.example)))
        for a in lowered.axes
    )
    inputs = tuple(
        Port(
            name,
            dtypes.name_of(buffer.dtype),
            tuple(size if isinstance(size, int) else f"{name}:{axis}" for axis, size in enumerate(buffer.shape)),
            name in lowered.mutated,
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

    paths = [path if path and isinstance(path[0], str) else ("output", *path) for path in _paths(out_spec)]
    names = unique([*lowered.inputs, *("_".join(map(str, path)) for path in paths)])[len(inputs) :]
    results = {name: each for name, each in zip(names, lowered.outputs, strict=True) if isinstance(each, Buffer)}
    outputs = tuple(
        Port(
            name, dtypes.name_of(buffer.dtype), tuple(size if isinstance(size, int) else None for size in buffer.shape)
        )
        for name, buffer in results.items()
    )
    returned = (
        {"number" if each in lowered.numbers else "tensor": name} if isinstance(each, Buffer) else _constant(each)
        for name, each in zip(names, lowered.outputs, strict=True)
    )
    return Signature(inputs, outputs, axes, parameters, _tree(out_spec, returned)), lowered.inputs | results
