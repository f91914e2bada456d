"""`run` on a build that was made with a task. Nothing here imports torch."""

import inspect
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from opcarve.common.records.run import RunResult
from opcarve.errors import InputError
from opcarve.runtime import load
from opcarve.runtime.npz import write_outputs
from opcarve.runtime.tasks.base import Listener, TaskNetwork

RAW_INPUTS = ("text", "pair", "image", "audio")


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def nothing_given(network: TaskNetwork) -> InputError:
    taken = inspect.signature(network.answer).parameters
    flags = " or ".join(_flag(keyword) for keyword in taken if keyword in RAW_INPUTS)
    return InputError(f"there is nothing to {network.task}, and standard input is not read; give {flags}")


def _check_keywords(network: TaskNetwork, given: Mapping[str, Any]) -> None:
    taken = list(inspect.signature(network.answer).parameters)[1:]
    if foreign := [keyword for keyword in given if keyword not in taken]:
        raise InputError(
            f"the build in {network.folder} can {network.task}, which takes no {_flag(foreign[0])}; "
            f"it takes {', '.join(map(_flag, taken))}"
        )
    if not any(keyword in given for keyword in RAW_INPUTS):
        raise nothing_given(network)


def run_task(
    folder: str | os.PathLike[str],
    given: Mapping[str, Any],
    *,
    threads: int = 0,
    output: str | os.PathLike[str] | None = None,
    listener: Listener | None = None,
    check_weights: bool = True,
) -> RunResult:
    """`given` has the raw inputs, each kind in a list, and the task's options, by the names of their flags."""
    with load(folder, threads, check_weights=check_weights) as network:
        if not isinstance(network, TaskNetwork):
            raise InputError(
                f"the build in {folder} takes arrays, not {_flag(next(iter(given)))}; give them with --input. "
                "Only a build with --task takes raw inputs, for a model that embeds text, classifies, generates or "
                "transcribes"
            )
        _check_keywords(network, given)
        if output is not None and network.task != "embed":
            raise InputError("--output saves arrays, and these answers are none; redirect the output of --json")
        start = time.perf_counter()
        answers = network.answer(listener or Listener(), **given)
        milliseconds = (time.perf_counter() - start) * 1e3
    arrays = {"embeddings": np.array(answers, np.float32)} if network.task == "embed" else {}
    if output is not None:
        write_outputs(output, arrays)
    return RunResult(
        model=os.fspath(folder),
        inputs=", ".join(keyword for keyword in RAW_INPUTS if keyword in given),
        milliseconds=milliseconds,
        outputs=(),
        value=answers,
        arrays=arrays,
        task=network.task,
        answers=tuple(answers),
    )
