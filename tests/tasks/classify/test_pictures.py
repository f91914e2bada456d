"""Builds that classify pictures, against transformers' pipeline."""

import dataclasses
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import opcarve
from opcarve.errors import InputError
from opcarve.runtime.tasks import classify, pictures
from tasks import saved_models
from tasks.classify.answers import assert_same, picture
from tasks.corpora import corpus_rows
from tasks.damage import plant_damage
from tasks.interrupting import COUNTS, survives_interrupts
from tasks.recipes import first_difference, recipe_of
from tasks.sessions import take_turns

ORIENTATION = 0x0112
COLOURS = np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)
GREYS = COLOURS[..., 0]


def as_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file


@pytest.fixture(scope="module")
def of_pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    saved = saved_models.resnet(folder / "saved", transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}))
    (folder / "samples").mkdir()
    picture(50, 40).save(folder / "samples/first.JPG")
    result = opcarve.build(saved, task="auto", samples=folder / "samples", out=folder / "out")
    assert result.verification.given_samples == 1
    return opcarve.load(folder / "out"), transformers.pipeline("image-classification", str(saved))


@pytest.mark.parametrize(
    ("mode", "suffix", "orientation"),
    [
        *[(mode, "png", 1) for mode in ("RGB", "L", "1", "P", "RGBA", "LA", "I;16")],
        *[("RGB", "jpg", orientation) for orientation in (3, 6, 7)],
        ("CMYK", "jpg", 1),
        ("RGBA", "webp", 8),
    ],
)
def test_grey_transparent_and_rotated_pictures_get_the_pipelines_answer(
    of_pictures, tmp_path, mode, suffix, orientation
):
    network, pipeline = of_pictures
    path = tmp_path / f"picture.{suffix}"
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    image = picture(71, 45).convert("L" if mode == "I;16" else mode).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(path, exif=exif)
    for source in (path, str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes()))):
        assert_same(network.classify(source), pipeline(str(path)))


def test_bad_pictures_get_a_message(of_pictures, tmp_path):
    picture(90, 90).save(whole := tmp_path / "whole.png")
    for source, message in [
        (whole.read_bytes()[:300], "cannot read picture 0 as a picture: .*truncated"),
        (b"", "cannot read picture 0"),
        (tmp_path / "missing.png", "missing.png as a picture: No such file"),
        (np.zeros((8, 8, 3)), "is an array of float64"),
        (Image.new("RGB", (0, 4)), "has no pixels"),
        (Image.new("L", (1, 200_000)), "too narrow"),
        ([3], "picture 0 is of type int"),
    ]:
        with pytest.raises(InputError, match=message):
            of_pictures[0].classify(source)


