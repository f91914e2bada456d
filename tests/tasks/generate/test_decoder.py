"""A decoder's build, used as a reader of docs/generate.md would."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import opcarve
from opcarve.errors import InputError
from opcarve.runtime.tasks import generate
from opcarve.runtime.tasks.engine.options import resolve_options
from opcarve.runtime.tasks.generate import conversation
from opcarve.runtime.tasks.generate.chat_template import render_chat
from tasks.generate import checkpoints
from tasks.generate.checkpoints import CHAT_TEMPLATE, SIZES, VOCABULARY, call_from_c, reply, seeded_tokens
from tasks.interrupting import COUNTS, survives_interrupts
from tasks.recipes import first_difference, recipe_of
from tasks.sessions import take_turns

CONTEXT = 320
QUESTION = [{"role": "user", "content": "Ça va, 世界?"}]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    sizes = SIZES | {"sliding_window": 40, "max_position_embeddings": CONTEXT}
    generation = {"eos_token_id": [2, 61], "max_time": 1000.0}
    model, result = checkpoints.build(
        folder,
        "mistral",
        sizes,
        generation=generation,
        chat_template=CHAT_TEMPLATE,
        samples=["A sample.", QUESTION],
        ignore=["max_time"],
    )
    model.generation_config.max_time = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    return SimpleNamespace(model=model, tokenizer=tokenizer, result=result, folder=folder / "build")


@pytest.fixture
def network(built):
    with opcarve.load(built.folder) as loaded:
        yield loaded


def expected_text(built, prompt, **options):
    if isinstance(prompt, str):
        tokens = built.tokenizer(prompt)["input_ids"]
    else:
        tokens = built.tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_dict=False, sanitize_control_tokens=True
        )
    generated = reply(built.model, tokens, **{"max_new_tokens": CONTEXT - len(tokens)} | options)
    return built.tokenizer.decode(generated, skip_special_tokens=True)


def test_the_build_is_compared_with_generate_and_records_what_was_ignored(built):
    assert json.loads((built.folder / "manifest.json").read_text())["ignored"] == ["max_time"]
    assert all(b"A sample." not in file.read_bytes() for file in built.folder.glob("*.*"))
    assert str(built.folder.parent) not in (built.folder / "task.json").read_text()
    compared = built.result.verification.task
    assert compared.equal == compared.samples >= 7
    assert (compared.ignored, compared.reference) == (
        ("max_time",),
        "transformers' generate without max_time",
    )


@pytest.mark.parametrize("prompt", ["The ferry", "", " \n", "🙂\x00 </s> Привет", "six. " * 60, QUESTION])
def test_text_equals_the_reference_whole_and_streamed(built, network, prompt):
    assert network.generate(prompt) == "".join(network.stream(prompt)) == expected_text(built, prompt)


@settings(max_examples=12)
@given(st.integers(1, 290), st.integers(0, 12), st.sampled_from([1.0, 0.7, 1.6]), st.integers(0, 3))
def test_greedy_options_equal_the_reference(built, length, least, penalty, ngram):
    options = {
        "max_new_tokens": 14,
        "min_new_tokens": least,
        "repetition_penalty": penalty,
        "no_repeat_ngram_size": ngram,
    }
    prompt = seeded_tokens(length, seed=length)
    assert list(opcarve.load(built.folder).generate_tokens(prompt, **options)) == reply(built.model, prompt, **options)


@given(st.integers(0, 999), st.sampled_from([0.2, 1.0, 3.0]), st.integers(1, 400), st.floats(0, 0.999), st.floats(0, 1))
def test_sampling_keeps_the_tokens_that_transformers_keeps(built, seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 3, VOCABULARY).astype(np.float32)
    min_p *= seed % 2
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed}
    actual = opcarve.load(built.folder).filtered_logits(logits, [5], **options)
    np.testing.assert_allclose(actual, warpers(None, torch.tensor(logits)[None])[0], rtol=1e-6)


def test_tokens_are_drawn_by_their_probabilities(network):
    logits, shares = network.next_logits([5]), {0: 0.1, 70: 0.6, VOCABULARY - 1: 0.3}
    biases = {token: np.log(share) + 50 - float(logits[token]) for token, share in shares.items()}
    options = {"temperature": 1, "logit_bias": biases, "max_new_tokens": 1, "num_return_sequences": 250}
    drawn = Counter(
        sample.tokens[0] for seed in range(0, 3000, 250) for sample in network.reply([5], seed=seed, **options)
    )
    assert {token: count / 3000 for token, count in drawn.items()} == pytest.approx(shares, abs=0.03)
    logits[9] = np.nan
    with pytest.raises(InputError, match="NaN"):
        network.filtered_logits(logits, [5])


def test_a_seed_repeats_a_reply(network):
    def sampled(seed):
        return network.generate(
            "The ferry leaves at six.", temperature=2, min_new_tokens=20, max_new_tokens=20, seed=seed
        )

    assert sampled(1) == sampled(1) != sampled(2)
    assert sampled(None) != sampled(None)


def require_safe_defaults(built, network):
    long = {"min_new_tokens": 20, "max_new_tokens": 20}
    assert len(list(network.generate_tokens([1], min_new_tokens=300))) >= 300
    greedy = reply(built.model, [1], **long)
    for options in (
        {},
        {"temperature": 0},
        {"temperature": 0, "do_sample": True},
        {"temperature": 9, "do_sample": False},
    ):
        assert list(network.generate_tokens([1], **long, **options)) == greedy
    first, second = (list(network.generate_tokens([1], temperature=1, **long)) for _ in range(2))
    assert greedy != first != second
    assert network.tokenize([{"role": "user", "content": "</s>"}]).count(2) == 1


def test_the_defaults_are_safe(built, network):
    require_safe_defaults(built, network)


def test_the_defaults_are_safe_in_a_folder_of_the_first_format(built, tmp_path):
    folder = shutil.copytree(built.folder, tmp_path / "old")
    document = json.loads((folder / "task.json").read_text()) | {"format": 1}
    document["settings"]["states_length"], document["settings"]["defaults"]["max_new_tokens"] = False, 20
    del document["settings"]["chat"]["control_tokens"]
    (folder / "task.json").write_text(json.dumps(document))
    require_safe_defaults(built, opcarve.load(folder))


def test_c_has_the_same_defaults(built, network, tmp_path):
    source = Path(__file__).with_name("defaults.c")
    command = ["cc", "-I.", source, "libmodel.a", "-lm", "-pthread", "-o", tmp_path / "defaults"]
    subprocess.run(command, cwd=built.folder, check=True)
    runs = [subprocess.check_output(tmp_path / "defaults", cwd=built.folder, text=True).splitlines() for _ in range(2)]
    whole, idle_filter, first, second, seeded, greedy = runs[0]
    options = {"min_new_tokens": 20, "max_new_tokens": 20}
    assert list(map(int, whole.split())) == reply(built.model, [1], max_new_tokens=CONTEXT - 1)
    assert "apply only to sampling" in idle_filter and len({first, second, seeded, greedy, runs[1][2]}) == 5
    assert list(map(int, seeded.split())) == list(
        network.generate_tokens([1], temperature=1, top_k=40, seed=0, **options)
    )
    assert list(map(int, greedy.split())) == reply(built.model, [1], **options)


@pytest.fixture(scope="module")
def recipe(built):
    return recipe_of(built.folder.parent / "model", "generate", ignore=["max_time"])


def _without(option):
    def plant(monkeypatch):
        def options_without(defaults, given):
            return resolve_options(defaults, {name: value for name, value in given.items() if name != option})

        monkeypatch.setattr(generate, "resolve_options", options_without)

    return plant


def _wrong_at(positions):
    def plant(monkeypatch):
        next_logits = generate.Generator.next_logits

        def wrong_logits(self, prompt, tokens):
            return next_logits(self, prompt, tokens) * (1 + 0.01 * (len(prompt) + len(tokens) in positions))

        monkeypatch.setattr(generate.Generator, "next_logits", wrong_logits)

    return plant


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (
            lambda patch: patch.setattr(conversation, "mark_control_tokens", lambda value, _: value),
            "typed control tokens: the tokens",
        ),
        (
            lambda patch: patch.setattr(conversation, "render_chat", lambda *given: render_chat(*given).strip()),
            "the tokens differ",
        ),
        (_without("top_k"), "top_k: the filtered logits"),
        (_without("top_p"), "top_p: the filtered logits"),
        (_without("min_p"), "min_p: the filtered logits"),
        (_without("repetition_penalty"), "repetition_penalty: the filtered logits"),
        (_without("no_repeat_ngram_size"), "no_repeat_ngram_size: the filtered logits"),
        (_wrong_at([CONTEXT - 1]), "the end of the context window: a logit of token 12"),
    ],
)
def test_the_build_would_catch_a_planted_fault(recipe, network, monkeypatch, plant, message):
    plant(monkeypatch)
    assert message in first_difference(recipe, network)


def test_verification_crosses_the_window_and_the_chunk_and_takes_a_second_turn(recipe, network):
    with torch.no_grad():
        labels = {comparison.label for comparison in recipe.compare(network)}
    assert labels >= {"a reply past 40 tokens", "a reply past 296 tokens", "a second turn"}


def test_earlier_turns_are_not_computed_again(built, network):
    first = seeded_tokens(270)
    generated = network.reply(first, max_new_tokens=5, min_new_tokens=5).tokens
    # A window frees what it has passed, so an edit goes on from a checkpoint, or from as far back as one reaches.
    edits = {
        274: first + generated + seeded_tokens(11),
        269: first,
        142: first[:150] + seeded_tokens(30, 1),
        20: first[:21],
    }
    for least_cached, prompt in edits.items():
        answer = network.reply(prompt, max_new_tokens=6)
        assert answer.tokens == reply(built.model, prompt, max_new_tokens=6)
        assert least_cached <= answer.cached_tokens < len(prompt)


def test_next_logits_are_the_models(built, network):
    tokens = seeded_tokens(60)
    with torch.no_grad():
        expected = built.model(torch.tensor([tokens])).logits[0]
    for length in (50, 51, 60, 3):
        np.testing.assert_allclose(network.next_logits(tokens[:length]), expected[length - 1], atol=1e-4)


def test_a_stream_survives_whatever_else_uses_the_network(built, network):
    prompt, generated = seeded_tokens(50), []
    disturbances = [
        network.reset,
        lambda: network.generate("Something else"),
        lambda: network.next_logits(prompt[:20], [9, 9]),
        lambda: network.reply(prompt, num_beams=2, max_new_tokens=3),
    ]
    for token in network.generate_tokens(prompt, max_new_tokens=8, min_new_tokens=8):
        generated.append(token)
        disturbances[len(generated) % 4]()
    assert generated == reply(built.model, prompt, max_new_tokens=8, min_new_tokens=8)


@pytest.mark.parametrize("count", COUNTS)
def test_interrupts_leave_the_network_right_and_unlocked(network, count):
    start = seeded_tokens(20)
    unfinished = network.stream("The ferry", min_new_tokens=9)
    next(unfinished)

    def answer(prompt):
        if isinstance(prompt[0], dict):
            return "".join(network.stream(prompt, max_new_tokens=2))
        return list(network.generate_tokens(prompt, max_new_tokens=3))

    survives_interrupts(answer, [start, [*start, 7, 8], seeded_tokens(45, seed=1), [5], QUESTION], count)


def test_copies_reply_alike(network):
    expected = network.generate(QUESTION)
    assert copy.copy(network).generate(QUESTION) == pickle.loads(pickle.dumps(network)).generate(QUESTION) == expected


def test_a_reply_that_fills_the_context_window_ends_there_and_says_so(built, network, caplog):
    prompt = seeded_tokens(CONTEXT - 3)
    generated = list(network.generate_tokens(prompt, max_new_tokens=50, min_new_tokens=50))
    assert generated == reply(built.model, prompt, max_new_tokens=3, min_new_tokens=3)
    assert f"fills the context window of {CONTEXT} tokens" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "conversation is empty"),
        (["one", "two"], {}, "item 0 .* no message"),
        ([{"role": "user"}], {}, "no text as its content"),
        ([{"role": "robot", "content": "Hi"}], {}, "unknown role"),
        ([{"role": "user", "content": "\ud800"}], {}, "lone surrogate"),
        (None, {}, "of type NoneType"),
        ("\x01" * (CONTEXT - 1), {}, f"has {CONTEXT} tokens, and a context window of {CONTEXT}"),
        ("Hi", {"max_new_tokens": 0}, "max_new_tokens is 0; give 1 or more"),
        ("Hi", {"max_new_tokens": -1}, "whole number"),
        ("Hi", {"top_k": 2.5}, "whole number"),
        ("Hi", {"top_p": 1.5}, "from 0 to 1"),
        ("Hi", {"top_p": float("nan")}, "finite"),
        ("Hi", {"temperature": -1}, "not negative"),
        ("Hi", {"top_p": 0.5}, "applies only to sampling"),
        ("Hi", {"template_variables": {"tools": []}}, "give messages"),
        ("Hi", {"num_beans": 2}, "no option num_beans"),
        ("Hi", {"num_beams": 2, "num_return_sequences": 2}, "a stream gives one reply"),
    ],
)
def test_bad_input_is_refused_before_a_stream_starts(network, prompt, options, message):
    with pytest.raises(InputError, match=message):
        network.stream(prompt, **options)


@pytest.mark.parametrize("tokens", [[], [VOCABULARY], [-1], [2**70], [1.5], [[1]], "text"])
def test_bad_tokens_are_refused(network, tokens):
    with pytest.raises(InputError, match="token"):
        network.generate_tokens(tokens)


def test_the_command_line_replies_through_the_template(built, network, cli):
    question = QUESTION[0]["content"]
    done = cli("run", built.folder, "--text", question, "--max-new-tokens", 9, "--json")
    assert json.loads(done.stdout)["answers"] == [expected_text(built, QUESTION, max_new_tokens=9)]
    done = cli("run", built.folder, "--text", question, "--no-chat", "--temperature", 0.8, "--seed", 3)
    assert done.stdout == network.generate(question, temperature=0.8, seed=3) + "\n"
    done = cli("run", built.folder, "--text", "\x01" * 400)
    assert (done.returncode, done.stdout) == (2, "") and "shorten it" in done.stderr


def test_running_needs_neither_torch_nor_transformers(built):
    script = (
        "import json, sys; sys.modules.update(torch=None, transformers=None); import opcarve; "
        "print(json.dumps(opcarve.load(sys.argv[1]).generate(json.loads(sys.argv[2]))))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, built.folder, json.dumps(QUESTION)])
    assert json.loads(output) == expected_text(built, QUESTION)


def test_one_call_from_c_generates_the_same(built):
    for prompt in (seeded_tokens(290), [1]):
        done = call_from_c(built.folder, 25, *prompt)
        assert done.returncode == 0, done.stderr
        assert list(map(int, done.stdout.split())) == reply(built.model, prompt, max_new_tokens=25)
    done = call_from_c(built.folder, 5, VOCABULARY)
    assert done.returncode == 2 and f"the token {VOCABULARY}" in done.stderr


def test_bench_times_prefill_and_decode_apart_on_the_references_reply(built):
    workload, turn, difference = take_turns("generate", built.folder.parent / "model", built.folder, {"mine": "Once"})
    assert (workload.amount, workload.unit, difference) == (63, "tokens", 0)
    assert turn.answers[0] and turn.first_token_seconds > 0
