"""These tests hold each runtime's list against that runtime's own parser, and against what models really call."""

import json
import re
from typing import Any

import pytest
import torch
import yaml
from onnxruntime.tools.reduced_build_config_parser import parse_config
from torch import nn
from torchgen.selective_build.selector import SelectiveBuilder

import opcarve
from cases.edge_cases import CASES
from opcarve.capture.pipeline import capture
from opcarve.common.torch_private.profiling import called_operators
from opcarve.operators.vendors.onnx import exporters
from torches import IS_RECORDED, executorch_case, with_executorch


def names(selection):
    return {operator.name for operator in selection.operators}


def used_by(model, *args):
    with torch.no_grad(), called_operators() as pairs:
        model(*args)
    return {name for name, _ in pairs}


def cnn():
    return CASES["oplist_conv_fused_by_runtime"]()


class Branching(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.cos(), lambda x: x.relu(), (x,))


class SkipsAFullMask(nn.Module):
    def forward(self, x, mask):
        return x.clone() if torch.compiler.is_exporting() or mask.all() else x.masked_fill(mask == 0, 0)


def test_pytorch_list_holds_what_untraced_inputs_use(tmp_path):
    model, args = cnn()
    selection = opcarve.select(model, args, runtime="pytorch", out=tmp_path / "ops.yaml")
    parsed = SelectiveBuilder.from_yaml_path(tmp_path / "ops.yaml")
    assert parsed.operators.keys() == names(selection)
    roots = {name for name in parsed.operators if parsed.is_root_operator(name)}
    assert roots == {"aten::conv2d", "aten::batch_norm", "aten::relu", "aten::max_pool2d"}
    assert {"aten::mkldnn_convolution", "aten::_slow_conv2d_forward", "aten::clamp_min"} <= names(selection)
    assert parsed.is_kernel_dtype_selected("any", "Float") and not parsed.is_operator_selected("aten::relu.out")
    for batch in (1, 3, 40):
        assert used_by(model, torch.randn(batch, 16, 9, 7)) <= names(selection)


def test_a_branch_that_was_not_taken_has_its_inner_operators():
    selection = opcarve.select(Branching(), (torch.ones(2, 2),), runtime="pytorch")
    assert {"aten::relu", "aten::clamp_min", "aten::cos"} <= names(selection)
    assert not [name for name in names(selection) if not name.startswith("aten::")]


def test_a_path_that_only_padding_takes_is_traced():
    selection = opcarve.select(SkipsAFullMask(), (torch.ones(1, 4), torch.ones(1, 4).long()), runtime="pytorch")
    assert "aten::masked_fill_.Scalar" in names(selection)


def test_tracing_leaves_the_model_and_torch_as_they_were():
    model, example = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3)).train(), torch.randn(4, 3)
    original, rng_state, threads = example.clone(), torch.get_rng_state(), torch.get_num_threads()
    selection = opcarve.select(model, (example,), runtime="pytorch")
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()
    assert torch.equal(example, original) and torch.equal(torch.get_rng_state(), rng_state)
    assert torch.get_num_threads() == threads and torch.backends.mkldnn.enabled
    assert any("not traced with batch 1" in line for line in selection.not_proved)


def test_models_merge_in_any_order_and_each_operator_knows_its_users():
    models = [
        (nn.Tanh(), (torch.ones(2),)),
        (nn.Hardshrink(), (torch.ones(2),)),
        (nn.Sequential(nn.Tanh()), (torch.ones(2),)),
    ]
    merged = opcarve.select(models, runtime="pytorch")
    assert merged.text == opcarve.select(models[::-1], runtime="pytorch").text
    operators = yaml.safe_load(merged.text)["operators"]
    assert operators["aten::tanh"]["debug_info"] == ["Sequential", "Tanh"]
    assert operators["aten::hardshrink"]["debug_info"] == ["Hardshrink"]


