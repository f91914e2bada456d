"""An embedder's build, used as a reader of the manual would, and the refusals on the way to it."""

import json
import pickle
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import opcarve
from opcarve.errors import InputError, VerificationError
from opcarve.runtime.tasks import batches
from opcarve.tasks.embed import pooling
from opcarve.tasks.embed.pooling import MODES_BY_FLAG
from tasks import saved_models
from tasks.generate import checkpoints
from tasks.interrupting import COUNTS, survives_interrupts
from tasks.recipes import edit_json, first_difference, recipe_of

TEXTS = ["", " ", "A", "Hello, 世界 🙂", "nul\0 and \u202e turned", "[SEP] [PAD]", "Far too long. " * 40, "so so", "A"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model that was saved by sentence-transformers, with every way to pool at once."""
    folder = tmp_path_factory.mktemp("embed")
    transformer = modules.Transformer(str(saved_models.bert(folder / "bert")), max_seq_length=20, do_lower_case=True)
    pooling = modules.Pooling(32, pooling_mode=list(MODES_BY_FLAG.values()), include_prompt=False)
    stages = [transformer, pooling, modules.Dense(6 * 32, 12), modules.LayerNorm(12)]
    model = SentenceTransformer(
        modules=stages, prompts={"query": "q: ", "other": "of a: "}, default_prompt_name="query"
    )
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


@pytest.fixture(scope="module")
def reference(saved):
    return SentenceTransformer(str(saved))


@pytest.fixture(scope="module")
def network(saved):
    assert opcarve.build(saved, task="auto", out=saved.parent / "out").verification.task.task == "embed"
    return opcarve.load(saved.parent / "out")


@pytest.mark.parametrize("options", [{}, {"prompt_name": "other"}, {"prompt": "own "}, {"prompt": ""}])
def test_embeddings_equal_those_of_sentence_transformers(network, reference, options):
    texts = TEXTS if options.get("prompt") == "" else TEXTS[2:]
    np.testing.assert_allclose(network.embed(texts, **options), reference.encode(texts, **options), atol=2e-5)


@pytest.mark.parametrize("count", [1, 7, 200])
def test_any_unicode_in_any_batch_gives_the_references_embedding(network, reference, count):
    seeded, planes = random.Random(count), [range(0x80), range(0x80), range(0xD800), range(0xE000, 0x110000)]
    lengths = (seeded.randrange(40) for _ in range(count))
    texts = ["".join(chr(seeded.choice(seeded.choice(planes))) for _ in range(length)) for length in lengths]
    expected = reference.encode(texts, normalize_embeddings=True)
    np.testing.assert_allclose(network.embed(iter(texts), normalize=True), expected, atol=2e-5)


def test_a_long_list_is_taken_in_parts_and_reports_its_progress(network, monkeypatch):
    expected, seen = network.embed(TEXTS), []
    monkeypatch.setattr(batches, "MAX_GROUP_TEXTS", 4)
    np.testing.assert_allclose(network.embed(TEXTS, progress=lambda *done: seen.append(done)), expected, atol=1e-5)
    assert seen == sorted(seen) and len(seen) >= 3 and seen[-1] == (len(TEXTS), len(TEXTS))


def test_one_text_no_text_and_a_pickled_network(network):
    assert network.embed("a").shape == (12,) and network.embed([]).shape == (0, 12)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(network)).embed("a"), network.embed("a"))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (None, {}, "texts is of type NoneType"),
        (b"bytes", {}, "texts is of type bytes"),
        ({"a"}, {}, "texts is of type set"),
        (["a", 3], {}, "text 1 is of type int"),
        (["a\ud800"], {}, "lone surrogate at character 1"),
        (["a" * 10_000_001], {}, "past the limit of 10,000,000"),
        ("a", {"prompt_name": "nope"}, "no prompt named 'nope'; choose from .*other"),
        ("a", {"prompt_name": "query", "prompt": "b"}, "give one of the two"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_texts_get_a_message(network, texts, options, message):
    with pytest.raises(InputError, match=message):
        network.embed(texts, **options)


def test_the_folder_runs_where_torch_and_transformers_cannot_be_imported(network, tmp_path):
    program = "import sys; sys.modules.update(torch=None, transformers=None); from opcarve.cli.app import main; main()"
    moved = shutil.copytree(network.folder, tmp_path / "moved")
    command = [sys.executable, "-c", program, "run", moved, "--text", "a b", "--json", "--output", tmp_path / "o.npz"]
    (answer,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["answers"]
    np.testing.assert_array_equal([answer], np.load(tmp_path / "o.npz")["embeddings"])
    np.testing.assert_array_equal(answer, network.embed("a b"))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("task.json", '{"format": 99}', "has format 99"),
        ("task.json", '{"format": 1, "settings": {}}', "task.json cannot be read"),
        ("task.json", "[", "task.json cannot be read"),
        ("tokenizer.json", "{}", "tokenizer.json cannot be read"),
    ],
)
def test_a_damaged_folder_is_refused(network, tmp_path, file, content, message):
    (shutil.copytree(network.folder, tmp_path / "copy") / file).write_text(content)
    with pytest.raises(InputError, match=message):
        opcarve.load(tmp_path / "copy")


def test_a_release_of_tokenizers_with_another_interface_is_named(network, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(InputError, match=r"tokenizers 1\.0\.1 is installed.*'tokenizers<1'"):
        opcarve.load(network.folder)


def test_a_task_that_the_model_cannot_do_names_those_that_it_can(saved, network, cli, tmp_path):
    done = cli("build", saved, "--task", "transcribe", "-o", tmp_path / "out")
    assert done.returncode == 2 and "cannot transcribe; choose --task embed" in done.stderr
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="can embed, not classify"):
        network.classify("a")
    assert "needs a Hugging Face model" in cli("build", "demo", "--task", "embed", "-o", tmp_path / "out").stderr


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("sentence_bert_config.json", {"tokenizer_args": {"a": 1}}, "--ignore tokenizer_args"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length of .* is 'long'"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "--ignore module_input_name"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pools by 'median'"),
        ("2_Dense/config.json", {"activation_function": "my.Own"}, "has the activation my.Own"),
        ("2_Dense/config.json", {"in_features": 5}, "cannot read the stages"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(saved, tmp_path, file, change, message):
    path = shutil.copytree(saved, tmp_path / "copy") / file
    saved_models.write_json(path, json.loads(path.read_text()) | change)
    with pytest.raises(InputError, match=message):
        recipe_of(tmp_path / "copy", "embed")


def test_a_length_past_the_models_positions_is_refused_with_both(saved):
    with pytest.raises(InputError, match="--max-length is 41, and the model has positions for 40"):
        recipe_of(saved, "embed", max_length=41)


def test_an_ignored_setting_leaves_the_reference_too_and_an_unread_key_is_harmless(saved, network, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy")
    edit_json(copy / "sentence_bert_config.json", tokenizer_args={"model_max_length": 9})
    edit_json(copy / "2_Dense/config.json", comment="Nothing reads this.")
    assert first_difference(recipe_of(copy, "embed", ignore=["tokenizer_args"]), network) is None


def test_a_chat_template_that_the_reference_would_apply_is_refused_or_ignored(tmp_path):
    checkpoints.save(tmp_path, "llama", checkpoints.SIZES, chat_template=checkpoints.CHAT_TEMPLATE)
    with pytest.raises(InputError, match="--ignore chat_template"):
        recipe_of(tmp_path, "embed")
    assert recipe_of(tmp_path, "embed", ignore=["chat_template"]).entries["embeddings"].module.pooling == ["lasttoken"]


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda network, patch: patch.setattr(network, "_default_prompt", ""), "a value is off"),
        (lambda network, patch: patch.setattr(network, "prompt_length", lambda _: 1), "a value is off"),
        (lambda network, patch: patch.setattr(network.batcher, "_keep_end", True), "the tokens differ"),
        (lambda network, patch: patch.setitem(network.prompts, "other", "of: "), "the prompt other"),
    ],
)
def test_the_build_would_catch_a_planted_fault(saved, network, monkeypatch, plant, message):
    plant(network, monkeypatch)
    assert message in first_difference(recipe_of(saved, "embed"), network)


@pytest.mark.sweep
def test_a_misreading_of_the_pooling_refuses_the_build(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(
        pooling, "_token_weights", lambda mode, mask, original=pooling._token_weights: original("mean", mask)
    )
    with pytest.raises(VerificationError, match=r"differs from sentence-transformers.*a value is off"):
        opcarve.build(saved, task="embed", out=tmp_path / "out")


@pytest.mark.parametrize("count", COUNTS)
def test_interrupts_leave_the_network_right_and_unlocked(network, count):
    survives_interrupts(lambda texts: network.embed(texts).tolist(), [TEXTS[:3], TEXTS[3:], ["so"]], count)


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(["a", "so ", " " * 70, "[SEP]", "世", "e\u0301", "x" * 120, "\0" * 99, ". "]), min_size=1)
)
def test_a_long_text_is_shortened_before_it_is_tokenized_to_the_same_tokens(network, reference, pieces):
    text = "".join(pieces) * (3000 // len("".join(pieces)) + 1)
    assert next(network.batcher.tokenize([text])).ids == reference.preprocess([text])["input_ids"][0].tolist()


def test_memory_does_not_follow_the_length_of_the_input(network):
    """The second kind of text has no words, so it must be tokenized whole."""
    script = """import opcarve, resource, sys
network = opcarve.load(sys.argv[1])
for count in (10, 100):
    network.embed(["the ferry leaves at six " * 2000] * 10 * count + ["x" * 50_000] * count)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)"""
    # A child of this large process would start with its peak.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", script, network.folder]
    tenth, whole = map(int, subprocess.check_output(command).split())
    assert whole - tenth < 40 and whole < 200


def test_a_task_is_never_run_on_synthetic_inputs(network, cli, tmp_path):
    done = cli("run", network.folder)
    assert (done.returncode, done.stdout) == (2, "") and "standard input is not read; give --text" in done.stderr
    np.savez(tmp_path / "in.npz", input_ids=np.ones((1, 4), int), atention_mask=np.ones((1, 4), int))
    done = cli("run", network.folder, "--input", tmp_path / "in.npz")
    assert done.returncode == 2 and "atention_mask" in done.stderr


@pytest.mark.sweep
def test_a_fault_in_truncation_refuses_the_build(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_truncated_lengths", lambda first, second, room: (room - 1, 0))
    with pytest.raises(VerificationError, match="the tokens differ"):
        opcarve.build(saved, task="embed", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("precision", "cosine"),
    [
        ("int8", 0.999),
        pytest.param("float16", 0.99999, marks=pytest.mark.sweep),
        pytest.param("bfloat16", 0.9999, marks=pytest.mark.sweep),
        pytest.param("int4", 0.98, marks=pytest.mark.sweep),
    ],
)
def test_quantised_weights_are_calibrated_on_a_file_of_texts(tmp_path, precision, cosine):
    saved = saved_models.bert(tmp_path / "saved", hidden_size=128, intermediate_size=128, initializer_range=0.05)
    (tmp_path / "texts.txt").write_text("one text\r\n\r\nand another\r\n", encoding="utf-16")
    result = opcarve.build(
        saved, task="embed", precision=precision, samples=tmp_path / "texts.txt", out=tmp_path / "out"
    )
    assert result.verification.given_samples == 2
    assert result.weight_bytes < 0.6 * (saved / "model.safetensors").stat().st_size
    expected = SentenceTransformer(str(saved)).encode(TEXTS, normalize_embeddings=True)
    assert (opcarve.load(tmp_path / "out").embed(TEXTS, normalize=True) * expected).sum(axis=1).min() > cosine


@pytest.mark.sweep
def test_bench_times_a_build_beside_its_reference_and_says_why_a_peer_is_missing(network, cli, monkeypatch):
    monkeypatch.setattr("opcarve.benchmarking.tasks.rounds.COLD_STARTS", 1)
    peer = "sentence-transformers-onnx"
    options = "--against", peer, "--python", f"{peer}={shutil.which('false')}", "--rounds", 1, "--threads", 1
    done = cli("bench", network.folder, "--task", "auto", *options, "--json")
    result = json.loads(done.stdout)
    ours, theirs, missing = result["runtimes"].values()
    assert (done.returncode, result["task"], result["unit"]) == (0, "embed", "texts")
    assert ours["per_second"] == pytest.approx(result["amount"] / ours["round_seconds"][0])
    assert ours["difference"] < 1e-6 and (ours["imports_torch"], theirs["imports_torch"]) == (False, True)
    assert ours["peak_rss_bytes"] < theirs["peak_rss_bytes"] and missing["reason"] == "the process exited with 1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--task", "classify"], "can embed, in float32"),
        (["--task", "embed", "--against", "faster-whisper"], "no peer 'faster-whisper' can embed"),
        (["--task", "embed", "--python", "opcarve=/no/python"], "/no/python is no program"),
        (["--task", "embed", "--python", "python3"], "write it as RUNTIME=PATH"),
        (["--samples", "texts.txt"], "go with --task"),
    ],
)
def test_bench_refuses_bad_options(network, cli, options, message):
    done = cli("bench", network.folder, *options)
    assert done.returncode == 2 and message in done.stderr
