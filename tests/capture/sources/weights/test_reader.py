"""A checkpoint in each form gives its reference's logits, and one that cannot is refused by name."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from capture.refusals import refusal
from capture.sources.weights.quantised_checkpoints import (
    SIZES,
    compress,
    edit_quantisation,
    edit_tensors,
    logits,
    pack_rows,
    quantise,
)
from opcarve.capture.pipeline import capture
from opcarve.capture.sources.huggingface import skeleton_of
from opcarve.capture.sources.pretrained import Pretrained
from opcarve.capture.sources.weights.quantisation import unpack
from tasks.generate import checkpoints
from tasks.recipes import edit_json

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
DOWN = "model.layers.0.mlp.down_proj"


def load(folder):
    loaded = Pretrained(str(folder)).load()
    assert not loaded.missing and not loaded.unexpected
    return loaded.model


def weights_of(folder):
    pretrained = Pretrained(str(folder))
    return pretrained.weights(skeleton_of("AutoModelForCausalLM", pretrained.load_config()))


def linear(**weights):
    return {"group_0": {"targets": ["Linear"], "weights": weights}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    checkpoints.save(folder := tmp_path_factory.mktemp("llama"), "llama", SIZES)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@given(bits=st.sampled_from([2, 3, 4, 8]), rows=st.integers(1, 3), words=st.integers(1, 3), seed=st.integers(0, 999))
def test_unpacking_undoes_packing(bits, rows, words, seed):
    codes = torch.randint(2**bits, (rows, 32 * words), generator=torch.Generator().manual_seed(seed))
    assert torch.equal(unpack(pack_rows(codes, bits), bits).long(), codes)
    assert torch.equal(unpack(pack_rows(codes, bits).T.contiguous().T, bits).long(), codes)


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ,
        GPTQ | {"desc_act": True},
        GPTQ | {"bits": 2, "checkpoint_format": "gptq_v2"},
        GPTQ | {"bits": 3, "group_size": 16},
        GPTQ | {"bits": 8, "group_size": -1},
        GPTQ | {"dynamic": {r"+:.*\.mlp\..*": {"bits": 8}}},
        AWQ,
        AWQ | {"version": "gemv"},
        FP8 | {"weight_block_size": [48, 48]},
        {"quant_method": "fp8", "activation_scheme": "static"},
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        {"quant_method": "fbgemm_fp8"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_codes_give_the_logits_of_the_weights_that_they_stand_for(folder, settings):
    reference = quantise(folder, settings)
    assert torch.equal(logits(load(folder)), logits(reference))


@pytest.mark.parametrize(
    ("model_type", "sizes", "settings"),
    [
        ("gpt2", {"n_embd": 64, "n_inner": 64, "n_layer": 1, "n_head": 2}, GPTQ),
        ("mixtral", SIZES | {"num_local_experts": 3}, AWQ),
    ],
    ids=["transposed", "fused"],
)
def test_layers_that_are_not_linear_take_their_codes_too(tmp_path, model_type, sizes, settings):
    checkpoints.save(tmp_path, model_type, sizes)
    reference = quantise(tmp_path, settings)
    assert torch.equal(logits(load(tmp_path)), logits(reference))


def test_fp8_gives_the_logits_of_transformers(folder):
    quantise(folder, FP8)
    dequantised = transformers.FineGrainedFP8Config(weight_block_size=[16, 32], dequantize=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=dequantised)
    assert torch.equal(logits(load(folder)), logits(reference))


@pytest.mark.parametrize(
    "groups",
    [
        linear(**INT4),
        linear(**INT4, symmetric=False),
        linear(num_bits=3, strategy="channel"),
        linear(num_bits=8, type="float", strategy="tensor"),
        linear(num_bits=8, type="float", strategy="block", block_structure=[16, 32]),
        linear(**INT4)
        | {"group_1": {"targets": ["re:.*mlp.*proj"], "weights": {"num_bits": 8, "strategy": "channel"}}},
        {"group_0": {"targets": ["Linear", "Embedding"], "weights": INT4}},
    ],
    ids=["int4", "asymmetric", "int3", "fp8", "fp8-blocks", "mixed", "embeddings"],
)
def test_compressed_tensors_give_the_logits_of_their_library(tmp_path, groups):
    reference = compress(tmp_path, groups)
    torch.testing.assert_close(logits(load(tmp_path)), logits(reference))


@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16"])
def test_floats_of_4_bits_are_the_weights_of_their_library(tmp_path, preset):
    reference = compress(tmp_path, {preset: ["Linear"]}, dtype=torch.bfloat16)
    logits(reference)  # The library decompresses a model on its first call.
    assert torch.equal(load(tmp_path).get_submodule(DOWN).weight, reference.get_submodule(DOWN).weight.float())


def test_weights_that_were_saved_before_rounding_are_rounded(tmp_path):
    reference = compress(tmp_path, linear(**INT4), is_rounded=False)
    torch.testing.assert_close(logits(load(tmp_path)), logits(reference))


def test_compressed_groups_in_act_order_under_the_earliest_key(tmp_path):
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

    compress(tmp_path, linear(**INT4, symmetric=False))
    in_order, order = weights_of(tmp_path)[f"{DOWN}.weight"], torch.randperm(128)

    def shuffle(tensors):
        codes = unpack_from_int32(tensors[f"{DOWN}.weight_packed"], 4, in_order.shape)
        tensors[f"{DOWN}.weight_packed"] = pack_to_int32(codes[:, order], 4)
        tensors[f"{DOWN}.weight_g_idx"] = (order // 32).int()

    edit_tensors(tmp_path / "model.safetensors", shuffle)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    edit_json(tmp_path / "config.json", quantization_config=None, compression_config=settings)
    assert torch.equal(weights_of(tmp_path)[f"{DOWN}.weight"], in_order[:, order])


ONLINE_ROTATION = {
    "config_groups": {"R4": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}
}


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        (GPTQ, {"checkpoint_format": "marlin"}, "checkpoint_format='marlin' in the quantization_config of its config"),
        (GPTQ, {"rotation": "hadamard"}, "rotation='hadamard'"),
        (GPTQ, {"bits": 8}, f"cannot decode {DOWN}.weight in model.safetensors"),
        (GPTQ, {"quant_method": "awq"}, f"cannot apply {DOWN}.g_idx in model.safetensors"),
        (AWQ, {"version": "gemv_fast"}, "version='gemv_fast'"),
        (AWQ, {"group_size": 16}, f"cannot decode {DOWN}.weight in model.safetensors"),
        (AWQ, {"quant_method": "homemade"}, "in config.json with the unknown method 'homemade'"),
        (FP8, {"kv_cache_scheme": "static"}, "--task and --ignore kv_cache_scheme"),
        (FP8, {"quant_method": "compressed-tensors"}, "activation_scheme='dynamic'"),
        (None, {"transform_config": ONLINE_ROTATION}, "transform_config="),
        (None, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config='sparse-24-bitmask'"),
        (None, {"config_groups": linear(**INT4 | {"num_bits": 2})}, "16 words are not 128 codes of 2 bits"),
        (None, {"config_groups": linear(**INT4, symmetric=False)}, f"lacks {DOWN}.weight_zero_point"),
        (None, {"config_groups": {"W4A8": ["Linear"]}}, "--task and --ignore input_activations"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(folder, settings, changes, message):
    if settings:
        quantise(folder, settings)
    else:
        compress(folder, linear(**INT4))
    edit_quantisation(folder, **changes)
    assert message in refusal(capture, folder)


def test_tensors_that_would_be_passed_over_or_misread_are_named(folder):
    quantise(folder, AWQ)
    path = folder / "model.safetensors"
    edit_tensors(path, lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": torch.ones(128)}))
    assert "cannot apply model.layers.0.mlp.act.scales in model.safetensors" in refusal(capture, folder)
    edit_tensors(
        path, lambda tensors: [tensors.pop(f"model.layers.0.mlp.{name}") for name in ("act.scales", "up_proj.qzeros")]
    )
    assert "lacks model.layers.0.mlp.up_proj.qzeros" in refusal(capture, folder)


@pytest.mark.parametrize("settings", [GPTQ, FP8])
def test_codes_without_their_config_are_not_taken_for_weights(folder, settings):
    quantise(folder, settings)
    edit_json(folder / "config.json", quantization_config=None)
    assert re.search(rf"{DOWN}.q?weight in model.safetensors .* holds codes", refusal(capture, folder))


@pytest.fixture
def sharded(original, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    return tmp_path


def test_bfloat16_shards_are_read_as_transformers_reads_them(sharded):
    expected = transformers.AutoModelForCausalLM.from_pretrained(sharded, dtype=torch.float32).state_dict()
    torch.testing.assert_close(dict(weights_of(sharded)), expected, rtol=0, atol=0)
    torch.testing.assert_close(load(sharded).state_dict(), expected, rtol=0, atol=0)


def test_a_missing_or_cut_shard_is_named(sharded):
    shard = sorted(sharded.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard.name} of {sharded} is cut short" in refusal(capture, sharded)
    shard.unlink()
    assert f"lacks the shard {shard.name}" in refusal(capture, sharded)
    (sharded / "model.safetensors.index.json").write_text('{"weight_map": ')
    assert "cannot read model.safetensors.index.json" in refusal(capture, sharded)
    (sharded / "model.safetensors.index.json").unlink()
    assert "has no weights" in refusal(capture, sharded)


def test_codes_in_a_pickle_are_read_and_a_cut_one_is_named(folder):
    reference = quantise(folder, GPTQ)
    torch.save(load_file(folder / "model.safetensors"), path := folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert torch.equal(logits(load(folder)), logits(reference))
    path.write_bytes(path.read_bytes()[:5000])
    assert f"pytorch_model.bin of {folder} is cut short" in refusal(capture, folder)


def test_reading_every_weight_leaves_none_of_them_in_memory(folder):
    def resident_bytes():
        return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    size = 40 << 20  # The allocator returns a block of this size to the system at once.
    save_file({f"{n}.weight": torch.ones(size // 4) for n in range(3)}, folder / "model.safetensors")
    skeleton = skeleton_of("AutoModelForCausalLM", (pretrained := Pretrained(str(folder))).load_config())
    before = resident_bytes()
    weights = pretrained.weights(skeleton)
    assert [float(weights[name][-1]) for name in weights] == [1, 1, 1]
    assert resident_bytes() - before < size
