"""The runtime of builds that were made with `--task`: text, pictures or audio in, and the answer out.

Each task in the registry has a module or a folder of its name here, with its subclass of `TaskNetwork`. They share:

    base.py              `TaskNetwork`, which reads task.json
    text.py, batches.py  the tokenizer, and texts in padded batches
    templates.py         the sandbox of chat templates
    pair_template.py     a query and a document as one text, for a reranker that has a template
    pictures.py          reading and preprocessing pictures
    audio.py, ffmpeg.py  reading and resampling audio
    rows.py              `RowMapper`, by which a task answers the rows of a corpus
    windows.py           windows over a long signal, in bounded memory
    engine/              the binding of the generation engine, for every task that generates tokens

These modules need NumPy and, where they use them, tokenizers, Jinja, Pillow and PyAV, but never torch. A wheel copies
them unchanged, so they import opcarve's own modules by relative paths.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

from ...common.task_registry import TASKS, Task, find_task
from ...errors import InputError
from .base import TaskNetwork


def registered_task(name: str, folder: Path) -> Task:
    """Return the task that the build in `folder` names, or refuse the build if this release lacks that task."""
    task = find_task(name)
    if task is None:
        raise InputError(f"the build in {folder} is for the task {name!r}, which this release lacks; upgrade opcarve")
    return task


def network_class(task: Task) -> type[TaskNetwork]:
    """Import and return the class that runs the task's builds."""
    task_class: type[TaskNetwork] = getattr(import_module(f".{task.name}", __name__), task.class_name)
    return task_class


def open_task(name: str, folder: Path, threads: int = 0, cpu: str | None = None, **options: Any) -> TaskNetwork:
    """Load a build as the class of the task called `name`. The other arguments are those of `load`."""
    task_class = network_class(registered_task(name, folder))
    return task_class(folder, threads, cpu, **options)


def source_files(task: Task | None) -> list[Path]:
    """Return the modules of this package that a wheel needs: the shared ones, and those of its own task."""
    package = Path(__file__).parent
    other_tasks = {other.name for other in TASKS if other != task}
    modules = sorted(package.rglob("*.py"))
    return [path for path in modules if path.relative_to(package).parts[0].removesuffix(".py") not in other_tasks]
