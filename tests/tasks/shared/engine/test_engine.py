"""The engine through Python's calls: batches, beams, options, the prefix cache, threads and memory."""

import gc
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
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
from opcarve.runtime.tasks.engine.jobs import GREEDY, Job
from tasks.generate import checkpoints
from tasks.generate.checkpoints import SIZES, VOCABULARY, call_from_c, reply, seeded_tokens
from tasks.shared.engine.invariance import assert_invariant, compile_with_engine

CONTEXT = 4096
GENERATION = {"eos_token_id": [2, *range(100, 112)], "stop_strings": ["he", "s t", "é"], "sequence_bias": [[[9], -2.0]]}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    sizes = SIZES | {"head_dim": 32, "max_position_embeddings": CONTEXT}
    model, result = checkpoints.build(folder, "llama", sizes, generation=GENERATION)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    return SimpleNamespace(model=model, tokenizer=tokenizer, result=result, folder=folder / "build")


@pytest.fixture
def network(built):
    with opcarve.load(built.folder) as loaded:
        yield loaded


def exactly(count):
    return {"min_new_tokens": count, "max_new_tokens": count, "stop_strings": []}


def expected_tokens(built, prompt, **options):
    return reply(built.model, prompt, tokenizer=built.tokenizer, **options)


def counting_steps(network):
    """Return a list that gains an element for each step of the model."""
    steps = []
    network.observe(lambda step, _buffers: step == 0 and steps.append(step))
    return steps


def test_the_context_window_is_the_models_own(built, network):
    assert network.settings["decoder"]["context"] == CONTEXT and not built.result.verification.task.notes


def test_no_bit_depends_on_the_batch(built):
    assert_invariant(built.folder)


@pytest.fixture(scope="module")
def scheduling(built):
    wrapped = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc"
    return compile_with_engine(built.folder, Path(__file__).with_name("scheduling.c"), more_flags=[wrapped])


