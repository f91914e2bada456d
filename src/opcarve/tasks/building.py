"""The steps of `build --task` before the compiler: choose the task, get its recipe, and capture its entries."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from opcarve.capture.model import Entries
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.capture.sources.model_size import SizeCheck
from opcarve.common.task_registry import AUTO, TASKS, Task, find_task, task_names
from opcarve.errors import InputError
from opcarve.native.arithmetic import Arithmetic
from opcarve.reference.raw_samples import read_raw_samples
from opcarve.reference.samples import Sample, round_robin
from opcarve.reference.user_samples import load_samples
from opcarve.tasks.parts import recipe_module
from opcarve.tasks.recipe import Fit, Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_MIN_MAX_LENGTH = 4


@dataclass(frozen=True, kw_only=True)
class PreparedTask:
    """A task whose entries have been captured, so that it is ready to compile."""

    name: str
    recipe: Recipe
    entries: Entries
    samples: Sequence[Sample]
    """The recipe's `entry_samples`, fitted to the captured entries."""
    calibration_samples: Sequence[Sample]
    has_user_samples: bool
    ignored: tuple[str, ...]
    """The settings that `--ignore` took out of both the build and the reference."""
    bound: float
    """The worst figure, by the recipe's measure, with which a quantised build passes."""
    fallback: "Callable[[], PreparedTask] | None"
    """If the recipe has a fallback, this prepares the task with it."""


def check_task_name(name: str) -> None:
    """Refuse a value of `--task` that is neither a registered task nor `auto`."""
    if name != AUTO and find_task(name) is None:
        raise InputError(f"unknown --task {name!r}; choose from {task_names()} or {AUTO}")


def _fit(task: Task, checkpoint: Checkpoint) -> Fit:
    with quiet_transformers():  # A recipe imports parts of transformers, which import noisy packages.
        recipes = recipe_module(task)
    fit: Fit = recipes.fit(checkpoint)
    return fit


def choose_task(name: str, checkpoint: Checkpoint) -> Task:
    """Return the named task if the model can do it, or for `auto` the task that fits the model best."""
    named = find_task(name)
    if named and _fit(named, checkpoint) > Fit.NONE:
        return named
    fits = {task: _fit(task, checkpoint) for task in TASKS}
    best_first = sorted((task for task in TASKS if fits[task] > Fit.NONE), key=lambda task: -fits[task])
    if name == AUTO and best_first:
        log.info("the task is %s", best_first[0].name)
        return best_first[0]
    architectures = ", ".join(checkpoint.config.architectures or [checkpoint.config.model_type])
    if not best_first:
        raise InputError(
            f"{checkpoint.label} ({architectures}) can do none of {task_names()}; build it without --task, "
            "and give that build arrays that you have prepared, with --input"
        )
    choices = " or ".join(task.name for task in best_first)
    raise InputError(f"{checkpoint.label} ({architectures}) cannot {name}; choose --task {choices}")


def recipe_for_task(name: str, request: Request) -> tuple[Task, Recipe]:
    """Return the chosen task and its recipe, or raise one refusal that names every cause."""
    audit = request.checkpoint.audit
    task = choose_task(name, request.checkpoint)
    with torch.no_grad(), audit.reporting_all_causes():
        recipe = recipe_module(task).prepare(replace(request, is_auto=name == AUTO))
    audit.finish()
    return task, recipe


def _names_to_ignore(ignore: str | Iterable[str]) -> list[str]:
    names = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"ignore is {ignore!r:.60}; give the names of settings, such as ['num_beams']")
    return names


def _check_options(max_length: int | None, arithmetic: Arithmetic, bound: float | None) -> None:
    if max_length is not None and (not isinstance(max_length, int) or max_length < _MIN_MAX_LENGTH):
        raise InputError(f"--max-length is {max_length!r}; give a number of tokens that is {_MIN_MAX_LENGTH} or more")
    if bound is not None and not arithmetic.is_quantised:
        raise InputError("--task-bound goes with a quantised --precision or --max-weights; give one, or drop it")
    if bound is not None and not math.isfinite(bound):
        raise InputError(f"--task-bound is {bound}; give a finite number")


def prepare_task(
    model: object,
    task: str,
    *,
    samples: Any,
    max_length: int | None,
    arithmetic: Arithmetic,
    ignore: str | Iterable[str] = (),
    may_ignore: Iterable[str] = (),
    bound: float | None = None,
    check_size: SizeCheck | None = None,
) -> PreparedTask:
    """Read a Hugging Face model for a task, and capture its entries. The options are those of `build`."""
    check_task_name(task)
    _check_options(max_length, arithmetic, bound)
    raw_samples = read_raw_samples(samples)
    names_to_ignore, ignorable = _names_to_ignore(ignore), list(may_ignore)

    def new_request() -> Request:
        checkpoint = Checkpoint(model, names_to_ignore, check_size)
        checkpoint.audit.may_ignore(ignorable)
        return Request(
            checkpoint=checkpoint,
            samples=raw_samples,
            max_length=max_length,
            precision=arithmetic.precision,
            is_quantised=arithmetic.is_quantised,
            may_have_4_bits=arithmetic.precision == "int4" or arithmetic.max_weights is not None,
        )

    return _prepared(task, new_request, bound, is_fallback=False)


def _calibration_samples(recipe: Recipe, entries: Entries) -> list[Sample]:
    """Return the recipe's, with the entries in turn. Nothing is copied, so calls may share an empty KV cache."""

    def sample(entry: str, inputs: Mapping[str, Any]) -> Sample:
        in_order = {name: inputs[name] for name in entries.captured[entry].inputs}
        return Sample(entry=entry, inputs=in_order, origin="user", label="a calibration text")

    return round_robin([sample(entry, call) for call in calls] for entry, calls in recipe.calibration_samples.items())


def _prepared(task: str, new_request: Callable[[], Request], bound: float | None, *, is_fallback: bool) -> PreparedTask:
    """Prepare a task from a request of its own, since a checkpoint is audited only once."""
    request = replace(new_request(), is_fallback=is_fallback)
    checkpoint = request.checkpoint
    chosen, recipe = recipe_for_task(task, request)
    fallback = partial(_prepared, task, new_request, bound, is_fallback=True)
    try:
        entries = replace(capture_entries(ModelRequest(recipe.entries, dynamic=recipe.dynamic)), label=checkpoint.label)
    except InputError as error:
        if not recipe.has_fallback:
            raise
        log.info("trying plainer entries, since %s", error)
        return fallback()
    entry_samples = {entry: inputs for entry, inputs in recipe.entry_samples.items() if inputs}
    if bound is None:
        bound = recipe.measure.bound_with_4_bits if request.may_have_4_bits else recipe.measure.bound
    return PreparedTask(
        name=chosen.name,
        recipe=recipe,
        entries=entries,
        samples=load_samples(entry_samples, entries.captured) if entry_samples else (),
        calibration_samples=_calibration_samples(recipe, entries),
        has_user_samples=bool(request.samples),
        ignored=checkpoint.audit.ignored,
        bound=bound,
        fallback=fallback if recipe.has_fallback else None,
    )
