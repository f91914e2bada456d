"""A soak of a server in a process of its own: mixed requests from many clients, some malformed and some abandoned."""

import http.client
import json
import os
import random
import socket
import struct
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from serving.clients.frameworks import Port
from serving.wire import Answer, ask, connect, encoded, metric, wait_until, wav
from tasks.classify.answers import picture
from tasks.generate.reply_styles import TOOLS

pytestmark = pytest.mark.sweep

REQUESTS = int(os.environ.get("SOAK_REQUESTS", "20000"))
DISTINCT_REQUESTS = 400
CLIENTS = 24
"""These are more than the engine's sequences, so some requests wait."""
STAGES = 4
"""Memory is read after each. The first fills the caches and the allocators' pools."""
MAX_GROWTH_BYTES = 5 << 20
WORDS = ["the", "ferry", "leaves", "at", "six", "Où", "世界", "🙂", "</s>", "\n", "3.14", "[SEP]"]
ODD_VALUES = [None, True, -1, 0, 2**70, 1e308, "", "\ud800", "x" * 5000, [], [[]], [None], {}, {"type": 3}]
BOUNDARY = "between"
_DEPEND_ON_HISTORY = {"id", "item_id", "created", "created_at", "completed_at", "cached_tokens"}


class Request(NamedTuple):
    route: str
    content: bytes
    media_type: str = "application/json"


def text(seeded, most_words=12):
    return " ".join(seeded.choices(WORDS, k=seeded.randint(1, most_words)))


def generation(seeded):
    sampling = seeded.choice([{"temperature": 0}, {"temperature": 1.5, "top_p": 0.9, "seed": seeded.randrange(99)}])
    body = {"model": "chat", "stream": seeded.random() < 0.5, **sampling}
    # Many prompts begin alike, so that they share pages of the KV cache.
    prompt, length = "The ferry leaves at six. " * seeded.choice([0, 3, 30]) + text(seeded), seeded.randint(1, 24)
    route = seeded.choice(["/v1/chat/completions"] * 4 + ["/v1/completions", "/v1/responses"])
    if route == "/v1/completions":
        return route, body | {"prompt": prompt, "max_tokens": length}
    if route == "/v1/responses":
        return route, body | {"input": prompt, "max_output_tokens": length}
    schema = {"type": "json_schema", "json_schema": {"name": "Port", "schema": Port.model_json_schema()}}
    extras = [{}, {"stop": ["e", "th"]}, {"logprobs": True, "top_logprobs": 2}, {"n": 3, "stream": False}]
    extras += [{"response_format": schema}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}]
    messages = [{"role": "user", "content": prompt}]
    return route, body | {"messages": messages, "max_tokens": length} | seeded.choice(extras)


def transcription(seeded):
    head = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
    content = head.encode() + wav(seeded.choice([0.3, 0.8, 1.7])) + f"\r\n--{BOUNDARY}--\r\n".encode()
    return Request("/v1/audio/transcriptions", content, f"multipart/form-data; boundary={BOUNDARY}")


def valid_request(seeded):
    (kind,) = seeded.choices(["generate", "embed", "rank", "classify", "picture", "speech"], [45, 25, 15, 7, 5, 3])
    if kind == "speech":
        return transcription(seeded)
    texts = [text(seeded) for _ in range(seeded.choice([1, 1, 3, 20]))]
    if kind == "generate":
        route, body = generation(seeded)
    elif kind == "embed":
        route, body = "/v1/embeddings", {"input": texts, "prompt_name": seeded.choice([None, "query"])}
    elif kind == "rank":
        route, body = "/v1/rerank", {"query": text(seeded, 3), seeded.choice(["documents", "texts"]): texts}
    elif kind == "classify":
        route, body = "/v1/classify", {"model": "ranker", "input": texts, "truncate": True}
    else:
        image = encoded(picture(seeded.randint(8, 60), 30))
        route, body = "/v1/classify", {"model": "pictures", "input": {"image": image}}
    return Request(route, json.dumps(body).encode())


