"""An embedder over whole corpora: the formats, bad rows, refusals, and jobs that are killed and resumed.

The corpora of the other tasks are tested beside those tasks' builds.
"""

import csv
import datetime
import decimal
import gzip
import io
import json
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opcarve
from opcarve.api.corpus.delimited import DelimitedCorpus
from opcarve.api.corpus.json_lines import JsonLinesCorpus
from opcarve.api.corpus.writers import write_json_lines
from opcarve.errors import InputError
from opcarve.runtime.tasks import embed
from tasks import saved_models

ROWS = [
    {"id": "007", "body": "Fast, and cheap; too", "city": "Zürich"},
    {"id": "8", "body": 'A "quoted"\nline', "city": ""},
    {"id": "9", "body": "世 so so", "city": "a|b"},
]
BATCH_ROWS = 256


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    opcarve.build(saved_models.bert(folder / "saved"), task="embed", cpu="native", out=folder / "out")
    return opcarve.load(folder / "out", threads=1)


@pytest.fixture(autouse=True)
def small_batches_in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(embed, "MAX_GROUP_TEXTS", BATCH_ROWS)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(network, tmp_path):
    """Save a corpus, run a job on it, and return the rows of the output."""

    def run_on(name, content, output="out.jsonl", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        opcarve.run_corpus(network.folder, name, output, **{"overwrite": True, "threads": 1, **options})
        return read_rows(tmp_path / output)

    return run_on


def read_rows(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line, parse_constant=pytest.fail) for line in file]
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def numbered_rows(count):
    seeded = random.Random(count)
    return [{"id": str(index), "body": "".join(seeded.choices("abc ", k=index % 17)) + "."} for index in range(count)]


def assert_embedded(network, rows, column="body", **options):
    vectors = [json.loads(row["embedding"]) if isinstance(row["embedding"], str) else row["embedding"] for row in rows]
    np.testing.assert_allclose(vectors, network.embed([row[column] for row in rows], **options), atol=1e-5)


@pytest.mark.parametrize("output", ["out.parquet", "out.jsonl", "out.csv", "out.tsv"])
@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl", "in.csv"])
def test_rows_keep_their_order_and_their_other_columns_in_every_format(network, run, tmp_path, name, output):
    rows = [*ROWS, *({**row, "city": "Oslo"} for row in numbered_rows(2 * BATCH_ROWS + 50))]
    parquet = as_parquet(pa.Table.from_pylist(rows), row_group_size=100)
    content = {"in.parquet": parquet, "in.jsonl": as_json_lines(rows), "in.csv": as_csv(rows)}[name]
    written = run(name, content, output, column="body")
    assert list(written[0]) == ["id", "body", "city", "embedding", "error"]
    assert [{key: row[key] for key in rows[0]} for row in written] == rows
    assert_embedded(network, written)
    assert sorted(path.name for path in tmp_path.iterdir()) == [name, output]


def test_lines_become_a_matrix_whose_bits_the_text_formats_keep(network, run, tmp_path):
    texts = [row["body"] for row in numbered_rows(BATCH_ROWS + 9)]
    options = {"prompt": "q: ", "normalize": True}
    rows = run("in.txt.gz", gzip.compress("\r\n \r\n".join(texts).encode("utf-16")), **options)
    assert [row["text"] for row in rows] == texts
    assert_embedded(network, rows, "text", **options)
    opcarve.run_corpus(network.folder, "in.txt.gz", "out.npy", **options)
    assert np.array_equal(np.load("out.npy"), np.array([row["embedding"] for row in rows], np.float32))


