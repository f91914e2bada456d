"""Caches facts from OpInfo, PyTorch's table of tests: each operator's dtypes on each device, and its sample calls."""

import logging
from functools import cache
from typing import Any

from opcarve.common.cache import Cache, digest, versions
from opcarve.common.worker import Worker, WorkerError
from opcarve.errors import InputError
from opcarve.operators.catalog.samples import Sample, from_json

log = logging.getLogger(__name__)

_FORMAT = 2
_TIMEOUT_SECONDS = 600


@cache
def _facts() -> dict[str, Any]:
    """Return the result of `survey.survey`, from the cache or else from a worker."""
    stored = Cache("opinfo")
    key = digest(_FORMAT, versions("torch"))
    facts: dict[str, Any] | None = stored.get(key)
    if facts is None:
        log.info("reading PyTorch's OpInfo, once for this version")
        try:
            with Worker() as worker:
                facts = worker.call("opcarve.operators.catalog.survey:survey", timeout=_TIMEOUT_SECONDS)
        except WorkerError as error:
            raise InputError(f"cannot read PyTorch's OpInfo: {error}; check that torch is installed whole") from error
        stored.put(key, facts)
    return facts


def lacks_dtype(op: str, device: str, dtype: str) -> bool:
    """Return whether OpInfo lists the dtype for the CPU and not for the device. An untested operator lacks none."""
    name = op.partition(".")[0]
    by_operator = _facts()["dtypes"]
    by_device = by_operator.get(name) or by_operator.get(name.removesuffix("_"))
    if not by_device or not by_device[device]:
        return False
    return dtype in by_device["cpu"] and dtype not in by_device[device]


def sample_calls(op: str) -> list[Sample]:
    """Return a few varied calls of `aten::name.overload` that eager accepts. What the CPU cannot run has none."""
    return [{name: from_json(value) for name, value in sample.items()} for sample in _facts()["samples"].get(op, ())]
