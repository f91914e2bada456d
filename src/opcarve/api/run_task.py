"""`run` on a build that was made with a task. Nothing here imports torch."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from opcarve.common.paths import user_path
from opcarve.common.records.run import RunResult
from opcarve.common.task_registry import Flag, find_task, task_names
from opcarve.errors import InputError
from opcarve.runtime import load
from opcarve.runtime.folder import read_manifest
from opcarve.runtime.npz import write_outputs
from opcarve.runtime.tasks import registered_task
from opcarve.runtime.tasks.base import Answerer, Listener, TaskNetwork


def nothing_given(network: TaskNetwork) -> InputError:
    """Return the error for a run without raw inputs, which names the flags that give them."""
    task = registered_task(network.task, network.folder)
    remedy = " or ".join(flag.option for flag in task.flags if flag.is_input)
    if task.converses:
        remedy += ", or run it in a terminal without --json for a conversation"
    return InputError(f"there is nothing to {network.task}, and standard input is not read; give {remedy}")


def _keywords(network: TaskNetwork, flags: Mapping[Flag, Any]) -> dict[str, Any]:
    """Return the values of the flags by their keywords, or refuse a flag of another task."""
    accepted = registered_task(network.task, network.folder).flags
    for flag in flags:
        if flag not in accepted:
            raise InputError(
                f"the build in {network.folder} can {network.task}, which takes no {flag.option}; "
                f"it takes {', '.join(flag.option for flag in accepted)}"
            )
    return {flag.keyword: value for flag, value in flags.items()}


def can_converse(folder: str | os.PathLike[str]) -> bool:
    """Return whether the task of the build in this folder holds conversations."""
    task = find_task(read_manifest(user_path(folder)).get("task") or "")
    return task is not None and task.converses


@contextmanager
def conversation(
    folder: str | os.PathLike[str], flags: Mapping[Flag, Any], *, threads: int = 0, check_weights: bool = True
) -> Iterator[Answerer]:
    """Load a build that `can_converse`, and yield the function that answers each line."""
    with load(folder, threads, check_weights=check_weights) as network:
        assert isinstance(network, TaskNetwork)
        yield network.conversation_from_flags(**_keywords(network, flags))


def run_task(
    folder: str | os.PathLike[str],
    flags: Mapping[Flag, Any],
    *,
    threads: int = 0,
    output: str | os.PathLike[str] | None = None,
    listener: Listener | None = None,
    check_weights: bool = True,
) -> RunResult:
    """Load a build, and run its task once on the values of the flags that the user gave."""
    with load(folder, threads, check_weights=check_weights) as network:
        if not isinstance(network, TaskNetwork):
            raise InputError(
                f"the build in {folder} takes arrays, not {next(iter(flags)).option}; give them with --input. "
                f"Only a build with --task ({task_names()}) takes raw inputs"
            )
        keywords = _keywords(network, flags)
        input_keywords = [flag.keyword for flag in flags if flag.is_input]
        if not input_keywords:
            raise nothing_given(network)
        if output is not None and network.output_name is None:
            raise InputError("--output saves arrays, and these answers are none; redirect the output of --json")
        start = time.perf_counter()
        answers = network.run_from_flags(listener or Listener(), **keywords)
        milliseconds = (time.perf_counter() - start) * 1e3
    arrays = {network.output_name: np.array(answers, np.float32)} if network.output_name else {}
    if output is not None:
        write_outputs(output, arrays)
    return RunResult(
        model=os.fspath(folder),
        inputs=", ".join(input_keywords),
        milliseconds=milliseconds,
        outputs=(),
        value=answers,
        arrays=arrays,
        task=network.task,
        answers=tuple(answers),
    )
