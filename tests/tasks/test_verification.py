"""A quantised task is refused by its own measure."""

import json

import pytest
import transformers

import opcarve
from opcarve.errors import InputError
from opcarve.tasks.shared import measures
from tasks import saved_models
from tasks.damage import plant_damage
from tasks.generate import checkpoints

MODELS = {
    "embed": saved_models.bert,
    "classify": lambda folder: saved_models.bert(
        folder, transformers.BertForSequenceClassification, num_labels=3, initializer_range=0.4
    ),
    "generate": lambda folder: checkpoints.save(folder, "llama", checkpoints.SIZES | {"max_position_embeddings": 48}),
}


@pytest.mark.parametrize(
    ("task", "measure"),
    [
        ("embed", measures.COSINE),
        pytest.param("classify", measures.LABEL_AGREEMENT, marks=pytest.mark.sweep),
        pytest.param("generate", measures.KL_DIVERGENCE, marks=pytest.mark.sweep),
    ],
)
def test_planted_damage_is_refused_at_the_default_bound(tmp_path, monkeypatch, cli, task, measure):
    MODELS[task](tmp_path / "model")
    plant_damage(monkeypatch, 0.3)
    done = cli("build", tmp_path / "model", "--task", task, "--precision", "int8", "-o", tmp_path / "out", "--json")
    quality = json.loads(done.stdout)["verification"]["task"]["quality"]
    assert (done.returncode, quality["ok"], quality["bound"]) == (1, False, measure.bound)
    assert measure.name in done.stderr and "--task-bound" in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.sweep
def test_a_bound_of_the_users_takes_the_defaults_place(tmp_path, monkeypatch):
    plant_damage(monkeypatch, 0.3)
    saved = saved_models.bert(tmp_path / "model")
    result = opcarve.build(saved, task="embed", precision="int8", task_bound=0.1, out=tmp_path / "out")
    assert 0.1 == result.verification.task.quality.bound < result.verification.task.quality.figure < 0.98


def test_a_bound_needs_quantised_weights(tmp_path):
    with pytest.raises(InputError, match="--task-bound goes with a quantised --precision"):
        opcarve.build(tmp_path, task="embed", task_bound=0.5, out=tmp_path / "out")
