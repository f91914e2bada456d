"""How a task is verified.

The compiler has already compared each entry with eager PyTorch. That says nothing of the tokenizer, the preprocessing
or the decoding loop. So the finished folder is loaded as a user would load it, and the recipe's `compare` gives it raw
inputs, beside the reference: the library that people use for the task, on the model's own files.

In float32 every comparison must be equal. With quantised weights only the `exact` ones must, such as those of tokens.
The others give figures by the recipe's measure, and their mean or their worst must be within the bound.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.common.progress import tracked
from opcarve.common.records.build import Cause, Verification
from opcarve.common.records.task import TaskQuality, TaskVerification
from opcarve.errors import VerificationError
from opcarve.runtime.tasks import open_task
from opcarve.tasks.building import PreparedTask
from opcarve.tasks.recipe import Comparison

log = logging.getLogger(__name__)

_REMEDIES: dict[Cause, str] = {
    "task": "the model's files hold something that the task does not reproduce; build without --task",
    "quantisation": "use a wider --precision or a larger --max-weights, give real inputs with --samples, "
    "or accept the loss with --task-bound",
}


def _quietly(comparisons: Iterable[Comparison]) -> Iterator[Comparison]:
    """Silence the log while each comparison is made, but not between them, where their progress is logged."""
    remaining = iter(comparisons)
    while True:
        with quiet_transformers():
            comparison = next(remaining, None)
        if comparison is None:
            return
        yield comparison


def run_comparisons(task: PreparedTask, folder: Path, is_quantised: bool) -> tuple[list[Comparison], str | None]:
    """Return the comparisons of whole answers, and the first difference that refuses the build, if there is one."""
    answers = []
    with open_task(task.name, folder) as network, torch.no_grad():
        for comparison in tracked("comparing", _quietly(task.recipe.compare(network)), "answers"):
            if not comparison.exact:
                answers.append(comparison)
            if comparison.difference and (comparison.exact or not is_quantised):
                return answers, f"on {comparison.label}, {comparison.difference}"
    return answers, None


def _quality(task: PreparedTask, answers: Sequence[Comparison]) -> TaskQuality:
    figures = [answer.figure for answer in answers if answer.figure is not None]
    weights = [answer.weight for answer in answers if answer.figure is not None]
    return task.recipe.measure.evaluate(figures, weights, task.bound)


def verify_task(task: PreparedTask, folder: Path, verification: Verification) -> Verification:
    """Add the comparison with the task's reference to the entries' verification, or raise VerificationError."""
    reference = task.recipe.reference + (f" without {', '.join(task.ignored)}" if task.ignored else "")
    log.info("comparing the finished folder with %s", reference)
    is_quantised = verification.error_bound is not None
    answers, problem = run_comparisons(task, folder, is_quantised)
    quality = _quality(task, answers) if is_quantised and not problem else None
    result = TaskVerification(
        task=task.name,
        reference=reference,
        samples=len(answers),
        equal=sum(answer.difference is None for answer in answers),
        max_error=max((answer.error for answer in answers if answer.error is not None), default=None),
        notes=tuple(task.recipe.notes),
        ignored=task.ignored,
        quality=quality,
    )
    cause: Cause = "task"
    if quality and not quality.ok:
        cause = "quantisation"
        problem = f"its {quality.measure} is {quality.figure:.6g}, and the bound is {quality.bound:g}"
    if problem:
        remedy = _REMEDIES[cause]
        failed = replace(verification, ok=False, task=result, problem=problem, cause=cause, remedy=remedy)
        raise VerificationError(f"the build differs from {reference}: {problem}; {remedy}", failed)
    given_samples = verification.given_samples if task.has_user_samples else 0
    return replace(verification, task=result, given_samples=given_samples)
