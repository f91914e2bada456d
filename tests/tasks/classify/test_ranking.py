"""`rank` against sentence-transformers' CrossEncoder, with and without a chat template."""

import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder

import opcarve
from opcarve.errors import InputError
from tasks import recipes
from tasks.classify import rerankers
from tasks.classify.answers import assert_same
from tasks.classify.rerankers import DOCUMENTS, QUERY, assert_ranks_as
from tasks.corpora import corpus_rows
from tasks.generate.checkpoints import CHAT_TEMPLATE

IDENTITY = {"activation_fn": "torch.nn.modules.linear.Identity"}
OF_PARTS = "{% for m in messages %}{{ m.content[0].text }}</s>{% endfor %}"


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    opcarve.build(rerankers.save(folder / "saved"), task="auto", out=folder / "out")
    return opcarve.load(folder / "out"), CrossEncoder(str(folder / "saved"))


def with_files_of(saved, reranker, **options):
    """Return the verified build of a model that has the reranker's weights, without compiling it again."""
    recipe = recipes.recipe_of(saved, "classify", **options)
    folder = shutil.copytree(reranker[0].folder, saved / "out")
    recipes.edit_json(folder / "task.json", settings=recipe.settings)
    network = opcarve.load(folder)
    assert recipes.first_difference(recipe, network) is None
    return network


def test_rank_goes_through_the_template_and_classify_follows_the_pipeline(reranker):
    network, cross_encoder = reranker
    ranked = network.rank(QUERY, DOCUMENTS)
    assert_ranks_as(ranked, cross_encoder)
    assert network.rank(QUERY, iter(DOCUMENTS), top_k=2) == ranked[:2] and network.rank(QUERY, []) == []
    logits = np.array([result["score"] for result in network.rank(QUERY, DOCUMENTS, raw_scores=True)])
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), [result["score"] for result in ranked], atol=1e-6)
    pair = {"text": QUERY, "text_pair": "At six."}
    pipeline = transformers.pipeline("text-classification", str(network.folder.parent / "saved"), top_k=None)
    assert_same(network.classify(pair), pipeline([pair])[0])


@settings(max_examples=40)
@given(st.text("ab <s>é\n", max_size=30), st.text("ab </s>é\n", max_size=40))
def test_any_pair_has_the_cross_encoders_tokens(reranker, query, document):
    network, cross_encoder = reranker
    (tokens,) = network.rank_batcher.tokenize([(query, document)])
    assert tokens.ids == cross_encoder.preprocess([(query, document)])["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, ["a"]), {}, "the query is of type NoneType"),
        (("a", ["b", 3]), {}, "document 1 is of type int"),
        (("a", {"b"}), {}, "documents is of type set"),
        (("a", ["b"], 0), {}, "top_k is 0"),
        (("a", ["b " * 90]), {"truncate": False}, "tokens, and the build takes 48"),
    ],
)
def test_bad_input_is_refused(reranker, arguments, options, message):
    with pytest.raises(InputError, match=message):
        reranker[0].rank(*arguments, **options)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda network, patch: patch.setattr(network, "_rank_activation", "none"), "a value is off"),
        (lambda network, patch: patch.setattr(network, "rank_batcher", network.batcher), "the tokens differ"),
        (lambda network, patch: patch.setitem(network.rank_batcher._template, "ending", []), "the tokens differ"),
    ],
)
def test_the_build_would_catch_a_planted_fault_in_ranking(reranker, monkeypatch, plant, message):
    network = reranker[0]
    plant(network, monkeypatch)
    difference = recipes.first_difference(recipes.recipe_of(network.folder.parent / "saved", "classify"), network)
    assert difference.startswith("ranking") and message in difference


