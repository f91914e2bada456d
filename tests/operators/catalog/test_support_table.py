"""Tests the support table, and the declared verdicts that `check --quick` shares with it."""

import io
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opcarve
from cases.edge_cases import Fn
from opcarve.common.records.ops import Symbolic
from opcarve.common.records.verdicts import Verdict
from opcarve.operators.catalog.filters import name_matches
from opcarve.operators.catalog.opinfo import sample_calls
from opcarve.operators.vendors.onnx.opsets import opset_text
from sweeps import support_cells
from torches import with_executorch

LEGACY = "torch.onnx._internal.torchscript_exporter"
ALIASES = ("linalg_matmul", "clip", "concat", "multiply", "swapaxes", "arccos", "special_expit", "row_stack")
NAMES = (
    *ALIASES,
    *("topk", "If", "bitwise_and", "erfinv", "batch_norm", "__and__", "nonzero", "_unique2", "_unique", "add"),
    *("linalg_tensorinv", "fft_ifft2", "aminmax", "chalf", "is_nonzero", "linalg_matrix_norm", "conv2d", "lstm_cell"),
    *("adaptive_avg_pool2d", "adaptive_max_pool2d", "scatter_reduce", "Int", "linalg_eigvalsh", "tril_indices"),
)


@pytest.fixture(scope="module")
def schemas():
    return [str(schema) for schema in torch._C._jit_get_all_schemas() if "backward" not in schema.name]


@pytest.fixture(scope="module")
def whole_table(schemas):
    return opcarve.ops().operators


@pytest.fixture(scope="module")
def table():
    """Trying every operator's samples takes minutes, so these stand for all; `make reds` draws from the rest."""
    return opcarve.ops(
        targets=["onnx:20", "onnx-legacy:17", "native"], names=[f"*::{name}" for name in NAMES]
    ).operators


@pytest.fixture(scope="module")
def rows(table):
    return {row.op: row for row in table}


def test_every_forward_overload_has_one_row(whole_table, schemas):
    assert sorted(row.schema for row in whole_table if row.schema) == sorted(schemas)
    assert len(schemas) > 4000


def test_every_legacy_name_has_a_row(whole_table):
    for opset in range(7, 21):
        import_module(f"{LEGACY}.symbolic_opset{opset}")
    names = import_module(f"{LEGACY}.registration").registry.all_functions()
    assert len(names) == 401
    assert names <= {row.op.partition(".")[0] for row in whole_table if row.symbolic}


def test_supported_is_exactly_what_the_exporter_registers(table):
    registry = import_module("torch.onnx._internal.exporter._registration").ONNXRegistry.from_torchlib(20)
    listed = {row.op for row in table}
    supported = {row.op for row in table if row.support["onnx:20"].status == "supported"}
    registered = {name for name in registry.functions if name in listed}
    assert supported == registered - {"aten::is_nonzero"} and len(supported) > 10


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
    assert all(
        verdict.into or "needs no kernel" in verdict.reason for verdict in verdicts if verdict.status == "decomposed"
    )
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


@pytest.mark.parametrize("name", ALIASES)
def test_an_alias_is_green_on_the_legacy_exporter(rows, name):
    row = rows.get(f"aten::{name}.Tensor") or rows[f"aten::{name}"]
    verdict = row.support["onnx-legacy:17"]
    assert (verdict.status, len(verdict.into)) == ("decomposed", 1)
    assert 17 in row.opsets["onnx-legacy"]


def test_support_that_depends_on_arguments_says_on_which(rows):
    for verdict in rows["aten::linalg_matrix_norm.str_ord"].support.values():
        assert verdict.ok and verdict.partial and verdict.reason.startswith("not with ord='nuc': ")
    assert rows["aten::scatter_reduce.two"].support["onnx-legacy:17"].reason.startswith("not with include_self=False")
    assert rows["aten::adaptive_avg_pool2d"].support["onnx-legacy:17"].partial
    assert rows["aten::adaptive_max_pool2d"].support["onnx:20"].partial  # Pooling to one element needs no kernel.
    assert not any(verdict.partial for verdict in rows["aten::conv2d"].support.values())


