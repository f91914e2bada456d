"""`census`: what the dispatcher holds."""

import logging
import os
from collections.abc import Iterable

from opcarve.common.records.census import Census
from opcarve.common.worker import Worker, WorkerError
from opcarve.errors import InputError
from opcarve.operators.catalog.snapshots import write_snapshot

log = logging.getLogger(__name__)

TIME_LIMIT = 600
Extensions = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def names_in(given: Extensions) -> list[str]:
    return list(dict.fromkeys(map(str, [given] if isinstance(given, str | os.PathLike) else given)))


def census(
    imports: Extensions = (),
    libraries: Extensions = (),
    *,
    key: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Census:
    """Count the schemas and kernels of a fresh process that imports torch, then `libraries` and `imports`.

    With `key`, also say how that dispatch key serves each schema. With `out`, save the snapshot there.
    """
    imports, libraries = names_in(imports), names_in(libraries)
    try:
        with Worker(verbose=log.isEnabledFor(logging.DEBUG)) as worker:
            job = "opcarve.operators.catalog.census:take_census"
            result: Census = worker.call(job, imports, libraries, key, timeout=TIME_LIMIT)
    except WorkerError as error:
        loaded = ", ".join(["torch", *libraries, *imports])
        raise InputError(f"the census of {loaded} failed: {error}; check that each loads on its own") from error
    if out is not None:
        write_snapshot(result.snapshot, out)
        log.info("saved the snapshot in %s", out)
    return result
