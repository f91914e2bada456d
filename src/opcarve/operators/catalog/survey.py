"""Finds sample calls of as many operators as possible. It runs once for a version of torch, in its own interpreter.

OpInfo's tests call a fifth of the overloads. The others get the calls that composite operators make, or arguments
that are borrowed from a relative (`add_` and `add.out` from `add`) or made up, provided that eager accepts them.
"""

import random
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from opcarve.capture.graph.calls import op_name
from opcarve.common.torch_private import dispatcher
from opcarve.common.torch_private.decompositions import is_composite
from opcarve.common.torch_private.graphs import OpOverload, pytree, schema
from opcarve.common.torch_private.interception import intercepting
from opcarve.common.torch_private.opinfo import DEVICES, tested_calls
from opcarve.common.worker import ForkedWorker, WorkerError
from opcarve.operators.catalog import samples as sampling
from opcarve.operators.catalog.overloads import overload_named
from opcarve.operators.catalog.samples import Sample, TensorSpec, filled_tensors, first_spec, specs_in

SamplesByOperator = dict[str, list[Sample]]

_SECONDS_FOR_ONE_OPERATOR = 60
_AFFIXES = re.compile(r"^_*(foreach_|special_|linalg_|native_|unsafe_)?|(_copy|_functional|_ex)?_*$")
_MATRIX = TensorSpec((4, 4), torch.float32)
_MADE_UP_TENSORS = [
    _MATRIX,
    TensorSpec((4,), torch.float32),
    TensorSpec((4, 4), torch.int64, (1,) * 16),
    TensorSpec((2, 4, 4), torch.float32),
    TensorSpec((2, 2, 4, 4), torch.float32),
    TensorSpec((2, 2, 4, 4, 4), torch.float32),
    TensorSpec((4, 4), torch.complex64),
]
_MADE_UP_ENUMS = {"ScalarType": torch.float32, "Layout": torch.strided, "MemoryFormat": torch.contiguous_format}
"""A schema gives these types as `int`."""


def _run(op: OpOverload, sample: Sample) -> Any:
    arguments = sampling.with_tensors(sample, filled_tensors(sample))
    with torch.inference_mode():
        return sampling.call(op, arguments)


def _eager_accepts(op: OpOverload, sample: Sample) -> bool:
    try:
        _run(op, sample)
    except Exception:
        return False
    return True


def _record(recorded: SamplesByOperator, op: OpOverload, args: Any, kwargs: Any) -> None:
    """Add a call to `recorded`, unless it has an argument that a sample cannot hold."""
    with suppress(TypeError):
        recorded[op_name(op)].append(sampling.with_specs(sampling.by_name(op, args, kwargs)))


def _pruned(recorded: SamplesByOperator) -> SamplesByOperator:
    """Keep a few varied samples of each operator, which eager accepts with synthetic data too."""
    kept = {}
    for name, samples in recorded.items():
        if op := overload_named(name):
            kept[name] = [sample for sample in sampling.most_varied(op, samples) if _eager_accepts(op, sample)]
    return {name: samples for name, samples in kept.items() if samples}


