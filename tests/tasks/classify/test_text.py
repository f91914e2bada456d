import io
import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tokenizers import processors

import opcarve
from opcarve.errors import InputError
from opcarve.runtime.tasks.pictures import Preprocessor
from opcarve.tasks import classify
from opcarve.tasks.recipe import Request
from opcarve.tasks.shared.checkpoint import Checkpoint
from tasks import recipes, saved_models
from tasks.generate import checkpoints
from tasks.interrupting import COUNTS, survives_interrupts

ORIENTATION = 0x0112


def picture(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (5, 4, 3), np.uint8)).resize((width, height))


def assert_same(answer, expected):
    assert [each["label"] for each in answer] == [each["label"] for each in expected]
    np.testing.assert_allclose([each["score"] for each in answer], [each["score"] for each in expected], atol=1e-5)


def recipe_of(folder):
    with torch.no_grad():
        request = Request(checkpoint=Checkpoint(folder), samples={}, max_length=None, precision="float32")
        return classify.prepare(request)


@pytest.fixture(scope="module")
def of_texts(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("texts"), {0: "no", 1: "[bold]maybe", 2: "yes"}
    saved = saved_models.bert(folder / "saved", transformers.BertForSequenceClassification, id2label=labels)
    opcarve.build(saved, task="auto", samples=["a text", ("a first", "a second")], out=folder / "out")
    return opcarve.load(folder / "out"), transformers.pipeline("text-classification", str(saved), top_k=None)


@pytest.fixture(scope="module")
def of_pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    saved = saved_models.resnet(folder / "saved", transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}))
    (folder / "samples").mkdir()
    picture(50, 40).save(folder / "samples/first.JPG")
    result = opcarve.build(saved, task="auto", samples=folder / "samples", out=folder / "out")
    assert result.verification.given_samples == 1
    return opcarve.load(folder / "out"), transformers.pipeline("image-classification", str(saved))


def test_texts_get_the_pipelines_labels_and_scores(of_texts):
    (network, pipeline), texts = of_texts, ["", "Good", "ünï 世界 🙂", "a b c d e f g"]
    for answer, expected in zip(network.classify(texts), pipeline(texts), strict=True):
        assert_same(answer, expected)
    assert network.classify([]) == [] and network.classify("Good", top_k=1) == network.classify(["Good"], top_k=1)[0]


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40))
def test_a_pair_is_cut_as_the_tokenizer_cuts_it(of_texts, first, second):
    (network, pipeline), pair = of_texts, ("a b c " * 20)[: 2 * first] + "|" + ("x y z " * 20)[: 2 * second]
    text, text_pair = pair.split("|")
    (expected,) = pipeline([{"text": text, "text_pair": text_pair}], truncation=True)
    assert_same(network.classify((text, text_pair)), expected)


def test_a_text_that_is_too_long_is_refused_with_both_lengths_or_cut_if_asked(of_texts):
    (network, pipeline), text = of_texts, "a b " * 15
    with pytest.raises(InputError, match=r"text 1 has 32 tokens, and the build takes 24; .*truncate=True"):
        network.classify(["a", text])
    assert_same(network.classify(text, truncate=True), pipeline([text], truncation=True)[0])


def test_an_empty_second_text_is_none_as_in_the_pipeline(of_texts):
    network, pipeline = of_texts
    assert_same(network.classify(("a b", "")), pipeline([{"text": "a b", "text_pair": ""}])[0])


@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (lambda network, patch: patch.setattr(network, "_activation", "sigmoid"), "a value is off"),
        (lambda network, patch: patch.setattr(network, "labels", network.labels[::-1]), "a value is off"),
        (lambda network, patch: patch.setattr(network.batcher, "_input_names", {"input_ids"}), "a pair: a value"),
        (lambda network, patch: patch.setattr(network.batcher, "_drops_empty_second", False), "the tokens differ"),
    ],
)
def test_the_build_would_catch_a_planted_fault_in_classifying_texts(of_texts, monkeypatch, plant, found):
    network = of_texts[0]
    plant(network, monkeypatch)
    assert found in recipes.first_difference(recipes.recipe_of(network.folder.parent / "saved", "classify"), network)


@pytest.mark.parametrize("count", COUNTS)
def test_interrupts_leave_a_classifier_right_and_unlocked(of_texts, count):
    survives_interrupts(of_texts[0].classify, ["a", ["a b c", ("x", "y z")], ("a first", "a second")], count)


