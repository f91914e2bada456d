"""The builds that `serve` makes of `hf:` models, which it keeps in the cache."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from opcarve import __version__
from opcarve.common.cache import Cache, digest
from opcarve.common.paths import user_path
from opcarve.common.task_registry import AUTO
from opcarve.errors import InputError, OpcarveError

log = logging.getLogger(__name__)

SECTION = "served"
MAX_BYTES = 64 << 30

Loaded = TypeVar("Loaded")


def _identity(model: str) -> Any:
    """Return what tells a model from others. The hub is not asked, so a server starts offline, and with no surprise."""
    folder = user_path(model.removeprefix("hf:"))
    if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
        return model
    files = sorted(path for path in folder.resolve().rglob("*") if path.is_file())
    return [(os.fspath(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _build(model: str, flags: list[str], out: Path) -> None:
    """Build in a process of its own, which takes torch and all its memory along when it ends."""
    arguments = ["build", model, "--task", AUTO, *flags]
    # With -P, a file in the current folder cannot stand in for a module.
    command = [sys.executable, "-P", "-m", "opcarve", *arguments, "--out", os.fspath(out)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2) as process:
        try:
            code = process.wait()
        except BaseException:
            process.terminate()
            process.wait()
            raise
    if code:
        cause = "was killed, as when memory runs out" if code < 0 else "failed, as the lines above say"
        error_class = InputError if code == InputError.exit_code else OpcarveError
        raise error_class(
            f"the build of {model} {cause}; to give it other options, run `opcarve {' '.join(arguments)} -o DIR` "
            "with them, and serve DIR"
        )


def load_cached_build(
    model: str, precision: str | None, max_length: int | None, load: Callable[[str], Loaded]
) -> Loaded:
    """Return `load` of the build of `hf:ID`, which is made first unless the cache has one that loads."""
    flags = ["--precision", precision or "float32", *([] if max_length is None else ["--max-length", str(max_length)])]
    cache = Cache(SECTION, MAX_BYTES)
    entry = cache.folder / digest(__version__, _identity(model), flags)
    is_unusable = False
    if entry.exists():
        with suppress(OSError):
            os.utime(entry)
        try:
            return load(os.fspath(entry))
        except InputError as error:  # It is damaged, or is for the CPU of another machine that shares the cache.
            log.warning("the cached build of %s cannot be used: %s", model, error)
            is_unusable = True
    log.info("building %s into the cache, which is done only once", model)
    cache.trim()
    with cache.work_folder() as work:
        _build(model, flags, work / "build")
        with suppress(OSError):  # Another server may have stored the same build meanwhile.
            if is_unusable:
                entry.rename(work / "unusable")
            (work / "build").rename(entry)
    return load(os.fspath(entry))
