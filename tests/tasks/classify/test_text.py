"""A build that classifies texts and pairs, against transformers' pipeline and sentence-transformers' CrossEncoder."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

import opcarve
from opcarve.errors import InputError
from tasks import recipes, saved_models
from tasks.classify.answers import assert_same, picture
from tasks.corpora import corpus_rows
from tasks.generate import checkpoints
from tasks.interrupting import COUNTS, survives_interrupts
from tasks.sessions import take_turns


@pytest.fixture(scope="module")
def of_texts(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("texts"), {0: "no", 1: "[bold]maybe", 2: "yes"}
    saved = saved_models.bert(folder / "saved", transformers.BertForSequenceClassification, id2label=labels)
    opcarve.build(saved, task="auto", samples=["a text", ("a first", "a second")], out=folder / "out")
    return opcarve.load(folder / "out"), transformers.pipeline("text-classification", str(saved), top_k=None)


def test_texts_get_the_pipelines_labels_and_scores(of_texts):
    (network, pipeline), texts = of_texts, ["", "Good", "ünï 世界 🙂", "a b c d e f g"]
    for answer, expected in zip(network.classify(texts), pipeline(texts), strict=True):
        assert_same(answer, expected)
    assert network.classify([]) == [] and network.classify("Good", top_k=1) == network.classify(["Good"], top_k=1)[0]


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40))
def test_a_pair_is_truncated_as_the_tokenizer_truncates_it(of_texts, first, second):
    network, pipeline = of_texts
    text, text_pair = ("a b c " * 20)[: 2 * first], ("x y z " * 20)[: 2 * second]
    (expected,) = pipeline([{"text": text, "text_pair": text_pair}], truncation=True)
    assert_same(network.classify((text, text_pair)), expected)


def test_a_text_that_is_too_long_is_refused_with_both_lengths_or_truncated_if_asked(of_texts):
    (network, pipeline), text = of_texts, "a b " * 15
    with pytest.raises(InputError, match=r"text 1 has 32 tokens, and the build takes 24; .*truncate=True"):
        network.classify(["a", text])
    assert_same(network.classify(text, truncate=True), pipeline([text], truncation=True)[0])


def test_an_empty_second_text_is_none_as_in_the_pipeline(of_texts):
    network, pipeline = of_texts
    assert_same(network.classify(("a b", "")), pipeline([{"text": "a b", "text_pair": ""}])[0])


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda network, patch: patch.setattr(network, "_activation", "sigmoid"), "a value is off"),
        (lambda network, patch: patch.setattr(network, "labels", network.labels[::-1]), "a value is off"),
        (lambda network, patch: patch.setattr(network.batcher, "_input_names", {"input_ids"}), "a pair: a value"),
        (lambda network, patch: patch.setattr(network.batcher, "_drops_empty_second", False), "the tokens differ"),
    ],
)
def test_the_build_would_catch_a_planted_fault_in_classifying_texts(of_texts, monkeypatch, plant, message):
    network = of_texts[0]
    plant(network, monkeypatch)
    assert message in recipes.first_difference(recipes.recipe_of(network.folder.parent / "saved", "classify"), network)


@pytest.mark.parametrize("count", COUNTS)
def test_interrupts_leave_a_classifier_right_and_unlocked(of_texts, count):
    survives_interrupts(of_texts[0].classify, ["a", ["a b c", ("x", "y z")], ("a first", "a second")], count)


def test_a_model_with_several_labels_does_not_rank(of_texts):
    with pytest.raises(InputError, match="has 3 labels, and a reranker has one"):
        of_texts[0].rank("a", ["b"])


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
    assert recipes.recipe_of(saved, "classify").settings["activation"] == activation


def test_a_picture_is_refused_as_a_sample(of_texts, tmp_path):
    picture(9, 9).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="is not text"):
        opcarve.build(of_texts[1].model.name_or_path, task="classify", samples=tmp_path, out=tmp_path / "out")


def test_bench_gets_the_references_best_labels_for_texts_and_pairs(of_texts):
    folder = of_texts[0].folder
    samples = {"a text": "a b " * 30, "a pair": "a first\ta second"}
    workload, _, difference = take_turns("classify", folder.parent / "saved", folder, samples)
    assert (workload.inputs[1], workload.unit, difference) == (("a first", "a second"), "texts", 0)


def test_a_corpus_of_texts_or_of_pairs_gets_each_rows_labels(of_texts, tmp_path):
    network, _ = of_texts
    corpus = {"text": ["so so", "Far too long. " * 9, "A"], "label": [1, 0, 1], "second": ["no", "yes", None]}
    good, too_long, last = corpus_rows(network, corpus, tmp_path)
    assert_same(good["scores"], network.classify("so so"))
    assert_same(last["scores"], network.classify("A"))
    assert {"label": good["predicted_label"], "score": good["predicted_score"]} == good["scores"][0]
    assert too_long["scores"] is None and too_long["error"].startswith("the text has") and good["label"] == 1
    assert corpus_rows(network, corpus, tmp_path, truncate=True)[1]["error"] is None
    pair, _, unpaired = corpus_rows(network, corpus, tmp_path, column=["text", "second"])
    assert_same(pair["scores"], network.classify(("so so", "no")))
    assert "has no pair" in unpaired["error"]