def test_the_native_column_is_filled(table, rows):
    native = {op: rows[f"aten::{op}"].support["native"] for op in ("conv2d", "lstm_cell", "linalg_eigvalsh")}
    assert [verdict.status for verdict in native.values()] == ["decomposed", "decomposed", "unsupported"]
    assert "aten::convolution" in native["conv2d"].into and "aten::_linalg_eigh" in native["linalg_eigvalsh"].reason
    unknown = {row.op for row in table if row.support["native"].status == "unknown" and sample_calls(row.op)}
    assert unknown <= {"aten::is_nonzero"}
    (explained,) = opcarve.explain("lstm_cell", targets="native").overloads
    assert explained.targets["native"] == native["lstm_cell"]


def quick_gaps(function, *inputs, target="onnx-legacy:17"):
    return opcarve.check(Fn(function), inputs, targets=target, quick=True).targets[target].gaps


def test_a_quick_check_follows_aliases_and_arguments():
    def aliases(x):
        torch.erfinv(x)  # Nothing reads it.
        scale = torch.erfinv(torch.tensor(0.5))  # The exporter computes it.
        return torch.concat([torch.linalg.matmul(x, x).clip(0, 1), torch.multiply(x, scale).swapaxes(0, 1)])

    x = torch.rand(3, 3)
    torch.onnx.export(Fn(aliases), (x,), io.BytesIO(), dynamo=False, opset_version=17)
    assert quick_gaps(aliases, x) == ()
    for target in ("onnx-legacy:17", "onnx:20"):
        assert quick_gaps(lambda x: torch.linalg.matrix_norm(x, "fro"), x, target=target) == ()
        (gap,) = quick_gaps(lambda x: torch.linalg.matrix_norm(x, "nuc"), x, target=target)
        assert gap.op == "aten::linalg_matrix_norm.str_ord"
    assert "traced as aten::erfinv" in quick_gaps(torch.special.erfinv, x)[0].reason


@pytest.mark.parametrize("target", ["cuda", "mps"])
def test_a_device_has_the_kernels_that_only_the_dispatcher_or_another_layout_declares(target):
    (sparse, general) = opcarve.ops(targets=target, names=["aten::_values.default", "prims::abs"]).operators
    assert (sparse.support[target].reason, sparse.support[target].partial) == ("only on sparse tensors", True)
    assert general.support[target].status == "supported"


@pytest.mark.parametrize("count", [4, pytest.param(12, marks=pytest.mark.sweep)])
def test_red_cells_drawn_by_seed_are_refused_by_the_real_tools(count):
    tried, _ = support_cells.sweep("red", count, 0, ["native", "onnx:20", "onnx-legacy:17", "core-aten"])
    assert len(tried) == count and not any(tried.values())


def test_the_sweep_notices_a_false_red(monkeypatch):
    monkeypatch.setattr(support_cells, "table_names", lambda _: ["aten::clip"])
    monkeypatch.setattr(support_cells, "declared_support", lambda *_: Verdict("unsupported"))
    tried, _ = support_cells.sweep("red", 1, 0, ["onnx-legacy:17"])
    assert tried["onnx-legacy:17", "aten::clip"].startswith("takes")


def test_a_command_reads_the_table_from_the_cache_without_torch():
    code = "import sys, opcarve; print(opcarve.ops(targets='core-aten', names='aten::silu'))"
    code += "; print('torch' in sys.modules)"
    first, second = (subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() for _ in range(2))
    table_text = first[0]
    assert "aten::sigmoid" in table_text
    assert (first, second) == ([table_text, "True"], [table_text, "False"])


@with_executorch
def test_executorch_has_the_operators_that_its_own_lowering_finds():
    names = ["aten::pow.Tensor_Scalar", "aten::min.default", "aten::rms_norm", "aten::upsample_bilinear2d.default"]
    rows = opcarve.ops(targets="executorch", names=names, supported=True).operators
    assert {"aten::pow.Tensor_Scalar", "aten::min", "aten::rms_norm", "aten::upsample_bilinear2d"} <= {
        row.op for row in rows
    }
