"""Every setting of an image processor is honoured or refused.

The fields are those that the installed transformers reads, so one that a later release adds fails here.
"""

import numpy as np
import pytest
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from opcarve.errors import InputError
from opcarve.runtime.tasks.pictures import Preprocessor
from opcarve.tasks.classify import preprocessing
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.processors import processor_fields
from tasks import saved_models
from tasks.classify.answers import picture
from tasks.recipes import edit_json, recipe_of, refused

IMAGE_PROCESSORS = sorted(
    {IMAGE_PROCESSOR_MAPPING_NAMES.get(kind, {}).get("pil") for kind in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES}
    - {None, "TimmWrapperImageProcessor"}  # That one needs torchvision, and has timm's settings.
)


@pytest.mark.parametrize(
    "processor",
    [
        transformers.ViTImageProcessorPil(size={"height": 24, "width": 40}),
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 37}, crop_size=32),
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 30}, crop_pct=0.9),
        transformers.MobileViTImageProcessorPil(size={"shortest_edge": 36}, crop_size=32),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_a_processors_pixels_are_reproduced_at_any_size(tmp_path, processor):
    preprocessor = Preprocessor(**recipe_of(saved_models.resnet(tmp_path, processor), "classify").settings["pictures"])
    for size in [(1, 1), (2, 90), *np.random.default_rng(0).integers(4, 300, (12, 2)).tolist()]:
        expected = processor(picture(*size), return_tensors="np").pixel_values
        np.testing.assert_allclose(preprocessor.pixel_values(picture(*size)), expected, atol=1e-5)


def test_a_processor_that_does_something_else_is_refused(tmp_path):
    processor = transformers.ViTImageProcessorPil(do_resize=False)
    with pytest.raises(InputError, match="does other things than resize"):
        recipe_of(saved_models.resnet(tmp_path, processor), "classify")


def test_every_field_of_the_image_processors_is_known():
    classes = [getattr(transformers, name) for name in IMAGE_PROCESSORS]
    assert set().union(*map(processor_fields, classes)) == preprocessing.KNOWN_SETTINGS


def other_value(name, value):
    values = {"size": {"shortest_edge": 24, "longest_edge": 90}, "crop_size": {"height": 20, "width": 50}}
    values |= {"pad_size": {"height": 70, "width": 70}, "resample": 0, "crop_pct": 0.7, "rescale_factor": 0.01}
    values |= {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.3, 0.2, 0.1], "size_divisor": 5, "image_seq_length": 3}
    values |= {"data_format": "channels_last", "input_data_format": "channels_first", "return_tensors": "pt"}
    values |= {"device": "cpu", "clusters": [[0, 0, 0], [1, 1, 1]]}
    if name in values:
        return values[name]
    return not value if value in (None, True, False) else 2 * value


@pytest.mark.parametrize(
    "name",
    [
        name if name == "ConvNextImageProcessorPil" else pytest.param(name, marks=pytest.mark.sweep)
        for name in IMAGE_PROCESSORS
    ],
)
def test_each_setting_of_an_image_processor_gives_its_pixels_or_a_refusal(tmp_path, name):
    kind, generator = getattr(transformers, name), np.random.default_rng(1)
    sizes = (5, 7), (224, 224), (25, 700), (900, 600)
    images = [Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)) for size in sizes]
    trials, outcomes = preprocessing.synthetic_pictures("RGB").values(), set()
    for field in sorted(processor_fields(kind)):
        kind().save_pretrained(tmp_path)
        edit_json(tmp_path / "preprocessor_config.json", **{field: other_value(field, getattr(kind(), field, None))})
        try:
            _, preprocessor = preprocessing.find_preprocessor(Checkpoint(tmp_path), trials)
        except InputError:
            outcomes.add("refused")
            continue
        outcomes.add("honoured")
        for image in images:
            expected = kind.from_pretrained(tmp_path)(image, return_tensors="np").pixel_values
            np.testing.assert_allclose(preprocessor.pixel_values(image), expected, rtol=1e-5, atol=1e-3, err_msg=field)
    assert "refused" in outcomes and (name != "ConvNextImageProcessorPil" or "honoured" in outcomes)


def test_the_setting_that_makes_an_image_processor_do_something_else_is_named(tmp_path):
    processor = transformers.ViTImageProcessorPil(size={"shortest_edge": 30}, image_mean=[0.1] * 3)
    folder = saved_models.resnet(tmp_path, processor)
    with refused("size"):
        recipe_of(folder, "classify")
    preprocessor = recipe_of(folder, "classify", ignore=["size"]).settings["pictures"]
    assert preprocessor["size"] == [224, 224] and preprocessor["offset"] == pytest.approx([-0.2] * 3)
