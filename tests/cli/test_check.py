"""These tests cover the output formats of `opcarve check`, its bad input, and its cache."""

import json
import subprocess
import sys

import pytest
import torch

from cases import five_gaps
from cases.edge_cases import Fn

FIVE_GAPS = f"{five_gaps.__file__}:model"


def test_json_has_the_documented_fields(cli):
    done = cli("check", FIVE_GAPS, "-t", "core-aten", "--quick", "--json")
    document = json.loads(done.stdout)
    target = document["targets"]["core-aten"]
    assert (done.returncode, document["format"], document["ok"], target["ok"]) == (1, 1, False, False)
    assert target["gaps"][-1] == {
        "op": "aten::erfinv",
        "written": "torch.erfinv",
        "stage": "convert",
        "reason": "outside the core ATen set: aten::erfinv",
        "evidence": "declared",
        "fix": None,
        "sites": [{"file": five_gaps.__file__, "line": 31, "module": "probit"}],
    }


def test_terminal_and_annotations(cli, monkeypatch):
    shown = cli("check", FIVE_GAPS, "-t", "core-aten", "--quick").stdout
    assert "core-aten  5 gaps (declared)" in shown
    assert "five_gaps.py:31  probit" in shown
    monkeypatch.setenv("GITHUB_WORKSPACE", five_gaps.__file__.rpartition("/cases/")[0])
    lines = cli("check", FIVE_GAPS, "-t", "core-aten", "--quick", "--format", "github").stdout.splitlines()
    assert len(lines) == 5
    assert lines[-1].startswith("::error file=cases/five_gaps.py,line=31,title=core-aten%3A aten%3A%3Aerfinv::")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-t", "tflite"], "choose from delegate, native, "),
        (["-t", "onnx:17"], "choose from 18, 19, 20, 21, 22, 23"),
        (["-t", "onnx-legacy:21"], "choose from 7, 8, "),
        (["-t", "onnxruntime:"], "choose from 18, "),
        (["-t", "executorch:1"], "takes no argument"),
        (["--timeout", "0"], "above 0"),
        (["--rtol", "nan"], "not a tolerance"),
        (["--fix", "out.onnx"], "not a .pt2 file"),
        (["--fix", f"{__file__}/out.pt2"], "not a writable folder"),
        (["--fix", "out.pt2", "--quick"], "leave one of them out"),
    ],
)
def test_bad_usage(cli, arguments, message):
    done = cli("check", "demo", *arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_a_missing_extra_skips_a_default_target_and_stops_a_named_one(cli, monkeypatch):
    for module in ("onnxscript", "executorch"):
        monkeypatch.setitem(sys.modules, module, None)  # This is how Python marks a module as not importable.
    named = cli("check", "demo", "-t", "executorch")
    assert named.returncode == 2
    assert "pip install '.[executorch]'" in named.stderr
    targets = json.loads(cli("check", "demo", "--json").stdout)["targets"]
    assert {name: (target["ok"] is None, bool(target["skipped"])) for name, target in targets.items()} == {
        "onnx:20": (True, True),
        "onnxruntime": (True, True),
        "executorch": (True, True),
        "native": (False, False),
    }


def test_a_model_that_cannot_be_captured_gets_its_own_line(cli, tmp_path):
    source = "import torch\nclass M(torch.nn.Module):\n  def forward(self, x):\n    return x if x.sum() > 0 else -x\n"
    (tmp_path / "branchy.py").write_text(source + "def model():\n  return M(), (torch.ones(2),)\n")
    done = cli("check", f"{tmp_path}/branchy.py:model", "-t", "core-aten")
    assert done.returncode == 2
    assert "branchy.py:4" in done.stderr


def test_a_repeat_imports_no_torch_until_the_file_changes(cli, tmp_path):
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(Fn(torch.erfinv), (torch.rand(2),)), path)
    arguments = "check", str(path), "-t", "core-aten", "--json"
    first = cli(*arguments)
    repeat = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "opcarve", *arguments], capture_output=True, text=True
    )
    assert (repeat.returncode, repeat.stdout) == (1, first.stdout)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in repeat.stderr.splitlines()}
    torch.export.save(torch.export.export(Fn(torch.sin), (torch.rand(2),)), path)
    assert cli(*arguments).returncode == 0
