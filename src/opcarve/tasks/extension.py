"""Handing a prepared task to the compiler: its files, its C, its manifest fields and its own verification."""

import json
from functools import partial

from opcarve.common.records import task as task_file
from opcarve.native.extension import Extension
from opcarve.tasks.building import PreparedTask
from opcarve.tasks.verification import verify_task


def _task_json(task: PreparedTask) -> bytes:
    document = {"format": task_file.FORMAT, "kind": task_file.KIND, "task": task.name, "settings": task.recipe.settings}
    return (json.dumps(document, indent=1) + "\n").encode()


def extension_for(task: PreparedTask) -> Extension:
    """Return what the task adds to a build of its entries."""
    return Extension(
        files={task_file.FILE: _task_json(task), **task.recipe.files},
        c_api=task.recipe.c_api,
        manifest_fields={"task": task.name, "ignored": task.ignored},
        verify=partial(verify_task, task),
        drives_entries=True,
        has_synthetic_samples=not task.has_user_samples,
        calibration_samples=task.calibration_samples,
    )
