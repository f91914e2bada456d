"""Writing the rows of a corpus with their answers, a batch at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from opcarve.api.corpus.cells import csv_cells, json_texts, to_json, without_formulas

_ROW_GROUP_BYTES = 8 << 20
_MAX_ROW_GROUP_BATCHES = 4096
_TEXT_ROWS = 512
"""Rows become text so many at a time, since a float takes several times its memory as text."""


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join small tables, since a row group for each would make a slow and swollen file."""
    group: list[pa.Table] = []
    size = 0
    for table in tables:
        group.append(table)
        size += table.nbytes
        if size >= _ROW_GROUP_BYTES or len(group) == _MAX_ROW_GROUP_BATCHES:
            yield pa.concat_tables(group)
            group, size = [], 0
    if group:
        yield pa.concat_tables(group)


def _leaf_columns(schema: pa.Schema) -> list[pq.ColumnSchema]:
    """Return the columns that Parquet makes of a schema, whose lists and records it takes apart."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema, sink)
    return list(pq.read_metadata(pa.BufferReader(sink.getvalue())).schema)


def write_parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """Write the tables as one Parquet file."""
    groups = _row_groups(tables)
    first = next(groups)
    leaves = _leaf_columns(first.schema)
    # The floats of embeddings neither repeat nor compress, and trying both would take longer than writing them.
    others = [leaf.path for leaf in leaves if not (leaf.physical_type == "FLOAT" and leaf.max_repetition_level)]
    compression = {leaf.path: "snappy" if leaf.path in others else "none" for leaf in leaves}
    options = {"use_dictionary": others, "write_statistics": others, "compression": compression}
    with pq.ParquetWriter(file, first.schema, **options) as writer:
        for group in chain([first], groups):
            writer.write_table(group)


def _in_slices(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    for table in tables:
        for start in range(0, len(table), _TEXT_ROWS):
            yield table.slice(start, _TEXT_ROWS)


def write_json_lines(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """Write each row as a JSON object on a line of its own."""
    for table in _in_slices(tables):
        keys = [to_json(name) + ":" for name in table.column_names]
        for values in zip(*map(json_texts, table.columns), strict=True):
            members = ",".join(key + value for key, value in zip(keys, values, strict=True))
            file.write(f"{{{members}}}\n".encode(errors="backslashreplace"))


def write_csv(tables: Iterable[pa.Table], file: IO[bytes], delimiter: str) -> None:
    """Write a header and the rows, with every text in quotes."""
    for index, table in enumerate(_in_slices(tables)):
        names = without_formulas(pa.array(table.column_names)).to_pylist()
        options = pyarrow.csv.WriteOptions(include_header=index == 0, delimiter=delimiter)
        pyarrow.csv.write_csv(pa.table(list(map(csv_cells, table.columns)), names=names), file, options)


def write_npy(tables: Iterable[pa.Table], file: IO[bytes], column: str, shape: tuple[int, int]) -> None:
    """Write a column of vectors as one float32 matrix. A row that has no vector is all NaN."""
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    for table in tables:
        vectors = table[column].combine_chunks()
        matrix = np.full((len(vectors), shape[1]), np.nan, "<f4")
        matrix[np.asarray(vectors.is_valid())] = np.asarray(vectors.flatten()).reshape(-1, shape[1])
        file.write(matrix.data)
