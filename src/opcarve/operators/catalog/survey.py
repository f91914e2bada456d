"""Finding sample calls of as many operators as possible. It runs once for a version of torch, in its own interpreter.

OpInfo's tests call a fifth of the overloads. The others get the calls that composite operators make, or arguments
that are borrowed from a relative (`add_` and `add.out` from `add`) or made up, provided that eager accepts them.
"""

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
from opcarve.operators.catalog.samples import Sample, TensorOutline, outlines_in

Samples = dict[str, list[Sample]]

_SECONDS_FOR_ONE_OPERATOR = 60
_DECORATIONS = re.compile(r"^_*(foreach_|special_|linalg_|native_|unsafe_)?|(_copy|_functional|_ex)?_*$")
_MATRIX = TensorOutline((4, 4), torch.float32)
_MADE_UP_TENSORS = [
    _MATRIX,
    TensorOutline((4,), torch.float32),
    TensorOutline((4, 4), torch.int64, (1,) * 16),
    TensorOutline((2, 4, 4), torch.float32),
    TensorOutline((2, 2, 4, 4), torch.float32),
    TensorOutline((2, 2, 4, 4, 4), torch.float32),
    TensorOutline((4, 4), torch.complex64),
]


def _run(op: OpOverload, sample: Sample) -> Any:
    tensors = [outline.filled() for outline in outlines_in(sample)]
    with torch.inference_mode():
        return sampling.call(op, sampling.with_tensors(sample, tensors))


def _runs(op: OpOverload, sample: Sample) -> bool:
    try:
        _run(op, sample)
    except Exception:
        return False
    return True


def _note(found: Samples, op: OpOverload, args: Any, kwargs: Any) -> None:
    with suppress(TypeError):
        found[op_name(op)].append(sampling.outlined(sampling.by_name(op, args, kwargs)))


def _kept(found: Samples) -> Samples:
    kept = {}
    for name, samples in found.items():
        if op := overload_named(name):
            kept[name] = [sample for sample in sampling.varied(op, samples) if _runs(op, sample)]
    return {name: samples for name, samples in kept.items() if samples}


