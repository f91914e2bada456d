"""These tests cover `opcarve ops`: a saved model, the support table, and each output format."""

import csv
import io
import json
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import opcarve
from cases.edge_cases import Fn
from opcarve.common.torch_private.oldest import IS_2_12


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"first": nn.Linear(4, 4)})

    def forward(self, x, index):
        x = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.double().cos().float(), (self.layers["first"](x),))
        return torch.cat([x, x.sin()]).reshape(x.shape[0] * 2, -1)[:, index].topk(1)[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("ops") / "mixed.pt2"
    sizes = {0: torch.export.Dim("rows", max=9)}, None
    torch.export.save(
        torch.export.export(Mixed(), (torch.rand(3, 4), torch.tensor([0, 2])), dynamic_shapes=sizes), path
    )
    return path


def test_the_json_of_a_file_says_what_torch_says_of_it(saved):
    from_json = opcarve.ops(saved).operators
    assert from_json == opcarve.ops(torch.export.load(saved)).operators
    uses = {use.op: use for use in from_json}
    assert (uses["aten::sin"].count, uses["aten::cos"].dtypes) == (2, ("float64",))
    assert uses["aten::index.Tensor"].dtypes == ("float32", "int64")
    assert uses["aten::linear"].sites[0].module == "layers.first"


def test_a_file_is_listed_without_torch(saved):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "opcarve", "ops", saved], capture_output=True, text=True
    )
    assert "aten::linear" in done.stdout
    assert not {"torch", "numpy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    "graph", ["{", "[]", '{"schema_version": {"major": 8}}', '{"schema_version": {"major": 9}}', "[" * 10**5]
)
def test_a_damaged_graph_is_bad_input(cli, tmp_path, graph):
    with zipfile.ZipFile(tmp_path / "bad.pt2", "w") as archive:
        archive.writestr("bad/models/model.json", graph)
    done = cli("ops", tmp_path / "bad.pt2")
    assert (done.returncode, done.stdout) == (2, "")
    assert "export" in done.stderr


def test_core_lists_what_really_runs_with_the_models_lines():
    model = Fn(lambda layer, x: torch.linalg.inv(layer(x)), nn.Linear(3, 3))
    uses = {use.op: use for use in opcarve.ops(model, (torch.rand(3, 3),), core=True).operators}
    checks = set() if IS_2_12 else {"aten::_linalg_check_errors"}
    assert set(uses) == {"aten::permute", "aten::addmm", "aten::linalg_inv_ex", *checks}
    assert uses["aten::addmm"].sites[0].file == __file__


def test_a_models_operators_by_target(cli, saved):
    rows = list(csv.DictReader(io.StringIO(cli("ops", saved, "-t", "core-aten", "--format", "csv").stdout)))
    support = {row["operator"]: row["core-aten"] for row in rows}
    assert (support["aten::sin"], support["aten::linear"]) == ("supported", "decomposed")


def test_the_table_in_each_format(cli):
    chosen = "ops", "-t", "core-aten", "--name", "erf*"
    supported = [row["op"] for row in json.loads(cli(*chosen, "--supported", "--json").stdout)["operators"]]
    unsupported = [
        row["operator"] for row in csv.DictReader(io.StringIO(cli(*chosen, "--unsupported", "--format", "csv").stdout))
    ]
    assert "aten::erf" in supported
    assert "aten::erfinv" in unsupported
    markdown = cli(*chosen, "--format", "markdown").stdout.splitlines()
    assert len(markdown) == 2 + len(supported) + len(unsupported)
    assert "| aten::erf | supported | self: Tensor |  | Tensor |" in markdown
    assert "0 operators" in cli("ops", "-t", "core-aten", "--name", "no such thing").stdout


@pytest.mark.parametrize(
    "arguments",
    [["--supported"], ["-t", "cuda", "--supported", "--unsupported"], ["--core"], ["-t", "onnx:9"], ["missing.pt2"]],
)
def test_bad_usage(cli, arguments):
    done = cli("ops", *arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
