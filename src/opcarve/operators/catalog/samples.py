"""Defines a sample call of an operator: its arguments by name, with a shape and a dtype in the place of each tensor."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from opcarve.capture.graph.calls import Call, op_name
from opcarve.common.compare import dtype_name
from opcarve.common.records.verdicts import Site
from opcarve.common.torch_private.decompositions import fake_mode, is_dispatched
from opcarve.common.torch_private.graphs import OpOverload, pytree, schema
from opcarve.operators.catalog.overloads import written_arguments

_MAX_SAMPLES_PER_OPERATOR = 8
_MAX_ELEMENTS = 20_000
_MAX_STORED_VALUES = 256
_DATA_DEPENDENT_SIZE = 2
"""This stands for a size that depends on data, and so has no example."""
_NUMERIC_OPTIONS = ("ord", "p", "reduction", "mode", "interpolation_mode", "padding_mode", "pad_mode")
"""These arguments are numbers, and yet choose between algorithms."""
_TORCH_CONSTANTS = torch.dtype, torch.layout, torch.memory_format

Sample = dict[str, Any]
"""A sample holds one call's arguments by their names in the schema. Those that keep their default may be absent."""


@dataclass(frozen=True)
class TensorSpec:
    """A `TensorSpec` describes a tensor without its data."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: tuple[int, ...] | None = field(default=None, repr=False, compare=False)
    """A small tensor of indices or booleans keeps its elements, since synthetic ones would not suit the call."""

    def empty(self, device: str = "cpu") -> torch.Tensor:
        """Return an uninitialised tensor, which is a fake one under a fake mode."""
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def filled(self) -> torch.Tensor:
        """Return a real tensor. Floats lie between 0 and 1, and square matrices are positive definite."""
        if self.values is not None:
            return torch.tensor(self.values, dtype=self.dtype).reshape(self.shape)
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return torch.zeros(self.shape, dtype=self.dtype)
        noise = 0.1 + 0.8 * torch.rand(self.shape, generator=torch.Generator().manual_seed(0))
        if len(self.shape) >= 2 and self.shape[-1] == self.shape[-2]:
            # A symmetric matrix whose diagonal dominates is positive definite.
            rows = self.shape[-1]
            noise = (noise + noise.mT) / (4 * max(rows, 1)) + torch.eye(rows) / 2
        return noise.to(self.dtype)


def specs_in(arguments: Any) -> list[TensorSpec]:
    """Return the tensor specs in a sample or in one of its arguments, in order."""
    return [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, TensorSpec)]


def first_spec(sample: Sample) -> TensorSpec | None:
    """Return the spec of the sample's first tensor, if it has any."""
    return next(iter(specs_in(sample)), None)


def filled_tensors(sample: Sample) -> list[torch.Tensor]:
    """Return a real tensor for each of the sample's specs."""
    return [spec.filled() for spec in specs_in(sample)]


def with_tensors(sample: Sample, tensors: Iterable[Any]) -> dict[str, Any]:
    """Return the sample's arguments, with one of the tensors in the place of each spec."""
    remaining = iter(tensors)
    arguments: dict[str, Any] = pytree.tree_map_only(TensorSpec, lambda _: next(remaining), sample)
    return arguments


def with_specs(value: Any) -> Any:
    """Return the value with a spec in the place of each tensor. Raise TypeError for what a sample cannot hold."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_nested or value.numel() > _MAX_ELEMENTS:
            raise TypeError("only small, dense tensors are kept")
        keeps_values = not (value.is_floating_point() or value.is_complex()) and value.numel() <= _MAX_STORED_VALUES
        return TensorSpec(tuple(value.shape), value.dtype, tuple(value.flatten().tolist()) if keeps_values else None)
    if isinstance(value, dict):
        return {name: with_specs(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_specs(item) for item in value]
    if value is None or isinstance(value, (int, float, str, torch.device, *_TORCH_CONSTANTS)):
        return value
    raise TypeError(f"a {type(value).__name__} is not kept")


def call(op: OpOverload, arguments: Mapping[str, Any]) -> Any:
    """Call the operator on arguments by name. Leading ones go by position, as its Python kernels expect."""
    keywords = dict(arguments)
    positional = []
    for parameter in schema(op).arguments:
        if parameter.kwarg_only or parameter.name not in keywords:
            break
        positional.append(keywords.pop(parameter.name))
    return op(*positional, **keywords)


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that a call gives, by their names in the schema. Defaults are not filled in."""
    return {parameter.name: value for parameter, value in zip(schema(op).arguments, args, strict=False)} | dict(kwargs)


