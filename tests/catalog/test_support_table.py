from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opcarve
from opcarve.catalog.filters import name_matches
from opcarve.catalog.opsets import opset_text
from opcarve.records.ops import Symbolic

LEGACY = "torch.onnx._internal.torchscript_exporter"


@pytest.fixture(scope="module")
def schemas():
    return [str(schema) for schema in torch._C._jit_get_all_schemas() if "backward" not in schema.name]


@pytest.fixture(scope="module")
def table(schemas):
    return opcarve.ops(targets=["onnx:20", "onnx-legacy:17"]).operators


@pytest.fixture(scope="module")
def rows(table):
    return {row.op: row for row in table}


def test_every_forward_overload_has_one_row(table, schemas):
    assert sorted(row.schema for row in table if row.schema) == sorted(schemas)
    assert len(schemas) > 4000


def test_every_legacy_name_has_a_row(table):
    for opset in range(7, 21):
        import_module(f"{LEGACY}.symbolic_opset{opset}")
    names = import_module(f"{LEGACY}.registration").registry.all_functions()
    assert len(names) == 401
    assert names <= {row.op.partition(".")[0] for row in table if row.symbolic}


def test_supported_is_exactly_what_the_exporter_registers(table):
    registry = import_module("torch.onnx._internal.exporter._registration").ONNXRegistry.from_torchlib(20)
    listed = {row.op for row in table}
    supported = {row.op for row in table if row.support["onnx:20"].status == "supported"}
    registered = {name for name in registry.functions if name in listed}
    assert supported <= registered
    assert len(registered - supported) < 10  # Stubs.


def test_arguments_and_returns(rows):
    row = rows["aten::topk"]
    assert row.required == ("self: Tensor", "k: int")
    assert row.optional == ("dim: int = -1", "largest: bool = True", "sorted: bool = True")
    assert row.returns == ("values: Tensor", "indices: Tensor")
    assert row.symbolic == Symbolic(("self", "k", "dim", "largest", "sorted"), ("out=None",))
    assert (rows["prim::If"].schema, rows["prim::If"].optional) == (None, ("*inputs", "**attrs"))


def test_opset_ranges(rows):
    assert rows["aten::bitwise_and.Tensor"].opsets == {"onnx": (18, 19, 20, 21, 22, 23), "onnx-legacy": (18, 19, 20)}
    assert rows["aten::bitwise_and.Tensor"].support["onnx-legacy:17"].reason == "converted only at opset 18-20"
    assert rows["aten::erfinv"].opsets == {"onnx": (), "onnx-legacy": ()}
    assert rows["aten::batch_norm"].support["onnx:20"].status == "decomposed"
    assert rows["aten::__and__.Tensor"].support["onnx-legacy:17"].ok


def test_stubs_that_only_raise_are_unsupported(rows):
    assert rows["aten::nonzero"].opsets["onnx-legacy"][0] == 9  # Opsets 7 and 8 register a function that raises.
    assert rows["aten::_unique2"].opsets["onnx-legacy"][0] == 11  # Opset 9's only calls a helper that raises.
    assert rows["aten::_unique"].support["onnx-legacy:17"].reason == "its symbolic function only raises"


@given(st.sets(st.integers(7, 23)))
def test_opset_text_loses_nothing(opsets):
    runs = [run.split("-") for run in opset_text(sorted(opsets)).split(", ") if run]
    assert {opset for run in runs for opset in range(int(run[0]), int(run[-1]) + 1)} == opsets


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [("ADD", "abc"), ("add*", "ab"), ("aten.add.Tensor", "a"), ("torch.ops.aten.addmm.default", "b"), ("*::add", "a")],
)
def test_name_filter(pattern, kept):
    ops = {"a": "aten::add.Tensor", "b": "aten::addmm", "c": "aten::baddbmm", "d": "aten::mul.Tensor"}
    assert "".join(key for key, op in ops.items() if name_matches(op, pattern)) == kept


def test_a_decomposed_operator_is_green_only_with_all_its_parts(table, rows):
    verdicts = [row.support["onnx:20"] for row in table]
    assert all(each.into or "needs no kernel" in each.reason for each in verdicts if each.status == "decomposed")
    inverse = rows["aten::linalg_tensorinv"].support["onnx:20"]
    assert inverse.status == "unsupported" and "aten::linalg_inv_ex" in inverse.reason
    assert "aten::constant_pad_nd on complex tensors" in rows["aten::fft_ifft2"].support["onnx:20"].reason
    assert rows["aten::aminmax"].support["onnx:20"].reason == "only with dim"
    assert rows["aten::chalf"].support["onnx:20"].status == "unsupported"
    assert rows["aten::is_nonzero"].support["onnx:20"].status == "unknown"


def test_torchscripts_arithmetic_on_numbers_does_not_lead_its_name(table):
    sums = [row for row in table if row.op.partition(".")[0] == "aten::add"]
    assert "Tensor" in sums[0].schema
    assert {row.support["onnx:20"].status for row in sums if row.op == "aten::add"} == {"unknown"}
