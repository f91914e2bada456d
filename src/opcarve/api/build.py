"""`build` compiles a model to a verified C library."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from opcarve.api.build_options import BuildOptions, dynamic_texts, inherited, shape_texts
from opcarve.api.build_resources import require_resources
from opcarve.api.recordings import is_recording, record_library
from opcarve.capture.model import Captured, Entries, Model
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.capture.sources.hub import commit_of_label
from opcarve.capture.sources.model_paths import remember_model
from opcarve.common.byte_sizes import parse_size
from opcarve.common.cpython import in_one_stack_chunk, without_full_collections
from opcarve.common.records.build import BuildResult
from opcarve.common.records.redaction import model_name
from opcarve.errors import InputError, LoweringError, UnservedError
from opcarve.native.arithmetic import Arithmetic
from opcarve.native.compiler import compile_build
from opcarve.native.earlier_build import EarlierBuild, read_earlier_build
from opcarve.native.emit.names import check_build_name, check_entry_names
from opcarve.native.extension import Extension
from opcarve.native.kernels.formats import PRECISIONS
from opcarve.native.like import require_usable
from opcarve.native.settings import Settings
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import may_have_bfloat16, resolve_cpus
from opcarve.native.toolchain.install import check_destination
from opcarve.native.toolchain.targets import HOST, Target, resolve_target
from opcarve.operators.handlers.native import HANDLER as NATIVE
from opcarve.reference.samples import Sample
from opcarve.reference.tolerance import Tolerance
from opcarve.reference.user_samples import Samples, load_samples
from opcarve.runtime.folder import read_manifest
from opcarve.tasks.building import prepare_task
from opcarve.tasks.extension import extension_for

_TASK_ERROR_BOUND = 10.0
"""A task has a bound on its answers. Its tensors may be far off and change none, as when all logits shift together."""
_MAX_BOUND_RATIO = 1e9
"""The ratio of the user's error bound to the default is cut here, so that its square stays finite."""


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"unknown --precision {precision!r}; choose from {', '.join(PRECISIONS)}")


def _parse_bytes(flag: str, size: int | str | None) -> int | None:
    if size is None:
        return None
    if (count := parse_size(str(size))) is None:
        raise InputError(f"{flag} {size} is not a size; write it as 90MB, 1.5GiB or a number of bytes")
    return int(count)


def arithmetic_of(precision: str, max_weights: int | str | None, winograd: bool = True) -> Arithmetic:
    """Check the options that change how a build rounds, and return them as one record."""
    check_precision(precision)
    return Arithmetic(precision=precision, winograd=winograd, max_weights=_parse_bytes("--max-weights", max_weights))


def _tolerance(
    arithmetic: Arithmetic, rtol: float | None, atol: float | None, error_bound: float | None, is_task: bool
) -> Tolerance:
    """Check that the tolerances suit the precision, and give a quantised build its default error bound."""
    if arithmetic.is_quantised and (rtol is not None or atol is not None):
        raise InputError("--rtol and --atol go with float32; with another --precision, give --error-bound instead")
    if not arithmetic.is_quantised and error_bound is not None:
        raise InputError("--error-bound goes with a quantised --precision or --max-weights; give --rtol or --atol")
    for flag, value in (("--rtol", rtol), ("--atol", atol), ("--error-bound", error_bound)):
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{flag} is {value}; give a finite number that is not negative")
    if error_bound is None and arithmetic.is_quantised:
        error_bound = _TASK_ERROR_BOUND if is_task else arithmetic.error_bound
    return Tolerance(rtol=rtol, atol=atol, error_bound=error_bound)


def _error_allowance(arithmetic: Arithmetic, error_bound: float | None) -> float:
    """Scale calibration's allowance to the user's `--error-bound`. An estimated error is the square of an error."""
    if error_bound is None or not arithmetic.error_bound:
        return arithmetic.error_allowance
    return min(error_bound / arithmetic.error_bound, _MAX_BOUND_RATIO) ** 2


def _refuse_task_options(max_length: int | None, ignore: Sequence[str], task_bound: float | None) -> None:
    """Raise InputError for any option that means nothing without a task."""
    if max_length is not None:
        raise InputError("--max-length goes with --task; give one, or size the inputs with --shape or --dynamic")
    if ignore or task_bound is not None:
        raise InputError(f"{'--ignore' if ignore else '--task-bound'} goes with --task; give one, or leave it out")


def _target(options: BuildOptions, earlier: EarlierBuild | None) -> Target:
    """Return the target. An earlier build for its own machine is a cross build on a machine of another kind."""
    is_foreign = earlier is not None and earlier.manifest["target"] != HOST.name
    return resolve_target(
        earlier.manifest["target"] if earlier and is_foreign else options.target, bool(options.static)
    )