def _run_untested_layers() -> None:
    """Call the common layers and functions that OpInfo has no entry for, or tests only on unusual sizes."""
    steps, matrix = torch.rand(3, 2, 4), torch.eye(4)
    for layer in (nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")):
        layer(4, 5).eval()(steps)
        layer(4, 5, num_layers=2, bias=False, batch_first=True, bidirectional=True).eval()(steps)
    for cell in (nn.LSTMCell, nn.GRUCell, nn.RNNCell, partial(nn.RNNCell, nonlinearity="relu")):
        cell(4, 5)(matrix)
    for rank, name, size in product((1, 2, 3), ("AdaptiveAvgPool", "AdaptiveMaxPool"), (1, 2)):
        getattr(nn, f"{name}{rank}d")(size)(torch.rand(1, 2, *[4] * rank))
    nn.EmbeddingBag(4, 5)(torch.tensor([[0, 1], [2, 3]]))
    torch.fake_quantize_per_tensor_affine(matrix, 0.1, 0, 0, 255)
    torch.fake_quantize_per_channel_affine(matrix, torch.ones(4), torch.zeros(4, dtype=torch.int32), 0, 0, 255)
    nn.Fold((3, 3), (2, 2))(nn.Unfold((2, 2))(torch.rand(2, 2, 3, 3)))
    nn.functional.affine_grid(torch.rand(1, 2, 3), [1, 1, 4, 4], align_corners=False)
    torch.conv_tbc(steps, torch.rand(2, 4, 5), torch.rand(5))
    torch.linalg.cond(matrix, "fro")


def _layer_calls() -> Samples:
    found: Samples = defaultdict(list)

    def note(op: OpOverload, args: Any, kwargs: Any) -> Any:
        _note(found, op, args, kwargs)
        return op(*args, **kwargs)

    with torch.inference_mode(), intercepting(note):
        _run_untested_layers()
    return found


def _inner_calls(known: Samples) -> Samples:
    """The calls that composite operators make on their samples, at every depth."""
    found: Samples = defaultdict(list)

    def note(op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op_name(op) not in known:
            _note(found, op, args, kwargs)
        if not is_composite(op):
            return op(*args, **kwargs)
        with intercepting(note):
            return op.decompose(*args, **kwargs)

    for name, samples in known.items():
        if (op := overload_named(name)) and is_composite(op):
            for sample in samples:
                arguments = sampling.with_tensors(sample, [outline.filled() for outline in outlines_in(sample)])
                with suppress(Exception), torch.inference_mode(), intercepting(note):
                    sampling.call(op, arguments)
    return found


def _stem(name: str) -> str:
    """What the variants of one operator share: `add` for `aten::_foreach_add_.List` and `aten::add.out`."""
    bare = name.partition("::")[2].partition(".")[0]
    return _DECORATIONS.sub("", re.sub(r"^__i(\w+)__$", r"\1", bare))


def _made_up(parameter: Any, kind: str, first: TensorOutline) -> Any:
    """A value for a required argument. It raises KeyError for a type that has no harmless one, such as a path."""
    if kind.startswith("Optional["):
        return None
    if kind == "int":
        named = {"ScalarType": torch.float32, "Layout": torch.strided, "MemoryFormat": torch.contiguous_format}
        is_axis = re.search("dim|axis|start|index|offset", parameter.name)
        return named.get(str(parameter.real_type), int(parameter.name[-1] in "12") if is_axis else 1)
    if kind == "List[int]":
        if re.search("dim|axes", parameter.name):
            return [0]
        if parameter.name in ("size", "shape"):
            return list(first.shape)
        return [0 if "padding" in parameter.name else 1] * (parameter.N or 1)
    return {
        "Tensor": first,
        "List[Tensor]": [first, first],
        "number": 2,
        "List[number]": [2, 2],
        "float": 0.5,
        "bool": False,
        "Device": torch.device("cpu"),
    }[kind]


def _converted(value: Any, parameter: Any, kind: str, first: TensorOutline) -> Any:
    """A relative's argument as this overload takes it, such as a list of tensors for a tensor."""
    kind = kind if value is None else re.sub(r"^Optional\[(.*)\]$", r"\1", kind)
    is_tensor, is_number = isinstance(value, TensorOutline), isinstance(value, int | float)
    if kind == "Tensor" and is_number:
        return sampling.outlined(torch.tensor(value))
    if kind in ("List[Tensor]", "List[number]") and not isinstance(value, list):
        return [_converted(value, parameter, kind[5:-1], first)] * 2
    if kind == "List[int]" and is_number:
        return [value]
    if kind == "number" and is_tensor:
        return _made_up(parameter, kind, first)
    if (value is None and not kind.startswith("Optional[")) or (is_tensor and kind != "Tensor"):
        return parameter.default_value if parameter.has_default_value() else _made_up(parameter, kind, first)
    return value


def _borrowed(op: OpOverload, donor: Sample, results: list[TensorOutline]) -> Sample:
    """Arguments for the operator, from a relative's where the names agree. `results` are for its `out` arguments."""
    first = next(iter(outlines_in(donor)), _MATRIX)
    outputs, sample = iter(results), {}
    for place, parameter in enumerate(schema(op).arguments):
        kind = str(parameter.type)
        if parameter.is_out:
            sample[parameter.name] = list(outputs) if kind == "List[Tensor]" else next(outputs, first)
        elif parameter.name in donor:
            sample[parameter.name] = _converted(donor[parameter.name], parameter, kind, first)
        elif place == 0 and "Tensor" in kind and donor:
            sample[parameter.name] = _converted(next(iter(donor.values())), parameter, kind, first)
        elif not parameter.has_default_value():
            sample[parameter.name] = _made_up(parameter, kind, first)
    return sample


def _attempts(op: OpOverload, donor: OpOverload | None, samples: list[Sample]) -> Iterator[Sample]:
    has_out = any(parameter.is_out for parameter in schema(op).arguments)
    for sample in samples:
        with suppress(Exception):
            results = outlines_in(sampling.outlined(_run(donor, sample))) if donor and has_out else []
            if _runs(op, borrowed := _borrowed(op, sample, results)):
                yield borrowed


def _guess(name: str, relatives: Mapping[str, list[Sample]]) -> list[Sample]:
    op = overload_named(name)
    assert op is not None
    own = {parameter.name for parameter in schema(op).arguments if not parameter.is_out}
    types = [str(parameter.type) for parameter in schema(op).arguments if not parameter.is_out]

    def distance(donor: OpOverload) -> tuple[int, bool, int]:
        theirs = schema(donor).arguments
        differing = own ^ {parameter.name for parameter in theirs}
        return len(differing), [str(parameter.type) for parameter in theirs] != types, len(op_name(donor))

    for donor in sorted(filter(None, map(overload_named, relatives)), key=distance):
        if found := list(_attempts(op, donor, relatives[op_name(donor)])):
            return sampling.varied(op, found)
    for tensor in _MADE_UP_TENSORS:
        if found := list(_attempts(op, None, [{"self": tensor}])):
            return found
    return []


def _add_guesses(known: Samples) -> None:
    """Guessed arguments can crash a kernel, so they are tried in a copy of this process."""
    families: dict[str, Samples] = defaultdict(dict)
    for name, samples in known.items():
        families[_stem(name)][name] = samples
    names = [name for name in dispatcher.operator_names() if name.startswith(("aten::", "prims::"))]
    ops = filter(None, (overload_named(name) for name in names if name not in known and "backward" not in name))
    with ForkedWorker(lambda _: SimpleNamespace(guess=_guess)) as worker:
        # Those that write to an argument come last, so that they can borrow from a functional form that was guessed.
        for op in sorted(ops, key=lambda op: schema(op).is_mutable):
            name, family = op_name(op), families[_stem(op_name(op))]
            with suppress(WorkerError):
                if found := worker.call("guess", name, family, timeout=_SECONDS_FOR_ONE_OPERATOR):
                    known[name] = found
                    if not schema(op).is_mutable:
                        family[name] = found


def _add_other_dtypes(known: Samples) -> None:
    """An operator that was seen only on complex numbers or integers may take real ones or booleans more easily."""
    easier = {torch.complex64: torch.float32, torch.int64: torch.bool}
    for name, samples in known.items():
        seen = {outline.dtype for sample in samples for outline in outlines_in(sample)}
        if len(seen) == 1 and (dtype := easier.get(seen.pop())) and (op := overload_named(name)):
            other = pytree.tree_map_only(TensorOutline, partial(replace, dtype=dtype), samples[0])
            if _runs(op, other):
                samples.append(other)


def survey() -> dict[str, Any]:
    """As JSON, `dtypes` has each device's dtypes by `aten::name`, and `samples` the sample calls by overload."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dtypes: dict[str, dict[str, set[str]]] = defaultdict(partial(defaultdict, set))
    tested: Samples = defaultdict(list)
    for call in tested_calls():
        _note(tested, call.op, call.args, call.kwargs)
        for device, listed in (call.dtypes or {}).items():
            dtypes[schema(call.op).name][device] |= {str(dtype).removeprefix("torch.") for dtype in listed}
    known = _kept(tested)
    known |= {name: samples + known.get(name, []) for name, samples in _kept(_layer_calls()).items()}
    known |= _kept(_inner_calls(known))
    _add_guesses(known)
    _add_other_dtypes(known)
    return {
        "dtypes": {op: {device: sorted(listed[device]) for device in DEVICES} for op, listed in dtypes.items()},
        "samples": {
            op: [{name: sampling.to_json(value) for name, value in sample.items()} for sample in samples]
            for op, samples in known.items()
        },
    }
