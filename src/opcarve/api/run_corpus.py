"""This module holds `run_corpus`, which runs a build's task on every row of a file. Nothing here imports torch."""

import os
from collections.abc import Sequence
from typing import Any

from opcarve.api.corpus.formats import holds_arrays
from opcarve.api.corpus.predictor import Predictor
from opcarve.api.run import is_build
from opcarve.common import extras
from opcarve.common.paths import user_path
from opcarve.common.records.run import CorpusResult
from opcarve.errors import InputError
from opcarve.runtime.folder import read_manifest
from opcarve.runtime.tasks.base import Progress


def is_corpus_job(model: str, input: str) -> bool:
    """Return whether `opcarve run MODEL --input INPUT` gives a corpus to a build's task, and not arrays to an entry."""
    has_task = is_build(model) and bool(read_manifest(user_path(model)).get("task"))
    return has_task and not holds_arrays(user_path(input))


def run_corpus(
    folder: str | os.PathLike[str],
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    column: str | Sequence[str] | None = None,
    prefix: str = "",
    overwrite: bool = False,
    ray: str | None = None,
    threads: int = 0,
    check_weights: bool = True,
    progress: Progress | None = None,
    **options: Any,
) -> CorpusResult:
    """Run the task of a build on every row of a corpus, and write the rows in their order, with the answers added.

    `input` is Parquet, CSV, JSON Lines, lines of text, or a folder of pictures or recordings, and `output` is Parquet,
    JSON Lines, CSV or `.npy`. `column` names the column that the model reads, or the two of a pair. `prefix` goes
    before the names of the new columns. The other keywords are the task's options of `opcarve run`, such as
    `max_new_tokens`.

    A row that cannot be answered gets a message in the column `error`, and is counted in the result's `failed`. A job
    that was stopped resumes when it is called again. An existing output, or another job's unfinished work, is replaced
    only with `overwrite`. `progress(done, total)` is called with the rows after each batch.

    `ray` is the address of a Ray cluster, `auto`, or `local` for an instance that lasts as long as the job. `threads`
    is then the CPUs of each actor, by default 1.
    """
    if ray is not None:
        extras.require("ray", "running on Ray")
        if not ray or "://" in ray:
            raise InputError(
                f"{ray!r} is no address for Ray Data; give HOST:PORT or auto on a node of the cluster, or local"
            )
    predictor = Predictor(folder, column, prefix=prefix, threads=threads, check_weights=check_weights, **options)
    with predictor.network:
        from opcarve.api.corpus.job import Job  # This imports pyarrow, which the predictor has asked for by its extra.

        return Job(predictor, user_path(input), user_path(output), overwrite).run(ray, threads or 1, progress)
