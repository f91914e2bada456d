"""The input of a job: the corpus that a path names, and the requests that its batches make."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from opcarve.api.corpus.cells import python_values
from opcarve.api.corpus.delimited import DelimitedCorpus
from opcarve.api.corpus.formats import input_format
from opcarve.api.corpus.inputs import MEDIA_SUFFIXES, Request, find_column, located, media_path
from opcarve.api.corpus.json_lines import JsonLinesCorpus
from opcarve.api.corpus.readers import FILE_COLUMN, Corpus, FolderCorpus, LinesCorpus, ParquetCorpus, Rows
from opcarve.common.task_registry import Flag
from opcarve.errors import InputError
from opcarve.runtime.tasks.rows import RowMapper


def _open_corpus(path: Path, main_input: Flag, column: str) -> Corpus:
    if path.is_dir():
        if main_input not in MEDIA_SUFFIXES:
            raise InputError(f"{path} is a folder, and this model takes text; give one file with a text in each row")
        return FolderCorpus(path, MEDIA_SUFFIXES[main_input])
    if not path.is_file():  # A job reads its input more than once.
        raise InputError(f"{path} is neither a regular file nor a folder; save the corpus in a file")
    match input_format(path):
        case "parquet":
            return ParquetCorpus(path)
        case "csv":
            return DelimitedCorpus(path, column)
        case "jsonl":
            return JsonLinesCorpus(path)
    return LinesCorpus(path, main_input.keyword)


def _can_hold(flag: Flag, kind: pa.DataType) -> bool:
    """Return whether any value of this type could be such an input."""
    if pa.types.is_struct(kind):
        return flag in MEDIA_SUFFIXES
    return not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or pa.types.is_nested(kind))


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class Source:
    """A source is a corpus with the columns that a task reads. It can be pickled, for a process on its machine."""

    def __init__(self, path: Path, columns: Sequence[str], mapper: RowMapper) -> None:
        try:
            self._stamp = _stamp(path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
        main_input = mapper.inputs[0]
        wanted = columns or [FILE_COLUMN if path.is_dir() else main_input.keyword]
        self.corpus = _open_corpus(path.absolute(), main_input, wanted[0])
        if not self.corpus.row_count:
            raise InputError(f"{path} has no rows; give a corpus with at least one")
        self.inputs = mapper.inputs[: len(wanted)]
        self.batch_rows = mapper.batch_rows
        schema = self.corpus.schema
        self.column_indices = [find_column(schema.names, name, path) for name in wanted]
        for flag, field in zip(self.inputs, map(schema.field, self.column_indices), strict=True):
            if not _can_hold(flag, field.type):
                raise InputError(
                    f"the column {field.name!r} of {path} holds {field.type}, and the model takes {flag.keyword}; "
                    "choose another with --column"
                )

    def _require_unchanged(self) -> None:
        path = self.corpus.path
        if not path.is_dir() and (not path.exists() or _stamp(path) != self._stamp):
            raise InputError(f"{path} changed while it was being read; run the job when the file is finished")

    def batches(self) -> Iterator[Rows]:
        """Yield the rows in batches, or stop with an error as soon as the file is no longer the one that was opened."""
        for rows in self.corpus.batches(self.batch_rows):
            self._require_unchanged()
            yield rows
        self._require_unchanged()

    def request(self, rows: Rows) -> Request:
        """Return what the model needs of a batch."""
        columns = []
        for flag, index in zip(self.inputs, self.column_indices, strict=True):
            values = python_values(rows.table.column(index))
            is_media = flag in MEDIA_SUFFIXES
            columns.append([located(value, self.corpus.media_folder) for value in values] if is_media else values)
        return Request(columns, rows.errors)

    def _media_paths(self) -> Iterator[str]:
        positions = [position for position, flag in enumerate(self.inputs) if flag in MEDIA_SUFFIXES]
        for request in map(self.request, self.batches()) if positions else ():
            for position in positions:
                yield from filter(None, map(media_path, request.columns[position]))

    def digest(self) -> str:
        """Return a hash of the corpus, and of the size and the time of each file that it names."""
        hasher = hashlib.sha256(self.corpus.digest().encode())
        for path in self._media_paths():
            stamp = None
            with suppress(OSError, ValueError):
                stamp = _stamp(Path(path))
            hasher.update(repr(stamp).encode())
        return hasher.hexdigest()