def test_a_text_is_refused_as_a_sample(of_pictures, tmp_path):
    with pytest.raises(InputError, match="not a picture"):
        opcarve.build(of_pictures[1].model.name_or_path, task="classify", samples=["a"], out=tmp_path / "out")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model whose scores are far from even, as a trained model's are."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=9, initializer_range=0.4, **sizes)
    torch.manual_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 20}, crop_size=16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def network(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("built")
    quality = opcarve.build(model, task="classify", precision="int8", out=out).verification.task.quality
    assert quality.bound < 0.95 < quality.figure < 1
    return opcarve.load(out)


@pytest.mark.sweep
def test_a_damaged_quantised_build_is_refused_at_the_default_bound(model, tmp_path, monkeypatch):
    plant_damage(monkeypatch, 0.5)
    with pytest.raises(opcarve.VerificationError, match="mean agreement of labels is"):
        opcarve.build(model, task="classify", precision="int8", out=tmp_path / "out")


def test_a_planted_fault_in_preprocessing_is_caught_at_any_precision(model, network, monkeypatch):
    recipe, sound = recipe_of(model, "classify"), network.preprocessor
    changes = {"resample": 2}, {"resize": 21}, {"resize": [20, 20]}, {"matrix": sound.matrix[::-1]}, {"offset": [0] * 3}
    faults = [(network, "preprocessor", dataclasses.replace(sound, **change)) for change in changes]
    for fault in (*faults, (pictures, "_open_upright", lambda source, _: source)):
        with monkeypatch.context() as patch, torch.no_grad():
            patch.setattr(*fault)
            assert any(result.exact and result.difference for result in recipe.compare(network)), fault
    with torch.no_grad():
        assert not any(result.exact and result.difference for result in recipe.compare(network))


def test_a_grey_model_is_held_against_the_pipeline_and_a_wrong_activation_is_caught(tmp_path, monkeypatch):
    config = transformers.ResNetConfig(num_channels=1, embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size=8, image_mean=[0.5], image_std=[0.5]).save_pretrained(tmp_path)
    task = opcarve.build(tmp_path, task="classify", samples=[COLOURS], out=tmp_path / "out").verification.task
    assert task.equal == task.samples == 7
    monkeypatch.setitem(classify.ACTIVATIONS, "softmax", classify.ACTIVATIONS["sigmoid"])
    assert "is off by" in first_difference(recipe_of(tmp_path, "classify"), opcarve.load(tmp_path / "out"))


def test_an_open_file_is_one_picture(network):
    assert network.classify(as_png(COLOURS)) == network.classify(COLOURS)


def test_an_argument_for_texts_is_refused(network):
    with pytest.raises(InputError, match="truncate cuts texts"):
        network.classify(COLOURS, truncate=True)


@pytest.mark.parametrize("count", COUNTS)
def test_interrupts_and_other_threads_leave_the_labels_alone(network, count):
    survives_interrupts(network.classify, [COLOURS, as_png(GREYS).getvalue(), [GREYS, COLOURS]], count)


def test_bench_needs_files_and_gets_the_references_best_labels(of_pictures):
    folder = of_pictures[0].folder
    saved, file = folder.parent / "saved", folder.parent / "samples/first.JPG"
    workload, _, difference = take_turns("classify", saved, folder, {"mine": file})
    assert (workload.amount, workload.unit, difference) == (1, "pictures", 0)
    for samples, message in (({}, "give --samples, a folder of pictures"), ({"mine": COLOURS}, "mine is not a file")):
        with pytest.raises(InputError, match=message):
            take_turns("classify", saved, folder, samples)


def test_a_corpus_of_pictures_is_a_folder_or_a_column_of_paths_or_of_bytes(of_pictures, tmp_path):
    network, _ = of_pictures
    (tmp_path / "album/deeper").mkdir(parents=True)
    names = ["2.png", "9.jpg", "10.PNG", "deeper/1.png"]
    for index, name in enumerate([*names, ".hidden.png"]):
        picture(40 + index, 50).save(tmp_path / "album" / name)
    (tmp_path / "album/9.jpg").write_bytes(b"no picture")
    (tmp_path / "album/notes.txt").touch()
    rows = corpus_rows(network, tmp_path / "album", tmp_path)
    assert [row["file"] for row in rows] == names
    assert "cannot identify image file;" in rows.pop(1)["error"]
    assert [row["scores"] for row in rows] == network.classify([tmp_path / "album" / row["file"] for row in rows])

    by_path = corpus_rows(network, {"image": ["album/2.png", "album/absent.png", "album"]}, tmp_path)
    assert "No such file" in by_path[1]["error"] and "not a regular file" in by_path[2]["error"]
    stored = {"bytes": (tmp_path / "album/2.png").read_bytes(), "path": "elsewhere.png"}
    (by_bytes,) = corpus_rows(network, {"image": [stored]}, tmp_path)
    assert by_path[0]["scores"] == by_bytes["scores"] == rows[0]["scores"]
    with pytest.raises(InputError, match="holds vectors"):
        opcarve.run_corpus(network.folder, tmp_path / "album", tmp_path / "scores.npy")
