"""Hugging Face folders find their own inputs, and a checkpoint that would load wrongly is refused."""

import json
import logging
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from capture.refusals import refusal
from opcarve.capture.pipeline import capture

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.parametrize(
    ("make", "shapes", "expected"),
    [
        (
            lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)),
            ["input_ids=2x7"],
            dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], (2, 7)),
        ),
        (
            lambda: transformers.ViTModel(transformers.ViTConfig(image_size=32, **SMALL)),
            [],
            {"pixel_values": (1, 3, 32, 32)},
        ),
        (
            lambda: transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=[8] * 7, **SMALL)),
            ["input_values=1x900"],
            {"input_values": (1, 900)},
        ),
    ],
)
def test_hugging_face_folders_find_their_own_inputs(tmp_path, make, shapes, expected):
    model = make()
    model.save_pretrained(tmp_path)
    captured = capture(tmp_path, shapes=shapes)
    assert type(captured.module) is type(model)
    assert {name: tuple(value.shape) for name, value in captured.inputs.items()} == expected


@pytest.mark.sweep
def test_loading_a_model_prints_nothing_of_the_packages_that_it_imports(tmp_path):
    transformers.BertModel(transformers.BertConfig(**SMALL)).save_pretrained(tmp_path)
    script = "import sys; from opcarve.capture.sources.pretrained import Pretrained; Pretrained(sys.argv[1]).load()"
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert done.stderr == ""


@pytest.mark.sweep
def test_a_saved_transformers_output_loads_in_a_fresh_process(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, **SMALL | {"num_hidden_layers": 0})).eval()
    torch.export.save(capture(model, (torch.ones(1, 3, 32, 32),)).program, tmp_path / "vit.pt2")
    done = subprocess.run(
        [sys.executable, "-m", "opcarve", "build", "vit.pt2", "-o", "out"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    outputs = json.loads((tmp_path / "out/manifest.json").read_text())["outputs"]
    assert [output["name"] for output in outputs] == ["last_hidden_state", "pooler_output"]


@pytest.fixture
def checkpoint(tmp_path):
    """Return a function that saves a small BERT with other settings, more weights or fewer."""

    def save(more=(), fewer=(), **settings):
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).save_pretrained(tmp_path)
        weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
        kept = {name: weights.get(name, torch.ones(8)) for name in {*weights, *more}.difference(fewer)}
        save_file(kept, tmp_path / "model.safetensors")
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        return tmp_path

    return save


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModel": "own.GatedBert"}}, "code of its own (own.GatedBert)"),
        ({"auto_map": {"AutoModel": "own.BertModel"}, "more": ["gate"]}, "code of its own (own.BertModel)"),
        ({"fewer": ["embeddings.LayerNorm.bias"]}, "lacks embeddings.LayerNorm.bias, so"),
        ({"vocab_size": 10}, "other shapes for embeddings.word_embeddings.weight"),
    ],
)
def test_a_checkpoint_that_is_not_the_stock_model_is_refused(checkpoint, changes, message):
    assert message in refusal(capture, checkpoint(**changes))


def test_a_checkpoint_with_another_head_is_taken_with_a_warning(checkpoint, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("opcarve"), "propagate", True)
    capture(checkpoint(more=["head.bias"], fewer=["pooler.dense.bias"]))
    assert "left out: head.bias" in caplog.text and "random: pooler.dense.bias" in caplog.text