def test_two_models_of_one_name_both_count():
    models = [(nn.Sequential(layer), (torch.ones(2),)) for layer in (nn.Tanh(), nn.Sigmoid())]
    assert names(opcarve.select(models, runtime="pytorch")) == {"aten::tanh", "aten::sigmoid"}


@pytest.mark.parametrize("name", ["script.pt", "zip.ptl", "flatbuffer.ptl"])
def test_torchscript_files(tmp_path, name):
    model, args = cnn()
    path = tmp_path / name
    script = torch.jit._script.script(model)
    if path.suffix == ".pt":
        script.save(path)
    else:
        script._save_for_lite_interpreter(str(path), _use_flatbuffer=path.stem == "flatbuffer")
    roots_only = opcarve.select(path, runtime="pytorch")
    assert set(torch.jit.export_opnames(script)) <= names(roots_only)
    assert any("NOT TRACED" in line for line in roots_only.not_proved)
    traced = opcarve.select(path, runtime="pytorch", shapes=["input=1x16x6x6"])
    assert used_by(model, *args) | names(roots_only) <= names(traced)
    assert not any("NOT TRACED" in line for line in traced.not_proved)


@pytest.mark.sweep
def test_generated_sources_register_exactly_the_selection(cli, tmp_path):
    torch.export.save(capture(*cnn()).program, tmp_path / "cnn.pt2")
    result = cli("select", tmp_path / "cnn.pt2", "--for", "pytorch", "--generate", tmp_path / "out", "--json")
    document = json.loads(result.stdout)
    selected = {operator["name"].removeprefix("aten::") for operator in document["operators"]}
    schemas = re.findall(r'm\.def\("([\w.]+)\(', (tmp_path / "out/RegisterSchema.cpp").read_text())
    assert set(schemas) == selected | {"get_gradients"}

    def chooses_a_backend(name):
        base, _, overload = name.partition(".")
        schema = str(getattr(getattr(torch.ops.aten, base), overload or "default")._schema)
        options = re.search(
            r"ScalarType\? dtype=\w+, Layout\? layout=\w+, Device\? device=\w+, bool\? pin_memory", schema
        )
        return options and not base.endswith("_like") and not base.startswith("new_")

    kernels = re.findall(r'm\.impl\("aten::([\w.]+)"', (tmp_path / "out/RegisterBackendSelect.cpp").read_text())
    assert set(kernels) == set(filter(chooses_a_backend, selected)) >= {"empty.memory_format"}
    counts = {file["name"]: (file["kept"], file["total"]) for file in document["generated"]}
    kept, totals = zip(counts["RegisterBackendSelect.cpp"], counts["RegisterSchema.cpp"], strict=True)
    assert kept == (len(kernels), len(schemas))
    assert totals[0] > kept[0] and totals[1] > 3000
    if IS_RECORDED:
        assert totals == (81, 3102)


@with_executorch
def test_executorch_dtypes_include_scalars_and_promoted_operands(tmp_path):
    from executorch.codegen.tools.gen_selected_op_variants import write_selected_op_variants

    model, args = CASES["oplist_scalar_and_mixed_dtypes"]()
    opcarve.select(model, args, runtime="executorch", out=tmp_path / "ops.yaml")
    write_selected_op_variants(tmp_path / "ops.yaml", tmp_path)
    header = (tmp_path / "selected_op_variants.h").read_text()
    kept = {
        part.partition('"')[0]: set(re.findall(r"ScalarType::(\w+)", part)) for part in header.split('compare("')[1:]
    }
    assert kept["hardtanh.out"] == {"Float", "Long"}
    assert kept["where.self_out"] == {"Float", "Bool"}
    assert {"Int", "Float"} <= kept["dim_order_ops::_to_dim_order_copy.out"]