def _concrete(value: Any) -> Any:
    """Return the example of a symbolic number, and any other value as it is."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    return _DATA_DEPENDENT_SIZE if value.node.hint is None else value.node.hint


def _sample_value(node: Node) -> Any:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return TensorSpec(tuple(map(_concrete, value.shape)), value.dtype)
    return _concrete(value)


def sample_of(model_call: Call) -> Sample:
    """Return a model's call as a sample, at the examples' sizes."""
    node = model_call.node
    assert isinstance(node.target, OpOverload)
    args, kwargs = map_arg((node.args, node.kwargs), _sample_value)
    return by_name(node.target, args, kwargs)


def default_sample(op: OpOverload) -> Sample | None:
    """Return arguments that suit most operators on matrices and numbers, or None if this one needs anything else."""
    # TorchScript's own operators and some in-place ones crash on fake tensors of the wrong kind.
    if not is_dispatched(op) or written_arguments(op):
        return None
    by_type = {"Tensor": TensorSpec((2, 2), torch.float32), "number": 1, "float": 1.0, "bool": False}
    sample: Sample = {}
    for argument in schema(op).arguments:
        if argument.has_default_value():
            continue
        type_name = str(argument.type)
        if type_name in by_type:
            sample[argument.name] = by_type[type_name]
        elif argument.name == "dim" and type_name == "int":
            sample[argument.name] = 0
        else:
            return None
    return sample if specs_in(sample) else None


def default_call(op: OpOverload) -> Call | None:
    """Return the operator's default sample as the only call of a graph, or None if the operator refuses it."""
    sample = default_sample(op)
    if sample is None:
        return None
    try:
        with fake_mode():
            fakes = with_tensors(sample, [spec.empty() for spec in specs_in(sample)])
            result = op(**fakes)
    except Exception:
        return None
    graph = Graph()
    arguments = dict(sample)
    for name, value in sample.items():
        if isinstance(value, TensorSpec):
            arguments[name] = graph.placeholder(f"given_{name}")
            arguments[name].meta["val"] = fakes[name]
    keyword_only = {argument.name for argument in schema(op).arguments if argument.kwarg_only}
    args = tuple(value for name, value in arguments.items() if name not in keyword_only)
    kwargs = {name: value for name, value in arguments.items() if name in keyword_only}
    node = graph.call_function(op, args, kwargs)
    node.meta["val"] = result
    graph.output(node)
    GraphModule(torch.nn.Module(), graph)  # It makes itself the graph's owner.
    return Call(node, op_name(op), Site(None, None, ""), None, constant=False)


def to_json(value: Any) -> Any:
    """Return one argument of a sample as a JSON value."""
    if isinstance(value, TensorSpec):
        return {"shape": value.shape, "dtype": dtype_name(value), "values": value.values}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"constant": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    return [to_json(item) for item in value] if isinstance(value, list) else value


def from_json(value: Any) -> Any:
    """Return the argument that `to_json` wrote."""
    match value:
        case {"shape": shape, "dtype": dtype, "values": values}:
            return TensorSpec(tuple(shape), getattr(torch, dtype), None if values is None else tuple(values))
        case {"constant": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case list():
            return [from_json(item) for item in value]
    return value


def option_text(name: str, value: Any) -> str | None:
    """Return an argument that chooses between behaviours as `ord='nuc'`, and None for sizes, factors and tensors."""
    if value is None or isinstance(value, bool | str) or (name in _NUMERIC_OPTIONS and isinstance(value, int | float)):
        return f"{name}={value:g}" if type(value) is float else f"{name}={value!r}"
    return None


def sample_text(sample: Sample) -> str:
    """Return the call's arguments as a user would read them: `self=float32[2, 3], dim=1`."""

    def text(value: Any) -> str:
        if isinstance(value, TensorSpec):
            return f"{dtype_name(value)}{list(value.shape)}"
        return f"[{', '.join(map(text, value))}]" if isinstance(value, list) else repr(value)

    return ", ".join(f"{name}={text(value)}" for name, value in sample.items())


def _features(op: OpOverload, sample: Sample) -> tuple[set[str], set[str]]:
    """Return what may decide whether a target takes the call: its options, and its lesser traits.

    The traits are the first tensor's dtype and rank, and which numbers are unusual.
    """
    options, traits = set(), set()
    if spec := first_spec(sample):
        traits.add(f"{spec.dtype} {len(spec.shape)}")
    for parameter in schema(op).arguments:
        name = parameter.name
        value = sample.get(name, parameter.default_value)
        options.add(option_text(name, value) or f"{name} is {'empty' if value == [] else 'given'}")
        if isinstance(value, int | float) and not isinstance(value, bool):
            traits.add(f"{name} negative={value < 0} default={value == parameter.default_value}")
        elif isinstance(value, list):
            traits.add(f"{name} ones={all(item == 1 for item in value)}")
    return options, traits


def _oddness(sample: Sample) -> tuple[bool, bool, bool]:
    """Rank a sample by whether it has an empty tensor, only scalars, and complex numbers.

    The first two take shortcuts that hide an operator's parts, and few models hold the third.
    """
    specs = specs_in(sample)
    sizes = {math.prod(spec.shape) for spec in specs}
    return 0 in sizes, max(sizes, default=0) == 1, any(spec.dtype.is_complex for spec in specs)


def _starts_empty(sample: Sample) -> bool:
    spec = first_spec(sample)
    return spec is not None and 0 in spec.shape


def most_varied(op: OpOverload, samples: Sequence[Sample]) -> list[Sample]:
    """Choose a few of the least odd samples, greedily, so that between them they have as many features as possible."""
    samples = [sample for sample in samples if not _starts_empty(sample)]
    least_oddness = min(map(_oddness, samples), default=None)
    candidates = [(sample, *_features(op, sample)) for sample in samples if _oddness(sample) == least_oddness]
    chosen: list[Sample] = []
    seen: set[str] = set()
    while candidates and len(chosen) < _MAX_SAMPLES_PER_OPERATOR:
        gains = [(len(options - seen), len(traits - seen)) for _, options, traits in candidates]
        if chosen and max(gains) == (0, 0):
            break
        sample, options, traits = candidates.pop(gains.index(max(gains)) if chosen else 0)
        chosen.append(sample)
        seen |= options | traits
    return chosen
