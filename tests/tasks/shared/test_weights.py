"""A head that the weights have is never dropped in silence, and one that they lack is never made up."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from opcarve.errors import InputError
from tasks import saved_models
from tasks.recipes import edit_json, recipe_of


def change_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def test_auto_does_not_make_an_embedder_of_a_tagger(tmp_path):
    saved = saved_models.bert(tmp_path, transformers.BertForTokenClassification)
    with pytest.raises(InputError, match=r"the head of BertForTokenClassification(?s:.*)--ignore head"):
        recipe_of(saved, "auto")
    assert recipe_of(saved, "auto", ignore=["head"]).settings == recipe_of(saved, "embed").settings


@pytest.mark.parametrize("architectures", [["HF_ColBERT"], ["BertModel"]])
def test_a_projection_beside_the_encoder_is_refused(tmp_path, architectures):
    change_weights(saved_models.bert(tmp_path), lambda weights: weights | {"linear.weight": torch.ones(8, 32)})
    edit_json(tmp_path / "config.json", architectures=architectures)
    with pytest.raises(InputError, match=r"the head with the weights linear\.weight"):
        recipe_of(tmp_path, "embed")


def test_a_pretrained_encoder_embeds_without_its_pooler_and_its_old_head(tmp_path):
    edit_json(saved_models.bert(tmp_path, transformers.BertForMaskedLM) / "config.json", architectures=None)
    assert recipe_of(tmp_path, "auto").settings["width"] == 32


@pytest.mark.parametrize(
    ("task", "lacking"), [("classify", "classifier.weight"), ("embed", "encoder.layer.0.output.dense.bias")]
)
def test_weights_that_an_answer_needs_must_be_there(tmp_path, task, lacking):
    saved = saved_models.bert(tmp_path, transformers.BertForSequenceClassification)
    change_weights(saved, lambda weights: {name: value for name, value in weights.items() if lacking not in name})
    with pytest.raises(InputError, match=f"lacks {lacking} of Bert.*would be random"):
        recipe_of(saved, task)


def test_a_model_with_no_task_is_not_sent_back_and_forth(tmp_path):
    transformers.Dinov2Config(architectures=["Dinov2Model"]).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"build it without --task, and give that build arrays.*--input"):
        recipe_of(tmp_path, "auto")