@with_executorch
def test_executorch_primitives_come_with_dynamic_shapes_and_a_pte_reads_the_same(tmp_path):
    from opcarve.operators.vendors.executorch import programs

    model, args = CASES["oplist_view_becomes_prim"]()
    fixed = opcarve.select(model, args, runtime="executorch")
    assert names(fixed) == {"aten::relu.out", "aten::permute_copy.out", "aten::addmm.out"}
    first_input, *_ = capture(model, args).inputs
    program = capture(model, args, dynamic={f"{first_input}:0": (1, 8)}).program
    dynamic = opcarve.select(program, runtime="executorch")
    assert names(dynamic) - names(fixed) == {"executorch_prim::et_view.default", "aten::sym_size.int"}
    (tmp_path / "model.pte").write_bytes(programs.lower(program).buffer)
    from_file = opcarve.select(tmp_path / "model.pte", runtime="executorch")
    assert [(op.name, op.types) for op in from_file.operators] == [(op.name, op.types) for op in dynamic.operators]


def test_onnxruntime_covers_what_the_optimiser_adds_for_the_platform(tmp_path):
    arm = opcarve.select(*cnn(), runtime="onnxruntime", platform="arm", out=tmp_path / "arm.config")
    required, types = parse_config(tmp_path / "arm.config", enable_type_reduction=True)
    assert required == {"ai.onnx": {11: {"Conv"}, 12: {"MaxPool"}, 14: {"Relu"}}, "com.microsoft": {1: {"FusedConv"}}}
    assert types.is_typed_registration_needed("ai.onnx", "MaxPool", "float")
    assert not types.is_typed_registration_needed("ai.onnx", "MaxPool", "uint8_t")
    exporters.export(capture(*cnn()).program, tmp_path / "model.onnx")
    here = opcarve.select(tmp_path / "model.onnx", runtime="onnxruntime")
    assert names(arm) <= names(here)
    assert ("com.microsoft.nchwc;1;Conv" in names(here)) == (here.platform == "amd64")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--for", "tflite"], "choose from pytorch, executorch, onnxruntime"),
        (["demo", "--for", "pytorch", "--platform", "arm"], "onnxruntime only"),
        (["demo", "--for", "onnxruntime", "--platform", "mips"], "choose from amd64, arm"),
        (["demo", "--for", "executorch", "--generate", "out"], "pytorch only"),
        (["junk.pte", "--for", "pytorch"], "use --for executorch"),
        executorch_case(["junk.pte", "--for", "executorch"], "is not an ExecuTorch program"),
        (["junk.onnx", "--for", "onnxruntime"], "onnxruntime cannot read junk.onnx"),
        (["junk.ptl", "--for", "pytorch"], "cannot load junk.ptl as TorchScript"),
        (["absent.onnx", "--for", "onnxruntime"], "is not a file"),
    ],
)
def test_bad_input(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for suffix in ("pte", "onnx", "ptl"):
        (tmp_path / f"junk.{suffix}").write_bytes(b"not a model at all")
    result = cli("select", *arguments, "-o", "list")
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "list").exists()


@torch.jit.script
class Squashing:
    def __init__(self, x: torch.Tensor):
        self.x = x

    def __enter__(self):
        self.x = self.x.erf()

    def __exit__(self, kind: Any, value: Any, traceback: Any):
        self.x.tanh_()


class WithBlocks(nn.Module):
    def forward(self, x):
        with torch.no_grad(), Squashing(x):
            return torch.jit.wait(torch.jit.fork(torch.relu, x)) if x.dim() == 1 else x.cos()


def test_a_torchscript_file_with_a_with_block(tmp_path):
    path = tmp_path / "net.pt"
    torch.jit.script(WithBlocks()).save(path)
    listed = opcarve.select([str(path)], runtime="pytorch").operators
    roots = {operator.name for operator in listed if operator.root}
    assert {"aten::relu", "aten::cos", "aten::erf", "aten::tanh_", "aten::set_grad_enabled"} <= roots
    assert "aten::clamp_min" in names(opcarve.select(path, runtime="pytorch", shapes=["x=3"]))
