"""What OpInfo, PyTorch's own table of tests, knows of each operator. Importing it changes global settings, so only a
worker's interpreter may call this."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from opcarve.torch_private.graphs import OpOverload, pytree
from opcarve.torch_private.interception import intercepting

DEVICES = ("cpu", "cuda", "mps")
_SAMPLES_TRIED = 12


def _entries() -> list[Any]:
    from torch.testing._internal import common_cuda

    # Some dtypes are listed only if the GPU that is present has them. These answer for any GPU since Ampere.
    for generation in (53, 60, 70, 75, 80):
        setattr(common_cuda, f"SM{generation}OrLater", True)
    from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)


def _calls(entry: Any, sample: Any) -> list[tuple[OpOverload, Any, Any]]:
    """The operators that the sample calls. In inference mode a composite one is seen whole."""
    seen = []

    def note(op: OpOverload, args: Any, kwargs: Any) -> Any:
        seen.append((op, args, kwargs))
        return op(*args, **kwargs)

    with suppress(Exception), intercepting(note):
        entry.op(sample.input, *sample.args, **sample.kwargs)
        return seen
    return []


def _samples(entry: Any) -> Iterator[Any]:
    dtypes = entry.supported_dtypes("cpu")
    dtype = next((each for each in (torch.float32, torch.int64, torch.complex64, torch.bool) if each in dtypes), None)
    with suppress(Exception):  # Some need a package that is not installed.
        yield from itertools.islice(entry.sample_inputs("cpu", dtype), _SAMPLES_TRIED if dtype else 0)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _outline(value: Any) -> Any:
    """An argument as JSON, without a tensor's values."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return {"shape": list(value.shape), "dtype": _name(value.dtype)}
    if isinstance(value, torch.dtype):
        return {"dtype": _name(value)}
    if isinstance(value, list | tuple):
        return [_outline(each) for each in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(type(value))


def _oddness(args: Any) -> int:
    """Scalars and empty tensors take shortcuts through an operator, which hide its parts."""
    tensors = [each for each in pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
    return sum(2 if each.numel() == 0 else each.numel() == 1 for each in tensors)


def survey() -> dict[str, Any]:
    """`dtypes` has each device's dtypes by `aten::name`, and `samples` one call's arguments by overload."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dtypes: dict[str, dict[str, set[str]]] = {}
    samples: dict[str, tuple[int, Any]] = {}
    for entry in _entries():
        with torch.inference_mode():
            for sample in _samples(entry):
                calls = _calls(entry, sample)
                # An entry's dtypes are those of its first input, and say nothing of the helpers that it calls.
                if len(calls) == 1 and calls[0][1] and calls[0][1][0] is sample.input:
                    listed = dtypes.setdefault(calls[0][0].name().partition(".")[0], {each: set() for each in DEVICES})
                    for device in DEVICES:
                        listed[device] |= set(map(_name, entry.supported_dtypes(device)))
                for op, args, kwargs in calls:
                    with suppress(TypeError):
                        outline = _outline(args), {key: _outline(value) for key, value in kwargs.items()}
                        if op.name() not in samples or _oddness(args) < samples[op.name()][0]:
                            samples[op.name()] = _oddness(args), outline
    return {
        "dtypes": {op: {device: sorted(each) for device, each in listed.items()} for op, listed in dtypes.items()},
        "samples": {op: outline for op, (_, outline) in samples.items()},
    }
