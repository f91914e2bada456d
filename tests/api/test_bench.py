"""These tests check the figures, errors and isolation of the real runtimes. None looks at how fast anything is."""

import dataclasses
import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import opcarve
import speedups
from cases import bench_cases
from opcarve.benchmarking.peer import PEERS, installed_peers
from opcarve.benchmarking.processes import RuntimeProcess
from opcarve.render.bench import print_bench
from torches import available, with_executorch

BALLAST_BYTES = 600 << 20
STOPPED = "T"
QUICK_PEERS = available(*(peer for peer in PEERS if peer != "aoti"))
"""AOTInductor takes as long to compile the model as all of these do, so a sweep measures it."""


def state_of(process_id):
    return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0]


@pytest.fixture(scope="module", autouse=True)
def warm_exporters():
    """Load the ONNX exporter here once, since every preparation is a fork that would load it for itself."""
    speedups.warm_up()


@pytest.fixture
def one_cold_start(monkeypatch):
    monkeypatch.setattr("opcarve.benchmarking.processes.COLD_STARTS", 1)


@pytest.fixture(scope="module")
def watched():
    """Run one benchmark with all the quick peers, and note the state of all its processes before each turn."""
    module, args, kwargs = bench_cases.awkward()
    ballast = np.ones(BALLAST_BYTES, np.uint8)
    process_ids, states = {}, []
    take_turn = RuntimeProcess.take_turn

    def watching(self):
        process_ids[self.name] = self.process_id
        states.extend(map(state_of, process_ids.values()))
        take_turn(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RuntimeProcess, "take_turn", watching)
        result = opcarve.bench(module, args, kwargs, against=QUICK_PEERS, threads=2, rounds=2)
    del ballast
    return SimpleNamespace(result=result, process_ids=process_ids, states=states, args=args)


def assert_right_with_all_figures(runtime):
    assert (runtime.reason, runtime.mismatch) == (None, None)
    assert runtime.max_error < 1e-4
    assert len(runtime.round_ms) == 2
    assert min(runtime.round_ms) <= runtime.latency_ms <= max(runtime.round_ms)
    assert min(runtime.cold_start_ms, runtime.preparation_s, runtime.code_bytes, runtime.roofline_share) > 0
    assert runtime.contention is None or 0 <= runtime.contention < 1
    assert runtime.version and runtime.settings


@pytest.mark.parametrize("name", ["opcarve", *QUICK_PEERS])
def test_every_runtime_gives_eagers_answer_and_all_figures(watched, name):
    assert_right_with_all_figures(watched.result.runtimes[name])


@pytest.mark.sweep
def test_aoti_gives_eagers_answer_and_adds_its_own_code_to_torchs():
    runtimes = opcarve.bench(*bench_cases.awkward(), against="eager,aoti", threads=2, rounds=2).runtimes
    assert_right_with_all_figures(runtimes["aoti"])
    assert runtimes["aoti"].imports_torch and runtimes["aoti"].code_bytes > runtimes["eager"].code_bytes


@with_executorch
def test_all_names_every_peer_once():
    assert [peer.name for peer in installed_peers(["eager, all", "opcarve"])] == list(PEERS)


def test_every_runtime_has_its_own_process_which_is_stopped_outside_its_turn(watched):
    assert len({*watched.process_ids.values(), os.getpid()}) == len(watched.result.runtimes) + 1
    assert set(watched.states) == {STOPPED}
    assert not any(Path(f"/proc/{process_id}").exists() for process_id in watched.process_ids.values())


@with_executorch
def test_only_the_runtimes_that_need_torch_import_it(watched):
    importers = {name for name, runtime in watched.result.runtimes.items() if runtime.imports_torch}
    assert importers == {"eager", "executorch"}


def test_peak_memory_is_not_the_parents(watched):
    assert 5e6 < watched.result.runtimes["opcarve"].peak_rss_bytes < BALLAST_BYTES / 4


@with_executorch
def test_code_is_the_runtimes_own(watched):
    code = {name: runtime.code_bytes for name, runtime in watched.result.runtimes.items()}
    assert code["opcarve"] < 200e3 < code["executorch"] < code["eager"]


def test_the_callers_inputs_are_left_alone(watched):
    _, overwritten = watched.args
    assert overwritten.tolist() == [0, 0, 0, 0]


def test_work_counts_matmuls_and_only_the_rows_that_are_looked_up(watched):
    work = watched.result.work
    weights = 4 * (4 * 16 + 16 * 8 + 8)
    inputs = 4 * (2 * 64 + 4) + 8 * 4
    outputs = 4 * (32 + 4) + 8 * 4
    assert (work.flops, work.bytes) == (2 * 4 * 16 * 8, weights + inputs + outputs)


