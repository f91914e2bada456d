"""`build`: a model to a verified C library."""

import dataclasses
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.model import Captured, Model, capture
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.errors import InputError, OpcarveError, UnservedError, VerificationError, first_line
from opcarve.handlers import registry
from opcarve.native import support
from opcarve.native.compiler import Written, write_manifest, write_sources
from opcarve.native.diverge import first_divergence
from opcarve.native.install import check_destination, installing
from opcarve.native.lower import Lowered, lower
from opcarve.native.toolchain import Toolchain, find_toolchain, resolve_cpu, runnable_cpus
from opcarve.native.verify import eager_samples, verify
from opcarve.plan import make_plan
from opcarve.records.build import BuildResult, Verification
from opcarve.runtime import load

log = logging.getLogger(__name__)

_TAKEN_NAMES = {
    "c",
    "m",
    "dl",
    "rt",
    "pthread",
    "oc",
    "mq",
    "sem",
    "shm",
    "all",
    "clean",
    "install",
    "test",
    "math",
    "stdint",
    "stdbool",
}
"""The C library, CMake or the runtime already use these."""


def _check_options(name: str, rtol: float | None, atol: float | None) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(f"--name {name!r} is not a C identifier; use up to 64 letters, digits and underscores")
    if name.lower() in _TAKEN_NAMES or name.lower().startswith("oc_"):
        raise InputError(f"--name {name!r} clashes with a name that C, CMake or the runtime uses; choose another")
    for flag, value in (("--rtol", rtol), ("--atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{flag} is {value}; give a finite number that is not negative")


def _lower_whole(captured: Captured) -> Lowered:
    try:
        lowered = lower(captured)
    except OpcarveError:
        raise
    except Exception as error:
        raise InputError(
            f"the model cannot be decomposed and lowered: {first_line(error)}; -v shows torch's log"
        ) from error
    support.remember(captured.program, captured.calls, lowered)
    if gaps := make_plan(captured.calls, [registry.get("native")]).gaps():
        raise UnservedError(gaps)
    if lowered.refusals:
        raise InputError(f"the model cannot be built: {next(iter(lowered.refusals.values()))}; change it in the model")
    return lowered


def _verified(
    captured: Captured,
    lowered: Lowered,
    written: Written,
    folder: Path,
    toolchain: Toolchain,
    rtol: float | None,
    atol: float | None,
) -> Verification:
    samples = eager_samples(captured, written.signature)
    cpu = written.cpu if written.cpu in runnable_cpus() else runnable_cpus()[-1]
    with tempfile.TemporaryDirectory(dir=folder.parent) as spare:
        if cpu != written.cpu:
            log.warning("this machine cannot run %s code; verifying the same sources compiled for %s", written.cpu, cpu)
            folder = shutil.copytree(folder, Path(spare, "build"), ignore=shutil.ignore_patterns("*.weights", "*.so"))
            (folder / f"{written.name}.weights").symlink_to(Path(spare).parent / "build" / f"{written.name}.weights")
            toolchain.compile(folder, written.name, cpu, library_only=True)
        with load(folder) as network:
            verification, failed = verify(network, samples, rtol, atol)
            history = [sample.inputs for sample in samples[: samples.index(failed) + 1]] if failed else []
            divergence = first_divergence(captured, lowered, written.tables, network, history, rtol) if failed else None
    verification = dataclasses.replace(verification, cpu=cpu, divergence=divergence)
    if not verification.ok:
        remedy = "nothing was installed. If this is rounding, allow it with --rtol or --atol"
        parts = verification.problem, divergence, remedy
        message = f"the build differs from eager PyTorch: {'; '.join(str(part) for part in parts if part)}"
        raise VerificationError(message, verification)
    return verification


def build(
    model: Model | Captured,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str],
    name: str = "model",
    cpu: str = "native",
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> BuildResult:
    """Compile a model into the folder `out`, and verify it against eager PyTorch.

    Raises UnservedError if some calls have no native kernel, and VerificationError if the result differs from
    eager's. Either way `out` is left as it was.
    """
    _check_options(name, rtol, atol)
    cpu, toolchain, target = resolve_cpu(cpu), find_toolchain(), check_destination(out)
    captured = model if isinstance(model, Captured) else capture(model, args, kwargs, shapes=shapes, dynamic=dynamic)
    log.info("lowering %d calls", len(captured.calls))
    lowered = _lower_whole(captured)
    with installing(target) as folder:
        written = write_sources(captured, lowered, folder, name, cpu)
        log.info("compiling %d kernels for %s", len(written.kernels), cpu)
        toolchain.compile(folder, name, cpu)
        write_manifest(folder, written)
        log.info("verifying against eager PyTorch")
        verification = _verified(captured, lowered, written, folder, toolchain, rtol, atol)
        code_bytes = (folder / f"lib{name}.so").stat().st_size
        write_manifest(folder, written, model=captured.label, code_bytes=code_bytes, verification=asdict(verification))
    sizes = code_bytes, written.weight_bytes, written.arena_bytes
    return BuildResult(
        True, captured.label, name, os.fspath(out), cpu, written.operators, written.kernels, *sizes, verification
    )