def _run_untested_layers() -> None:
    """Call the common layers and functions that OpInfo has no entry for, or tests only on unusual sizes."""
    sequence = torch.rand(3, 2, 4)
    matrix = torch.eye(4)
    for layer in (nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")):
        layer(4, 5).eval()(sequence)
        layer(4, 5, num_layers=2, bias=False, batch_first=True, bidirectional=True).eval()(sequence)
    for cell in (nn.LSTMCell, nn.GRUCell, nn.RNNCell, partial(nn.RNNCell, nonlinearity="relu")):
        cell(4, 5)(matrix)
    for rank, name, size in product((1, 2, 3), ("AdaptiveAvgPool", "AdaptiveMaxPool"), (1, 2)):
        getattr(nn, f"{name}{rank}d")(size)(torch.rand(1, 2, *[4] * rank))
    nn.EmbeddingBag(4, 5)(torch.tensor([[0, 1], [2, 3]]))
    torch.fake_quantize_per_tensor_affine(matrix, 0.1, 0, 0, 255)
    torch.fake_quantize_per_channel_affine(matrix, torch.ones(4), torch.zeros(4, dtype=torch.int32), 0, 0, 255)
    nn.Fold((3, 3), (2, 2))(nn.Unfold((2, 2))(torch.rand(2, 2, 3, 3)))
    nn.functional.affine_grid(torch.rand(1, 2, 3), [1, 1, 4, 4], align_corners=False)
    torch.conv_tbc(sequence, torch.rand(2, 4, 5), torch.rand(5))
    torch.linalg.cond(matrix, "fro")


def _layer_calls() -> SamplesByOperator:
    """Return the calls that the untested layers make."""
    recorded: SamplesByOperator = defaultdict(list)

    def record_and_run(op: OpOverload, args: Any, kwargs: Any) -> Any:
        _record(recorded, op, args, kwargs)
        return op(*args, **kwargs)

    with torch.inference_mode(), intercepting(record_and_run):
        _run_untested_layers()
    return recorded


def _inner_calls(known: SamplesByOperator) -> SamplesByOperator:
    """Return the calls of operators without samples that composite operators make on theirs, at every depth."""
    recorded: SamplesByOperator = defaultdict(list)

    def record_and_run(op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op_name(op) not in known:
            _record(recorded, op, args, kwargs)
        if not is_composite(op):
            return op(*args, **kwargs)
        with intercepting(record_and_run):
            return op.decompose(*args, **kwargs)

    for name, samples in known.items():
        op = overload_named(name)
        if op is None or not is_composite(op):
            continue
        for sample in samples:
            arguments = sampling.with_tensors(sample, filled_tensors(sample))
            with suppress(Exception), torch.inference_mode(), intercepting(record_and_run):
                sampling.call(op, arguments)
    return recorded


def _stem(name: str) -> str:
    """Return what the relatives of one operator share: `add` for `aten::_foreach_add_.List` and `aten::add.out`."""
    bare_name = name.partition("::")[2].partition(".")[0]
    return _AFFIXES.sub("", re.sub(r"^__i(\w+)__$", r"\1", bare_name))


def _made_up(parameter: Any, type_name: str, tensor: TensorSpec) -> Any:
    """Return a value for a required argument. Raise KeyError for a type that has no harmless one, such as a path."""
    if type_name.startswith("Optional["):
        return None
    if type_name == "int":
        if str(parameter.real_type) in _MADE_UP_ENUMS:
            return _MADE_UP_ENUMS[str(parameter.real_type)]
        if re.search("dim|axis|start|index|offset", parameter.name):
            return 1 if parameter.name.endswith(("1", "2")) else 0  # `dim0` and `dim1` must differ.
        return 1
    if type_name == "List[int]":
        if re.search("dim|axes", parameter.name):
            return [0]
        if parameter.name in ("size", "shape"):
            return list(tensor.shape)
        return [0 if "padding" in parameter.name else 1] * (parameter.N or 1)
    return {
        "Tensor": tensor,
        "List[Tensor]": [tensor, tensor],
        "number": 2,
        "List[number]": [2, 2],
        "float": 0.5,
        "bool": False,
        "Device": torch.device("cpu"),
    }[type_name]


def _converted(value: Any, parameter: Any, type_name: str, tensor: TensorSpec) -> Any:
    """Return a relative's argument as this overload takes it, such as a list of tensors for a tensor."""
    if value is not None:
        type_name = re.sub(r"^Optional\[(.*)\]$", r"\1", type_name)
    is_tensor = isinstance(value, TensorSpec)
    is_number = isinstance(value, int | float)
    if type_name == "Tensor" and is_number:
        return sampling.with_specs(torch.tensor(value))
    if type_name in ("List[Tensor]", "List[number]") and not isinstance(value, list):
        element_type = type_name.removeprefix("List[").removesuffix("]")
        return [_converted(value, parameter, element_type, tensor)] * 2
    if type_name == "List[int]" and is_number:
        return [value]
    if type_name == "number" and is_tensor:
        return _made_up(parameter, type_name, tensor)
    if (value is None and not type_name.startswith("Optional[")) or (is_tensor and type_name != "Tensor"):
        return parameter.default_value if parameter.has_default_value() else _made_up(parameter, type_name, tensor)
    return value


def _borrowed(op: OpOverload, donor_sample: Sample, results: list[TensorSpec]) -> Sample:
    """Return a sample with a relative's arguments where the names agree. `results` fill the `out` arguments."""
    tensor = first_spec(donor_sample) or _MATRIX
    outputs = iter(results)
    sample: Sample = {}
    for index, parameter in enumerate(schema(op).arguments):
        name = parameter.name
        type_name = str(parameter.type)
        if parameter.is_out:
            sample[name] = list(outputs) if type_name == "List[Tensor]" else next(outputs, tensor)
        elif name in donor_sample:
            sample[name] = _converted(donor_sample[name], parameter, type_name, tensor)
        elif index == 0 and "Tensor" in type_name and donor_sample:
            sample[name] = _converted(next(iter(donor_sample.values())), parameter, type_name, tensor)
        elif not parameter.has_default_value():
            sample[name] = _made_up(parameter, type_name, tensor)
    return sample


def _borrowed_samples(op: OpOverload, donor: OpOverload | None, donor_samples: list[Sample]) -> Iterator[Sample]:
    """Yield the samples that eager accepts of those that can be borrowed from a donor."""
    has_out = any(parameter.is_out for parameter in schema(op).arguments)
    for donor_sample in donor_samples:
        with suppress(Exception):
            results = specs_in(sampling.with_specs(_run(donor, donor_sample))) if donor and has_out else []
            sample = _borrowed(op, donor_sample, results)
            if _eager_accepts(op, sample):
                yield sample


def _guess(name: str, relatives: Mapping[str, list[Sample]]) -> list[Sample]:
    """Return samples from the nearest relative whose arguments work, or else one on a synthetic tensor."""
    op = overload_named(name)
    assert op is not None
    inputs = [parameter for parameter in schema(op).arguments if not parameter.is_out]
    input_names = {parameter.name for parameter in inputs}
    input_types = [str(parameter.type) for parameter in inputs]

    def distance(donor: OpOverload) -> tuple[int, bool, int]:
        parameters = schema(donor).arguments
        differing_names = input_names ^ {parameter.name for parameter in parameters}
        has_other_types = [str(parameter.type) for parameter in parameters] != input_types
        return len(differing_names), has_other_types, len(op_name(donor))

    for donor in sorted(filter(None, map(overload_named, relatives)), key=distance):
        if samples := list(_borrowed_samples(op, donor, relatives[op_name(donor)])):
            return sampling.most_varied(op, samples)
    for tensor in _MADE_UP_TENSORS:
        if samples := list(_borrowed_samples(op, None, [{"self": tensor}])):
            return samples
    return []


def _add_guesses(known: SamplesByOperator) -> None:
    """Guess samples for the operators that have none. Guesses can crash a kernel, so they are tried in a worker."""
    families: dict[str, SamplesByOperator] = defaultdict(dict)
    for name, samples in known.items():
        families[_stem(name)][name] = samples
    names = [
        name
        for name in dispatcher.operator_names()
        if name.startswith(("aten::", "prims::")) and name not in known and "backward" not in name
    ]
    # Those that write to an argument come last, so that they can borrow from a functional form that was guessed.
    ops = sorted(filter(None, map(overload_named, names)), key=lambda op: schema(op).is_mutable)
    with ForkedWorker(lambda _: SimpleNamespace(guess=_guess)) as worker:
        for op in ops:
            name = op_name(op)
            family = families[_stem(name)]
            with suppress(WorkerError):
                if samples := worker.call("guess", name, family, timeout=_SECONDS_FOR_ONE_OPERATOR):
                    known[name] = samples
                    if not schema(op).is_mutable:
                        family[name] = samples


def _add_easier_dtypes(known: SamplesByOperator) -> None:
    """Add a sample on reals or booleans, which targets take more easily, where all are on complex or int64 tensors."""
    easier_dtypes = {torch.complex64: torch.float32, torch.int64: torch.bool}
    for name, samples in known.items():
        dtypes = {spec.dtype for spec in specs_in(samples)}
        easier_dtype = easier_dtypes.get(dtypes.pop()) if len(dtypes) == 1 else None
        if easier_dtype and (op := overload_named(name)):
            sample = pytree.tree_map_only(TensorSpec, partial(replace, dtype=easier_dtype), samples[0])
            if _eager_accepts(op, sample):
                samples.append(sample)


def survey() -> dict[str, Any]:
    """Return JSON in which `dtypes` has each device's dtypes by `aten::name`, and `samples` the calls by overload."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # OpInfo draws its arguments from all three generators.
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    dtypes: dict[str, dict[str, set[str]]] = defaultdict(partial(defaultdict, set))
    tested: SamplesByOperator = defaultdict(list)
    for call in tested_calls():
        _record(tested, call.op, call.args, call.kwargs)
        for device, device_dtypes in (call.dtypes or {}).items():
            dtypes[schema(call.op).name][device] |= {str(dtype).removeprefix("torch.") for dtype in device_dtypes}
    known = _pruned(tested)
    for name, samples in _pruned(_layer_calls()).items():
        known[name] = samples + known.get(name, [])
    known |= _pruned(_inner_calls(known))
    _add_guesses(known)
    _add_easier_dtypes(known)
    return {
        "dtypes": {op: {device: sorted(by_device[device]) for device in DEVICES} for op, by_device in dtypes.items()},
        "samples": {
            op: [{name: sampling.to_json(value) for name, value in sample.items()} for sample in samples]
            for op, samples in known.items()
        },
    }
