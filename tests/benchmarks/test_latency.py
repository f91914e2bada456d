"""The tables and the chart, from results whose ratios are known."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from opcarve.common.records.bench import RuntimeResult
from opcarve.errors import InputError
from opcarve.render.document import json_value


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


def result(**latencies):
    runtimes = {
        name: RuntimeResult("1", latency_ms=ms, round_ms=(ms,)) if ms else RuntimeResult("1", reason="no such kernel")
        for name, ms in latencies.items()
    }
    return {"model": "m", "precision": "float32", "threads": 1, "processor": "A & B", "runtimes": json_value(runtimes)}


def test_results_merge_and_losses_show(tmp_path):
    from latency_chart import chart
    from latency_results import Results, markdown, summary

    path = tmp_path / "latency.json"
    Results(path).add("mlp", result(opcarve=9, onnxruntime=1, aoti=0.1))
    Results(path).add("minilm", result(opcarve=2, onnxruntime=4, openvino=1, executorch=None))
    Results(path).add("mlp", result(opcarve=1, onnxruntime=8))
    Results(path).add("vit", result(opcarve=1, onnxruntime=5))
    Results(path).add("t5", result(opcarve=None, onnxruntime=5))
    (group,) = groups = Results(path).groups()
    assert group.mean("onnxruntime") == (pytest.approx(4), 2)
    assert group.mean() == (pytest.approx(2), 2)
    assert "0.50× slower  openvino" in summary(groups)
    assert "| minilm | 2 ms | 4 ms | **1 ms** | fails | 2.00× | 0.50× slower |" in markdown(groups)
    assert "opcarve fails on t5" in markdown(groups)
    bars = [each for each in ElementTree.fromstring(chart(groups)) if each.get("class") in ("win", "loss")]
    assert [each.get("class") for each in bars] == ["win", "loss", "win", "win"]
    assert bars[1].get("width") == bars[2].get("width")


def test_the_tables_claim_no_more_than_was_measured():
    from latency_results import Results, markdown

    results, noisy = Results(None), result(opcarve=2, onnxruntime=3, aoti=None)
    noisy["runtimes"]["opcarve"] |= {"round_ms": [1, 4], "roofline_share": 0.8}
    noisy["runtimes"]["onnxruntime"]["round_ms"] = [3, 3]
    results.add("mlp", noisy)
    text = markdown(results.groups())
    assert "| 0.75–3.00 | 80% |" in text and "- aoti fails on mlp\n" in text
    assert "Geometric mean" not in text
    results.add("minilm", result(opcarve=1, onnxruntime=6))
    assert "3.00× against the fastest peer (2 models). For 1 of these" in markdown(results.groups())


def test_another_file_is_not_overwritten(tmp_path):
    from latency_results import Results

    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(InputError, match="name another file"):
        Results(tmp_path / "other.json")