def test_a_cross_encoder_is_refused_if_it_would_apply_a_chat_template(tmp_path):
    activation = {"activation_fn": "torch.nn.modules.linear.Identity"}
    saved_models.bert(tmp_path, transformers.BertForSequenceClassification, sentence_transformers=activation)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}")
    with pytest.raises(InputError, match="--ignore chat_template"):
        recipes.recipe_of(tmp_path, "classify")


@pytest.mark.sweep
def test_a_cross_encoder_gives_its_own_scores(tmp_path):
    from sentence_transformers import CrossEncoder

    saved = saved_models.bert(tmp_path / "bert", transformers.BertForSequenceClassification, num_labels=1)
    CrossEncoder(str(saved), max_length=15, activation_fn=torch.nn.Tanh()).save(str(tmp_path / "saved"))
    opcarve.build(tmp_path / "saved", task="auto", out=tmp_path / "out")
    pairs = [("a b", "x y z " * 9), ("when?", ""), ("so", "no")]
    scores = [answer[0]["score"] for answer in opcarve.load(tmp_path / "out").classify(pairs)]
    np.testing.assert_allclose(scores, CrossEncoder(str(tmp_path / "saved")).predict(pairs), atol=1e-5)


@pytest.mark.sweep
def test_bart_classifies_texts_with_any_number_of_end_tokens_together(tmp_path):
    tokenizer = checkpoints.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "max_position_embeddings": 40}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    layers = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    config = transformers.BartConfig(d_model=16, init_std=0.3, **tokens, **layers)
    for part in (transformers.BartForSequenceClassification(config), tokenizer):
        part.save_pretrained(tmp_path / "saved")
    opcarve.build(tmp_path / "saved", task="auto", out=tmp_path / "out")
    inputs = ["The ferry", {"text": "Yes", "text_pair": "six"}, "so </s> so"]
    expected = transformers.pipeline("text-classification", str(tmp_path / "saved"), top_k=None)(inputs)
    for answer, wanted in zip(opcarve.load(tmp_path / "out").classify(inputs), expected, strict=True):
        assert_same(answer, wanted)
    assert opcarve.build(tmp_path / "saved", out=tmp_path / "plain").ok


def test_the_command_pairs_one_text_with_each_other_and_prints_labels_as_they_are(of_texts, cli):
    network = of_texts[0]
    done = cli("run", network.folder, "--text", "q", "--pair", "a", "--pair", "b", "--json")
    assert json.loads(done.stdout)["answers"] == network.classify([("q", "a"), ("q", "b")])
    assert "[bold]maybe" in cli("run", network.folder, "--text", "q").stdout
    refused = cli("run", network.folder, "--image", "a.png")
    assert refused.returncode == 2 and "classifies text; give --text" in refused.stderr


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"num_labels": 1}, "sigmoid"),
        ({"num_labels": 1, "problem_type": "regression"}, "none"),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, "sigmoid"),
        ({"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, "none"),
    ],
)
def test_the_models_files_choose_how_logits_become_scores(tmp_path, settings, activation):
    saved = saved_models.bert(tmp_path, transformers.BertForSequenceClassification, **settings)
    assert recipe_of(saved).settings["activation"] == activation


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
    (network, pipeline), path, exif = of_pictures, tmp_path / f"picture.{suffix}", Image.Exif()
    exif[ORIENTATION], image = orientation, picture(71, 45).convert("L" if mode == "I;16" else mode).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(path, exif=exif)
    for source in (path, str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes()))):
        assert_same(network.classify(source), pipeline(str(path)))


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
def test_each_processors_pixels_are_reproduced_at_any_size(tmp_path, processor):
    preparation = Preprocessor(**recipe_of(saved_models.resnet(tmp_path, processor)).settings["pictures"])
    for size in [(1, 1), (2, 90), *np.random.default_rng(0).integers(4, 300, (12, 2)).tolist()]:
        expected = processor(picture(*size), return_tensors="np").pixel_values
        np.testing.assert_allclose(preparation.pixel_values(picture(*size)), expected, atol=1e-5)


def test_a_processor_that_does_something_else_is_refused(tmp_path):
    processor = transformers.ViTImageProcessorPil(do_resize=False)
    with pytest.raises(InputError, match="does other things than resize"):
        recipe_of(saved_models.resnet(tmp_path, processor))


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


def test_samples_of_the_wrong_kind_are_refused(of_texts, of_pictures, tmp_path):
    picture(9, 9).save(tmp_path / "a.png")
    for (_, pipeline), samples, message in [(of_texts, tmp_path, "is not text"), (of_pictures, ["a"], "not a picture")]:
        with pytest.raises(InputError, match=message):
            opcarve.build(pipeline.model.name_or_path, task="classify", samples=samples, out=tmp_path / "out")
