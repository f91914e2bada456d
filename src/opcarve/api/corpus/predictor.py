"""This module holds `Predictor`, which adds a build's answers to a table, in `run_corpus` or in anyone's pipeline."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from opcarve.api.corpus.inputs import Request, column_list, find_column
from opcarve.api.corpus.shared_build import SharedBuild
from opcarve.common import extras
from opcarve.common.task_registry import task_names
from opcarve.errors import InputError
from opcarve.runtime import load
from opcarve.runtime.tasks import registered_task
from opcarve.runtime.tasks.base import TaskNetwork

if TYPE_CHECKING:
    import pyarrow as pa


def _checked_options(network: TaskNetwork, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are set, as the command line would give them, or refuse one that the task lacks."""
    flags = {flag.keyword: flag for flag in registered_task(network.task, network.folder).flags if not flag.is_input}
    checked = {}
    for keyword, value in options.items():
        if value is None:
            continue
        if keyword not in flags:
            raise InputError(
                f"the build in {network.folder} can {network.task}, which takes no --{keyword.replace('_', '-')} for "
                f"a corpus; it takes {', '.join(['--column', *(flag.option for flag in flags.values())])}"
            )
        if isinstance(value, Mapping):
            value = json.dumps(value)
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        if flags[keyword].value_type is str and not flags[keyword].is_repeatable and not isinstance(value, str):
            raise InputError(f"{keyword} is of type {type(value).__name__}; give a string")
        checked[keyword] = value
    return checked


class Predictor:
    """A predictor holds a loaded build with a task. Called on a table, it returns that table with the answers added.

    It is made for Ray Data's `map_batches`, but needs no Ray. `build` is a folder, or what `share_build` returned.
    The other arguments are those of `run_corpus`.
    """

    def __init__(
        self,
        build: str | os.PathLike[str] | SharedBuild,
        column: str | Sequence[str] | None = None,
        *,
        prefix: str = "",
        threads: int = 1,
        check_weights: bool = True,
        **options: Any,
    ) -> None:
        extras.require("corpus", "running over a corpus")
        load_folder = partial(load, threads=threads, check_weights=check_weights)
        network = build.open(load_folder) if isinstance(build, SharedBuild) else load_folder(build)
        if not isinstance(network, TaskNetwork):
            raise InputError(
                f"the build in {network.folder} takes arrays, not a corpus; give --input an .npz file. "
                f"Only a build with --task ({task_names()}) takes raw inputs"
            )
        self.network = network
        self.prefix = prefix
        given = _checked_options(network, options)
        self.mapper = network.row_mapper(**given)
        self.options = {keyword: self.mapper.resolved_flags.get(keyword, value) for keyword, value in given.items()}
        """The task's options, in a form that names no file."""
        self.columns = column_list(column, self.mapper.inputs, network.task)
        """The columns that were named. If there are none, the one that is read has the name of the task's input."""

    def answer(self, request: Request) -> "pa.Table":
        """Return the answers alone, under the task's own names."""
        from opcarve.api.corpus.answers import answer

        return answer(self.mapper, request)

    def __call__(self, batch: Any) -> "pa.Table":
        """Return an Arrow table, or whatever `pyarrow.table` takes, with the task's columns and `error` added."""
        import pyarrow as pa

        from opcarve.api.corpus.answers import answer_names, joined
        from opcarve.api.corpus.cells import python_values

        table = batch if isinstance(batch, pa.Table) else pa.table(batch)
        names = answer_names(self.mapper, self.prefix, table.column_names, "the batch")
        wanted = self.columns or [self.mapper.inputs[0].keyword]
        columns = [python_values(table.column(find_column(table.column_names, name, "the batch"))) for name in wanted]
        return joined(table, self.answer(Request(columns, [None] * len(table))), names)
