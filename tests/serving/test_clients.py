"""Other people's clients against the answers of the Python API, and schemathesis against the OpenAPI document.

They run as programs, in the environment that `make serving` installs for them.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from serving.clients.frameworks import MAX_TOKENS, Port
from serving.wire import ask, metric, wait_until

pytestmark = pytest.mark.sweep

PROGRAMS = Path(__file__).with_name("clients")
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When's the tide at Wick? 🌊"}]
TIDE = {"type": "function", "function": {"name": "tide"}}
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "tide", "arguments": {{"port": "{port}", "days": {days}}}}}\n</tool_call>'
    for port, days in (("Où", 2), ("Wick", 0))
)
FUZZED_EXAMPLES = 100


@pytest.fixture(scope="module")
def environment():
    folder = Path(sys.prefix, "clients")
    assert (folder / ".installed").exists(), "these tests need the clients that `make serving` installs"
    return folder


@pytest.fixture(scope="module", params=["JavaScript", "LangChain", "LlamaIndex"])
def call(request, environment, server):
    """Return a function that calls a method of one client's program."""
    if request.param == "JavaScript":  # A script in a file would look for its packages beside that file.
        command = ["node", "--input-type=module", "-e", (PROGRAMS / "sdk.mjs").read_text()]
    else:
        command = [environment / "bin/python", "-I", PROGRAMS / "frameworks.py", request.param]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*command, f"{server.url}/v1"], cwd=environment, **pipes) as program:

        def call(*method_and_arguments):
            print(json.dumps(method_and_arguments), file=program.stdin, flush=True)
            answer = json.loads(program.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield call


def test_it_chats_and_streams(call, networks):
    expected = networks["chat"].reply(MESSAGES, temperature=0, max_new_tokens=MAX_TOKENS).text
    pieces = call("stream", MESSAGES)
    assert call("chat", MESSAGES) == "".join(pieces) == expected and len(pieces) > 1


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
def test_it_gets_two_calls_and_sends_their_results_back(call, networks, script, is_streamed):
    script(f"<think>\nHm.\n</think>\n\nI will look.{CALLS}")
    expected = networks["chat"].reply(MESSAGES, tools=[TIDE]).tool_calls
    ids, names, arguments = zip(*call("use_tools", MESSAGES, is_streamed), strict=True)
    assert list(zip(names, arguments, strict=True)) == [(made.name, made.arguments) for made in expected]
    assert len(set(ids)) == 2 and {len(call_id) for call_id in ids} == {len(expected[0].id)}


def test_it_gets_structured_output(call, networks):
    schema = Port.model_json_schema() | {"additionalProperties": False}
    expected = networks["chat"].reply(MESSAGES, json_schema=schema, temperature=0, max_new_tokens=MAX_TOKENS)
    assert call("structured", MESSAGES) == json.loads(expected.text)


def test_it_embeds_a_long_list(call, networks):
    texts = [f"Note {number}: {'so ' * (number % 9)}世界 🙂" for number in range(1100)]
    np.testing.assert_allclose(call("embed", texts), networks["search"].embed(texts), atol=1e-6)


def test_schemathesis_finds_no_server_error(environment, server, tmp_path):
    document, models = ask(server.url, "/openapi.json").json, ask(server.url, "/v1/models").json["data"]
    routes = [route for route, operations in document["paths"].items() if "post" in operations]
    for route in routes:
        # With any text as its model, nearly every request would be refused for that alone.
        (body,) = document["paths"][route]["post"]["requestBody"]["content"].values()
        schema = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
        schema["properties"]["model"] = {"enum": [model["id"] for model in models if route in model["routes"]]}
        schema["required"] = [*{*schema["required"], "model"}]
    (tmp_path / "openapi.json").write_text(json.dumps(document))

    def answered(status):
        return {route: metric(server.url, "requests_total", route=route, status=status) for route in routes}

    failed_before, answered_before = answered("500"), answered("200")
    options = ["--checks", "not_a_server_error", "--max-examples", str(FUZZED_EXAMPLES), "--seed", "0"]
    options += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all", "--request-timeout", "120"]
    command = [environment / "bin/schemathesis", "run", "openapi.json", "--url", server.url, *options]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(finished.stdout[-800:])
    assert finished.returncode == 0, finished.stdout + finished.stderr
    wait_until(lambda: metric(server.url, "requests_in_flight") == 0)
    assert answered("500") == failed_before  # This also counts a stream that failed after its status was sent.
    never_answered = [route for route, count in answered("200").items() if count == answered_before[route]]
    assert set(never_answered) <= {"/v1/audio/transcriptions"}  # Random bytes are no recording.
