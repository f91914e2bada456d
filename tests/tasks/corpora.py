"""Running a build over a corpus, for the tests of each task, which have the builds."""

import pyarrow as pa
import pyarrow.parquet as pq

import opcarve


def corpus_rows(network, source, tmp_path, **options):
    """Return the rows that a job writes for a path, or for a dict of columns."""
    if isinstance(source, dict):
        pq.write_table(pa.table(source), tmp_path / "corpus.parquet")
        source = tmp_path / "corpus.parquet"
    result = opcarve.run_corpus(network.folder, source, tmp_path / "answers.parquet", overwrite=True, **options)
    rows = pq.read_table(result.output).to_pylist()
    assert (result.rows, result.failed) == (len(rows), sum(row["error"] is not None for row in rows))
    return rows
