"""Hands a prepared task to the compiler: its files, its C, its manifest fields and its own verification."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from opcarve.common.records.build import Cause, Verification
from opcarve.errors import VerificationError
from opcarve.native.extension import Extension
from opcarve.tasks.building import PreparedTask


def _verify(task: PreparedTask, folder: Path, verification: Verification) -> Verification:
    """Add the comparison with the task's reference to the entries' verification, or refuse the build."""
    is_quantised = verification.error_bound is not None
    compared, problem = task.verify(folder, is_quantised)
    if problem is None:
        given = verification.given_samples if task.has_users_samples else 0
        return replace(verification, task=compared, given_samples=given)
    cause: Cause = "task"
    remedy = "the model's files hold something that the task does not reproduce; build without --task"
    if compared.quality is not None and not compared.quality.ok:
        cause = "quantisation"
        remedy = (
            "use a wider --precision or a larger --max-weights, give real inputs with --samples, "
            "or accept the loss with --task-bound"
        )
    failed = replace(verification, ok=False, task=compared, problem=problem, cause=cause, remedy=remedy)
    raise VerificationError(f"the build differs from {compared.reference}: {problem}; {remedy}", failed)


def extension_for(task: PreparedTask) -> Extension:
    """Return what the task adds to a build of its entries."""
    return Extension(
        files=task.files,
        c_api=task.addition,
        manifest_fields={"task": task.name, "ignored": task.ignored},
        verify=partial(_verify, task),
        drives_entries=True,
        has_synthetic_samples=not task.has_users_samples,
    )
