"""An encoder-decoder, whose generation config has every rule that a build honours."""

import pytest

import opcarve
from opcarve.errors import InputError
from tasks.generate.checkpoints import BART, build, call_from_c, reply, seeded_tokens
from tasks.interrupting import COUNTS, survives_interrupts
from tasks.shared.engine.invariance import assert_invariant

RULES = {
    "renormalize_logits": True,
    "forced_bos_token_id": 1,
    "forced_eos_token_id": 2,
    "eos_token_id": [2, *range(100, 160)],
    "min_length": 6,
    "max_length": 14,
    "no_repeat_ngram_size": 2,
    "repetition_penalty": 1.1,
    "suppress_tokens": list(range(3, 60)),
    "begin_suppress_tokens": list(range(200, 330)),
    "bad_words_ids": [
        [2],
        [61],
        *([1, token] for token in range(160, 200)),
        *([token, token] for token in range(200, 330)),
    ],
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder_decoder")
    return build(folder, "bart", BART, generation=RULES)[0], folder / "build"


def test_every_rule_is_followed_as_transformers_does(built):
    model, folder = built
    network, lengths = opcarve.load(folder), set()
    for length in (1, 2, 9, 9, 17, 30, 47, 48):
        prompt = seeded_tokens(length, seed=length)
        for options in ({}, {"max_new_tokens": 4}, {"min_new_tokens": 1}, {"min_new_tokens": 40, "max_new_tokens": 47}):
            generated = list(network.generate_tokens(prompt, **options))
            assert generated == reply(model, prompt, **options)
            lengths.add(len(generated))
    assert len(lengths) > 4  # Some replies ended by themselves.


@pytest.mark.parametrize("options", [{}, {"length_penalty": 2.0, "early_stopping": True}, {"max_new_tokens": 30}])
def test_beams_follow_the_rules_too(built, options):
    model, folder = built
    prompts, options = (
        [seeded_tokens(length, seed=length) for length in (1, 9, 17, 30, 48)],
        {"num_beams": 4, **options},
    )
    replies = opcarve.load(folder).replies(prompts, **options)
    assert [answer.tokens for answer in replies] == [reply(model, prompt, **options) for prompt in prompts]


def test_no_bit_depends_on_the_batch(built):
    assert_invariant(built[1])


def test_streams_of_two_sources_may_take_turns(built):
    model, folder = built
    network, prompts = opcarve.load(folder), [seeded_tokens(9), seeded_tokens(9, seed=1)]
    options = {"min_new_tokens": 8, "max_new_tokens": 8}
    in_turn = zip(*(network.generate_tokens(prompt, **options) for prompt in prompts), strict=True)
    replies = [list(tokens) for tokens in zip(*in_turn, strict=True)]
    assert replies == [reply(model, prompt, **options) for prompt in prompts]


@pytest.mark.parametrize("count", COUNTS)
def test_interrupts_leave_the_source_and_the_cache_in_step(built, count):
    network, prompts = opcarve.load(built[1]), [seeded_tokens(length, seed=length) for length in (3, 9, 30)]
    survives_interrupts(lambda prompt: list(network.generate_tokens(prompt, max_new_tokens=3)), prompts, count)


def test_what_it_cannot_take_is_refused(built):
    network = opcarve.load(built[1])
    with pytest.raises(InputError, match="has 49 tokens, and a context window of 48"):
        network.generate_tokens(seeded_tokens(49))
    with pytest.raises(InputError, match="no chat template"):
        network.generate([{"role": "user", "content": "Hi"}])
    with pytest.raises(InputError, match="can generate, not embed"):
        network.embed(["Hi"])


def test_one_call_from_c_generates_the_same(built):
    model, folder = built
    done = call_from_c(folder, 20, *(prompt := seeded_tokens(48)))
    assert list(map(int, done.stdout.split())) == reply(model, prompt, max_new_tokens=20), done.stderr
