"""One job over a corpus, from the checks on its output to the rename that finishes it."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

import pyarrow as pa

from opcarve.api.corpus import writers
from opcarve.api.corpus.answers import ERROR_COLUMN, answer_names, joined
from opcarve.api.corpus.formats import OUTPUT_SUFFIXES
from opcarve.api.corpus.journal import Journal, open_journal
from opcarve.api.corpus.predictor import Predictor
from opcarve.api.corpus.readers import Rows
from opcarve.api.corpus.shared_build import build_digest
from opcarve.api.corpus.source import Source
from opcarve.api.destinations import require_writable
from opcarve.common.cache import digest
from opcarve.common.files import cannot_write
from opcarve.common.progress import Progress
from opcarve.common.records.run import CorpusResult, RowError
from opcarve.errors import InputError
from opcarve.runtime.tasks.base import Progress as ProgressCallback
from opcarve.runtime.tasks.rows import Vector

log = logging.getLogger(__name__)

MAX_LISTED_ERRORS = 20


class _Tally:
    """A tally counts the rows that are written and those that failed, and reports how far the job has come."""

    def __init__(self, total: int, resumed: int, callback: ProgressCallback | None) -> None:
        self.total, self.resumed = total, resumed
        self.done = self.failed = 0
        self.errors: list[RowError] = []
        self.progress = Progress("answering", total, "rows", done=resumed)
        self._callback = callback

    def add(self, answers: pa.Table) -> None:
        messages = answers[ERROR_COLUMN]
        if failed := len(messages) - messages.null_count:
            self.failed += failed
            errors = (RowError(row, text) for row, text in enumerate(messages.to_pylist(), self.done + 1) if text)
            self.errors += islice(errors, MAX_LISTED_ERRORS - len(self.errors))
        self.done += len(answers)
        if self.done > self.resumed:
            self.progress.advance(len(answers))
            if self._callback:
                self._callback(self.done, self.total)


class Job:
    """A job adds a predictor's answers to the rows of a corpus, and writes them to one file."""

    def __init__(self, predictor: Predictor, input_path: Path, output: Path, overwrite: bool) -> None:
        self._started = time.perf_counter()
        self._predictor = predictor
        self._input, self._output = input_path, output
        self._target = Path(os.path.realpath(output))
        self._suffix = output.suffix.lower()
        self._overwrite = overwrite
        self._check_format()
        self._check_target()
        require_writable(self._target)
        self._source = Source(input_path, predictor.columns, predictor.mapper)
        self._kept_names = [] if self._suffix == ".npy" else self._source.corpus.schema.names
        self._added_names = answer_names(predictor.mapper, predictor.prefix, self._kept_names, input_path)

    def _check_format(self) -> None:
        if self._suffix not in OUTPUT_SUFFIXES:
            raise InputError(f"{self._output} names no format for a corpus; end it in {', '.join(OUTPUT_SUFFIXES)}")
        if self._suffix == ".npy" and list(map(type, self._predictor.mapper.columns.values())) != [Vector]:
            raise InputError("a .npy file holds vectors, and these answers are none; write .parquet, .jsonl or .csv")

    def _check_target(self) -> None:
        if not self._target.exists():
            return
        if not self._target.is_file():
            raise InputError(f"{self._output} is not a regular file; name a file to write")
        if self._input.exists() and self._target.samefile(self._input):
            raise InputError(f"{self._output} is the input; name another file to write")
        if not self._overwrite:
            raise InputError(f"{self._output} exists; give --overwrite to replace it, or name another file")

    def _identity(self) -> dict[str, object]:
        """Return all that the stored answers depend on. It holds none of the user's text."""
        return {
            "build": build_digest(self._predictor.network.folder),
            "input": self._source.digest(),
            "columns": self._source.column_indices,
            "options": digest(repr(sorted(self._predictor.options.items()))),
        }

    def _write(self, tables: Iterable[pa.Table], file: IO[bytes]) -> None:
        match self._suffix:
            case ".parquet":
                writers.write_parquet(tables, file)
            case ".jsonl":
                writers.write_json_lines(tables, file)
            case ".npy":
                (vector,) = self._predictor.mapper.columns.values()
                writers.write_npy(tables, file, self._added_names[0], (self._source.corpus.row_count, vector.width))
            case _:
                writers.write_csv(tables, file, "\t" if self._suffix == ".tsv" else ",")

    def _tables(self, journal: Journal, compute: Callable[[Rows], pa.Table], tally: _Tally) -> Iterator[pa.Table]:
        """Yield each batch with its answers, which come from the journal for as long as it has any."""
        stored = islice(journal.replay(), journal.batch_count)
        for rows in self._source.batches():
            answers = next(stored, None)
            if answers is None:
                answers = compute(rows)
                journal.append(answers)
            if len(answers) != len(rows.errors):
                raise InputError(f"the answers in {journal.folder} do not fit the input; remove that folder")
            tally.add(answers)
            table = rows.table if self._kept_names else rows.table.select([])
            yield joined(table, answers, self._added_names)

    def _answer_here(self, rows: Rows) -> pa.Table:
        return self._predictor.answer(self._source.request(rows))

    def _install(self, tables: Iterable[pa.Table], draft: Path) -> None:
        with draft.open("wb") as file:
            self._write(tables, file)
            file.flush()
            os.fsync(file.fileno())  # The journal is about to go, so a crash must not lose this copy too.
        self._check_target()
        if self._target.exists():
            draft.chmod(self._target.stat().st_mode)
        draft.replace(self._target)

    def run(self, ray: str | None, threads: int, callback: ProgressCallback | None) -> CorpusResult:
        """Do the job here, or with an address on Ray, in actors of so many threads."""
        total = self._source.corpus.row_count
        identity = self._identity()
        try:
            with open_journal(self._target, identity, self._overwrite) as journal, ExitStack() as stack:
                if journal.row_count:
                    log.info("%s", f"resuming after {journal.row_count:,} of {total:,} rows")
                compute: Callable[[Rows], pa.Table] = self._answer_here
                if ray is not None and journal.row_count < total:
                    from opcarve.api.corpus.cluster import answers_from_ray

                    remote = answers_from_ray(ray, self._predictor, self._source, journal.batch_count, threads)
                    compute = partial(_next_answers, stack.enter_context(remote))
                tally = _Tally(total, journal.row_count, callback)
                try:
                    with tally.progress:
                        self._install(self._tables(journal, compute, tally), journal.draft)
                except BaseException:
                    if journal.row_count:
                        log.warning("%s", f"{journal.row_count:,} rows are kept in {journal.folder}, to resume from")
                    raise
        except OSError as error:
            raise cannot_write(self._output, error) from error
        return CorpusResult(
            model=os.fspath(self._predictor.network.folder),
            task=self._predictor.network.task,
            input=os.fspath(self._input),
            output=os.fspath(self._output),
            columns=tuple(self._added_names[:1] if self._suffix == ".npy" else self._added_names),
            rows=total,
            resumed=tally.resumed,
            failed=tally.failed,
            errors=tuple(tally.errors),
            seconds=time.perf_counter() - self._started,
        )


def _next_answers(answers: Iterator[pa.Table], _rows: Rows) -> pa.Table:
    return next(answers)
