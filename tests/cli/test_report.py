"""These tests cover what `opcarve report` finds and writes. render/test_pages.py opens the pages."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import opcarve

NATIVE_GAPS = f"{Path(__file__).parents[1]}/cases/native_gaps.py:model"


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twin, self.unreached = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.twin.weight = self.first.weight
        self.register_buffer("runs", torch.zeros(1))

    def forward(self, x):
        self.runs += 1
        x = self.twin(self.first(x)) + self.runs
        return torch.cond(x.abs().sum() >= 0, lambda x: x.tanh(), lambda x: self.unreached(x).sin(), (x,))


def test_a_model_with_gaps_gets_its_page_and_one_document(cli, tmp_path):
    page = tmp_path / "né w/r.html"
    done = cli("report", NATIVE_GAPS, "-t", "native", "-o", page, "--json")
    document = json.loads(done.stdout)
    assert (done.returncode, document["format"], document["ok"], document["build"]) == (1, 1, False, None)
    assert len(document["not_built"]["gaps"]) == len(document["check"]["targets"]["native"]["gaps"]) == 5
    assert "return torch.pinverse(x)" in page.read_text(encoding="utf-8")


def test_the_terminal_gives_the_answer_too(cli, tmp_path):
    done = cli("report", NATIVE_GAPS, "-t", "native", "-o", tmp_path / "r.html")
    assert "5 gaps" in done.stdout and "some calls have no native kernel" in done.stdout
    assert f"wrote {tmp_path / 'r.html'}" in done.stderr


def test_shared_weights_count_once_and_only_steps_that_run_are_timed():
    torch.manual_seed(0)
    model = Branching().eval()
    result = opcarve.report(model, (torch.randn(4, 32),), targets="native", threads=1)
    assert result.ok and result.check.targets["native"].evidence == "executed"
    weight_bytes = [(module, size) for kernel in result.kernels for module, size in kernel.weight_bytes.items()]
    assert sum(size for module, size in weight_bytes if module == "first") == 4 * (32 * 32 + 32)
    assert sum(size for module, size in weight_bytes if module == "twin") == 4 * 32
    timed = {kernel.name for kernel in result.timing.kernels}
    assert {"aten::tanh" in kernel.operators for kernel in result.kernels if kernel.name in timed} == {True, False}
    assert [kernel.name in timed for kernel in result.kernels if "aten::sin" in kernel.operators] == [False]
    assert model.runs.item() == 0


def test_a_build_that_fails_verification_is_a_gap_of_native(tmp_path):
    class Chaotic(nn.Module):
        def forward(self, x):
            return torch.sin(torch.exp(3 * x).sum(-1) * 1e6)  # The sum's last bit decides the result.

    torch.manual_seed(0)
    result = opcarve.report(Chaotic(), (torch.randn(64, 500),), targets="native", out=tmp_path / "r.html")
    (gap,) = result.check.targets["native"].gaps
    assert (result.ok, result.check.ok, result.build, gap.stage) == (False, False, None, "wrong")
    assert "the first kernel to diverge" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("report", "absent.pt2", "-o", "model.py"), "is not an .html file"),
        (("report", "absent.pt2", "-o", "model.py/r.html"), "is not a writable folder"),
        (("report", "absent.pt2", "-t", "onxx"), "onxx"),
        (("report", "absent.pt2", "--threads", "-1"), "--threads is -1"),
        (("report", "absent.pt2", "--against", "tflite"), "tflite"),
        (("report", "absent.pt2", "--precision", "int3"), "int3"),
        (("report", "absent.pt2"), "absent.pt2"),
        (("ops", "absent.pt2", "-o", "model.py"), "is not an .html file"),
        (("census", "-o", "model.py/census.html"), "is not a writable folder"),
    ],
)
def test_a_mistake_is_refused_before_the_work_and_costs_no_file(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    earlier = {"model.py": "a model", "report.html": "an earlier page"}
    for name, text in earlier.items():
        Path(name).write_text(text)
    done = cli(*arguments)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == earlier


def test_ops_and_census_write_pages(cli, tmp_path):
    assert cli("ops", "demo", "-o", tmp_path / "ops.html").returncode == 0
    assert "aten::conv2d" in (tmp_path / "ops.html").read_text(encoding="utf-8")
    assert cli("census", "-o", tmp_path / "census.html").returncode == 0
    assert (tmp_path / "census.html").read_text(encoding="utf-8").startswith("<!doctype html>")


def test_a_result_without_a_page_is_refused(tmp_path):
    with pytest.raises(opcarve.InputError, match="a CheckResult has no page"):
        opcarve.write_page(opcarve.check("demo", targets="native"), tmp_path / "check.html")
