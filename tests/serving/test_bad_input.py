"""What a server refuses: bad bodies, what is past a limit, strangers, and clients that make no headway."""

import gc
import logging
import socket
import struct
import time
import weakref
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opcarve
from opcarve.serving import limits
from serving.wire import ask, begin, connect, encoded, metric, wait_until
from tasks.classify.answers import picture
from tasks.generate.reply_styles import QUESTION, TOOLS

CHAT = "/v1/chat/completions"
KEY = "a-key-for-this-test"
GOOD = {
    CHAT: {"model": "chat", "messages": QUESTION, "max_tokens": 2},
    "/v1/completions": {"model": "chat", "prompt": "a", "max_tokens": 2},
    "/v1/responses": {"model": "chat", "input": "a", "max_output_tokens": 2},
    "/v1/embeddings": {"model": "search", "input": "a"},
    "/v1/rerank": {"model": "ranker", "query": "a", "documents": ["b"]},
    "/v1/classify": {"model": "ranker", "input": "a"},
}
BAD_CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "now", "arguments": "{"}}]}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def strict_tool(parameters):
    return {"tools": [{"type": "function", "function": {"name": "a", "strict": True, "parameters": parameters}}]}


@pytest.mark.parametrize(
    ("path", "changes", "status", "message"),
    [
        (CHAT, {"model": "gpt-5"}, 404, "choose from chat, search"),
        (CHAT, {"model": "search"}, 400, "does not answer"),
        (CHAT, {"messages": []}, 400, "messages: list should have at least 1"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, 400, "messages.0.role: input should be"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "no text as its content"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, 400, "does not read the images"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "the build takes text"),
        (CHAT, {"messages": [*QUESTION, BAD_CALL]}, 400, "are no JSON object"),
        (CHAT, {"max_tokens": "9"}, 400, "max_tokens: input should be a valid integer"),
        (CHAT, {"max_tokens": 2**70}, 400, "give a whole number"),
        (CHAT, {"temperature": -1, "stream": True}, 400, "temperature: input should be greater"),
        (CHAT, {"typicalP": 0.5}, 400, "typicalP is no parameter"),
        (CHAT, {"functions": [{}]}, 400, "functions cannot be honoured"),
        (CHAT, {"reasoning_effort": "low"}, 400, "does not read reasoning_effort"),
        (CHAT, {"top_logprobs": 2}, 400, "goes with logprobs"),
        (CHAT, {"logit_bias": {"999999": 1}}, 400, "has the token 999999"),
        (CHAT, {"tool_choice": "required"}, 400, "tools does not have"),
        (CHAT, {"tools": TOOLS, **with_schema({})}, 400, "no way to call"),
        (CHAT, {"stop": "a", **with_schema({})}, 400, "stop could end"),
        (CHAT, with_schema({"$ref": "file:schema.json"}), 400, "$ref"),
        (CHAT, with_schema({"const": "a" * 1_100_000}), 413, "past the limit"),
        (CHAT, strict_tool({"$ref": "file:schema.json"}), 400, "strict cannot be honoured"),
        (CHAT, {"stop": ["a"] * 65}, 413, "at most 64"),
        (CHAT, {"n": 256, "max_tokens": None, "logprobs": True, "top_logprobs": 20}, 413, "log-probabilities"),
        ("/v1/completions", {"prompt": [5, 999999]}, 400, "has the token 999999"),
        ("/v1/completions", {"prompt": ["a"] * 200, "n": 2}, 413, "256 choices"),
        ("/v1/completions", {"suffix": "b"}, 400, "suffix cannot be honoured"),
        ("/v1/completions", {"best_of": 3}, 400, "best_of cannot be honoured"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, 400, "stores nothing"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, 400, "tools.0"),
        ("/v1/embeddings", {"input": []}, 400, "input"),
        ("/v1/embeddings", {"input": ["a"] * 8193}, 413, "at most 8192"),
        ("/v1/embeddings", {"dimensions": 8}, 400, "embeddings have 32"),
        ("/v1/embeddings", {"prompt_name": "other"}, 400, "no prompt named"),
        ("/v1/rerank", {"texts": ["b"]}, 400, "either documents or texts"),
        ("/v1/rerank", {"model": "pictures"}, 400, "does not answer"),
        ("/v1/rerank", {"query": "a" * 5000, "documents": ["b"] * 8000}, 413, "past the limit"),
        ("/v1/classify", {"model": None}, 400, "choose from ranker, pictures"),
        ("/v1/classify", {"model": "pictures"}, 400, "classifies pictures"),
        ("/v1/classify", {"input": "a " * 99}, 400, "shorten it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_status_and_a_message(server, path, changes, status, message):
    answer = ask(server.url, path, GOOD[path] | changes)
    assert answer.status == status and message in answer.error["message"], answer.error


@pytest.mark.parametrize("path", [*GOOD, "/v1/audio/transcriptions"])
def test_a_body_that_is_no_json_object_is_a_400(server, path):
    bodies = [b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"input": "\\ud800"}', b"[" * 100_000, b'{"top_p": NaN}']
    for body in bodies:
        for kind in ("application/json", "multipart/form-data", "multipart/form-data; boundary=x"):
            answer = ask(server.url, path, body, Content_Type=kind)
            assert answer.status == 400 and answer.error["type"] == "invalid_request_error"


_SCALARS = st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from([2**63, 1e300, 0.5]) | st.text(max_size=5)
_KEYS = st.sampled_from(["type", "role", "content", "text", "name", "function", "image", "$ref", "5", "format"])
_VALUES = st.recursive(_SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3))


@pytest.fixture(scope="module")
def document(server):
    return ask(server.url, "/openapi.json").json


@settings(max_examples=200)
@given(st.sampled_from(list(GOOD)), st.data())
def test_no_value_of_any_parameter_is_a_500(server, document, path, data):
    reference = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    names = list(document["components"]["schemas"][reference.split("/")[-1]]["properties"])
    changes = data.draw(st.dictionaries(st.sampled_from(names), _VALUES, min_size=1, max_size=2))
    assert ask(server.url, path, GOOD[path] | changes).status in (200, 400, 404, 413)


def test_unknown_routes_and_methods_have_the_same_body(server):
    assert ask(server.url, "/v1/images/generations", {}).error["code"] == "unknown_url"
    assert ask(server.url, "/page/../app.py").status == ask(server.url, "/page/%2e%2e/app.py").status == 404
    wrong_method = ask(server.url, CHAT)
    assert (wrong_method.status, wrong_method.headers["Allow"]) == (405, "POST") and wrong_method.error


def test_an_offer_of_http_2_and_a_byte_order_mark_are_passed_over(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2_Settings": "AAEAAEAA"}
    plain = ask(server.url, "/v1/embeddings", {"input": "h2c"})
    assert ask(server.url, "/v1/embeddings", b'\xef\xbb\xbf{"input": "h2c"}', **offer).json == plain.json


def test_a_transcription_takes_no_path(server):
    form = b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n/tmp/a.wav\r\n--x--\r\n'
    answer = ask(server.url, "/v1/audio/transcriptions", form, Content_Type="multipart/form-data; boundary=x")
    assert answer.status == 400 and "opens no path" in answer.error["message"]


@pytest.mark.parametrize("path", [CHAT, "/v1/audio/transcriptions"])
def test_a_body_that_declares_too_much_is_refused_unread(server, path):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=x\r\n"
    with connect(server.url, f"{head}Content-Length: {1 << 30}\r\n\r\n".encode()) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")


def test_chunks_pictures_headers_and_bodies_in_flight_have_limits(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PICTURE_PIXELS", 99)
    too_many_pixels = {"model": "pictures", "input": {"image": encoded(picture(10, 10))}}
    assert ask(server.url, "/v1/classify", too_many_pixels).status == 413
    assert ask(server.url, "/health", X_Long="a" * 70_000).status == 431

    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1000)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n".encode()
    with connect(server.url, head + b"Transfer-Encoding: chunked\r\n\r\n3e9\r\n" + b" " * 1001) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    with ExitStack() as stack:
        for _ in range(limits.BODIES_IN_FLIGHT):
            stack.enter_context(connect(server.url, head + b"Content-Length: 1000\r\n\r\n" + b" " * 999))
        wait_until(lambda: ask(server.url, CHAT, GOOD[CHAT]).status == 429)
    wait_until(lambda: ask(server.url, CHAT, GOOD[CHAT]).status == 200)


@pytest.fixture(scope="module")
def guarded(builds):
    options = {"allow_hosts": ["Models.test"], "allow_origins": ["http://app.test:5173/"], "max_requests": 2}
    with opcarve.serve([builds["search"]], port=0, threads=1, api_key=KEY, **options) as server:
        yield server


def test_a_full_queue_is_a_429_until_it_has_room(guarded):
    key = {"Authorization": f"Bearer {KEY}"}
    head = (
        f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9\r\n\r\n"
    )
    with connect(guarded.url, head.encode()), connect(guarded.url, head.encode()):
        wait_until(lambda: ask(guarded.url, "/v1/embeddings", {"input": "a"}, **key).status == 429)
        assert ask(guarded.url, "/v1/embeddings", {"input": "a"}, **key).headers["Retry-After"] == "1"
        assert ask(guarded.url, "/health").status == 200
    wait_until(lambda: ask(guarded.url, "/v1/embeddings", {"input": "a"}, **key).status == 200)
    assert ask(guarded.url, CHAT, {"messages": QUESTION}, **key).error["code"] == "model_not_found"


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/openapi.json", "/v1/models/search"])
def test_a_key_is_required(guarded, path):
    for headers in ({}, {"Authorization": "Bearer other"}, {"Authorization": KEY}, {"Authorization": "Bearer é"}):
        answer = ask(guarded.url, path, **headers)
        assert (answer.status, answer.error["code"]) == (401, "invalid_api_key")
    assert ask(guarded.url, path, Authorization=f"bearer {KEY}").status == 200


def test_a_foreign_host_or_origin_is_refused(server):
    assert server.url.startswith("http://127.0.0.1:")
    for host in ("localhost", "LOCALHOST:9", "127.0.0.1:80", "[::1]:8000"):
        assert ask(server.url, "/health", Host=host, Origin=f"http://{host}").status == 200
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test", "other.test@localhost", "", "[::1"):
        assert ask(server.url, "/v1/models", Host=host).error["code"] == "foreign_host"
    for origin in ("http://other.test", "null", "http://127.0.0.1:1", f"{server.url}.other.test"):
        assert ask(server.url, CHAT, GOOD[CHAT], Origin=origin).error["code"] == "foreign_origin"


def test_a_host_and_an_origin_can_be_allowed(guarded):
    origin = "http://app.test:5173"
    asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
    for answer in (
        ask(guarded.url, "/v1/embeddings", method="OPTIONS", Origin=origin, **asking),
        ask(guarded.url, "/health", Host="models.test:443", Origin=origin),
    ):
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, origin)
    assert ask(guarded.url, "/health", Origin="http://other.test").status == 403
    assert ask(guarded.url, "/health", Host="other.test").status == 403


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"POST /v1/embeddings HTTP/1.1\r\nHo",
        b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
    ],
)
def test_a_silent_client_is_dropped(server, monkeypatch, sent):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.05)
    with connect(server.url, sent) as connection, suppress(ConnectionResetError):
        assert connection.recv(99) == b""
    wait_until(lambda: metric(server.url, "requests_in_flight") == 0)