CLEAN = as_csv(ROWS)
SAVED_OTHERWISE = {
    "semicolons": as_csv(ROWS, delimiter=";"),
    "tabs": as_csv(ROWS, delimiter="\t"),
    "bars": as_csv(ROWS, delimiter="|"),
    "all quoted": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "bare returns": as_csv(ROWS, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "blank rows": "\r\n" + CLEAN.replace("\r\n", "\r\n\r\n,,\r\n"),
    "empty columns": CLEAN.replace("\r\n", ",,\r\n"),
    "a title": "Reviews,,\r\n\r\n" + CLEAN,
    "Excel's first line": "sep=:\r\n" + as_csv(ROWS, delimiter=":"),
    "an end mark": CLEAN + "\x1a",
}


@pytest.mark.parametrize("form", SAVED_OTHERWISE)
def test_a_table_that_was_saved_otherwise_gives_the_clean_files_result(run, form):
    assert run("in.csv", SAVED_OTHERWISE[form], column="body") == run("in.csv", CLEAN, column="body")


def test_a_table_of_one_column_keeps_its_commas_and_a_tsv_its_bare_quotes(run):
    assert [row["Text"] for row in run("in.csv", 'Text\nSo, so\n"No; yes"\n')] == ["So, so", "No; yes"]
    rows = run("in.tsv", 'id\ttext\n1\t"So" he said\n2\tfine\n')
    assert [(row["text"], row["error"]) for row in rows] == [('"So" he said', None), ("fine", None)]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*[st.text('ab,;\t|"\n é', max_size=6)] * 2), min_size=1, max_size=8), st.sampled_from(",;\t|")
)
def test_any_table_that_python_writes_is_read_back(tmp_path, cells, delimiter):
    rows = [{"body": body, "other": other, "id": "1"} for body, other in cells]
    (tmp_path / "any.csv").write_bytes(as_csv(rows, delimiter=delimiter).encode())
    (batch,) = DelimitedCorpus(tmp_path / "any.csv", "body").batches(BATCH_ROWS)
    assert batch.table.to_pylist() == rows and not any(batch.errors)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=4),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("xy"), values),
    max_leaves=4,
)


@settings(max_examples=80)
@given(st.lists(st.fixed_dictionaries({"a": JSON_VALUES, "b": JSON_VALUES}), min_size=1, max_size=4))
def test_any_json_value_comes_through_unchanged(tmp_path, rows):
    (tmp_path / "any.jsonl").write_text(as_json_lines(rows))
    with (tmp_path / "copy.jsonl").open("wb") as file:
        write_json_lines((batch.table for batch in JsonLinesCorpus(tmp_path / "any.jsonl").batches(2)), file)
    assert read_rows(tmp_path / "copy.jsonl") == rows


def test_parquets_types_are_kept_and_have_a_spelling_in_text(run, tmp_path):
    columns = {
        "text": pa.array(["so", "no"]).dictionary_encode(),
        "at": pa.array([1, None], pa.timestamp("ns")),
        "day": [datetime.date(2024, 2, 1), None],
        "price": [decimal.Decimal("-1.50"), None],
        "blob": [b"\xff", None],
        "nested": [{"x": [float("nan"), 2.0]}, None],
        "older": pa.array([[0.1, None, float("inf")], None], pa.list_(pa.float32())),
    }
    content = as_parquet(pa.table(columns))
    run("in.parquet", content, "out.parquet")
    kept = [name for name in columns if name != "nested"]  # NaN equals nothing.
    assert pq.read_table("out.parquet", columns=kept).equals(pq.read_table("in.parquet", columns=kept))
    spelt = ["so", "1970-01-01 00:00:00.000000001", "2024-02-01", "-1.50", "/w=="]
    first, second = run("in.parquet", content)
    assert [first[name] for name in columns] == [*spelt, {"x": [None, 2]}, [0.1, None, None]]
    assert [second[name] for name in columns] == ["no", *[None] * 6]
    first, _ = run("in.parquet", content, "out.csv")
    assert [first[name] for name in columns] == [*spelt, '{"x":[null,2.0]}', "[0.1,null,null]"]


def test_no_text_in_a_csv_can_become_a_formula(run):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1", "-1\n=2"]
    harmless = ["-5", "+3.5e2", "a=b", "'so"]
    rows = run("in.jsonl", as_json_lines({"text": text, "=key": -1} for text in formulas + harmless), "out.csv")
    assert [row["text"] for row in rows] == [f"'{text}" for text in formulas] + harmless
    assert rows[0]["'=key"] == "-1"


