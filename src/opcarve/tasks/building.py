"""Choose a task, capture its entries, and compare the finished folder with the reference."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.entries import Entries, capture_entries
from opcarve.capture.huggingface import quiet_transformers
from opcarve.errors import InputError
from opcarve.native.emit.sources import Addition
from opcarve.records import task as task_file
from opcarve.records.task import TASKS, TaskVerification
from opcarve.reference.given import load_samples
from opcarve.reference.samples import Sample
from opcarve.runtime.tasks import open_task
from opcarve.tasks.checkpoint import Checkpoint
from opcarve.tasks.recipe import Recipe, Request, Task
from opcarve.tasks.samples import read_samples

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


def choose_task(asked: str, checkpoint: Checkpoint) -> str:
    present = [name for name in _BY_PREFERENCE if find_spec(f"opcarve.tasks.{name}")]
    able = [name for name in present if _task(name).suits(checkpoint)]
    if asked in able:
        return asked
    if asked == AUTO and able:
        is_for_embedding = "embed" in able and "classify" not in able and checkpoint.read_json("modules.json")
        chosen = "embed" if is_for_embedding else able[0]
        log.info("the task is %s", chosen)
        return chosen
    kind = ", ".join(checkpoint.config.architectures or [checkpoint.config.model_type])
    if not able:
        raise InputError(f"{checkpoint.label} ({kind}) can do none of {', '.join(TASKS)}; build it without --task")
    raise InputError(f"{checkpoint.label} ({kind}) cannot {asked}; choose --task {' or '.join(able)}")


@dataclass(frozen=True, kw_only=True)
class PreparedTask:
    """A task that is ready to compile. It is the compiler's `TaskPart`."""

    name: str
    recipe: Recipe
    entries: Entries
    samples: Sequence[Sample]
    has_users_samples: bool

    @property
    def files(self) -> Mapping[str, bytes]:
        document = {"format": task_file.FORMAT, "kind": task_file.KIND, "task": self.name}
        text = json.dumps(document | {"settings": self.recipe.settings}, indent=1) + "\n"
        return {task_file.FILE: text.encode(), **self.recipe.files}

    @property
    def addition(self) -> Addition | None:
        return self.recipe.addition

    def verify(self, folder: Path, narrow: bool) -> tuple[TaskVerification, str | None]:
        """`narrow` weights may change an answer. That is counted here, and bounded where entries are verified."""
        log.info("comparing the finished folder with %s", self.recipe.reference)
        answers, problem = [], None
        with open_task(self.name, folder) as network, torch.no_grad(), quiet_transformers():
            for comparison in self.recipe.compare(network):
                if not comparison.exact:
                    answers.append(comparison)
                if comparison.difference and (comparison.exact or not narrow):
                    problem = f"on {comparison.label}, {comparison.difference}"
                    break
        verification = TaskVerification(
            task=self.name,
            reference=self.recipe.reference,
            samples=len(answers),
            equal=sum(each.difference is None for each in answers),
            max_error=max((each.error for each in answers if each.error is not None), default=None),
            notes=tuple(self.recipe.notes),
        )
        return verification, problem


def prepare_task(model: object, task: str, *, samples: Any, max_length: int | None, precision: str) -> PreparedTask:
    check_task(task)
    if max_length is not None and (not isinstance(max_length, int) or max_length < 4):
        raise InputError(f"--max-length is {max_length!r}; give a number of tokens that is 4 or more")
    raw_samples = read_samples(samples)
    checkpoint = Checkpoint(model)
    name = choose_task(task, checkpoint)
    request = Request(checkpoint=checkpoint, samples=raw_samples, max_length=max_length, precision=precision)
    with torch.no_grad():
        recipe = _task(name).prepare(request)
    sources = {entry: replace(source, untrained=checkpoint.untrained) for entry, source in recipe.entries.items()}
    entries = replace(capture_entries(sources, dynamic=recipe.dynamic), label=checkpoint.label)
    given = {entry: inputs for entry, inputs in recipe.entry_samples.items() if inputs}
    return PreparedTask(
        name=name,
        recipe=recipe,
        has_users_samples=bool(raw_samples),
        entries=entries,
        samples=load_samples(given, entries.captured) if given else (),
    )
