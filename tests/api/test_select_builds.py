"""These tests take a list on to a runtime's build. The sweep needs EXECUTORCH_CHECKOUT, which `make prove` sets."""

import os
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import yaml

import opcarve
from cases import tiny
from opcarve.capture.pipeline import capture
from opcarve.operators.vendors.executorch.checkout import SUBMODULES, built_runners
from opcarve.operators.vendors.pytorch import torchgen
from torches import with_executorch


@pytest.fixture(scope="module")
def selected(tmp_path_factory):
    out = tmp_path_factory.mktemp("a list") / "ops.yaml"
    return opcarve.select(*tiny.model(), runtime="executorch", out=out), out.with_name("ops.cmake.yaml")


@with_executorch
def test_executorchs_cmake_step_reads_the_second_file(selected, tmp_path):
    from executorch.codegen.tools import gen_oplist

    selection, for_cmake = selected
    assert selection.settings == (f"-DEXECUTORCH_SELECT_OPS_YAML='{for_cmake}'",)
    gen_oplist.gen_oplist(tmp_path / "read.yaml", ops_schema_yaml_path=str(for_cmake))
    read = yaml.safe_load((tmp_path / "read.yaml").read_text())
    assert set(read["operators"]) == {operator.name for operator in selection.operators}


@with_executorch
def test_check_reads_it_too_and_misses_what_was_taken_off(selected, tmp_path):
    _, for_cmake = selected
    assert opcarve.check(*tiny.model(), targets=f"selection:{for_cmake}").ok
    short = tmp_path / "short.yaml"
    short.write_text(for_cmake.read_text().replace("- op: aten::relu.out\n", ""))
    (result,) = opcarve.check(*tiny.model(), targets=f"selection:{short}").targets.values()
    assert [gap.op for gap in result.gaps] == ["aten::relu.out"]


def checkout_with(folder, release, submodules):
    """Lay out the files by which a checkout of ExecuTorch is recognised."""
    for file in ("tools/cmake/Codegen.cmake", *(f"{submodule}/CMakeLists.txt" for submodule in submodules)):
        (folder / file).parent.mkdir(parents=True)
        (folder / file).touch()
    (folder / "version.txt").write_text(release + "\n")
    return folder


@with_executorch
def test_a_checkout_that_cannot_build_is_refused_with_what_to_fetch(tmp_path, monkeypatch):
    installed = version("executorch").partition("+")[0]

    def refusal(checkout, runtime="executorch"):
        with pytest.raises(opcarve.InputError) as caught:
            opcarve.select("never-read.pt2", runtime=runtime, prove=checkout)
        return str(caught.value)

    assert f"git clone --branch v{installed}" in refusal(tmp_path / "nothing")
    assert "is ExecuTorch 0.4.0" in refusal(checkout_with(tmp_path / "old", "0.4.0", SUBMODULES))
    assert f"--depth 1 {SUBMODULES[0]}`" in refusal(checkout_with(tmp_path / "part", installed, SUBMODULES[1:]))
    assert "folder named executorch" in refusal(checkout_with(tmp_path / "other", installed, SUBMODULES))
    whole = checkout_with(tmp_path / "executorch", installed, SUBMODULES)
    assert "--for executorch only" in refusal(whole, "pytorch")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs cmake" in refusal(whole)


def test_a_tracers_dtypes_go_into_pytorchs_list(tmp_path):
    traced = {
        "include_all_non_op_selectives": False,
        "operators": {"aten::ones": {"is_root_operator": False, "include_all_overloads": False}},
        "kernel_metadata": {"clamp_min_scalar_cpu": ["Float"]},
        "custom_classes": ["__torch__.torch.classes.xnnpack.LinearOpContext"],
    }
    file = tmp_path / "traced.yaml"
    file.write_text(yaml.safe_dump(traced))
    selection = opcarve.select(*tiny.model(), runtime="pytorch", traced=file, out=tmp_path / "ops.yaml")
    parsed = torchgen.parse(selection.text)
    assert parsed.is_kernel_dtype_selected("clamp_min_scalar_cpu", "Float")
    assert not parsed.is_kernel_dtype_selected("clamp_min_scalar_cpu", "Double")
    assert {"aten::ones", "aten::linear"} <= parsed.operators.keys() and len(parsed.custom_classes) == 1
    assert selection.settings == (f"-DSELECTED_OP_LIST={tmp_path / 'ops.yaml'}", "-DTRACING_BASED=ON")


@pytest.mark.parametrize("value", [torch.arange(6).view(2, 3), torch.ones(0, 2), torch.tensor(1.5).bfloat16()])
@with_executorch
def test_a_tensor_survives_the_runners_files(value):
    from opcarve.operators.vendors.executorch import proof

    line, _, elements = proof._encoded(value).partition(b"\n")
    order = "".join(f" {axis}" for axis in range(value.dim())).encode()
    torch.testing.assert_close(proof._decoded(line + order + b"\n" + elements), value)


@pytest.mark.sweep
@pytest.mark.skipif("EXECUTORCH_CHECKOUT" not in os.environ, reason="make prove CHECKOUT=... runs it")
@pytest.mark.parametrize("name", ["minilm", "mobilenetv2"])
@with_executorch
def test_a_reduced_runner_equals_eager_and_fails_without_one_operator(name, tmp_path, monkeypatch):
    from models import MODELS

    from opcarve.operators.vendors.executorch import proof

    checkout = Path(os.environ["EXECUTORCH_CHECKOUT"])
    monkeypatch.setenv("OPCARVE_CACHE_DIR", str(checkout.parent / "opcarve-cache"))
    source, shapes = MODELS[name]
    model = capture(source, shapes=shapes)
    runner = opcarve.select(model, runtime="executorch", prove=checkout, out=tmp_path / "ops.yaml").runner
    print(f"{name}: {runner.bytes:,} of {runner.full_bytes:,} bytes")
    assert runner.bytes < runner.full_bytes / 2
    short = (tmp_path / "ops.cmake.yaml").read_text().replace("- op: aten::add.out\n", "")
    (tmp_path / "short.yaml").write_text(short)
    (result,) = opcarve.check(model, targets=f"selection:{tmp_path / 'short.yaml'}").targets.values()
    assert [gap.op for gap in result.gaps] == ["aten::add.out"]
    with built_runners(checkout, short) as runners:
        assert proof.mismatch(runners.reduced, model) == "the runtime has no kernel aten::add.out"
