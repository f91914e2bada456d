"""A build made with `--task`, loaded: text, pictures or audio in, the answer out.

Each task is a module here, named after it, whose `NETWORK` is its subclass of `TaskNetwork`. These modules need NumPy
and, where they use them, tokenizers, Jinja, Pillow and the audio reader. They never import torch or transformers.
"""

from importlib import import_module
from pathlib import Path

from opcarve.common.records.task import TASKS
from opcarve.errors import InputError
from opcarve.runtime.tasks.base import TaskNetwork


def open_task(
    task: str, folder: Path, threads: int = 0, cpu: str | None = None, *, check_weights: bool = True
) -> TaskNetwork:
    if task not in TASKS:
        raise InputError(f"the build in {folder} is for the task {task!r}, which this release lacks; upgrade opcarve")
    network: TaskNetwork = import_module(f"{__name__}.{task}").NETWORK(
        folder, threads, cpu, check_weights=check_weights
    )
    return network
