"""A merged adapter gives the answers of peft's adapted model, and one that would not is refused by name."""

import shutil

import peft
import pytest
import torch
import transformers

from capture.refusals import refusal
from capture.sources.adapters import train
from capture.sources.weights.quantised_checkpoints import SIZES, edit_tensors, logits, quantise
from opcarve.capture.pipeline import capture
from opcarve.capture.sources.pretrained import Pretrained
from opcarve.operators.checking.result_cache import source_key
from tasks import saved_models
from tasks.generate import checkpoints
from tasks.recipes import edit_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

MODELS = {
    "llama": ("llama", SIZES | {"num_hidden_layers": 2}),
    "tied": ("llama", SIZES | {"tie_word_embeddings": True, "attention_bias": True}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 3}),
}
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    for name, (model_type, sizes) in MODELS.items():
        checkpoints.save(root / name, model_type, sizes)
    return root


def causal(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "down_proj"]} | settings)


def load(folder, loader=None):
    loaded = Pretrained(str(folder)).load(loader)
    assert not loaded.missing
    return loaded.model


def assert_same_logits(model, reference):
    torch.testing.assert_close(logits(model), logits(reference), rtol=1e-4, atol=1e-4)


@pytest.fixture
def adapter(bases, tmp_path):
    train(causal(bases / "llama"), lora(task_type="CAUSAL_LM"), tmp_path / "adapter")
    return tmp_path / "adapter"