def test_the_table_has_a_row_for_each_runtime(watched, capsys):
    print_bench(watched.result)
    lines = capsys.readouterr().out.splitlines()
    names = ["opcarve", *QUICK_PEERS]
    assert [line.split()[0] for line in lines[2 : 2 + len(names)]] == names
    assert "GFLOPS" in lines[-2]


def test_the_table_says_when_threads_waited_for_a_core(watched, capsys):
    for contention in (0.01, 0.5):
        ours = dataclasses.replace(watched.result.runtimes["opcarve"], contention=contention)
        print_bench(dataclasses.replace(watched.result, runtimes={"opcarve": ours}))
        assert ("unreliable" in capsys.readouterr().out) == (contention == 0.5)


def test_a_saved_program_with_a_dynamic_axis_is_quantised_on_both_sides(cli, tmp_path, one_cold_start):
    torch.manual_seed(0)
    rows = [{0: torch.export.Dim("rows", min=1, max=8)}]
    program = torch.export.export(torch.nn.Linear(256, 256), (torch.randn(4, 256),), dynamic_shapes=rows)
    torch.export.save(program, tmp_path / "net.pt2")
    options = "--threads", 1, "--rounds", 1, "--precision", "int8", "--keep", tmp_path / "kept"
    done = cli("bench", tmp_path / "net.pt2", *options, "--json")
    document = json.loads(done.stdout)
    runtimes = document["runtimes"]
    assert (done.returncode, document["format"], document["threads"]) == (0, 1, 1)
    assert list(runtimes) == ["opcarve", "eager", "onnxruntime"]
    for runtime in runtimes.values():
        assert min(runtime[key] for key in ("latency_ms", "cold_start_ms", "peak_rss_bytes", "code_bytes")) > 0
        assert runtime["mismatch"] is None and runtime["roofline_share"] > 0
    assert runtimes["eager"]["max_error"] < 1e-5
    for name in ("opcarve", "onnxruntime"):
        assert "int8" in runtimes[name]["settings"]
        assert 1e-4 < runtimes[name]["max_error"] < 0.1
    graph = next(tmp_path.glob("kept/*/model.onnx")).read_bytes()
    assert b"MatMulInteger" in graph or b"QuantizeMatMul" in graph


def test_a_runtime_that_cannot_take_the_model_gives_a_reason(cli, one_cold_start):
    done = cli("bench", "cases.bench_cases:custom", "--threads", 1, "--rounds", 1, "--json")
    runtimes = json.loads(done.stdout)["runtimes"]
    assert done.returncode == 1
    for name in ("opcarve", "onnxruntime"):
        assert "bench_cases" in runtimes[name]["reason"]
        assert runtimes[name]["latency_ms"] is None
    assert runtimes["eager"]["max_error"] == 0


def test_kept_artifacts_are_reused_until_damaged_or_outdated_and_a_crash_is_a_reason(
    tmp_path, monkeypatch, one_cold_start
):
    module, examples = torch.nn.Linear(64, 64), (torch.randn(2, 64),)

    def prepared():
        with opcarve.Benchmark(module, examples, against="onnxruntime", keep=tmp_path) as benchmark:
            assert benchmark.prepare(1) == {"onnxruntime": None}
        return sorted(tmp_path.glob("*/weights"))

    (weights,) = prepared()
    weights.write_bytes(b"")
    assert prepared() == [weights] and weights.stat().st_size

    take_turn = RuntimeProcess.take_turn

    def crashing(self):
        if self.name == "onnxruntime":
            os.kill(self.process_id, signal.SIGKILL)
        take_turn(self)

    with opcarve.Benchmark(module, examples, against="onnxruntime", keep=tmp_path) as benchmark:
        first = benchmark.measure(1, rounds=1).runtimes
        monkeypatch.setattr(RuntimeProcess, "take_turn", crashing)
        second = benchmark.measure(2, rounds=1).runtimes
    recorded = json.loads(weights.with_name("artifact.json").read_text())["seconds"]
    assert (first["onnxruntime"].preparation_reused, first["onnxruntime"].preparation_s) == (True, recorded)
    assert not first["opcarve"].preparation_reused
    assert second["opcarve"].preparation_s == first["opcarve"].preparation_s
    assert "SIGKILL" in second["onnxruntime"].reason
    assert second["opcarve"].latency_ms

    with torch.no_grad():
        module.bias += 1
    assert len(prepared()) == 2


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("--against", "eager,tvm", "no peer 'tvm'; choose from eager"),
        ("--threads", "-1", "--threads is -1"),
        ("--rounds", "0", "--rounds is 0"),
        ("--precision", "int3", "choose from float32, float16"),
        ("--cpu", "z80", "unknown --cpu"),
        ("--keep", __file__, "cannot keep artifacts"),
        ("--shape", "nothing=1x2", "nothing"),
        ("--dynamic", "nothing:0=1..2", "nothing"),
    ],
)
def test_bad_input_gets_one_message(cli, option, value, words):
    done = cli("bench", "demo", option, value)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr.splitlines()[-1]