@pytest.mark.parametrize(
    "scenario",
    [
        "failed_allocations",
        "submitting_without_memory",
        "waiting_for_memory",
        "decoding_behind_prompts",
        "waiting_for_the_hook",
    ],
)
def test_rows_and_memory_are_shared_out_fairly(built, scheduling, scenario):
    done = subprocess.run([*scheduling, scenario], cwd=built.folder, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_replies_are_transformers_and_share_their_steps(built, network):
    prompts, steps = [seeded_tokens(3 + 2 * seed, seed) for seed in range(12)], counting_steps(network)
    replies = network.replies(prompts, max_new_tokens=16)
    assert [answer.tokens for answer in replies] == [
        expected_tokens(built, prompt, max_new_tokens=16) for prompt in prompts
    ]
    assert len(steps) <= 16 and {answer.finish_reason for answer in replies} == {"stop", "length"}
    assert [answer.prompt_tokens for answer in replies] == list(map(len, prompts))
    assert replies[0].text == network.detokenize(replies[0].tokens) and network.replies([]) == []


@pytest.mark.parametrize(
    "limits", [{"max_sequences": 1}, {"max_sequences": 3}, {"cache_bytes": 1}, {"cache_bytes": 400_000}]
)
def test_sequences_past_a_limit_wait_and_get_the_same_replies(built, network, limits):
    prompts, options = [seeded_tokens(50 + seed, seed) for seed in range(7)], {"logprobs": 2, **exactly(24)}
    limited = opcarve.load(built.folder, **limits)
    steps = counting_steps(limited)
    assert limited.replies(prompts, **options) == network.replies(prompts, **options)
    assert len(steps) > 40


@settings(max_examples=25)
@given(
    seed=st.integers(0, 99),
    beams=st.integers(2, 6),
    length_penalty=st.sampled_from([-1.0, 0.0, 0.6, 1.0, 2.0]),
    early_stopping=st.sampled_from([False, True, "never"]),
    ngram=st.sampled_from([0, 2]),
)
def test_beams_are_transformers(built, seed, beams, length_penalty, early_stopping, ngram):
    options = {"num_beams": beams, "num_return_sequences": beams, "max_new_tokens": 4 + seed % 16}
    options |= {"length_penalty": length_penalty, "early_stopping": early_stopping, "no_repeat_ngram_size": ngram}
    prompt, wanted = seeded_tokens(1 + seed, seed), {"return_dict_in_generate": True, "output_scores": True}
    tokens = torch.tensor([prompt])
    output = built.model.generate(tokens, attention_mask=tokens > -1, tokenizer=built.tokenizer, **options, **wanted)
    replies = opcarve.load(built.folder).reply(prompt, **options)
    lengths = (output.beam_indices >= 0).sum(1)
    expected = [row[len(prompt) :][:length].tolist() for row, length in zip(output.sequences, lengths, strict=True)]
    assert [answer.tokens for answer in replies] == expected
    assert [answer.score for answer in replies] == pytest.approx(output.sequences_scores.tolist(), rel=1e-3)


def test_a_search_that_finds_too_few_replies_still_gives_each_prompt_its_share(network):
    options = {"num_beams": 3, "num_return_sequences": 3, "forced_bos_token_id": 11, "max_new_tokens": 1}
    replies = network.replies([[1], [5, 6]], **options)
    assert [answer.prompt_tokens for answer in replies] == [1, 1, 1, 2, 2, 2]
    assert [answer.tokens for answer in replies[:3]] == [[11]] * 3


def test_a_stream_and_c_give_the_best_beam_and_the_models_own_stop_strings(built, network):
    prompt, options = seeded_tokens(9), {"num_beams": 3, "max_new_tokens": 8}
    assert list(network.generate_tokens(prompt, **options)) == expected_tokens(built, prompt, **options)
    prompts = [seeded_tokens(5, seed) for seed in range(60)]
    stopped = [
        (prompt, answer.tokens)
        for prompt, answer in zip(prompts, network.replies(prompts, max_new_tokens=40), strict=True)
        if answer.finish_reason == "stop" and answer.tokens[-1] not in GENERATION["eos_token_id"]
    ]
    prompt, tokens = stopped[0]
    from_c = list(map(int, call_from_c(built.folder, 40, *prompt).stdout.split()))
    assert from_c == tokens == expected_tokens(built, prompt, max_new_tokens=40)


def test_sampled_beams_take_their_first_tokens_by_probability(network):
    options = {"num_beams": 2, "max_new_tokens": 1, "temperature": 1.0, "top_k": 0}
    probabilities = torch.tensor(network.filtered_logits(network.next_logits([5]), [5], **options)).softmax(0)
    best = int(probabilities.argmax())
    # The likeliest token is the best beam whenever it is among the candidates, of which 13 end tokens make 28.
    draws = torch.multinomial(probabilities.expand(4000, -1), 28, generator=torch.Generator().manual_seed(0))
    hits = [network.reply([5], seed=seed, **options).tokens == [best] for seed in range(300)]
    assert np.mean(hits) == pytest.approx(float((draws == best).any(1).float().mean()), abs=0.07)


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(0, 12), st.integers(1, 5))
def test_a_stop_string_ends_a_reply_where_transformers_does(built, seed, start, length):
    network, prompt = opcarve.load(built.folder), seeded_tokens(6, seed)
    text = network.detokenize([prompt[-1], *network.reply(prompt, **exactly(14)).tokens])
    options = {"stop_strings": [text[start : start + length].replace("\0", "") or "x", "never"], "max_new_tokens": 14}
    assert network.reply(prompt, **options).tokens == expected_tokens(built, prompt, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": list(range(3, 60))},
        {"sequence_bias": [[[20], 30.0], [[20], 0.5]]},
        {"eos_token_id": 7, "forced_bos_token_id": 11},
        {"sequence_bias": [[[20], 4.0], [[20, 21], 30.0], [[21, 20, 21], -float("inf")]], "repetition_penalty": 1.2},
    ],
)
def test_a_calls_own_tokens_and_biases_are_transformers(built, network, options):
    for prompt in ([1], seeded_tokens(12)):
        options = {"max_new_tokens": 20, **options}
        assert network.reply(prompt, **options).tokens == expected_tokens(built, prompt, **options)