def test_a_client_that_waits_for_its_answer_is_not_dropped(server, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(server.networks["search"].batcher, "run_batch", lambda *_: time.sleep(0.7) or [0])
    assert ask(server.url, "/v1/embeddings", {"input": "a"}).status == 200


@pytest.mark.parametrize("keeps_alive", [True, False])
def test_a_client_that_reads_nothing_is_dropped(server, monkeypatch, keeps_alive):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.2)
    body = b'{"prompt": "a", "max_tokens": 600, "n": 16, "temperature": 0, "logprobs": 20, "ignore_eos": true}'
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n" % len(body)
    before = metric(server.url, "requests_total", status="200")
    with connect(server.url, head + (b"\r\n" if keeps_alive else b"Connection: close\r\n\r\n") + body) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wait_until(lambda: metric(server.url, "requests_total", status="200") == before + 1)
        own = connection.getsockname()
        wait_until(lambda: all(other.client != own for other in server._uvicorn.server_state.connections.copy()))


def test_no_prompt_reaches_the_log(server, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("opcarve"), "propagate", True)
    caplog.set_level(logging.DEBUG, "opcarve")
    word = "confidential"
    assert ask(server.url, f"/v1/embeddings?q={word}", {"input": word}).status == 200
    assert ask(server.url, "/v1/embeddings", {"input": word, "model": word}).status == 404
    with begin(server.url, "/v1/embeddings", {"input": {word: word}}) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 400")
    monkeypatch.setattr(server.networks["search"].batcher, "tokenize", lambda texts: {}[texts[0]])
    assert ask(server.url, "/v1/embeddings", {"input": word}).status == 500
    assert "KeyError" in caplog.text and "/v1/embeddings search 200" in caplog.text and word not in caplog.text
    assert word.encode() not in ask(server.url, "/metrics").content


def test_a_connection_that_is_reset_after_its_answer_is_freed(server):
    with begin(server.url, "/v1/embeddings", GOOD["/v1/embeddings"]) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        open_connections = server._uvicorn.server_state.connections
        (connection,) = [weakref.ref(own) for own in list(open_connections) if own.client == client.getsockname()]
        wait_until(lambda: connection().timeout_keep_alive_task)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def is_freed():
        gc.collect()
        return connection() is None

    wait_until(is_freed, seconds=10)
