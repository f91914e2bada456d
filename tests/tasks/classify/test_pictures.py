"""Reading pictures, and what holds a classifier of pictures to its reference."""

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
from opcarve.runtime.tasks.pictures import is_picture, read_picture
from tasks.damage import plant_damage
from tasks.interrupting import COUNTS, survives_interrupts
from tasks.recipes import first_difference, recipe_of

COLOURS = np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)
GREYS = COLOURS[..., 0]


def saved(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file


def read(source):
    assert is_picture(source)
    return np.asarray(read_picture(source, "RGB", "the picture"))


def test_every_form_of_a_picture_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "picture.png").write_bytes(saved(COLOURS).getvalue())
    channels_first = COLOURS.transpose(2, 0, 1)
    with path.open("rb") as file:
        for source in (path, file, saved(COLOURS), COLOURS, channels_first, torch.tensor(channels_first)):
            np.testing.assert_array_equal(read(source), COLOURS)
        assert not file.closed
    assert not is_picture(COLOURS[None]) and not is_picture(torch.tensor(COLOURS[None]))


def test_grey_pictures_of_any_depth_give_the_pixels_of_8_bits():
    deep = GREYS.astype(np.uint16) * 257
    for source in (
        *(saved(deep, kind) for kind in ("PNG", "TIFF", "PPM")),
        *(saved(levels, "TIFF") for levels in (deep.astype(">u2"), deep.astype(np.int32), GREYS.astype(np.uint16))),
        *(saved(levels, "TIFF") for levels in (GREYS / np.float32(255), GREYS.astype(np.float32))),
        *(deep, Image.fromarray(deep), GREYS[None], GREYS[..., None]),
    ):
        np.testing.assert_array_equal(read(source), np.stack([GREYS] * 3, axis=-1))


@pytest.mark.parametrize(
    "levels",
    [
        GREYS.astype(np.uint16) * 16,
        GREYS.astype(np.int32) - 100,
        GREYS.astype(np.int32) << 20,
        GREYS / np.float32(200),
        GREYS * np.float32(3),
        GREYS * np.float32("nan"),
    ],
)
def test_grey_levels_with_no_clear_white_are_refused(levels):
    with pytest.raises(InputError, match="not clear which are black and white"):
        read(saved(levels, "TIFF"))


def test_what_is_no_picture_gets_its_own_cause():
    for source, message in (
        (np.zeros((5, 8, 8), np.uint8), r"has shape \[5, 8, 8\]"),
        (np.zeros(8, np.uint8), r"has shape \[8\]"),
        (torch.zeros(3, 8, 8), "is an array of float32"),
        (io.StringIO("words"), "open it with 'rb'"),
    ):
        with pytest.raises(InputError, match=message):
            read(source)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its scores are far from even, as a trained model's are."""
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


def test_a_damaged_quantised_build_is_refused_at_the_default_bound(model, tmp_path, monkeypatch):
    plant_damage(monkeypatch, 0.5)
    with pytest.raises(opcarve.VerificationError, match="mean agreement of labels is"):
        opcarve.build(model, task="classify", precision="int8", out=tmp_path / "out")


def test_a_planted_fault_in_preprocessing_is_caught_at_any_precision(model, network, monkeypatch):
    recipe, sound = recipe_of(model, "classify"), network.preprocessor
    changes = {"resample": 2}, {"resize": 21}, {"resize": [20, 20]}, {"matrix": sound.matrix[::-1]}, {"offset": [0] * 3}
    faults = [(network, "preparation", dataclasses.replace(sound, **change)) for change in changes]
    for fault in (*faults, (pictures, "_upright", lambda source, _: source)):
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
    assert network.classify(saved(COLOURS)) == network.classify(COLOURS)


def test_an_argument_for_texts_is_refused(network):
    with pytest.raises(InputError, match="truncate cuts texts"):
        network.classify(COLOURS, truncate=True)


@pytest.mark.parametrize("count", COUNTS)
def test_interrupts_and_other_threads_leave_the_labels_alone(network, count):
    survives_interrupts(network.classify, [COLOURS, saved(GREYS).getvalue(), [GREYS, COLOURS]], count)
