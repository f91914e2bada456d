"""This module reads what OpInfo, PyTorch's own table of tests, knows of every operator.

Importing the table changes global settings, so only a worker's interpreter may call these functions.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from opcarve.common.torch_private.graphs import OpOverload
from opcarve.common.torch_private.interception import intercepting

DEVICES = ("cpu", "cuda", "mps")
_SAMPLES_TRIED = 80
_SAMPLES_TRIED_ON_ALIASES = 12


@dataclass(frozen=True)
class TestedCall:
    """This record holds a call of an operator that one of OpInfo's samples makes."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtypes: dict[str, set[torch.dtype]] | None
    """The dtypes of its first tensor that OpInfo lists for each device, or None if the test is of another operator."""


def _entries() -> list[Any]:
    from torch.testing._internal import common_cuda

    # Some dtypes are listed only if the GPU that is present has them. These answer for any GPU since Ampere.
    for generation in (53, 60, 70, 75, 80):
        setattr(common_cuda, f"SM{generation}OrLater", True)
    from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)


def _samples(entry: Any) -> Iterator[tuple[int, Any]]:
    """Yield an entry's numbered samples in float32, or in the other kinds of dtype if it takes no floats."""
    listed = entry.supported_dtypes("cpu")
    dtypes = [torch.float32] if torch.float32 in listed else [torch.int64, torch.bool, torch.complex64]
    for dtype in dtypes:
        with suppress(Exception):  # Some need a package that is not installed.
            if dtype in listed:
                requires_grad = False
                samples = entry.sample_inputs_func(entry, "cpu", dtype, requires_grad)
                yield from enumerate(itertools.islice(samples, _SAMPLES_TRIED))


def _calls(function: Any, sample: Any) -> list[tuple[OpOverload, Any, Any]]:
    """Return the operators that a function calls on a sample. In inference mode a composite one is seen whole."""
    seen = []

    def note(op: OpOverload, args: Any, kwargs: Any) -> Any:
        seen.append((op, args, kwargs))
        return op(*args, **kwargs)

    with suppress(Exception), torch.inference_mode(), intercepting(note):
        function(sample.input, *sample.args, **sample.kwargs)
        return seen
    return []


def tested_calls() -> Iterator[TestedCall]:
    """Yield the calls that every entry and its aliases make on the entry's samples."""
    for entry in _entries():
        dtypes = {device: set(entry.supported_dtypes(device)) for device in DEVICES}
        for number, sample in _samples(entry):
            aliases = [alias.op for alias in entry.aliases] if number < _SAMPLES_TRIED_ON_ALIASES else []
            for function in (entry.op, *aliases):
                calls = _calls(function, sample)
                for op, args, kwargs in calls:
                    is_subject = len(calls) == 1 and bool(args) and args[0] is sample.input
                    yield TestedCall(op, args, kwargs, dtypes if is_subject else None)
