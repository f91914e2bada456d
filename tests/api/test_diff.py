"""These tests compare saved snapshots and operator lists. test_metrics.py compares saved metrics."""

import json

import pytest

import opcarve
from opcarve.common.records.census import Kernel, Operator, Snapshot
from opcarve.operators.catalog.snapshots import write_snapshot


def snapshot_file(path, schema="a::f(Tensor x, int n=1) -> Tensor", keys=("CPU",), line=1):
    operator = Operator(schema, None, False, tuple(Kernel(key, f"f.cpp:{line}") for key in keys))
    write_snapshot(Snapshot({}, (), (), (), {schema.partition("(")[0]: operator}), path)
    return path


@pytest.mark.parametrize(
    ("schema", "breaks", "detail"),
    [
        ("a::f(Tensor x, int n=1, bool b=False) -> Tensor", False, "b is new, with a default"),
        ("a::f(Tensor x, int? n=1) -> Tensor", False, "n went from int to Optional[int]"),
        ("a::f(Tensor x, Tensor y, int n=1) -> Tensor", True, "y is new, and required"),
        ("a::f(Tensor x) -> Tensor", True, "n was removed"),
        ("a::f(Tensor x, int n=2) -> Tensor", True, "the default of n went from 1 to 2"),
        ("a::f(Tensor x, *, int n=1) -> Tensor", True, "n is now keyword-only"),
        ("a::f(Tensor x, int n=1) -> (Tensor, Tensor)", True, "the returns changed"),
        ("a::f(__torch__.torch.classes.no.Such x) -> Tensor", None, "this torch cannot parse the schema"),
    ],
)
def test_whether_a_changed_schema_breaks_old_callers(tmp_path, schema, breaks, detail):
    (change,) = opcarve.diff(snapshot_file(tmp_path / "a"), snapshot_file(tmp_path / "b", schema)).schemas_changed
    assert (change.breaks_callers, change.details) == (breaks, (detail,))


def test_kernels_gained_and_lost_but_not_moved(cli, tmp_path):
    before, after = (
        snapshot_file(tmp_path / "a", keys=("CPU", "MPS")),
        snapshot_file(tmp_path / "b", keys=("CPU", "CUDA"), line=9),
    )
    document = json.loads(cli("diff", before, after, "--json").stdout)
    assert document["kernels_gained"] == [{"op": "a::f", "key": "CUDA", "source": "f.cpp:9"}]
    assert [kernel["key"] for kernel in document["kernels_lost"]] == ["MPS"]
    assert "Kernels lost: 1" in cli("diff", before, after).stdout
    assert [cli("diff", before, file, "--exit-code").returncode for file in (before, after)] == [0, 1]


def test_a_snapshot_reads_the_same_however_it_was_snapshot_file(tmp_path):
    text = "```json\n// from the device\n" + snapshot_file(tmp_path / "a").read_text() + "```\n"
    (tmp_path / "b").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert opcarve.diff(tmp_path / "a", tmp_path / "b").same


def test_two_lists(cli, tmp_path):
    (tmp_path / "a").write_text('ai.onnx;14;Add{"inputs": {"0": ["float"]}},Relu\n')
    (tmp_path / "b").write_text('ai.onnx;14;Add{"inputs": {"0": ["double"]}},Mul\n')
    changes = opcarve.diff(tmp_path / "a", tmp_path / "b")
    assert (changes.added, changes.removed) == (("ai.onnx;14;Mul",), ("ai.onnx;14;Relu",))
    assert [(entry.gained, entry.lost) for entry in changes.changed] == [(("inputs 0: double",), ("inputs 0: float",))]
    assert "+ inputs 0: double" in cli("diff", tmp_path / "a", tmp_path / "b").stdout


def test_a_flat_list_beside_yaml_is_compared_by_name(tmp_path):
    (tmp_path / "a").write_text("aten.relu.default\naten::abs\n")
    (tmp_path / "b").write_text("operators:\n  aten::relu: {is_root_operator: false}\n")
    changes = opcarve.diff(tmp_path / "a", tmp_path / "b")
    assert (changes.added, changes.removed, changes.changed) == ((), ("aten::abs",), ())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace('"active": true', '"active": 3'), "in a::f, 'active' is missing"),
        (lambda text: text.replace('"kind"', '"schemas"'), "a report that diff cannot compare"),
        (lambda text: '{"format": ' + "[" * 100_000, "nested too deeply"),
        (lambda text: text.replace('"CPU"', '"CPU "'), "'CPU ' is not a dispatch key"),
        (lambda text: text.replace("a::f(", "a::g("), "the schema is not this operator's"),
        (lambda text: "aten::relu", "give two of one kind"),
        (lambda text: "", "is empty"),
    ],
)
def test_bad_input(cli, tmp_path, damage, message):
    (tmp_path / "b").write_text(damage(snapshot_file(tmp_path / "a").read_text()))
    result = cli("diff", tmp_path / "a", tmp_path / "b")
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
