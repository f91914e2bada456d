"""Every setting of a language model's files is honoured, refused or without effect on a reply."""

import json
import shutil

import pytest
import torch
import transformers

import opcarve
from opcarve.errors import InputError
from opcarve.tasks.building import choose_task
from opcarve.tasks.generate.config import HONOURED
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.generation_config import audit_generation_config
from tasks.generate import checkpoints
from tasks.generate.checkpoints import SIZES, reply, seeded_tokens
from tasks.recipes import edit_json, recipe_of

REFUSED = {
    "max_time": 0.001,
    "cache_implementation": "quantized",
    "top_h": 0.4,
    "typical_p": 0.5,
    "epsilon_cutoff": 0.01,
    "eta_cutoff": 0.01,
    "encoder_repetition_penalty": 1.5,
    "encoder_no_repeat_ngram_size": 2,
    "exponential_decay_length_penalty": [2, 1.5],
    "token_healing": True,
    "guidance_scale": 2.0,
    "watermarking_config": {"bias": 3.0},
    "is_assistant": True,
    "assistant_ensemble_weight": 0.5,
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "constraints": [[7]],
    "force_words_ids": [[7]],
}
WITHOUT_EFFECT = {
    "transformers_version": "4.0.0",
    "_from_model_config": True,
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_scores", "output_logits"), True),
    **dict.fromkeys(("return_dict_in_generate", "disable_compile", "low_memory"), True),
    "remove_invalid_values": True,
    **dict.fromkeys(("use_cache", "use_mtp"), False),
    **dict.fromkeys(("prefill_chunk_size", "prompt_lookup_num_tokens", "max_matching_ngram_size"), 3),
    **dict.fromkeys(("num_assistant_tokens", "assistant_lookbehind", "target_lookbehind", "num_beam_groups"), 2),
    **dict.fromkeys(("diversity_penalty", "assistant_confidence_threshold"), 0.5),
    "assistant_early_exit": 1,
    "num_assistant_tokens_schedule": "heuristic",
    "speculation_type": "dflash",
    "max_cache_len": 99,
    "cache_config": {"nbits": 2},
    "compile_config": transformers.CompileConfig(fullgraph=True),
    "continuous_batching_config": transformers.ContinuousBatchingConfig(),
}
"""test_decoder.py, test_encoder_decoder.py and test_engine.py hold each honoured setting against transformers."""
_NOT_IN_JSON = ("compile_config", "continuous_batching_config")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    return folder, checkpoints.save(folder, "llama", SIZES | {"max_position_embeddings": 64})


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


def audited(folder, **settings):
    edit_json(folder / "generation_config.json", _from_model_config=None, **settings)
    checkpoint = Checkpoint(folder)
    audit_generation_config(checkpoint, transformers.LlamaForCausalLM, HONOURED)
    return checkpoint.audit


@pytest.mark.parametrize("field", vars(transformers.GenerationConfig()))
def test_each_field_of_the_generation_config_is_accounted_for(saved, folder, field):
    assert [field in kind for kind in (HONOURED, REFUSED, WITHOUT_EFFECT)].count(True) == 1
    if field in REFUSED:
        with pytest.raises(InputError, match=f"{field}=.* is not honoured\n.*--ignore {field}$"):
            audited(folder, do_sample=True, **{field: REFUSED[field]}).raise_if_refused()
    elif field in WITHOUT_EFFECT:
        if field not in (*_NOT_IN_JSON, "_from_model_config"):
            assert not audited(folder, **{field: WITHOUT_EFFECT[field]}).is_refused
        model, prompt = transformers.AutoModelForCausalLM.from_pretrained(saved[0]), seeded_tokens(6) * 2
        setattr(model.generation_config, field, WITHOUT_EFFECT[field])
        options = {"max_new_tokens": 8, "return_dict_in_generate": False}
        assert reply(model, prompt, **options) == reply(saved[1], prompt, **options)


@pytest.mark.parametrize("settings", [{"num_beam_groups": 2}, {"diversity_penalty": 0.5}, {"low_memory": True}])
def test_what_acts_only_with_beams_is_refused_beside_them(folder, settings):
    with pytest.raises(InputError, match=f"--ignore {next(iter(settings))}$"):
        audited(folder, num_beams=4, **settings).raise_if_refused()


def test_a_field_of_a_later_release_is_refused_and_a_key_that_nothing_reads_is_harmless(folder, monkeypatch):
    neutral = {"num_beams": 1, "typical_p": 1.0, "stop_strings": [], "cache_implementation": "hybrid"}
    assert not audited(folder, mirostat=5, chat_format="chatml", **neutral).is_refused
    initialise = transformers.GenerationConfig.__init__

    def with_one_more_field(self, **settings):
        self.mirostat = settings.pop("mirostat", None)
        initialise(self, **settings)

    monkeypatch.setattr(transformers.GenerationConfig, "__init__", with_one_more_field)
    with pytest.raises(InputError, match="--ignore mirostat"):
        audited(folder).raise_if_refused()