def test_penalties_and_logit_bias_are_openais(network):
    logits, options = np.zeros(VOCABULARY, np.float32), {"presence_penalty": 0.5, "frequency_penalty": 0.25}
    filtered = network.filtered_logits(logits, [5, 6], [6, 7, 7, 7], logit_bias={8: 3, "5": -1}, **options)
    assert filtered[5:10].tolist() == [-1, -0.75, -1.25, 3, -2]  # The model's own bias holds beside the caller's.


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0, "top_k": 9, "seed": 1}, {"num_beams": 3}])
def test_logprobs_are_the_models_own(built, network, options):
    prompt = seeded_tokens(8)
    answer = network.reply(prompt, logprobs=3, repetition_penalty=1.5, **exactly(9), **options)
    with torch.no_grad():
        expected = built.model(torch.tensor([prompt + answer.tokens])).logits[0, 7:-1].log_softmax(-1)
    assert answer.logprobs == pytest.approx(expected[range(9), answer.tokens].tolist(), abs=1e-4)
    assert [list(top) for top in answer.top_logprobs] == expected.topk(3).indices.tolist()
    assert network.reply(prompt, max_new_tokens=1).logprobs is None


def test_several_samples_are_those_of_following_seeds(network):
    options = {"temperature": 1.5, **exactly(6)}
    samples = network.replies(["The ferry", "A bridge"], num_return_sequences=3, seed=5, **options)
    assert samples[3:] == [network.reply("A bridge", seed=seed, **options) for seed in (5, 6, 7)]
    assert len({sample.text for sample in samples}) == 6


def test_a_system_prompt_is_computed_once_and_a_side_request_evicts_no_conversation(network):
    system = seeded_tokens(300)
    replies = network.replies([system + seeded_tokens(5, seed) for seed in range(1, 7)], **exactly(3))
    assert [answer.cached_tokens for answer in replies] == [0, 300, 300, 300, 300, 300]
    conversation = system + seeded_tokens(5, 1) + replies[0].tokens
    network.replies([seeded_tokens(20, seed) for seed in range(10, 30)], max_new_tokens=2)
    assert network.reply([*conversation, 8], max_new_tokens=1).cached_tokens == len(conversation) - 1
    network.reset()
    assert network.reply(conversation, max_new_tokens=1).cached_tokens == 0


def test_prompt_lookup_saves_steps_and_changes_no_token(network):
    cycle = list(range(20, 33))
    biases = [[[token, following], 50.0] for token, following in zip(cycle, cycle[1:] + cycle, strict=False)]
    options, steps = {"sequence_bias": biases, "logprobs": 1, **exactly(60)}, counting_steps(network)
    guessed = network.reply(cycle * 2, **options)
    assert len(steps) < 12
    steps.clear()
    assert network.reply(cycle * 2, prompt_lookup_num_tokens=0, **options) == guessed and len(steps) == 60


def test_threads_that_share_a_network_share_its_steps(network):
    prompts, options = [seeded_tokens(9, seed) for seed in range(8)], {"prompt_lookup_num_tokens": 0, **exactly(400)}
    expected = [answer.tokens for answer in network.replies(prompts, **options)]
    steps, barrier = counting_steps(network), threading.Barrier(len(prompts))

    def ask(number):
        barrier.wait()
        if number % 2:
            return list(network.generate_tokens(prompts[number], **options))
        return network.reply(prompts[number], **options).tokens

    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(ask, range(len(prompts)))) == expected
    assert len(steps) < 400 * len(prompts) * 0.75


def test_unfinished_streams_hold_nothing_up_and_can_go_on(built):
    network, prompt = opcarve.load(built.folder, max_sequences=2), seeded_tokens(9)
    streams = [network.generate_tokens(seeded_tokens(9, seed), **exactly(900)) for seed in range(4)]
    first_tokens = [next(stream) for stream in streams]
    steps = counting_steps(network)
    alone = network.reply(prompt, **exactly(900))
    assert len(steps) < 1000
    assert [first_tokens[0], *streams[0]] == alone.tokens
    del streams
    gc.collect()
    network.reply(prompt, max_new_tokens=1)
    assert not network.engine._requests


