"""Tests the target `selection:FILE`, with lists for result runtime."""

import dataclasses
import json

import pytest
import torch
import yaml

import opcarve
from cases.edge_cases import CASES
from opcarve.capture.pipeline import capture
from opcarve.common.records.select import Need
from opcarve.operators.handlers import registry
from opcarve.operators.oplists import ort_config, runtimes, selective_yaml
from opcarve.operators.oplists.read import parse_list, read_list
from opcarve.operators.oplists.shortfall import shortfall
from torches import available, executorch_case, with_executorch

RUNTIMES = available("pytorch", "executorch", "onnxruntime")


@pytest.fixture(scope="module")
def model():
    return capture(*CASES["oplist_conv_fused_by_runtime"]())


@pytest.fixture(scope="module")
def lists(model, tmp_path_factory):
    paths = {runtime: tmp_path_factory.mktemp("lists") / runtime for runtime in RUNTIMES}
    for runtime, path in paths.items():
        opcarve.select(model.module, model.args, runtime=runtime, out=path)
    return paths


def without(oplist, name):
    """Return the list's text without one entry."""
    writer = ort_config if oplist.runtime == "onnxruntime" else selective_yaml
    entries = {listed: entry for listed, entry in oplist.entries.items() if listed != name}
    return writer.write(dataclasses.replace(oplist, entries=entries))


def findings_for(model, tmp_path, text):
    (tmp_path / "list").write_text(text)
    return registry.get(f"selection:{tmp_path / 'list'}").judge(model)


@with_executorch
def test_check_passes_a_list_of_its_own_and_names_a_removed_entry(model, lists, tmp_path):
    torch.ones(1 << 20).sin()  # The worker is forked from a process that has OpenMP threads.
    removed = {"pytorch": "aten::clamp_min", "executorch": "aten::relu.out", "onnxruntime": "ai.onnx;12;MaxPool"}
    for runtime, name in removed.items():
        (tmp_path / runtime).write_text(without(read_list(lists[runtime]), name))
    targets = [f"selection:{path}" for runtime in RUNTIMES for path in (lists[runtime], tmp_path / runtime)]
    results = list(opcarve.check(model.module, model.args, targets=targets, timeout=120).targets.values())
    assert [result.ok for result in results] == [True, False] * 3
    shortened = results[1::2]
    assert [[gap.op for gap in result.gaps] for result in shortened] == [[name] for name in removed.values()]
    assert [result.gaps[0].sites[0].module for result in shortened] == ["2", "2", "3"]
    assert "the kernel of aten::relu calls it" in shortened[0].gaps[0].reason


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_every_single_entry_is_missed(model, lists, runtime):
    oplist = read_list(lists[runtime])
    needs = runtimes.requirements(model, oplist.stamp).needs
    for name in oplist.entries:
        shorter = parse_list(without(oplist, name), "list")
        assert {need.name for need in needs if shortfall(shorter, need)} == {name}


def test_a_foreign_list_is_held_to_the_default_run_only(model, lists, tmp_path):
    text = without(read_list(lists["onnxruntime"]), "ai.onnx;14;Relu")
    assert [gap.op for gap in findings_for(model, tmp_path, text).gaps] == ["ai.onnx;14;Relu"]
    findings = findings_for(model, tmp_path, text.partition("\n")[2])
    assert (findings.gaps, [remark.op for remark in findings.remarks]) == ((), ["ai.onnx;14;Relu"])


def test_a_pytorch_list_that_keeps_no_dtype(model, lists, tmp_path):
    document = yaml.safe_load(lists["pytorch"].read_text()) | {"include_all_non_op_selectives": False}
    gaps = findings_for(model, tmp_path, yaml.safe_dump(document | {"kernel_metadata": {"a_kernel": ["Long"]}})).gaps
    assert "aten::conv2d" in [gap.op for gap in gaps]
    assert all("keeps no Float kernel" in gap.reason for gap in gaps)


def test_a_flat_list_is_compared_with_namespaces(model, tmp_path):
    roots = "aten::conv2d\naten.batch_norm.default\naten::max_pool2d\n"
    findings = findings_for(model, tmp_path, roots + "aten::relu\n")
    assert not findings.gaps and "aten::clamp_min" in [remark.op for remark in findings.remarks]
    assert [gap.op for gap in findings_for(model, tmp_path, roots + "mine::relu\n").gaps] == ["aten::relu"]


EDGE = "operators:\n  aten::relu.out: {}\net_kernel_metadata:\n  aten::relu.out: [%s]\n"
RELU = Need("aten::relu.out", "", types=frozenset({"v1/6;0|6;0"}))
POOL = Need("ai.onnx;12;MaxPool", "", types=frozenset({"inputs 0: float"}))
ADD = Need("ai.onnx;14;Add", "", types=frozenset({"inputs 0: int64_t"}))


@pytest.mark.parametrize(
    ("text", "need", "problem"),
    [
        executorch_case(EDGE % "default", RELU, None),
        executorch_case(EDGE % "'v1/6;'", RELU, None),
        executorch_case(EDGE % "'v1/3;0|3;0'", RELU, "without the dtype Float"),
        executorch_case("operators:\n  aten::relu.out: {}\n", RELU, "no et_kernel_metadata"),
        ("operators:\n  aten::sum: {}\n", Need("aten::sum.dim_IntList", ""), None),
        (
            "operators:\n  aten::sum: {include_all_overloads: false}\n",
            Need("aten::sum.dim_IntList", ""),
            "only aten::sum",
        ),
        ("include_all_operators: true\n", Need("aten::sum", ""), None),
        ("ai.onnx;20;MaxPool", POOL, None),
        ("ai.onnx;11;MaxPool", POOL, "has only ai.onnx;11;MaxPool"),
        ('ai.onnx;12;MaxPool{"inputs": {"0": ["uint8_t"]}}', POOL, "without the type float"),
        ('ai.onnx;12;MaxPool{"inputs": {"0": []}}', POOL, "without the type float"),
        ("!globally_allowed_types;double\nai.onnx;12;MaxPool", POOL, "without the type float"),
        ('ai.onnx;14;Add{"inputs": {"0": ["float"]}}', ADD, None),
        ("!no_ops_specified_means_all_ops_are_required", POOL, None),
    ],
)
def test_each_build_s_own_rules(text, need, problem):
    reason = shortfall(parse_list(text, "list"), need)
    if problem is None:
        assert reason is None
    else:
        assert problem in reason


@with_executorch
def test_quick_knows_root_operators_and_admits_the_rest(cli, lists):
    targets = [f"selection:{lists[runtime]}" for runtime in ("pytorch", "executorch")]
    document = json.loads(cli("check", "demo", "--quick", "--json", "-t", targets[0], "-t", targets[1]).stdout)
    assert [document["targets"][target]["ok"] for target in targets] == [False, None]
    assert "aten::gelu" in [gap["op"] for gap in document["targets"][targets[0]]["gaps"]]


@pytest.mark.parametrize(
    ("target", "message"),
    [("selection", "selection:FILE"), ("selection:absent", "cannot read absent"), ("snapshot", "snapshot:FILE")],
)
def test_bad_input(cli, target, message):
    result = cli("check", "demo", "-t", target)
    assert result.returncode == 2
    assert message in result.stderr
