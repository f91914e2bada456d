"""Facts from PyTorch's table of tests: the dtypes of an operator on each device, and arguments that suit it."""

import logging
from functools import cache
from typing import Any

from opcarve.common.cache import Cache, digest, versions
from opcarve.common.worker import Worker, WorkerError
from opcarve.errors import InputError
from opcarve.operators.catalog.samples import Sample, from_json

log = logging.getLogger(__name__)

_FORMAT = 2
_TIME_LIMIT = 600


@cache
def _facts() -> dict[str, Any]:
    stored, key = Cache("opinfo"), digest(_FORMAT, versions("torch"))
    facts: dict[str, Any] | None = stored.get(key)
    if facts is None:
        log.info("reading PyTorch's OpInfo, once for this version")
        try:
            with Worker() as worker:
                facts = worker.call("opcarve.operators.catalog.survey:survey", timeout=_TIME_LIMIT)
        except WorkerError as error:
            raise InputError(f"cannot read PyTorch's OpInfo: {error}; check that torch is installed whole") from error
        stored.put(key, facts)
    return facts


def lacks_dtype(op: str, device: str, dtype: str) -> bool:
    """Whether OpInfo lists the dtype for the CPU and not for the device. Of one that it never tests it says nothing."""
    name = op.partition(".")[0]
    listed = _facts()["dtypes"].get(name) or _facts()["dtypes"].get(name.removesuffix("_"))
    return bool(listed and listed[device]) and dtype in listed["cpu"] and dtype not in listed[device]


def sample_calls(op: str) -> list[Sample]:
    """A few varied calls of `aten::name.overload` that eager accepts. There are none of what the CPU cannot run."""
    return [{name: from_json(value) for name, value in sample.items()} for sample in _facts()["samples"].get(op, ())]