def test_a_request_that_fails_disturbs_no_other(network):
    prompt = seeded_tokens(9)
    stream = network.generate_tokens(prompt, **exactly(9))
    first = next(stream)
    with pytest.raises(InputError, match="forbid every token"):
        network.reply(prompt, eos_token_id=list(range(VOCABULARY)), min_new_tokens=2)
    assert [first, *stream] == network.reply(prompt, **exactly(9)).tokens


def hooked_job(hook):
    return Job(tokens=np.array([5, 6]), options=GREEDY | {"max_new_tokens": 9}, hook=hook)


def test_a_hook_that_fails_raises_to_its_own_caller_alone(network):
    stream = network.engine.stream(hooked_job(lambda _logits, reply: reply and 1 / 0))
    next(stream)
    assert len(network.reply([7], **exactly(5)).tokens) == 5
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_what_a_signal_handler_raises_is_not_taken_for_the_failure_of_another_request(network):
    timeouts = []

    def time_out(_logits, _reply):
        if timeouts:
            raise timeouts.pop()

    expected, stream = list(network.engine.stream(hooked_job(None))), network.engine.stream(hooked_job(time_out))
    first = next(stream)
    timeouts.append(TimeoutError())
    with pytest.raises(TimeoutError):
        network.reply([7], **exactly(5))
    assert [first, *stream] == expected


@pytest.mark.parametrize("attempt", range(4))  # An unfair lock may let the closer in by luck.
def test_closing_waits_for_one_step_and_not_for_a_whole_reply(network, attempt):
    closer, steps = threading.Thread(target=network.close), []

    def close_from_another_thread(step, _buffers):
        if step == 0:
            steps.append(step)
            if len(steps) == 3:
                closer.start()
                time.sleep(0.1)

    network.observe(close_from_another_thread)
    with pytest.raises(InputError, match="has been closed"):
        network.reply([7], prompt_lookup_num_tokens=0, **exactly(900))
    closer.join()
    assert len(steps) < 5


def test_a_stream_goes_on_after_a_reset_and_is_refused_after_closing(network):
    prompt, options = seeded_tokens(70), {"prompt_lookup_num_tokens": 0, **exactly(9)}
    expected, stream = network.reply(prompt, **options).tokens, network.generate_tokens(prompt, **options)
    for token in expected[:4]:
        assert next(stream) == token
        network.reset()
    network.close()
    with pytest.raises(InputError, match="has been closed"):
        next(stream)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_compute_the_replies_of_threads_that_it_lacks(built):
    network, options = opcarve.load(built.folder, threads=1, max_sequences=1), {"prompt_lookup_num_tokens": 0}
    expected, steps = network.reply([7], **options, **exactly(3)), counting_steps(network)
    with ThreadPoolExecutor(1) as pool:
        long_reply = pool.submit(network.reply, [8], **options, **exactly(2000))
        while not steps:
            time.sleep(0.001)
        if (child := os.fork()) == 0:
            try:
                steps.clear()
                os._exit(network.reply([7], **options, **exactly(3)) != expected or len(steps) != 3)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0 and len(long_reply.result().tokens) == 2000


def test_a_bad_option_is_not_blamed_on_a_prompt(network):
    for prompts in ([], ["One"]):
        with pytest.raises(InputError, match=r"^top_p is 2"):
            network.replies(prompts, top_p=2)
    with pytest.raises(InputError, match="template_variables is of type str"):
        network.reply("One", template_variables="brief", continue_final_message=True)


