"""These tests write the tables and the chart of benchmarks/latency.py from results whose ratios are known."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from opcarve.common.records.bench import RuntimeResult
from opcarve.errors import InputError
from opcarve.render.document import json_value


@pytest.fixture(autouse=True)
def importable_scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


def result(rounds=1, **latencies):
    """Return the JSON of a benchmark in which each runtime takes these milliseconds, or fails if they are None."""
    runtimes = {name: RuntimeResult("1", reason="no such kernel") for name in latencies}
    for name, ms in latencies.items():
        if ms:
            runtimes[name] = RuntimeResult("1", latency_ms=ms, round_ms=(ms,) * rounds)
    return {"model": "m", "precision": "float32", "threads": 1, "processor": "A & B", "runtimes": json_value(runtimes)}


def groups_of(results_by_model):
    from latency_results import Results

    results = Results(None)
    for name, measured in results_by_model.items():
        results.add(name, measured)
    return results.groups()


def markdown_of(**results_by_model):
    from latency_tables import markdown

    return markdown(groups_of(results_by_model))


def test_results_merge_and_losses_show(tmp_path):
    from latency_chart import chart
    from latency_results import Results
    from latency_tables import markdown, summary

    path = tmp_path / "latency.json"
    Results(path).add("mlp", result(opcarve=9, onnxruntime=1, aoti=0.1))
    Results(path).add("minilm", result(opcarve=2, onnxruntime=4, openvino=1, executorch=None))
    Results(path).add("mlp", result(opcarve=1, onnxruntime=8))
    Results(path).add("vit", result(opcarve=1, onnxruntime=5))
    Results(path).add("t5", result(opcarve=None, onnxruntime=5))
    groups = Results(path).groups()
    (group,) = groups
    assert group.mean("onnxruntime") == (pytest.approx(4), 2)
    assert group.mean() == (pytest.approx(2), 2)
    assert "0.50× slower  openvino" in summary(groups)
    assert "| minilm | 2 ms | 4 ms | **1 ms** | fails | 2.00× | 0.50× slower |" in markdown(groups)
    assert "opcarve fails on t5" in markdown(groups)
    bars = [element for element in ElementTree.fromstring(chart(groups)) if element.get("class") in ("win", "loss")]
    assert [bar.get("class") for bar in bars] == ["win", "loss", "win", "win"]
    _, half_as_fast, twice_as_fast, _ = bars
    assert half_as_fast.get("width") == twice_as_fast.get("width")


def test_the_chart_puts_the_mean_below_all_of_its_models_and_above_the_others():
    from latency_chart import chart

    names = ["mlp", "swin", "vit"]
    svg = ElementTree.fromstring(chart(groups_of({name: result(opcarve=1, onnxruntime=2) for name in names})))
    labels = [element.text for element in svg if element.text in (*names, "geometric mean")]
    assert labels == ["mlp", "swin", "geometric mean", "vit"]


def test_the_tables_claim_no_more_than_was_measured():
    noisy = result(opcarve=2, onnxruntime=3, aoti=None)
    noisy["runtimes"]["opcarve"] |= {"round_ms": [1, 4], "roofline_share": 0.8}
    noisy["runtimes"]["onnxruntime"]["round_ms"] = [3, 3]
    text = markdown_of(mlp=noisy)
    assert "| 0.75–3.00 | 80% |" in text and "- aoti fails on mlp\n" in text
    assert "Geometric mean" not in text
    text = markdown_of(mlp=noisy, minilm=result(opcarve=1, onnxruntime=6))
    assert "3.00× against the fastest peer (2 models). For 1 of these" in text


@pytest.mark.parametrize(
    ("rounds", "words"),
    [(1, "a single round says nothing"), (3, "3 rounds holds the median ratio with 75%"), (6, "with 97%")],
)
def test_the_confidence_follows_the_number_of_rounds(rounds, words):
    assert words in markdown_of(mlp=result(rounds, opcarve=1, onnxruntime=2))


def test_a_peers_code_is_stated_once_and_a_peer_that_was_not_run_has_no_column():
    def with_costs(our_code_bytes):
        measured = result(opcarve=1, onnxruntime=2)
        measured["runtimes"]["opcarve"] |= {"code_bytes": our_code_bytes, "preparation_s": 2}
        measured["runtimes"]["onnxruntime"]["code_bytes"] = 36e6
        return measured

    text = markdown_of(mlp=with_costs(30e3), minilm=with_costs(50e3))
    assert "| Model | Code: opcarve | Build: opcarve |" in text and "| minilm | 50.0 kB | 2.0 s |" in text
    assert text.count("36.0 MB") == 1 and "aoti" not in text
    assert "onnxruntime" not in markdown_of(mlp=result(opcarve=1, openvino=2))


def test_another_file_is_not_overwritten(tmp_path):
    from latency_results import Results

    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(InputError, match="name another file"):
        Results(tmp_path / "other.json")
