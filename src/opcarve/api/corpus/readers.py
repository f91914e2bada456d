"""A corpus as a sequence of batches. Opening one reads it through, so a damaged file is refused before any work."""

import hashlib
import io
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from opcarve.api.corpus.formats import CODECS
from opcarve.common.media_files import walk_visible
from opcarve.errors import InputError, first_line

log = logging.getLogger(__name__)

FILE_COLUMN = "file"
MAX_LINE_CHARACTERS = 100_000_000
MAX_COLUMNS = 10_000
TEXT = pa.large_string()

_PIECE_ROWS = 256
_BATCH_BYTES = 2 << 20
"""A batch ends with the piece that takes it past this size, so long rows come in smaller batches."""
_READ_BUFFER_BYTES = 1 << 20
_NOT_UNICODE = "the row has bytes or escapes that are not Unicode text; save it as UTF-8"

Record = tuple[Sequence[Any], str | None]
"""The value of each column in one row, and what is wrong with that row, if anything."""


class Rows(NamedTuple):
    """Consecutive rows of a corpus."""

    table: pa.Table
    errors: list[str | None]
    """For each row, why it could not be read whole, or None."""


class Corpus(ABC):
    """A corpus can be read any number of times, in any process on its machine, and always gives the same batches."""

    path: Path
    schema: pa.Schema
    row_count: int

    @abstractmethod
    def pieces(self, size: int) -> Iterator[Rows]:
        """Yield all the rows in order, at most `size` at a time."""

    def batches(self, max_rows: int) -> Iterator[Rows]:
        """Yield the rows in the batches that are computed together."""
        tables: list[pa.Table] = []
        errors: list[str | None] = []
        size = 0
        for piece in self.pieces(min(max_rows, _PIECE_ROWS)):
            tables.append(piece.table)
            errors += piece.errors
            size += piece.table.nbytes
            if len(errors) >= max_rows or size >= _BATCH_BYTES:
                yield Rows(pa.concat_tables(tables), errors)
                tables, errors, size = [], [], 0
        if errors:
            yield Rows(pa.concat_tables(tables), errors)

    @property
    def media_folder(self) -> Path:
        """The folder from which the paths in its rows start."""
        return self.path.parent

    def digest(self) -> str:
        """Return a hash of its content."""
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class ParquetCorpus(Corpus):
    """The rows of a Parquet file, whose columns keep their types."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.row_count = 0
        for piece in self.pieces(_PIECE_ROWS):
            self.schema = piece.table.schema
            self.row_count += len(piece.errors)

    def pieces(self, size: int) -> Iterator[Rows]:
        # Without a buffer size, pyarrow reads each row group whole, and a file may be only one.
        options = {"buffer_size": _READ_BUFFER_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        try:
            with self.path.open("rb") as stream, pq.ParquetFile(stream, **options) as file:
                for batch in file.iter_batches(size, use_threads=False):
                    batch.validate(full=True)
                    yield Rows(pa.Table.from_batches([batch]), [None] * len(batch))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise InputError(f"cannot read {self.path} as Parquet: {cause}; give a whole Parquet file") from error


def escaped(value: Any) -> Any:
    """Return a text, or a list of them, with an escape for each lone surrogate, which Arrow cannot hold."""
    if isinstance(value, list):
        return list(map(escaped, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


class RecordCorpus(Corpus):
    """A corpus that is read a row at a time, so that a bad row is that row's fault alone."""

    @abstractmethod
    def records(self) -> Iterator[Record]:
        """Yield every row."""

    def pieces(self, size: int) -> Iterator[Rows]:
        records = self.records()
        while piece := list(islice(records, size)):
            try:
                table = self._table(piece)
            except UnicodeEncodeError:
                clean_rows = [escaped(list(values)) for values, _ in piece]
                piece = [
                    (clean, error or (_NOT_UNICODE if clean != list(values) else None))
                    for clean, (values, error) in zip(clean_rows, piece, strict=True)
                ]
                table = self._table(piece)
            yield Rows(table, [error for _, error in piece])

    def _table(self, piece: list[Record]) -> pa.Table:
        columns = zip(*(values for values, _ in piece), strict=True)
        arrays = [pa.array(values, field.type) for values, field in zip(columns, self.schema, strict=True)]
        return pa.Table.from_arrays(arrays, schema=self.schema)


def read_lines(path: Path) -> Iterator[str]:
    """Yield a text file's lines with their ends. A byte that is not UTF-8 becomes a lone surrogate."""
    codec = CODECS.get(path.suffix.lower())
    try:
        with io.BufferedReader(pa.input_stream(path.open("rb"), compression=codec), _READ_BUFFER_BYTES) as stream:
            encoding = json.detect_encoding(stream.peek(4)[:4])
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
            while line := text.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(f"{path} has a line of {MAX_LINE_CHARACTERS:,} characters or more; split it")
                # Files that were joined have a byte-order mark each, and DOS ends a file with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a")
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {path} as text: {cause}; give a whole file, in UTF-8") from error


class LinesCorpus(RecordCorpus):
    """The lines of a text file that are not blank, as one column."""

    def __init__(self, path: Path, column: str) -> None:
        self.path = path
        self.schema = pa.schema([(column, TEXT)])
        self.row_count = sum(1 for _ in self.records())

    def records(self) -> Iterator[Record]:
        return (([line.rstrip("\r\n")], None) for line in read_lines(self.path) if line.strip())


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"cannot read {error.filename}: {error.strerror}; check its permissions")


class FolderCorpus(RecordCorpus):
    """The files of one medium in a folder and the folders under it, as one column of paths from that folder."""

    def __init__(self, path: Path, suffixes: tuple[str, ...]) -> None:
        self.path = path
        self.schema = pa.schema([(FILE_COLUMN, TEXT)])
        self._files: list[str] = []
        other_files = 0
        for folder, _, names in walk_visible(path, _refuse_folder):
            media = [name for name in names if name.lower().endswith(suffixes)]
            self._files += [(folder.relative_to(path) / name).as_posix() for name in media]
            other_files += len(names) - len(media)
        if not self._files:
            raise InputError(f"{path} holds no file that this model takes; those end in {', '.join(suffixes)}")
        if other_files:
            log.info("passing over the files in %s that are of another kind: %s", path, f"{other_files:,}")
        self.row_count = len(self._files)

    def records(self) -> Iterator[Record]:
        for file in self._files:
            yield [file], None if escaped(file) == file else "the file's name is not UTF-8; rename it"

    @property
    def media_folder(self) -> Path:
        return self.path

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._files).encode()).hexdigest()
