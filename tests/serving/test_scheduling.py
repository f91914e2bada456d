"""Batching, fairness and cancellation, seen through a real server whose steps are slowed or held."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opcarve.errors import InputError
from opcarve.runtime.tasks.batches import MAX_BATCH_TOKENS
from opcarve.serving.batching import choose_batch
from opcarve.serving.cores import Cores
from serving.wire import ask, begin, connect, metric, wait_until, wav

ENDLESS = {"model": "chat", "prompt": "Wick", "max_tokens": 2000, "ignore_eos": True}
SHORT = {"model": "chat", "prompt": "When?", "max_tokens": 4, "ignore_eos": True}
LONG_PROMPT = np.random.default_rng(0).integers(3, 300, 2000).tolist()


class Gate:
    """This stands before a method, and slows each call, or while it is shut holds them."""

    def __init__(self, monkeypatch, owner, name, seconds=0.002):
        self.calls = []
        self.is_open = threading.Event()
        self.is_open.set()
        method = getattr(owner, name)

        def gated(*arguments):
            self.calls.append(arguments)
            assert self.is_open.wait(30)
            time.sleep(seconds)
            return method(*arguments)

        monkeypatch.setattr(owner, name, gated)


@pytest.fixture
def url(server):
    yield server.url
    wait_until(lambda: metric(server.url, "requests_in_flight") == metric(server.url, "running_sequences") == 0)
    assert server.networks["chat"].engine._requests == []


@pytest.fixture
def steps(server, monkeypatch):
    return Gate(monkeypatch, server.networks["chat"].engine, "step")


@pytest.fixture
def batches(server, monkeypatch):
    return Gate(monkeypatch, server.networks["search"].batcher, "run_batch")


def left(url):
    return metric(url, "requests_total", status="499")


def test_waiting_texts_share_a_batch_and_the_first_waits_for_none(url, batches):
    batches.is_open.clear()
    with ThreadPoolExecutor(16) as pool:
        answers = [pool.submit(ask, url, "/v1/embeddings", {"input": "a b"})]
        wait_until(lambda: batches.calls)
        answers += [pool.submit(ask, url, "/v1/embeddings", {"input": f"a {index % 9}"}) for index in range(15)]
        wait_until(lambda: metric(url, "requests_in_flight") == 16)
        batches.is_open.set()
    assert [answer.result().status for answer in answers] == [200] * 16
    assert [len(batch) for batch, _ in batches.calls] == [1, 15]


@given(st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(1, 30), st.booleans(), st.data())
def test_a_batch_has_its_leader_and_keeps_to_the_budget(lengths, max_rows, can_pad, data):
    lengths.sort(reverse=True)
    first = data.draw(st.integers(0, len(lengths) - 1))
    places = choose_batch(lengths, first, max_rows, can_pad)
    chosen = [lengths[place] for place in places]
    assert first in places and len(chosen) <= max_rows and (can_pad or len(set(chosen)) == 1)
    assert len(chosen) == 1 or len(chosen) * chosen[0] <= MAX_BATCH_TOKENS


def test_a_text_that_fails_spoils_no_other_request(server, url, monkeypatch):
    batcher = server.networks["search"].batcher
    run_batch, (poison,) = batcher.run_batch, batcher.tokenize(["x"])

    def fail_on_poison(batch, unpooled):
        if poison in batch:
            raise InputError("the text is poison")
        return run_batch(batch, unpooled)

    monkeypatch.setattr(batcher, "run_batch", fail_on_poison)
    gate = Gate(monkeypatch, batcher, "run_batch")
    gate.is_open.clear()
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(ask, url, "/v1/embeddings", {"input": text}) for text in "abxc"]
        wait_until(lambda: metric(url, "requests_in_flight") == 4)
        gate.is_open.set()
    assert [answer.result().status for answer in answers] == [200, 200, 400, 200]


def test_a_long_list_holds_up_no_other_request_and_ends_when_its_client_leaves(url, batches):
    before = left(url)
    with begin(url, "/v1/embeddings", {"input": ["a b c d e f " * 4] * 8000}):
        wait_until(lambda: batches.calls)
        assert ask(url, "/v1/embeddings", {"input": "a"}).status == ask(url, "/v1/completions", SHORT).status == 200
    wait_until(lambda: left(url) == before + 1)
    assert ask(url, "/v1/embeddings", {"input": "a"}).status == 200
    count = len(batches.calls)
    time.sleep(0.05)
    assert len(batches.calls) == count and sum(len(batch) for batch, _ in batches.calls) < 8000


def test_replies_share_their_steps(url, steps):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: ask(url, "/v1/completions", ENDLESS | {"max_tokens": 100}), range(8)))
    assert sum(answer.json["usage"]["completion_tokens"] for answer in answers) == 800 > 3 * len(steps.calls)


@pytest.mark.parametrize(("clients", "choices"), [(20, 1), (1, 200)])
def test_a_short_reply_does_not_wait_for_long_ones_that_fill_the_engine(url, steps, clients, choices):
    with ExitStack() as stack:
        for _ in range(clients):
            stack.enter_context(begin(url, "/v1/completions", ENDLESS | {"n": choices, "temperature": 1}))
        wait_until(lambda: metric(url, "waiting_sequences") == clients * choices - 16)
        before = len(steps.calls)
        assert ask(url, "/v1/completions", SHORT).json["usage"]["completion_tokens"] == 4
        assert len(steps.calls) - before < 250


def test_a_short_prompt_does_not_wait_for_a_long_one(server, url, steps, networks):
    engine = server.networks["chat"].engine
    engine.set_limits(server.networks["chat"].limits | {"max_step_rows": 16})
    try:
        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(ask, url, "/v1/completions", SHORT | {"prompt": LONG_PROMPT})
            wait_until(lambda: steps.calls)
            before = len(steps.calls)
            assert ask(url, "/v1/completions", SHORT | {"max_tokens": 1}).status == 200
            assert len(steps.calls) - before < 60 and not long.done()
    finally:
        engine.set_limits(server.networks["chat"].limits)
    expected = networks["chat"].generate(LONG_PROMPT, max_new_tokens=4, eos_token_id=[])
    assert long.result().json["choices"][0]["text"] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled_while_decoding(url, steps, stream):
    before = metric(url, "generated_tokens_total")
    with begin(url, "/v1/completions", ENDLESS | {"stream": stream, "prompt_lookup_num_tokens": 0}):
        wait_until(lambda: len(steps.calls) > 5)
    wait_until(lambda: metric(url, "running_sequences") == 0)
    assert metric(url, "generated_tokens_total") - before < 1000


def test_a_client_that_leaves_is_cancelled_in_prefill_or_in_the_queue(url, steps):
    before = [metric(url, name) for name in ("generated_tokens_total", "prompt_tokens_total")]
    already_left = left(url)
    steps.is_open.clear()
    with begin(url, "/v1/completions", SHORT | {"prompt": LONG_PROMPT[::-1]}):
        wait_until(lambda: steps.calls)
        with begin(url, "/v1/completions", SHORT):
            wait_until(lambda: metric(url, "requests_in_flight") == 2)
    wait_until(lambda: left(url) == already_left + 2)
    steps.is_open.set()
    wait_until(lambda: metric(url, "running_sequences") == 0)
    after = [metric(url, name) for name in ("generated_tokens_total", "prompt_tokens_total")]
    assert after == [before[0], before[1] + len(LONG_PROMPT)]


def test_a_client_that_reads_nothing_holds_no_sequence(url):
    before = metric(url, "generated_tokens_total")
    body = ENDLESS | {"stream": True, "max_tokens": 1500, "logprobs": 20, "n": 4}
    with begin(url, "/v1/completions", body):
        wait_until(lambda: metric(url, "generated_tokens_total") == before + 6000)
        wait_until(lambda: metric(url, "running_sequences") == 0)


def test_a_long_recording_holds_up_nothing_and_ends_when_its_client_leaves(server, url, client, monkeypatch):
    gate = Gate(monkeypatch, server.networks["speech"].speech_model.engine, "_advance")
    form = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%s\r\n--x--\r\n' % wav(1, 200)
    head = b"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n" % len(form)
    before = left(url)
    with connect(url, head + b"Content-Type: multipart/form-data; boundary=x\r\n\r\n" + form):
        wait_until(lambda: gate.calls)
        assert client.audio.transcriptions.create(model="speech", file=("a.wav", wav(0.5))).usage.seconds == 1
        assert ask(url, "/v1/completions", SHORT).status == 200
    wait_until(lambda: left(url) == before + 1)
    time.sleep(0.05)
    count = len(gate.calls)
    time.sleep(0.05)
    assert len(gate.calls) == count


def test_models_never_compute_at_once_and_get_equal_time_whatever_their_steps():
    cores, computing, seconds, both = Cores(), [], {"short": 0.0, "long": 0.0}, threading.Barrier(2)

    def work(model, step_seconds):
        both.wait()
        with cores.turn(model):
            while sum(seconds.values()) < 0.6:
                computing.append(model)
                began = time.monotonic()
                time.sleep(step_seconds)
                seconds[model] += time.monotonic() - began
                assert computing == [model]
                computing.clear()
                cores.give_way()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, seconds, (0.001, 0.03)))
    assert 0.5 < seconds["short"] / seconds["long"] < 2