@pytest.mark.parametrize("template", [rerankers.TEMPLATE, OF_PARTS], ids=["strings", "parts"])
def test_a_cross_encoder_classifies_pairs_through_its_template(reranker, tmp_path, template):
    saved = rerankers.save(tmp_path, template, sentence_transformers=IDENTITY)
    network, cross_encoder = with_files_of(saved, reranker), CrossEncoder(str(saved))
    assert_ranks_as(network.rank(QUERY, DOCUMENTS), cross_encoder)
    (answer,) = network.classify(("when?", "at six"))
    assert answer["score"] == pytest.approx(cross_encoder.predict(("when?", "at six")), abs=2e-5)
    with pytest.raises(InputError, match="takes a query and a document"):
        network.classify("a single text")


def test_a_template_that_sentence_transformers_saved_is_applied(reranker, tmp_path):
    reranker[1].save(str(tmp_path), create_model_card=False)
    assert_ranks_as(with_files_of(tmp_path, reranker).rank(QUERY, DOCUMENTS), CrossEncoder(str(tmp_path)))


def test_a_model_for_regression_ranks_by_the_sigmoid(reranker, tmp_path):
    saved = rerankers.save(tmp_path, None, problem_type="regression")
    assert_ranks_as(with_files_of(saved, reranker).rank(QUERY, DOCUMENTS), CrossEncoder(str(saved)))


def test_a_template_for_chats_leaves_a_classifier_without_rank(reranker, tmp_path):
    network = with_files_of(rerankers.save(tmp_path, CHAT_TEMPLATE), reranker)
    with pytest.raises(InputError, match=r"takes no query and document .*--ignore chat_template"):
        network.rank(QUERY, DOCUMENTS)


def test_a_template_that_drops_the_document_refuses_a_cross_encoder_unless_it_is_ignored(reranker, tmp_path):
    saved = rerankers.save(tmp_path / "saved", "{{ messages[0].content }}", sentence_transformers=IDENTITY)
    with recipes.refused("chat_template"):
        recipes.recipe_of(saved, "classify")
    plain = CrossEncoder(str(rerankers.save(tmp_path / "plain", None, sentence_transformers=IDENTITY)))
    assert_ranks_as(with_files_of(saved, reranker, ignore=["chat_template"]).rank(QUERY, DOCUMENTS), plain)


def test_a_build_from_before_ranking_classifies_and_asks_to_be_built_again(reranker, tmp_path):
    folder = shutil.copytree(reranker[0].folder, tmp_path / "out")
    earlier = {name: value for name, value in reranker[0].settings.items() if name != "ranking"}
    recipes.edit_json(folder / "task.json", format=1, settings=earlier)
    network = opcarve.load(folder)
    assert network.classify("a") == reranker[0].classify("a")
    with pytest.raises(InputError, match="build it again"):
        network.rank("a", ["b"])


def test_the_command_scores_each_text_for_a_query(reranker, cli):
    network = reranker[0]
    done = cli("run", network.folder, "--query", "q", "--text", "a", "--text", "b", "--json")
    scores = network.score_pairs([("q", "a"), ("q", "b")]).tolist()
    assert json.loads(done.stdout)["answers"] == [{"score": score} for score in scores]


@pytest.mark.sweep
def test_a_wheel_ranks(reranker, tmp_path):
    wheel = opcarve.package(reranker[0].folder, format="wheel", name="reranker", out=tmp_path)
    assert any(requirement.startswith("jinja2") for requirement in wheel.requires)
    with zipfile.ZipFile(wheel.path) as archive:
        archive.extractall(tmp_path / "site")
    program = f"import json, reranker; print(json.dumps(reranker.load().rank({QUERY!r}, {DOCUMENTS!r})))"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path / "site")
    assert_ranks_as(json.loads(output), reranker[1])


def test_a_corpus_is_scored_for_a_query(reranker, tmp_path):
    network, cross_encoder = reranker
    rows = corpus_rows(network, {"text": DOCUMENTS}, tmp_path, query=QUERY)
    expected = cross_encoder.predict([(QUERY, document) for document in DOCUMENTS])
    np.testing.assert_allclose([row["relevance"] for row in rows], expected, atol=1e-4)