@pytest.mark.parametrize(
    ("name", "content", "causes"),
    [
        ("in.csv", b'id,body\n1,so\n2,a,b\n3\n4,"open\n5,caf\xe9\n6,no\n', ["3 cells", "no text", "quote", "UTF-8"]),
        (
            "in.jsonl",
            '{"body": "so"}\n{"body": \n\n[1]\n{"id": 4}\n{"body": 5}\n{"body": "\\ud800"}\n{"body": "no"}',
            ["line 2 is no JSON", "line 4 is no JSON", "no text", "of type int", "not Unicode"],
        ),
        ("in.parquet", as_parquet(pa.table({"body": [b"so", None, b"\xff", b"no"]})), ["no text", "not Unicode"]),
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_a_bad_row_is_reported_in_its_own_row_and_the_rest_go_on(network, run, cli, name, content, causes):
    first, *bad, last = run(name, content, "out.parquet", column="body")
    for cause, row in zip(causes, bad, strict=True):
        assert cause in row["error"] and row["embedding"] is None
    assert first["error"] is last["error"] is None
    np.testing.assert_allclose([first["embedding"], last["embedding"]], network.embed(["so", "no"]), atol=1e-5)

    done = cli("run", network.folder, "--input", name, "--column", "body", "--output", "out.npy", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["rows"], report["failed"]) == (1, len(bad) + 2, len(bad))
    assert report["errors"] == [{"row": number, "message": row["error"]} for number, row in enumerate(bad, 2)]
    assert np.isnan(np.load("out.npy")).all(axis=1).tolist() == [False, *[True] * len(bad), False]


def test_a_batch_with_no_good_row_is_written_too(network, cli, tmp_path):
    (tmp_path / "in.jsonl").write_text(as_json_lines([{"text": None}] * 30))
    done = cli("run", network.folder, "--input", "in.jsonl", "--output", "out.csv")
    assert done.returncode == 1 and "30 rows failed" in done.stdout and "and 10 more" in done.stdout
    assert [row["embedding"] for row in read_rows(tmp_path / "out.csv")] == [""] * 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--input in.csv --output out.csv", "no column 'text'; choose one with --column: 'id', 'body', 'city'"),
        ("--input in.csv --column boddy --output out.csv", "'id', 'body', 'city'"),
        ("--input in.csv --column id --column body --output out.csv", "2 columns were given"),
        ("--input in.csv --column body", "needs both --input and --output"),
        ("--input in.csv --column body --output out.npz", "names no format"),
        ("--input in.csv --column body --output in.csv --overwrite", "is the input"),
        ("--input in.csv --column body --output mine.csv", "exists; give --overwrite"),
        ("--input in.csv --column body --output in.csv/out.csv", "not a writable folder"),
        ("--input in.csv --column body --output busy.csv", "is in the way"),
        ("--input in.csv --column body --output out.csv --prompt-name none", "no prompt named"),
        ("--input in.csv --column body --output out.csv --seed 1", "takes no --seed"),
        ("--input in.csv --column body --output out.csv --text so", "takes no --text"),
        ("--input in.csv --column body --output out.csv --profile", "no --entry or option of a model"),
        ("--input in.csv --column body --output out.csv --ray ray://localhost", "no address for Ray Data"),
        ("--input absent.csv --output out.csv", "No such file"),
        ("--input . --output out.csv", "this model takes text"),
        ("--input book.pdf --output out.csv", "is not named as a corpus is"),
        ("--input empty.txt --output out.csv", "has no rows"),
        ("--input cut.parquet --output out.csv", "as Parquet"),
        ("--input cut.txt.gz --output out.csv", "as text"),
        ("--input array.json --output out.csv", "is one JSON document"),
        ("--input taken.jsonl --column id --output out.csv", "holds int64"),
        ("--input taken.jsonl --output out.csv", "'error' among its columns already; give the new ones a --prefix"),
    ],
)
def test_bad_usage_gets_one_line_and_changes_nothing(network, cli, tmp_path, arguments, message):
    files = {
        "in.csv": CLEAN.encode(),
        "mine.csv": b"mine",
        "busy.csv.partial": b"mine",
        "book.pdf": b"%PDF",
        "empty.txt": b"\n",
        "cut.parquet": as_parquet(pa.table({"text": ["so"]}))[:-9],
        "cut.txt.gz": gzip.compress(CLEAN.encode())[:-20],
        "array.json": json.dumps(ROWS, indent=1).encode(),
        "taken.jsonl": b'{"id": 1, "text": "so", "error": 0}',
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    done = cli("run", network.folder, *arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_a_prefix_lets_a_job_run_on_anothers_output(run, tmp_path):
    run("in.txt", "so", "first.parquet")
    (row,) = run("in.parquet", (tmp_path / "first.parquet").read_bytes(), "second.parquet", prefix="again_")
    assert row["again_embedding"] == row["embedding"] and row["again_error"] is None


@pytest.mark.parametrize("name", ["in.npz", "arrays.bin"])
def test_arrays_still_go_to_the_entry(network, cli, tmp_path, name):
    arrays = {spec.name: np.ones((1, 3), spec.dtype) for spec in network.inputs}
    with (tmp_path / name).open("wb") as file:
        np.savez(file, **arrays)
    assert cli("run", network.folder, "--input", name, "--output", "out.npy").returncode == 0
    assert np.array_equal(np.load("out.npy"), network(**arrays))


def test_run_names_the_function_for_a_corpus(network, tmp_path):
    (tmp_path / "in.csv").write_text(CLEAN)
    with pytest.raises(InputError, match="run_corpus"):
        opcarve.run(network.folder, input="in.csv")


def test_a_predictor_adds_answers_to_any_table(network):
    predictor = opcarve.Predictor(network.folder, "body")
    rows = predictor({"id": np.arange(3), "body": np.array(["so", None, "no"], object)}).to_pylist()
    assert [row["id"] for row in rows] == [0, 1, 2] and "no text" in rows.pop(1)["error"]
    assert_embedded(network, rows)
    assert predictor(pa.table({"body": pa.array([], pa.string())})).column_names == ["body", "embedding", "error"]


KILLED_JOB = f"""
import os, signal, sys
sys.modules.update(torch=None, transformers=None)
import opcarve
from opcarve.runtime.tasks import embed

embed.MAX_GROUP_TEXTS = {BATCH_ROWS}

def die(done, total):
    if done >= int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

opcarve.run_corpus(sys.argv[1], "in.csv", "out.parquet", column="body", progress=die)
"""


def test_a_job_that_is_killed_three_times_writes_the_same_bytes(network, run, tmp_path):
    rows = numbered_rows(8 * BATCH_ROWS)
    run("in.csv", as_csv(rows).replace("\n300,", "\n300,too,wide,"), "whole.parquet", column="body")
    journal = tmp_path / "out.parquet.partial/answers"
    # A crash may leave a record cut short, or zeros, or the right length with the wrong bytes.
    damages = {2: lambda data: data[:-10], 3: lambda data: data + bytes(100), 6: lambda data: data[:-99] + bytes(99)}
    for batches, damage in damages.items():
        killed = subprocess.run([sys.executable, "-c", KILLED_JOB, network.folder, str(batches * BATCH_ROWS)])
        assert killed.returncode == -signal.SIGKILL and not (tmp_path / "out.parquet").exists()
        journal.write_bytes(damage(journal.read_bytes()))
    computed = []
    result = opcarve.run_corpus(
        network.folder, "in.csv", "out.parquet", column="body", progress=lambda done, _: computed.append(done)
    )
    assert (result.resumed, result.failed, result.errors[0].row) == (5 * BATCH_ROWS, 1, 301)
    assert computed == [batches * BATCH_ROWS for batches in (6, 7, 8)]
    assert (tmp_path / "out.parquet").read_bytes() == (tmp_path / "whole.parquet").read_bytes()
    assert not journal.parent.exists()


def interrupt(_done, _total):
    raise KeyboardInterrupt


def test_another_job_is_refused_and_the_unfinished_one_is_kept(network, run, tmp_path):
    content = as_csv(numbered_rows(BATCH_ROWS + 1))
    with pytest.raises(KeyboardInterrupt):
        run("in.csv", content, column="body", progress=interrupt)
    (tmp_path / "other.csv").write_bytes(content.replace("\n7,", "\n8,").encode())
    other_build = shutil.copytree(network.folder, tmp_path / "other")
    with (other_build / "tokenizer.json").open("a") as file:
        file.write("\n")
    job = {"folder": network.folder, "input": "in.csv", "output": "out.jsonl", "column": "body"}
    changes = {
        "another input": {"input": "other.csv"},
        "another build": {"folder": other_build},
        "other columns": {"column": "id"},
        "other options": {"prompt": "q: "},
    }
    for message, change in changes.items():
        with pytest.raises(InputError, match=f"unfinished job with {message};"):
            opcarve.run_corpus(**job | change)
    shutil.copytree(tmp_path / "out.jsonl.partial", tmp_path / "anew.jsonl.partial")
    assert opcarve.run_corpus(**job).resumed == BATCH_ROWS
    assert opcarve.run_corpus(**job | {"output": "anew.jsonl", "column": "id"}, overwrite=True).resumed == 0
    assert_embedded(network, read_rows(tmp_path / "anew.jsonl"), "id")


def test_what_others_do_during_a_job_is_neither_mixed_in_nor_lost(network, run, tmp_path):
    content = as_csv(numbered_rows(2 * BATCH_ROWS))

    def start_again(*_):
        with pytest.raises(InputError, match="another process is writing"):
            opcarve.run_corpus(network.folder, "in.csv", "out.jsonl", column="body")

    assert len(run("in.csv", content, column="body", progress=start_again)) == 2 * BATCH_ROWS
    with pytest.raises(InputError, match="changed while it was being read"):
        run("in.csv", content, column="body", progress=lambda *_: (tmp_path / "in.csv").write_text(content * 2))

    def take_the_name(done, total):
        (tmp_path / "late.csv").write_text("theirs")

    with pytest.raises(InputError, match="exists"):
        run("in.csv", content, "late.csv", column="body", overwrite=False, progress=take_the_name)
    assert (tmp_path / "late.csv").read_text() == "theirs"