def places_in(value):
    """Yield each container within a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def malformed(seeded, request):
    """Return the request with its body cut, with a few bytes changed, or with an odd value. It may still be valid."""
    content, way = bytearray(request.content), seeded.choice(["cut", "bytes", "value", "value"])
    if way == "value" and request.media_type == "application/json":
        body = json.loads(content)
        container, key = seeded.choice(list(places_in(body)))
        container[key] = seeded.choice(ODD_VALUES)
        content = json.dumps(body).encode()
    elif way == "cut":
        del content[seeded.randrange(len(content)) :]
    else:
        for _ in range(3):
            content[seeded.randrange(min(len(content), 300))] = seeded.randrange(256)
    return request._replace(content=bytes(content))


def abandon(url, seeded, request):
    """Send a request and leave, by closing or by a reset: within its body, before its answer, or within that."""
    head = f"POST {request.route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {request.media_type}\r\n"
    whole = f"{head}Content-Length: {len(request.content)}\r\n\r\n".encode() + request.content
    moment = seeded.choice(["sending", "waiting", "reading"])
    with connect(url, whole[: seeded.randrange(len(whole))] if moment == "sending" else whole) as connection:
        if moment == "reading":
            assert connection.recv(12) == b"HTTP/1.1 200"
        if seeded.random() < 0.5:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def exchange(connection, request):
    connection.request("POST", request.route, request.content, {"Content-Type": request.media_type})
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read())


def lasting_part(answer):
    """Return all of an answer but its ids, its times and its count of cached tokens. Each float is kept exactly."""
    assert answer.status == 200, answer.content

    def parse(content):
        return json.loads(
            content, object_hook=lambda fields: {key: fields[key] for key in fields.keys() - _DEPEND_ON_HISTORY}
        )

    if not answer.headers["Content-Type"].startswith("text/event-stream"):
        return parse(answer.content)
    events = [parse(line[6:]) for line in answer.content.split(b"\n") if line.startswith(b"data: {")]
    if events[0].get("object") != "chat.completion.chunk":
        return events
    # Which chunk carries a token's log-probabilities depends on how many tokens were ready at once.
    choices = [event["choices"][0] for event in events]
    logprobs = [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]
    pieces = [(choice["delta"], choice["finish_reason"]) for choice in choices]
    return logprobs, [piece for piece in pieces if any(piece)]


def resident_bytes(url):
    families = text_string_to_metric_families(ask(url, "/metrics").content.decode())
    return next(family.samples[0].value for family in families if family.name == "process_resident_memory_bytes")


@pytest.fixture
def url(builds, tmp_path):
    """The address of `opcarve serve`. Its KV cache is small, so that pages are evicted throughout."""
    command = [sys.executable, "-m", "opcarve", "serve", *builds.values(), "--port", "0", "--cache-size", "4MB"]
    with (
        (tmp_path / "log").open("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield next(line.split()[-1] for line in process.stdout if line.startswith("Listening on"))
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
    assert (tmp_path / "log").read_text() == ""


def test_a_soak_has_no_failure_no_changed_answer_and_flat_memory(url):
    def new_connection():
        return closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120))

    requests = [valid_request(random.Random(index)) for index in range(DISTINCT_REQUESTS)]
    with new_connection() as connection:
        alone = {request: lasting_part(exchange(connection, request)) for request in requests}

    def client(seed):
        seeded, outcomes = random.Random(seed), []
        with new_connection() as connection:
            for _ in range(-(-REQUESTS // (STAGES * CLIENTS))):
                (way,) = seeded.choices(["valid", "malformed", "abandoned"], [70, 18, 12])
                if way == "valid":
                    request = seeded.choice(requests)
                    is_same = lasting_part(exchange(connection, request)) == alone[request]
                    outcomes.append("as alone" if is_same else f"changed at {request.route}")
                elif way == "malformed":
                    request = malformed(seeded, valid_request(seeded))
                    answer = exchange(connection, request)
                    assert answer.status == 200 or (answer.status < 500 and answer.error["message"]), request
                    outcomes.append(f"malformed with {answer.status}")
                else:
                    abandon(url, seeded, valid_request(seeded))
                    outcomes.append("abandoned")
        return outcomes

    outcomes, memory = Counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for stage in range(STAGES):
            for of_client in pool.map(client, [f"{stage} {number}" for number in range(CLIENTS)]):
                outcomes.update(of_client)
            for gauge in ("requests_in_flight", "running_sequences", "waiting_sequences"):
                wait_until(lambda gauge=gauge: metric(url, gauge) == 0)
            memory.append(resident_bytes(url))
    print(dict(outcomes), "MiB after each stage:", [round(size / 2**20, 1) for size in memory])
    assert metric(url, "requests_total", status="500") == 0 < metric(url, "requests_total", status="499")
    assert [outcome for outcome in outcomes if outcome.startswith("changed")] == []
    assert max(memory) - memory[0] < MAX_GROWTH_BYTES
