"""These tests run a model through ordered handlers with `opcarve run`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from cases import native_gaps

MODEL = f"{native_gaps.__file__}:model"


def test_plan_profile_trace_and_cache(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OPCARVE_CACHE_DIR", str(tmp_path / "cache"))
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(1))
    np.savez(tmp_path / "in.npz", x.numpy())
    files = "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz", "--trace", tmp_path / "trace.json"
    cold = cli("run", MODEL, "--plan", "--profile", *files)
    assert cold.returncode == 0 and "compiling" in cold.stderr
    assert "revised from aten::add.Tensor" in cold.stdout and "delegate: not a delegate call" in cold.stdout
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["output"], native_gaps.model()[0](x).detach(), atol=1e-4)
    assert "partitions: " in cold.stdout
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"piece 0: native", "matmul_0", "aten::pinverse"} <= {event["name"] for event in events}

    warm = cli("run", MODEL, "--profile", "--json")
    profile = json.loads(warm.stdout)["profile"]
    assert "compiling" not in warm.stderr
    assert native_gaps.Whiten.forward.__code__.co_firstlineno + 1 in {line["line"] for line in profile["lines"]}
    by_line, by_kernel = (sum(row["milliseconds"] for row in profile[part]) for part in ("lines", "kernels"))
    assert 0 < by_line == pytest.approx(by_kernel) and by_kernel <= profile["milliseconds"]

    stored = json.loads(cli("cache", "--json").stdout)["sections"][0]
    assert stored["entries"] == sum(partition["handler"] == "native" for partition in profile["pieces"])
    assert json.loads(cli("cache", "clear", "--json").stdout)["removed_bytes"] == stored["bytes"]


@pytest.mark.parametrize(
    ("order", "code", "text"),
    [
        ("delegate", 1, "12 calls have no kernel"),
        ("nativ", 2, "choose from"),
        ("aten,aten", 2, "twice"),
        ("", 2, "choose"),
    ],
)
def test_a_bad_order(cli, order, code, text):
    done = cli("run", MODEL, "--handlers", order)
    assert done.returncode == code and text in done.stderr


def test_the_example_handler_installs_and_takes_its_place(tmp_path, monkeypatch):
    source = shutil.copytree(Path(__file__).parents[2] / "examples" / "custom_handler", tmp_path / "source")
    install = "install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site", source
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    command = sys.executable, "-m", "opcarve", "run", MODEL, "--no-static-kernels", "--json"
    result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert result["plan"]["handlers"] == ["delegate", "native", "numpy-inverse", "aten"]
    assert result["plan"]["calls"][1]["handler"] == "numpy-inverse"
    model, examples = native_gaps.model()
    assert result["outputs"][0]["first"] == pytest.approx(model(*examples).flatten()[:6].tolist(), abs=1e-4)