def test_a_bad_prompt_is_refused_by_its_index_before_any_work(network):
    steps = counting_steps(network)
    for bad, message in (("\x01" * CONTEXT, "context window"), (None, "NoneType"), ([VOCABULARY], "the token")):
        with pytest.raises(InputError, match=f"in prompt 2, .*{message}"):
            network.replies(["One", "Two", bad, "Four"])
    with pytest.raises(InputError, match="give a list, or call `reply`"):
        network.replies("One")
    assert not steps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 0}, "num_beams is 0; give 1 to 256"),
        ({"num_beams": 257}, "give 1 to 256"),
        ({"num_return_sequences": 2}, "raise num_beams or sample"),
        ({"num_beams": 2, "num_return_sequences": 3}, "give 1 to 2"),
        ({"early_stopping": "soon"}, "never"),
        ({"length_penalty": float("inf")}, "finite"),
        ({"eos_token_id": [VOCABULARY]}, "eos_token_id has the token"),
        ({"forced_bos_token_id": VOCABULARY}, "one of the model's tokens"),
        ({"stop_strings": [""]}, "none empty"),
        ({"stop_strings": ["\ud800"]}, "a text"),
        ({"logit_bias": {VOCABULARY: 1}}, "a bias has the token"),
        ({"logit_bias": {"the": 1}}, "token ids"),
        ({"logit_bias": {5: float("nan")}}, "with a number"),
        ({"sequence_bias": [[[], 1.0]]}, "no tokens"),
        ({"logprobs": 101}, "0 to 100"),
    ],
)
def test_bad_options_are_refused(network, options, message):
    with pytest.raises(InputError, match=message):
        network.reply("Hi", **options)


@pytest.mark.parametrize(
    "limits", [{"max_sequences": 0}, {"max_sequences": 257}, {"cache_bytes": -1}, {"cache_bytes": "1G"}]
)
def test_bad_limits_are_refused(built, limits):
    with pytest.raises(InputError, match=f"{next(iter(limits))} is"):
        opcarve.load(built.folder, **limits)


_MEMORY_SCRIPT = """
import json, resource, sys
import opcarve

def kilobytes(field):
    return int(next(line for line in open("/proc/self/status") if line.startswith(field)).split()[1])

network = opcarve.load(sys.argv[1], threads=1)
short = lambda: network.replies([[3 + seed] * 30 for seed in range(16)], max_new_tokens=20)
expected = short()
network.reset()
before = kilobytes("VmRSS")
short()
grown = kilobytes("VmRSS") - before
network.reply([4] * 300, max_new_tokens=1)
network.reset()
resource.setrlimit(resource.RLIMIT_AS, ((kilobytes("VmSize") + 2048) * 1024, resource.RLIM_INFINITY))
try:
    error = network.reply([5, 6] * 2000, max_new_tokens=1).text
except opcarve.InputError as refusal:
    error = str(refusal)
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
print(json.dumps([grown, error, short() == expected]))
"""


def test_short_sequences_take_memory_for_their_tokens_and_a_lack_of_it_is_an_error(built):
    output = subprocess.check_output([sys.executable, "-c", _MEMORY_SCRIPT, built.folder])
    grown_kilobytes, error, is_unharmed = json.loads(output)
    whole_context_kilobytes = CONTEXT * 2 * 2 * 2 * 32 * 4 // 1024
    assert grown_kilobytes < whole_context_kilobytes
    assert "cannot allocate memory for the KV cache" in error and is_unharmed


_OWN_RUN_SCRIPT = """
import sys
import opcarve

network, options = opcarve.load(sys.argv[1], threads=1), {"min_new_tokens": 5, "max_new_tokens": 5}
expected, resets = network.reply([5] * 200, **options), [network.reset]
network.observe(lambda _step, _buffers: resets and resets.pop()())
assert network.reply([5] * 200, **options) == expected
network.observe(lambda _step, _buffers: network.close())
try:
    network.reply([6] * 200, **options)
except opcarve.InputError as refusal:
    print(refusal)
"""


def test_resetting_or_closing_during_its_own_step_frees_nothing_that_is_in_use(built):
    assert b"has been closed" in subprocess.check_output([sys.executable, "-c", _OWN_RUN_SCRIPT, built.folder])
