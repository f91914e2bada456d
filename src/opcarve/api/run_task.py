"""`run` on a build that was made with a task. Nothing here imports torch."""

import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from opcarve.common.records.run import RunResult
from opcarve.common.task_registry import Flag, task_names
from opcarve.errors import InputError
from opcarve.runtime import load
from opcarve.runtime.npz import write_outputs
from opcarve.runtime.tasks import registered_task
from opcarve.runtime.tasks.base import Listener, TaskNetwork


def _flags_of(network: TaskNetwork) -> tuple[Flag, ...]:
    return registered_task(network.task, network.folder).flags


def nothing_given(network: TaskNetwork) -> InputError:
    """Return the error for a run without raw inputs, which names the flags that give them."""
    options = " or ".join(flag.option for flag in _flags_of(network) if flag.is_input)
    return InputError(f"there is nothing to {network.task}, and standard input is not read; give {options}")


def _input_keywords(network: TaskNetwork, flags: Mapping[Flag, Any]) -> list[str]:
    """Return the keywords of the raw inputs among `flags`. Refuse them if there is none, or one of another task."""
    accepted = _flags_of(network)
    for flag in flags:
        if flag not in accepted:
            raise InputError(
                f"the build in {network.folder} can {network.task}, which takes no {flag.option}; "
                f"it takes {', '.join(flag.option for flag in accepted)}"
            )
    keywords = [flag.keyword for flag in accepted if flag.is_input and flag in flags]
    if not keywords:
        raise nothing_given(network)
    return keywords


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
        input_keywords = _input_keywords(network, flags)
        if output is not None and network.output_name is None:
            raise InputError("--output saves arrays, and these answers are none; redirect the output of --json")
        keywords = {flag.keyword: value for flag, value in flags.items()}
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
