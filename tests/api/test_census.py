"""These tests take the census of a bare torch, and of one with a Python and a C++ extension."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opcarve
from opcarve.operators.catalog.snapshots import read_snapshot, runs_on_cpu
from opcarve.render.census import Folding, folded, print_census
from opcarve.render.document import to_json
from torches import on_recorded_torch

EXTENSION = """
import torch

library = torch.library.Library("shop", "DEF")
library.define("served(Tensor x) -> Tensor")
library.define("served.twice(Tensor x) -> Tensor")
library.define("unserved(Tensor x) -> Tensor")
library.impl("served", lambda x: x, "CPU")
library.impl("served", lambda x: x, "AutocastMPS")
library.impl("served.twice", lambda x: x, "CompositeImplicitAutograd")
library.impl("unserved", lambda x: x, "BackendSelect")
aten = torch.library.Library("aten", "IMPL")
aten.impl("relu", lambda x: x, "CPU")
backend = torch.library.Library("_", "IMPL")
backend.fallback(lambda *args: None, "PrivateUse1")
"""
LIBRARY = """
#include <torch/csrc/stable/library.h>
static void nothing(StableIValue*, uint64_t, uint64_t) {}
STABLE_TORCH_LIBRARY(compiled, m) { m.def("nothing() -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(compiled, CPU, m) { m.impl("nothing", &nothing); }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("census")


@pytest.fixture(scope="module")
def bare(folder):
    return opcarve.census(key="cpu", out=folder / "bare.json")


@pytest.fixture(scope="module")
def extended(folder):
    (folder / "shop.py").write_text(EXTENSION)
    (folder / "compiled.cpp").write_text(LIBRARY)
    torch_folder = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include", f"-L{torch_folder}/lib", "-ltorch_cpu"]
    subprocess.run(["c++", folder / "compiled.cpp", "-o", folder / "compiled.so", *flags], check=True)
    return opcarve.census(folder / "shop.py", folder / "compiled.so", key="CPU", out=folder / "extended.json")


def changed_counts(before, after):
    changes = {key: after.get(key, 0) - before.get(key, 0) for key in before | after}
    return {key: change for key, change in changes.items() if change}


@on_recorded_torch
def test_a_bare_torch_whatever_this_process_has_imported(bare):
    assert (bare.schemas, bare.implementations, len(bare.by_dispatch_key)) == (3598, 16532, 45)
    assert (bare.python_implementations, bare.python_schemas, bare.inactive_implementations) == (1774, 131, 636)


def test_the_counts_add_up(bare):
    assert sum(bare.by_dispatch_key.values()) == bare.implementations
    assert sum(bare.by_namespace.values()) == bare.schemas
    assert bare.versions["torch"] == torch.__version__


def test_an_extension_moves_each_count_by_what_it_registers(bare, extended):
    assert extended.schemas - bare.schemas == 4
    assert extended.implementations - bare.implementations == 5
    assert extended.python_schemas - bare.python_schemas == 3
    assert extended.python_implementations - bare.python_implementations == 5
    assert extended.inactive_implementations - bare.inactive_implementations == 1
    keys = {"CPU": 2, "AutocastMPS": 1, "CompositeImplicitAutograd": 1, "BackendSelect": 1}
    assert changed_counts(bare.by_dispatch_key, extended.by_dispatch_key) == keys
    assert changed_counts(bare.python_by_dispatch_key, extended.python_by_dispatch_key) == keys
    assert changed_counts(bare.by_namespace, extended.by_namespace) == {"shop": 3, "compiled": 1}
    assert changed_counts(bare.python_by_namespace, extended.python_by_namespace) == {"shop": 3}
    assert set(extended.backend_fallbacks) - set(bare.backend_fallbacks) == {"PrivateUse1"}
    assert (extended.imports, extended.libraries) == (("shop.py",), ("compiled.so",))


def test_the_changes_are_those_that_diff_finds_in_the_snapshots(folder, bare, extended):
    for changes in extended.changes, opcarve.diff(folder / "bare.json", folder / "extended.json"):
        assert changes.added == ("compiled::nothing", "shop::served", "shop::served.twice", "shop::unserved")
        assert [(change.op, change.key) for change in changes.kernels_overridden] == [("aten::relu", "CPU")]
        assert changes.kernels_overridden[0].source.startswith("shop.py:")
        assert (len(changes.kernels_gained), changes.fallbacks_gained) == (5, ("PrivateUse1",))
        assert not (changes.removed or changes.kernels_lost or changes.same)
    assert opcarve.diff(folder / "bare.json", folder / "bare.json").same


def test_missing_counts_composites_but_not_backend_select(bare, extended):
    assert set(extended.coverage.missing) - set(bare.coverage.missing) == {"shop::unserved"}
    assert "aten::cudnn_convolution" in bare.coverage.missing
    assert "aten::linear" not in bare.coverage.missing
    assert bare.coverage.kernel + bare.coverage.composite + len(bare.coverage.missing) == bare.schemas


def test_a_snapshot_answers_as_the_live_dispatcher_does(extended):
    snapshot = extended.snapshot
    assert tuple(name for name in snapshot.operators if not runs_on_cpu(snapshot, name)) == extended.coverage.missing


def test_a_snapshot_reads_back_whole_and_holds_no_local_path(folder, extended):
    assert read_snapshot(folder / "extended.json") == extended.snapshot
    text = (folder / "extended.json").read_text()
    assert not [path for path in (str(folder), sys.prefix, "site-packages", '"/') if path in text]


def test_the_terminal_folds_and_json_does_not(bare, capsys):
    assert folded({"a": 51, "b": 50, "c": 1}, 50) == [("a", 51), ("The Rest", 51)]
    counts = dataclasses.replace(bare, coverage=None)
    print_census(counts, Folding(50, 20))
    printed = capsys.readouterr().out
    assert "The Rest" in printed and "SparseMeta" not in printed
    print_census(counts, Folding(0, 0))
    printed = capsys.readouterr().out
    assert "The Rest" not in printed and all(key in printed for key in bare.by_dispatch_key)
    document = json.loads(to_json(bare))
    assert document["by_dispatch_key"] == bare.by_dispatch_key and "snapshot" not in document


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--missing"], "--key CPU --missing"),
        (["--key", "CUAD"], "try CUDA"),
        (["--import", "no_such_module"], "there is no module no_such_module"),
        (["--load-library", __file__], "cannot load"),
    ],
)
def test_bad_input(cli, tmp_path, arguments, message):
    result = cli("census", *arguments, "-o", tmp_path / "out.json")
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert not list(tmp_path.iterdir())
