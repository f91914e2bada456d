"""Sample calls of an operator: its arguments by name, with a tensor's shape and dtype in place of its data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opcarve.common.compare import dtype_name
from opcarve.common.torch_private.graphs import OpOverload, pytree, schema

MAX_SAMPLES = 8
"""The most samples that are kept of one operator."""
_MAX_ELEMENTS = 20_000
_MAX_STORED_VALUES = 256
_NUMERIC_OPTIONS = ("ord", "p", "reduction", "mode", "interpolation_mode", "padding_mode", "pad_mode")
"""Arguments that are numbers, and yet choose between algorithms."""
_TORCH_CONSTANTS = torch.dtype, torch.layout, torch.memory_format

Sample = dict[str, Any]
"""The arguments of one call, by their names in the schema. Those that keep their default may be absent."""


@dataclass(frozen=True)
class TensorOutline:
    """A tensor without its data."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: tuple[int, ...] | None = field(default=None, repr=False, compare=False)
    """The elements of a small tensor of indices or booleans, since made-up ones would not suit the call."""

    def filled(self) -> torch.Tensor:
        """A real tensor. Floats lie between 0 and 1, and square matrices are positive definite."""
        if self.values is not None:
            return torch.tensor(self.values, dtype=self.dtype).reshape(self.shape)
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return torch.zeros(self.shape, dtype=self.dtype)
        noise = 0.1 + 0.8 * torch.rand(self.shape, generator=torch.Generator().manual_seed(0))
        if len(self.shape) >= 2 and (rows := self.shape[-1]) == self.shape[-2]:
            noise = (noise + noise.mT) / (4 * max(rows, 1)) + torch.eye(rows) / 2
        return noise.to(self.dtype)


def outlines_in(arguments: Any) -> list[TensorOutline]:
    return [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, TensorOutline)]


def with_tensors(sample: Sample, tensors: Iterable[Any]) -> dict[str, Any]:
    """The sample's arguments, with one of these in the place of each outline."""
    given = iter(tensors)
    arguments: dict[str, Any] = pytree.tree_map_only(TensorOutline, lambda _: next(given), sample)
    return arguments


def call(op: OpOverload, arguments: Mapping[str, Any]) -> Any:
    """Call the operator on arguments by name. Leading ones go by position, as its Python kernels expect."""
    keywords, positional = dict(arguments), []
    for parameter in schema(op).arguments:
        if parameter.kwarg_only or parameter.name not in keywords:
            break
        positional.append(keywords.pop(parameter.name))
    return op(*positional, **keywords)


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {parameter.name: value for parameter, value in zip(schema(op).arguments, args, strict=False)} | dict(kwargs)


def outlined(value: Any) -> Any:
    """The value with an outline for each tensor. It raises TypeError for what a sample cannot hold."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_nested or value.numel() > _MAX_ELEMENTS:
            raise TypeError("only small, dense tensors are kept")
        is_stored = not (value.is_floating_point() or value.is_complex()) and value.numel() <= _MAX_STORED_VALUES
        return TensorOutline(tuple(value.shape), value.dtype, tuple(value.flatten().tolist()) if is_stored else None)
    if isinstance(value, dict):
        return {name: outlined(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [outlined(item) for item in value]
    if value is None or isinstance(value, (int, float, str, torch.device, *_TORCH_CONSTANTS)):
        return value
    raise TypeError(f"a {type(value).__name__} is not kept")


def to_json(value: Any) -> Any:
    if isinstance(value, TensorOutline):
        return {"shape": value.shape, "dtype": dtype_name(value), "values": value.values}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"constant": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    return [to_json(item) for item in value] if isinstance(value, list) else value


def from_json(value: Any) -> Any:
    match value:
        case {"shape": shape, "dtype": dtype, "values": values}:
            return TensorOutline(tuple(shape), getattr(torch, dtype), None if values is None else tuple(values))
        case {"constant": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case list():
            return [from_json(item) for item in value]
    return value


def option_text(name: str, value: Any) -> str | None:
    """An argument that chooses between behaviours, as `ord='nuc'`. It is None for sizes, factors and tensors."""
    if value is None or isinstance(value, bool | str) or (name in _NUMERIC_OPTIONS and isinstance(value, int | float)):
        return f"{name}={value:g}" if type(value) is float else f"{name}={value!r}"
    return None


def _features(op: OpOverload, sample: Sample) -> tuple[set[str], set[str]]:
    """What may decide whether a target takes the call: its options, and then its tensors' kind and unusual numbers."""
    options, others = set(), {f"{first.dtype} {len(first.shape)}" for first in outlines_in(sample)[:1]}
    for parameter in schema(op).arguments:
        name, value = parameter.name, sample.get(parameter.name, parameter.default_value)
        options.add(option_text(name, value) or f"{name} is {'empty' if value == [] else 'given'}")
        if isinstance(value, int | float) and not isinstance(value, bool):
            others.add(f"{name} {value < 0} {value == parameter.default_value}")
        elif isinstance(value, list):
            others.add(f"{name} {all(item == 1 for item in value)}")
    return options, others


def _oddness(sample: Sample) -> int:
    """Scalars and empty tensors take shortcuts that hide an operator's parts, and few models hold complex numbers."""
    outlines = outlines_in(sample)
    sizes = [math.prod(outline.shape) for outline in outlines] or [2]
    return 4 * (min(sizes) == 0) + 2 * (max(sizes) == 1) + any(outline.dtype.is_complex for outline in outlines)


def varied(op: OpOverload, samples: Sequence[Sample]) -> list[Sample]:
    """A few of the samples, which between them have as many features as possible."""
    samples = [sample for sample in samples if all(0 not in first.shape for first in outlines_in(sample)[:1])]
    least_odd = min(map(_oddness, samples), default=0)
    usual = [sample for sample in samples if _oddness(sample) == least_odd]
    waiting = [(sample, *_features(op, sample)) for sample in usual]
    chosen: list[Sample] = []
    seen: set[str] = set()
    while waiting and len(chosen) < MAX_SAMPLES:
        gains = [(len(choices - seen), len(others - seen)) for _, choices, others in waiting]
        if chosen and max(gains) == (0, 0):
            break
        sample, choices, others = waiting.pop(gains.index(max(gains)) if chosen else 0)
        chosen.append(sample)
        seen |= choices | others
    return chosen


def sample_text(sample: Sample) -> str:
    """The call's arguments as a user would read them: `self=float32[2, 3], dim=1`."""

    def text(value: Any) -> str:
        if isinstance(value, TensorOutline):
            return f"{dtype_name(value)}{list(value.shape)}"
        return f"[{', '.join(map(text, value))}]" if isinstance(value, list) else repr(value)

    return ", ".join(f"{name}={text(value)}" for name, value in sample.items())
