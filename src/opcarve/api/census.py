"""This module holds `census`, which counts the schemas and kernels in PyTorch's dispatcher."""

import logging
import os
from collections.abc import Iterable

from opcarve.common.records.census import Census
from opcarve.common.worker import Worker, WorkerError
from opcarve.errors import InputError
from opcarve.operators.catalog.snapshots import write_snapshot

log = logging.getLogger(__name__)

Extensions = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""Extensions are one or several modules, Python files or shared libraries that register operators."""

_TIMEOUT_SECONDS = 600


def extension_names(extensions: Extensions) -> list[str]:
    """Return the distinct names or paths, in the order given."""
    if isinstance(extensions, str | os.PathLike):
        return [str(extensions)]
    return list(dict.fromkeys(map(str, extensions)))


def census(
    imports: Extensions = (),
    libraries: Extensions = (),
    *,
    key: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Census:
    """Count the schemas and kernels that PyTorch's dispatcher holds.

    The count is taken in a fresh process, so nothing that the caller has imported affects it. That process imports
    torch, loads the shared `libraries`, and imports the modules or `.py` files in `imports`. If there are any of
    these, the result's `changes` says what they registered.

    With `key`, such as `CPU`, the result's `coverage` says how that dispatch key serves each schema. With `out`, the
    snapshot is saved in that file, for `diff` or for the target `snapshot:FILE`. `InputError` is raised if the key is
    unknown, or if an extension does not load.
    """
    imports, libraries = extension_names(imports), extension_names(libraries)
    try:
        with Worker(verbose=log.isEnabledFor(logging.DEBUG)) as worker:
            job = "opcarve.operators.catalog.census:take_census"
            result: Census = worker.call(job, imports, libraries, key, timeout=_TIMEOUT_SECONDS)
    except WorkerError as error:
        loaded = ", ".join(["torch", *libraries, *imports])
        raise InputError(f"the census of {loaded} failed: {error}; check that each loads on its own") from error
    if out is not None:
        write_snapshot(result.snapshot, out)
        log.info("saved the snapshot in %s", out)
    return result