@in_one_stack_chunk
@without_full_collections()
def build(
    model: Model | Captured | Entries,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str],
    like: str | os.PathLike[str] | None = None,
    name: str | None = None,
    cpu: str | None = None,
    target: str | None = None,
    static: bool = False,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    rtol: float | None = None,
    atol: float | None = None,
    precision: str | None = None,
    error_bound: float | None = None,
    samples: Samples | None = None,
    winograd: bool | None = None,
    task: str | None = None,
    max_length: int | None = None,
    max_weights: int | str | None = None,
    max_memory: int | str | None = None,
    allow_holes: bool = False,
    ignore: Sequence[str] = (),
    task_bound: float | None = None,
) -> BuildResult:
    """Compile a model into the folder `out`, and verify it against eager PyTorch.

    A dict of models by name, each `(module, args)`, `(module, args, kwargs)` or an ExportedProgram, gives one library
    with an entry for each. `shapes` and `dynamic` then name an input as `ENTRY.NAME`.

    `target` names another machine. `cpu` is by default this machine's, or the target's usual one; several x86-64
    levels, with commas between them, go into one library. `samples` are real inputs to verify on as well: a path, or
    a list of argument tuples or of strings. With `winograd=False`, every convolution is computed directly.
    A range with sizes that eager takes and the build does not is refused, unless `allow_holes`.

    With a `task`, or "auto" to let its files choose one, a Hugging Face model's build takes text, pictures or
    audio, and is also verified from those to its answers. `max_length` is the most tokens that it takes.
    A setting in the model's files that would change an answer is honoured or refused; `ignore` names those to go on
    without. A quantised task is refused if its answers are worse than `task_bound`, by the task's own measure.

    `precision` names the weights' format, by default float32. `max_weights`, in bytes, chooses each weight's for the
    least error within that size. Both are calibrated on `samples`. A build whose run needs more than `max_memory`
    bytes is refused. `name` is the prefix of the files and the C symbols, by default "model".

    With `like`, an earlier build's folder, the build keeps that library, its options and its formats, and has new
    weights that are verified on it. A model that does not fit it, or an option that contradicts it, is refused.

    Raises UnservedError if some calls have no native kernel, and VerificationError if the result differs from
    eager's. Either way `out` is left as it was.
    """
    options = BuildOptions(
        name=name,
        target=target,
        static=bool(static) or None,
        cpu=cpu,
        shapes=shape_texts(shapes),
        dynamic=dynamic_texts(dynamic),
        precision=precision,
        max_weights=_parse_bytes("--max-weights", max_weights),
        winograd=None if winograd is None else bool(winograd),
        task=task,
        max_length=max_length,
        rtol=rtol,
        atol=atol,
        error_bound=error_bound,
        task_bound=task_bound,
        max_memory=_parse_bytes("--max-memory", max_memory),
        allow_holes=bool(allow_holes) or None,
    )
    earlier = None if like is None else read_earlier_build(like)
    options = inherited(options, earlier) if earlier else options.with_defaults()
    assert options.name is not None and options.precision is not None
    check_build_name(options.name)
    arithmetic = arithmetic_of(options.precision, options.max_weights, bool(options.winograd))
    tolerance = _tolerance(arithmetic, options.rtol, options.atol, options.error_bound, options.task is not None)
    machine = _target(options, earlier)
    if machine.microcontroller and options.task is not None:
        raise InputError(f"a task needs an operating system, and {machine.name} has none; build without --task")
    if earlier:
        require_usable(earlier, machine)
        cpus, choices = earlier.manifest["cpu"], earlier.choices
        arithmetic = dataclasses.replace(arithmetic, winograd=choices.winograd, has_bfloat16=choices.has_bfloat16)
    else:
        cpus = resolve_cpus(cpu, machine)
        allowance, has_bfloat16 = _error_allowance(arithmetic, error_bound), may_have_bfloat16(cpu, cpus)
        arithmetic = dataclasses.replace(arithmetic, error_allowance=allowance, has_bfloat16=has_bfloat16)
    toolchain = find_toolchain(machine)
    folder = check_destination(out)
    has_samples = samples is not None or options.task is not None
    check_size = partial(require_resources, arithmetic=arithmetic, out=folder, has_samples=has_samples)
    if options.task is None:
        _refuse_task_options(options.max_length, ignore, options.task_bound)
        request = ModelRequest(model, args, kwargs, options.shapes, options.dynamic, mapped=True, check_size=check_size)
        entries = capture_entries(request, check_names=check_entry_names, may_specialise=True)
        given: Sequence[Sample] = () if samples is None else load_samples(samples, entries.captured)
        extension, fallback = Extension(), None
    else:
        if args is not None or kwargs is not None or options.shapes or options.dynamic:
            raise InputError("a task chooses its own inputs and sizes; give --max-length, not --shape or --dynamic")
        prepared = prepare_task(
            model,
            options.task,
            samples=samples,
            max_length=options.max_length,
            arithmetic=arithmetic,
            ignore=ignore or (),
            may_ignore=earlier.manifest["ignored"] if earlier else (),
            bound=options.task_bound,
            check_size=check_size,
        )
        entries, given = prepared.entries, prepared.samples
        extension, fallback = extension_for(prepared), prepared.fallback
    settings = Settings(
        model=entries.label,
        commit=commit_of_label(entries.label),
        name=options.name,
        cpu=cpus,
        cpu_was_given=options.cpu is not None,
        toolchain=toolchain,
        arithmetic=arithmetic,
        tolerance=tolerance,
        samples=given,
        extension=extension,
        measures_costs=is_recording(),
        max_memory=options.max_memory,
        allow_holes=bool(options.allow_holes),
        like=earlier,
        options=dataclasses.asdict(dataclasses.replace(options, task=extension.manifest_fields.get("task"))),
    )
    try:
        built = compile_build(entries.captured, folder, settings, NATIVE.frontend_cache)
    except (UnservedError, LoweringError):
        if fallback is None:
            raise
        prepared = fallback()
        settings = dataclasses.replace(settings, samples=prepared.samples, extension=extension_for(prepared))
        built = compile_build(prepared.entries.captured, folder, settings, NATIVE.frontend_cache)
    # The manifest leaves out the user's folders, so the cache remembers where a task's reference model is.
    if options.task is not None and model_name(entries.label) != entries.label:
        remember_model(read_manifest(folder), entries.label)
    if built.costs:
        record_library(built.costs)
    return dataclasses.replace(built.result, folder=os.fspath(out))
