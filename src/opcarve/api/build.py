"""`build`: a model to a verified C library."""

import dataclasses
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.model import Captured, Model, capture
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.errors import InputError, OpcarveError, UnservedError, VerificationError, first_line
from opcarve.handlers import registry
from opcarve.native import costs, support
from opcarve.native.emit.folder import write_manifest, write_sources
from opcarve.native.frontend.lower import Lowered, lower
from opcarve.native.ir.program import Arithmetic, Template
from opcarve.native.toolchain.compilers import Toolchain, find_toolchain, resolve_cpus
from opcarve.native.toolchain.install import check_destination, installing
from opcarve.native.toolchain.targets import HOST, resolve_target
from opcarve.native.verify.judge import INT8_ERROR_BOUND, Tolerance
from opcarve.native.verify.trial import Trial
from opcarve.plan import make_plan
from opcarve.records.build import BuildResult, Verification

log = logging.getLogger(__name__)

_TAKEN_NAMES = re.compile(r"c|m|dl|rt|pthread|mq|sem|shm|math|std(int|bool|io|lib)|all|clean|install|test|oc(_.*)?")
"""The C library, CMake or the runtime already use these."""


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(f"--name {name!r} is not a C identifier; use up to 64 letters, digits and underscores")
    if _TAKEN_NAMES.fullmatch(name.lower()):
        raise InputError(f"--name {name!r} clashes with a name that C, CMake or the runtime uses; choose another")


def check_precision(precision: str) -> None:
    if precision not in ("float32", "int8"):
        raise InputError(f"unknown --precision {precision!r}; choose from float32, int8")


def _tolerance(precision: str, rtol: float | None, atol: float | None, error_bound: float | None) -> Tolerance:
    check_precision(precision)
    if (rtol, atol) != (None, None) if precision == "int8" else error_bound is not None:
        raise InputError("--error-bound goes with --precision int8, and --rtol and --atol with float32; drop the other")
    for flag, value in (("--rtol", rtol), ("--atol", atol), ("--error-bound", error_bound)):
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{flag} is {value}; give a finite number that is not negative")
    return Tolerance(rtol, atol, INT8_ERROR_BOUND if precision == "int8" and error_bound is None else error_bound)


def lower_whole(captured: Captured, arithmetic: Arithmetic) -> Lowered:
    try:
        lowered = lower(captured, arithmetic)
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


def _verified(trial: Trial) -> Verification:
    verification = trial.run()
    if verification.ok is False:
        allow = "allow it with --rtol or --atol" if trial.tolerance.error_bound is None else "raise --error-bound"
        parts = verification.problem, verification.divergence, f"nothing was installed. If this is rounding, {allow}"
        message = f"the build differs from eager PyTorch: {'; '.join(str(part) for part in parts if part)}"
        raise VerificationError(message, verification)
    return verification


def _install(
    captured: Captured, lowered: Lowered, out: Path, name: str, cpu: str, toolchain: Toolchain, tolerance: Tolerance
) -> BuildResult:
    precision, target = "int8" if lowered.program.arithmetic.int8 else "float32", toolchain.target
    # Costs are read from one CPU's machine code, as this machine's compiler leaves it.
    measured = costs.listeners and target is HOST and "," not in cpu
    with installing(out) as folder:
        written = write_sources(captured, lowered, folder, name, cpu, target)
        log.info("compiling %d kernels for %s", len(written.kernels), cpu)
        if target.triple:
            log.info("the first time, zig also compiles the C library of %s, which can take minutes", target.name)
        toolchain.compile(folder, name, cpu, symbols=costs.SYMBOLS if measured else "")
        costs.announce_build(folder, written)
        write_manifest(folder, written)
        log.info("verifying against eager PyTorch")
        verification = _verified(Trial(captured, lowered, written, folder, toolchain, tolerance))
        code_bytes = (folder / target.library(name)).stat().st_size
        facts = {"model": captured.label, "precision": precision, "code_bytes": code_bytes}
        write_manifest(folder, written, **facts, verification=asdict(verification))
    contents = written.operators, written.kernels, code_bytes, written.weight_bytes, written.arena_bytes
    where = target.name, target.library(name)
    return BuildResult(True, captured.label, name, str(out), cpu, precision, *contents, verification, *where)


def build(
    model: Model | Captured,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str],
    name: str = "model",
    cpu: str | None = None,
    target: str | None = None,
    static: bool = False,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    rtol: float | None = None,
    atol: float | None = None,
    precision: str = "float32",
    error_bound: float | None = None,
) -> BuildResult:
    """Compile a model into the folder `out`, and verify it against eager PyTorch.

    `target` names another machine. `cpu` is by default this machine's, or the target's usual one; several x86-64
    levels, with commas between them, go into one library.

    Raises UnservedError if some calls have no native kernel, and VerificationError if the result differs from
    eager's. Either way `out` is left as it was.
    """
    _check_name(name)
    tolerance = _tolerance(precision, rtol, atol, error_bound)
    machine = resolve_target(target, static)
    cpu, toolchain, folder = resolve_cpus(cpu, machine), find_toolchain(machine), check_destination(out)
    captured = capture(model, args, kwargs, shapes=shapes, dynamic=dynamic)
    log.info("lowering %d calls", len(captured.calls))
    lowered = lower_whole(captured, Arithmetic(int8=precision == "int8"))
    try:
        result = _install(captured, lowered, folder, name, cpu, toolchain, tolerance)
    except VerificationError:
        if not any(isinstance(each, Template) and each.driver == "winograd" for each in lowered.program.kernels):
            raise
        log.info("outside the tolerance with Winograd's convolution, which rounds more; trying without it")
        lowered = lower_whole(captured, Arithmetic(int8=precision == "int8", winograd=False))
        result = _install(captured, lowered, folder, name, cpu, toolchain, tolerance)
    return dataclasses.replace(result, folder=os.fspath(out))