def test_one_refusal_names_every_cause_and_leaves_the_earlier_folder(folder, cli, tmp_path):
    edit_json(folder / "generation_config.json", max_time=4, token_healing=True)
    edit_json(folder / "config.json", num_hidden_layers=3, quantization_config={"quant_method": "homemade"})
    (folder / "chat_template.jinja").write_text("{{ raise_exception('never') }}")
    done = cli("build", folder, "--task", "generate", "--ignore", "token_healing", "-o", tmp_path / "out")
    assert done.returncode == 2 and "Traceback" not in done.stderr and not (tmp_path / "out").exists()
    message = " ".join(done.stderr.split())
    assert (
        "lacks model.layers.2." in message
        and "max_time=4 in generation_config.json" in message
        and "homemade" in message
    )
    flags = "--ignore max_time --ignore chat_template --ignore quantization_config"
    assert message.endswith(flags)


def test_settings_of_generation_in_an_old_config_are_found(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", encoder_no_repeat_ngram_size=2)
    with pytest.raises(InputError, match=r"encoder_no_repeat_ngram_size=2 in config\.json"):
        recipe_of(folder, "generate")


def test_an_honoured_setting_may_be_ignored_and_a_misspelt_one_may_not(folder, tmp_path):
    edit_json(folder / "generation_config.json", repetition_penalty=1.5)
    recipe = recipe_of(folder, "generate", ignore=["repetition_penalty"])
    assert recipe.settings["defaults"]["repetition_penalty"] == 1
    with pytest.raises(InputError, match="--ignore names num_beans"):
        opcarve.build(folder, task="generate", ignore=["num_beans"], out=tmp_path / "out")
    with pytest.raises(InputError, match="--ignore goes with --task"):
        opcarve.build(folder, ignore=["num_beams"], out=tmp_path / "out")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"quantization_config": {"quant_method": "homemade"}}, "integers would be taken"),
        ("config.json", {"quantization_config": {"bits": 4}}, "integers would be taken"),
        ("config.json", {"quantization_config": {"quant_method": "aqlm"}}, "install what its quantisation"),
        ("config.json", {"model_type": "timm_wrapper", "architectures": None}, "timm.*install the package"),
    ],
)
def test_a_build_without_a_task_names_what_the_weights_need(folder, tmp_path, file, content, message):
    edit_json(folder / file, **content)
    with pytest.raises(InputError, match=message):
        opcarve.build(folder, out=tmp_path / "out")


@pytest.mark.parametrize("family", ["phi3", pytest.param("llama", marks=pytest.mark.sweep)])
def test_longrope_is_transformers_on_both_sides_of_its_switch(tmp_path, family):
    """Phi-3 computes its sequence anew when a reply passes the switch, and Llama keeps its earlier keys."""
    first = {"original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, **first}
    sizes = SIZES | {"max_position_embeddings": 400, "rope_parameters": rope} | (first if family == "phi3" else {})
    model, _ = checkpoints.build(tmp_path, family, sizes)
    prompts, options = [seeded_tokens(300)[:length] for length in (10, 28, 32, 33, 300)], {"max_new_tokens": 9}
    network, expected = opcarve.load(tmp_path / "build"), [reply(model, prompt, **options) for prompt in prompts]
    for _again_from_the_cache in range(2):
        assert [answer.tokens for answer in network.replies(prompts, **options)] == expected


@pytest.mark.parametrize("architectures", [None, ["LLaMAForCausalLM"]])
def test_a_language_model_generates_whatever_its_class_was_called(saved, folder, architectures):
    edit_json(folder / "config.json", architectures=architectures)
    assert choose_task("auto", Checkpoint(folder)).name == "generate"
    loaded = recipe_of(folder, "generate").entries["decode"].module.model
    assert torch.equal(loaded.lm_head.weight, saved[1].lm_head.weight)


@pytest.mark.sweep
def test_the_language_model_of_one_that_also_sees_pictures_generates(tmp_path):
    linear = {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
    linear |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
    text = SIZES | linear | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"], "vocab_size": 330}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    checkpoints.tokenizer().save_pretrained(tmp_path / "model")
    opcarve.build(tmp_path / "model", task="auto", max_length=64, out=tmp_path / "build")
    assert json.loads((tmp_path / "build/task.json").read_text())["task"] == "generate"
    model, prompt = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), seeded_tokens(20)
    generated = opcarve.load(tmp_path / "build").generate_tokens(prompt, max_new_tokens=9)
    assert list(generated) == reply(model, prompt, max_new_tokens=9)
