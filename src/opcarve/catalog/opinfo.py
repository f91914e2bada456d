"""Facts from PyTorch's table of tests: the dtypes of an operator on each device, and arguments that suit it."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from opcarve.cache import Cache, digest, versions
from opcarve.errors import InputError
from opcarve.worker import Worker, WorkerError

log = logging.getLogger(__name__)

_FORMAT = 1
_TIME_LIMIT = 600


@dataclass(frozen=True)
class TensorOutline:
    shape: tuple[int, ...]
    dtype: torch.dtype


@cache
def _facts() -> dict[str, Any]:
    stored, key = Cache("opinfo"), digest(_FORMAT, versions("torch"))
    facts: dict[str, Any] | None = stored.get(key)
    if facts is None:
        log.info("reading PyTorch's OpInfo, once for this version")
        try:
            with Worker() as worker:
                facts = worker.call("opcarve.torch_private.opinfo:survey", timeout=_TIME_LIMIT)
        except WorkerError as error:
            raise InputError(f"cannot read PyTorch's OpInfo: {error}; check that torch is installed whole") from error
        stored.put(key, facts)
    return facts


def lacks_dtype(op: str, device: str, dtype: str) -> bool:
    """Whether OpInfo lists the dtype for the CPU and not for the device. Of one that it never tests it says nothing."""
    name = op.partition(".")[0]
    listed = _facts()["dtypes"].get(name) or _facts()["dtypes"].get(name.removesuffix("_"))
    return bool(listed and listed[device]) and dtype in listed["cpu"] and dtype not in listed[device]


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(each) for each in value]
    if isinstance(value, dict):
        dtype = getattr(torch, value["dtype"])
        return TensorOutline(tuple(value["shape"]), dtype) if "shape" in value else dtype
    return value


def sample_arguments(op: str) -> tuple[list[Any], dict[str, Any]] | None:
    """The arguments and keywords of one call of `aten::name.overload`, if a test makes one."""
    if (found := _facts()["samples"].get(op)) is None:
        return None
    args, kwargs = found
    return _decoded(args), {key: _decoded(value) for key, value in kwargs.items()}
