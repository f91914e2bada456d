"""Fields, errors and isolation with the real runtimes. No test looks at how fast anything is."""

import dataclasses
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import opcarve
from cases import bench_cases
from opcarve.benchmarking.peer import PEERS
from opcarve.benchmarking.processes import RuntimeProcess
from opcarve.render.bench import print_bench
from torches import HAS_EXECUTORCH, available, with_executorch

BALLAST_BYTES = 600 << 20


def state_of(process_id):
    return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0]


@pytest.fixture(scope="module")
def watched():
    """One benchmark with every peer, and the state of all its processes before each turn."""
    module, args, kwargs = bench_cases.awkward()
    ballast = np.ones(BALLAST_BYTES, np.uint8)
    processes, states, take_turn = {}, [], RuntimeProcess.take_turn

    def watching(self):
        processes[self.peer.name] = self.process_id
        states.extend(map(state_of, processes.values()))
        take_turn(self)

    against = "all" if HAS_EXECUTORCH else available(*PEERS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RuntimeProcess, "take_turn", watching)
        result = opcarve.bench(module, args, kwargs, against=against, threads=2, rounds=2)
    del ballast
    return result, processes, states, args


@pytest.mark.parametrize("name", available("opcarve", *PEERS))
def test_every_runtime_gives_eagers_answer_and_all_figures(watched, name):
    runtime = watched[0].runtimes[name]
    assert (runtime.reason, runtime.mismatch) == (None, None)
    assert runtime.max_error < 1e-4
    assert len(runtime.round_ms) == 2
    assert min(runtime.round_ms) <= runtime.latency_ms <= max(runtime.round_ms)
    assert min(runtime.cold_start_ms, runtime.preparation_s, runtime.code_bytes, runtime.roofline_share) > 0
    assert runtime.contention is None or 0 <= runtime.contention < 1
    assert runtime.version and runtime.settings


@with_executorch
def test_each_has_its_own_process_which_is_stopped_outside_its_turn(watched):
    _, processes, states, _ = watched
    assert len({*processes.values(), os.getpid()}) == 7
    assert set(states) == {"T"}
    assert not any(Path(f"/proc/{each}").exists() for each in processes.values())


@with_executorch
def test_only_the_runtimes_that_need_torch_import_it(watched):
    assert {name for name, each in watched[0].runtimes.items() if each.imports_torch} == {"eager", "aoti", "executorch"}


def test_peak_memory_is_not_the_parents(watched):
    assert 5e6 < watched[0].runtimes["opcarve"].peak_rss_bytes < BALLAST_BYTES / 4


@with_executorch
def test_code_is_the_runtimes_own(watched):
    code = {name: each.code_bytes for name, each in watched[0].runtimes.items()}
    assert code["opcarve"] < 200e3 < code["executorch"] < code["eager"] < code["aoti"]


def test_the_callers_inputs_are_left_alone(watched):
    assert watched[3][1].tolist() == [0, 0, 0, 0]


def test_work_counts_products_and_only_the_rows_that_are_looked_up(watched):
    work = watched[0].work
    weights, inputs, outputs = 4 * (4 * 16 + 16 * 8 + 8), 4 * (2 * 64 + 4) + 8 * 4, 4 * (32 + 4) + 8 * 4
    assert (work.flops, work.bytes) == (2 * 4 * 16 * 8, weights + inputs + outputs)


@with_executorch
def test_the_table_has_a_row_for_each_runtime(watched, capsys):
    print_bench(watched[0])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[2:8]] == ["opcarve", *PEERS]
    assert "GFLOPS" in lines[-2]


def test_the_table_says_when_threads_waited_for_a_core(watched, capsys):
    for contention in (0.01, 0.5):
        ours = dataclasses.replace(watched[0].runtimes["opcarve"], contention=contention)
        print_bench(dataclasses.replace(watched[0], runtimes={"opcarve": ours}))
        assert ("unreliable" in capsys.readouterr().out) == (contention == 0.5)


def test_a_saved_program_through_the_command(cli, tmp_path):
    program = torch.export.export(torch.nn.Linear(4, 2), (torch.randn(3, 4),))
    torch.export.save(program, tmp_path / "net.pt2")
    done = cli("bench", tmp_path / "net.pt2", "--threads", 1, "--rounds", 1, "--json")
    document = json.loads(done.stdout)
    assert (done.returncode, document["format"], document["threads"]) == (0, 1, 1)
    assert list(document["runtimes"]) == ["opcarve", "eager", "onnxruntime"]
    for runtime in document["runtimes"].values():
        assert min(runtime[key] for key in ("latency_ms", "cold_start_ms", "peak_rss_bytes", "code_bytes")) > 0
        assert runtime["max_error"] < 1e-5


def test_a_runtime_that_cannot_take_the_model_gives_a_reason(cli):
    done = cli("bench", "cases.bench_cases:custom", "--threads", 1, "--rounds", 1, "--json")
    runtimes = json.loads(done.stdout)["runtimes"]
    assert done.returncode == 1
    for name in ("opcarve", "onnxruntime"):
        assert "bench_cases" in runtimes[name]["reason"]
        assert runtimes[name]["latency_ms"] is None
    assert runtimes["eager"]["max_error"] == 0


def test_kept_artifacts_are_reused_until_damaged_or_outdated_and_a_crash_is_a_reason(tmp_path, monkeypatch):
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
        if self.peer.name == "onnxruntime":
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


def test_int8_quantises_both_sides_with_a_dynamic_axis(tmp_path):
    torch.manual_seed(0)
    options = {"against": "onnxruntime", "threads": 1, "rounds": 1, "dynamic": ["input:0=1..8"], "keep": tmp_path}
    result = opcarve.bench(torch.nn.Linear(256, 256), (torch.randn(4, 256),), precision="int8", **options)
    for runtime in result.runtimes.values():
        assert "int8" in runtime.settings
        assert 1e-4 < runtime.max_error < 0.1
        assert runtime.mismatch is None and runtime.roofline_share > 0
    assert b"MatMulInteger" in (graph := next(tmp_path.glob("*/model.onnx")).read_bytes()) or b"QuantizeMatMul" in graph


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
    ],
)
def test_bad_input_gets_one_message(cli, option, value, words):
    done = cli("bench", "demo", option, value)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr.splitlines()[-1]