CASES = {
    "rslora": ("llama", lora(use_rslora=True, task_type="CAUSAL_LM")),
    "dora": ("llama", lora(use_dora=True, target_modules=["q_proj", "embed_tokens"])),
    "patterns": ("llama", lora(rank_pattern={"down_proj": 4}, alpha_pattern={"1.self_attn.q_proj": 7})),
    "some-layers": ("llama", lora(target_modules="all-linear", exclude_modules=[Q_PROJ])),
    "modules-to-save": ("llama", lora(modules_to_save=["lm_head", "norm"])),
    "pissa": ("llama", lora(init_lora_weights="pissa")),
    "bias": ("tied", lora(bias="all", target_modules=["q_proj"])),
    "lora-bias": ("tied", lora(lora_bias=True, target_modules=["q_proj"])),
    "tied-embeddings": ("tied", lora(target_modules=["embed_tokens"])),
    "tied-both": ("tied", lora(target_modules=["embed_tokens", "lm_head"])),
    "tied-saved": ("tied", lora(modules_to_save=["embed_tokens"])),
    "kept-tied": ("tied", lora(target_modules=["embed_tokens"], ensure_weight_tying=True)),
    "tokens": ("tied", lora(trainable_token_indices=checkpoints.seeded_tokens(2))),
    "fan-in-fan-out": ("gpt2", lora(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)),
    "experts": ("mixtral", lora(target_modules=["q_proj"], target_parameters=["experts.down_proj"])),
    "ia3": ("llama", peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
}


@pytest.mark.parametrize("case", CASES)
def test_a_merged_adapter_gives_the_logits_of_the_trained_model(bases, tmp_path, case):
    base, config = CASES[case]
    trained = train(causal(bases / base), config, tmp_path)
    merged = load(tmp_path)
    assert_same_logits(merged, trained)
    assert not torch.allclose(logits(merged), logits(causal(bases / base)), atol=1e-2)
    assert not any(type(layer).__module__.startswith("peft") for layer in merged.modules())
    if case in ("bias", "tokens"):
        assert merged.lm_head.weight is merged.model.embed_tokens.weight
    with Pretrained(str(tmp_path)).plain_folder() as folder:
        assert_same_logits(causal(folder), trained)


@pytest.mark.parametrize("base", ["llama", "tied"])
def test_an_adapter_may_add_tokens(bases, tmp_path, base):
    model = causal(bases / base)
    model.resize_token_embeddings(checkpoints.VOCABULARY + 3, mean_resizing=False)
    trained = train(model, lora(), tmp_path)
    assert_same_logits(load(tmp_path), trained)
    if base == "llama":
        edit_tensors(tmp_path / "adapter_model.safetensors", lambda saved: saved.pop("base_model.model.lm_head.weight"))
        assert "needs other shapes for lm_head.weight" in refusal(capture, tmp_path)


def test_an_adapter_brings_its_own_head_and_labels(tmp_path):
    base = saved_models.bert(tmp_path / "base", transformers.BertForPreTraining)
    model = transformers.AutoModelForTokenClassification.from_pretrained(base, num_labels=5)
    trained = train(model, lora(target_modules=["query"], task_type="TOKEN_CLS"), tmp_path / "adapter")
    merged, tokens = load(tmp_path / "adapter"), torch.tensor([[2, 9, 20, 3]])
    assert type(merged) is type(model)
    torch.testing.assert_close(merged(tokens).logits, trained(tokens).logits)


def test_an_adapter_is_merged_whichever_class_it_is_loaded_as(bases, tmp_path):
    bare = transformers.AutoModel.from_pretrained(bases / "llama")
    trained = train(bare, lora(target_modules=r"layers\.0\..*q_proj", task_type="FEATURE_EXTRACTION"), tmp_path)
    reference = causal(bases / "llama")
    reference.model = trained.merge_and_unload()
    assert_same_logits(load(tmp_path, "AutoModelForCausalLM"), reference)


def test_an_adapter_beside_a_quantised_base_is_merged_into_its_decoded_weights(tmp_path):
    checkpoints.save(tmp_path, "llama", SIZES)
    trained = train(quantise(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 32}), lora(), tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/nowhere")
    assert_same_logits(capture(tmp_path).module, trained)
    assert source_key(tmp_path) is None


def test_a_base_is_found_from_the_folder_of_its_adapter(bases, adapter):
    expected = load(adapter)
    shutil.copytree(bases / "llama", adapter.parent / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="../base")
    assert torch.equal(logits(load(adapter)), logits(expected))


@pytest.mark.parametrize(
    ("model_type", "sizes", "message"),
    [
        ("llama", SIZES | {"num_hidden_layers": 2, "hidden_size": 32}, f"{Q_PROJ}.lora_A.weight is [2, 64] in adapter"),
        ("llama", SIZES | {"num_hidden_layers": 1}, "no place for model.layers.1."),
        ("llama", SIZES | {"num_hidden_layers": 3}, "lacks model.layers.2.self_attn.q_proj.lora_A.weight"),
        (*MODELS["gpt2"], "GPT2LMHeadModel has no place for model.layers.0."),
    ],
)
def test_an_adapter_for_another_base_names_the_first_weight_that_differs(adapter, model_type, sizes, message):
    checkpoints.save(adapter, model_type, sizes)
    refused = refusal(capture, adapter)
    assert "is for another base model" in refused and message in refused


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/not/here"}, "names the base model /not/here, which is not found"),
        ({"base_model_name_or_path": "."}, "no config.json"),
        ({"peft_type": "HOMEMADE"}, "peft_type='HOMEMADE'"),
        ({"use_later_idea": True}, "use_later_idea=True, which peft"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens=[5], which cannot be merged"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication="),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"r": 4}, f"{Q_PROJ}.lora_A.weight is [2, 64] in adapter_model.safetensors, and this base needs [4, 64]"),
        ({"modules_to_save": ["lm_head"]}, "adapter_model.safetensors lacks lm_head.weight"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    assert message in refusal(capture, adapter)


def test_a_learnt_prompt_is_refused(bases, tmp_path):
    train(causal(bases / "llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), tmp_path)
    assert "peft_type='PROMPT_TUNING', which cannot be merged" in refusal(capture, tmp_path)


def test_weights_that_are_not_finite_or_cut_or_missing_are_named(adapter):
    path = adapter / "adapter_model.safetensors"
    edit_tensors(path, lambda tensors: tensors[f"base_model.model.{Q_PROJ}.lora_B.weight"].fill_(torch.inf))
    assert f"{Q_PROJ}.lora_B.weight in adapter_model.safetensors" in refusal(capture, adapter)
    path.write_bytes(path.read_bytes()[:-9])
    assert f"adapter_model.safetensors of {adapter} is cut short" in refusal(capture, adapter)
    path.unlink()
    assert "lacks adapter_model.safetensors" in refusal(capture, adapter)
