"""Choose a task, capture its entries, and compare the finished folder with the reference."""

import json
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.model import Entries
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.common.records import task as task_file
from opcarve.common.records.task import TASKS, TaskQuality, TaskVerification
from opcarve.errors import InputError
from opcarve.native.arithmetic import Arithmetic
from opcarve.native.extension import ExtraCApi
from opcarve.reference.raw_samples import read_raw_samples
from opcarve.reference.samples import Sample
from opcarve.reference.user_samples import load_samples
from opcarve.runtime.tasks import open_task
from opcarve.tasks.recipe import Comparison, Recipe, Request, Task
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.weights import WITHOUT_TASK_HEAD

log = logging.getLogger(__name__)

AUTO = "auto"
_BY_PREFERENCE = ("transcribe", "classify", "generate", "embed")
"""Nearly any model of text can embed, so that is what it is for only if it can do nothing else, or its files say so."""


def _task(name: str) -> Task:
    module: Any = import_module(f"opcarve.tasks.{name}")
    task: Task = module
    return task


def check_task(task: str) -> None:
    if task not in (*TASKS, AUTO):
        raise InputError(f"unknown --task {task!r}; choose from {', '.join(TASKS)} or {AUTO}")


def _chosen_by_auto(able: Sequence[str], checkpoint: Checkpoint) -> str:
    if "embed" not in able or "classify" in able:
        return able[0]
    if checkpoint.has_file("modules.json"):
        return "embed"
    has_head = checkpoint.saved_class is not None and not checkpoint.was_saved_as(*WITHOUT_TASK_HEAD)
    if able[0] == "embed" and has_head:
        head = f"the head of {checkpoint.saved_class.__name__}, which no task has and embedding would drop,"
        checkpoint.audit.unhonoured("head", head)
    return able[0]


def choose_task(asked: str, checkpoint: Checkpoint) -> str:
    able = [name for name in _BY_PREFERENCE if _task(name).suits(checkpoint)]
    if asked in able:
        return asked
    if asked == AUTO and able:
        chosen = _chosen_by_auto(able, checkpoint)
        log.info("the task is %s", chosen)
        return chosen
    kind = ", ".join(checkpoint.config.architectures or [checkpoint.config.model_type])
    if not able:
        raise InputError(
            f"{checkpoint.label} ({kind}) can do none of {', '.join(TASKS)}; build it without --task, "
            "and give that build arrays that you have prepared, with --input"
        )
    raise InputError(f"{checkpoint.label} ({kind}) cannot {asked}; choose --task {' or '.join(able)}")


@dataclass(frozen=True, kw_only=True)
class PreparedTask:
    """A task that is ready to compile. It is the compiler's `TaskPart`."""

    name: str
    recipe: Recipe
    entries: Entries
    samples: Sequence[Sample]
    has_users_samples: bool
    ignored: tuple[str, ...]
    has_4_bits: bool
    bound: float | None
    """The user's own, in place of the measure's default."""

    @property
    def files(self) -> Mapping[str, bytes]:
        document = {"format": task_file.FORMAT, "kind": task_file.KIND, "task": self.name}
        text = json.dumps(document | {"settings": self.recipe.settings}, indent=1) + "\n"
        return {task_file.FILE: text.encode(), **self.recipe.files}

    @property
    def addition(self) -> ExtraCApi | None:
        return self.recipe.addition

    def verify(self, folder: Path, narrow: bool) -> tuple[TaskVerification, str | None]:
        """Compare the folder with the reference. With `narrow` weights answers may differ, within the task's bound."""
        reference = self.recipe.reference + (f" without {', '.join(self.ignored)}" if self.ignored else "")
        log.info("comparing the finished folder with %s", reference)
        answers, problem = [], None
        with open_task(self.name, folder) as network, torch.no_grad(), quiet_transformers():
            for comparison in self.recipe.compare(network):
                if not comparison.exact:
                    answers.append(comparison)
                if comparison.difference and (comparison.exact or not narrow):
                    problem = f"on {comparison.label}, {comparison.difference}"
                    break
        quality = self._quality(answers) if narrow and not problem else None
        if quality and not quality.ok:
            problem = f"its {quality.measure} is {quality.figure:.6g}, and the bound is {quality.bound:g}"
        verification = TaskVerification(
            task=self.name,
            reference=reference,
            samples=len(answers),
            equal=sum(answer.difference is None for answer in answers),
            max_error=max((answer.error for answer in answers if answer.error is not None), default=None),
            notes=tuple(self.recipe.notes),
            ignored=self.ignored,
            quality=quality,
        )
        return verification, problem

    def _quality(self, answers: Sequence[Comparison]) -> TaskQuality:
        measure = self.recipe.measure
        figures = [answer.figure for answer in answers if answer.figure is not None]
        weights = [answer.weight for answer in answers if answer.figure is not None]
        default = measure.bound_with_4_bits if self.has_4_bits else measure.bound
        return measure.judge(figures, weights, default if self.bound is None else self.bound)


def recipe_for_task(task: str, request: Request) -> tuple[str, Recipe]:
    """The chosen task's name and its recipe, or one refusal that names every cause."""
    audit = request.checkpoint.audit
    name = choose_task(task, request.checkpoint)
    with torch.no_grad(), audit.naming_all():
        recipe = _task(name).prepare(request)
    audit.close()
    return name, recipe


def _names_to_ignore(ignore: str | Iterable[str]) -> list[str]:
    names = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"ignore is {ignore!r:.60}; give the names of settings, such as ['num_beams']")
    return names


def prepare_task(
    model: object,
    task: str,
    *,
    samples: Any,
    max_length: int | None,
    arithmetic: Arithmetic,
    ignore: str | Iterable[str] = (),
    bound: float | None = None,
) -> PreparedTask:
    check_task(task)
    if max_length is not None and (not isinstance(max_length, int) or max_length < 4):
        raise InputError(f"--max-length is {max_length!r}; give a number of tokens that is 4 or more")
    if bound is not None and not arithmetic.is_quantised:
        raise InputError("--task-bound goes with a narrow --precision or --max-weights; give one, or drop it")
    if bound is not None and not math.isfinite(bound):
        raise InputError(f"--task-bound is {bound}; give a finite number")
    raw_samples = read_raw_samples(samples)
    checkpoint = Checkpoint(model, _names_to_ignore(ignore))
    request = Request(
        checkpoint=checkpoint,
        samples=raw_samples,
        max_length=max_length,
        precision=arithmetic.precision,
        is_quantised=arithmetic.is_quantised,
    )
    name, recipe = recipe_for_task(task, request)
    entries = replace(capture_entries(ModelRequest(recipe.entries, dynamic=recipe.dynamic)), label=checkpoint.label)
    given = {entry: inputs for entry, inputs in recipe.entry_samples.items() if inputs}
    return PreparedTask(
        name=name,
        recipe=recipe,
        has_users_samples=bool(raw_samples),
        ignored=checkpoint.audit.ignored,
        has_4_bits=arithmetic.precision == "int4" or arithmetic.max_weights is not None,
        bound=bound,
        entries=entries,
        samples=load_samples(given, entries.captured) if given else (),
    )
