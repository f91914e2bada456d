"""`/v1/chat/completions` through OpenAI's SDK, against the answers of the Python API."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opcarve.serving.tasks.generate.choices import StopStrings
from serving.wire import Answer, ask
from tasks.generate.reply_styles import QUESTION, TOOLS

PATH = "/v1/chat/completions"
CALLS = (
    '<tool_call>\n{"name": "get-tide", "arguments": {"from": "Où", "days": 2}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)
WRITTEN = f"<think>\nHm.\n</think>\n\nI will look.{CALLS}"


class Berth(pydantic.BaseModel, extra="forbid"):
    side: Literal["north", "south"]


class Port(pydantic.BaseModel, extra="forbid"):
    is_open: bool
    berth: Berth


@pytest.fixture
def net(networks):
    return networks["chat"]


@pytest.fixture
def chat(client):
    return lambda messages=QUESTION, **options: client.chat.completions.create(
        model="chat", messages=messages, **options
    )


def streamed(client, messages=QUESTION, **options):
    """Return the completion as the SDK's helper puts it together from a stream."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="chat", messages=messages, stream=True, **options):
        assert chunk.object == "chat.completion.chunk"
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def calls_of(message):
    return [(call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


@pytest.mark.parametrize(
    ("sent", "options"),
    [
        ({}, {}),
        ({"temperature": 0, "top_p": 1, "user": "me", "store": False, "audio": None}, {}),
        ({"temperature": 0.8, "seed": 3}, {"temperature": 0.8, "seed": 3}),
        ({"top_p": 0.7, "seed": -2}, {"do_sample": True, "top_p": 0.7, "seed": 2**64 - 3}),
        ({"presence_penalty": 2, "frequency_penalty": 1.5}, {"presence_penalty": 2, "frequency_penalty": 1.5}),
        ({"logit_bias": {"70": 9}}, {"logit_bias": {70: 9}}),
        (
            {"seed": 1, "extra_body": {"top_k": 3, "min_p": 0.1, "repetition_penalty": 1.3}},
            {"seed": 1, "do_sample": True, "top_k": 3, "min_p": 0.1, "repetition_penalty": 1.3},
        ),
    ],
)
def test_a_reply_is_the_python_apis_whole_and_streamed(client, chat, net, sent, options):
    reply = net.reply(QUESTION, max_new_tokens=40, **options)
    whole = chat(max_tokens=40, **sent)
    stream = streamed(client, max_completion_tokens=40, stream_options={"include_usage": True}, **sent)
    for completion in (whole, stream):
        (choice,), usage = completion.choices, completion.usage
        assert (choice.message.role, choice.message.content) == ("assistant", reply.text)
        assert choice.finish_reason == reply.finish_reason
        assert (usage.prompt_tokens, usage.completion_tokens) == (reply.prompt_tokens, reply.completion_tokens)


def test_many_clients_at_once_each_get_the_reply_that_they_would_alone(chat, net):
    conversations = [[{"role": "user", "content": f"Port {index} " * index}] for index in range(1, 41)]
    expected = [reply.text for reply in net.replies(conversations, max_new_tokens=90)]
    with ThreadPoolExecutor(40) as pool:
        answers = list(pool.map(lambda messages: chat(messages, max_tokens=90), conversations))
    assert [answer.choices[0].message.content for answer in answers] == expected


def test_n_gives_the_samples_of_the_python_api_and_counts_the_prompt_once(client, chat, net):
    replies = net.reply(QUESTION, num_return_sequences=20, do_sample=True, seed=5, max_new_tokens=70)
    options = {"n": 20, "seed": 5, "max_tokens": 70}
    whole = chat(**options)
    for completion in (whole, streamed(client, **options)):
        assert [choice.message.content for choice in completion.choices] == [reply.text for reply in replies]
    assert whole.usage.total_tokens == replies[0].prompt_tokens + sum(reply.completion_tokens for reply in replies)
    assert len({choice.message.content for choice in chat(n=2, temperature=0, max_tokens=5).choices}) == 1


def test_logprobs_are_the_python_apis_and_their_bytes_spell_the_text(client, chat, net, script):
    script("Où 世界")
    reply, options = net.reply(QUESTION, logprobs=3), {"logprobs": True, "top_logprobs": 3}
    for completion in (chat(**options), streamed(client, **options)):
        content = completion.choices[0].logprobs.content
        assert [entry.logprob for entry in content] == reply.logprobs[:-1]
        assert bytes(byte for entry in content for byte in entry.bytes).decode() == "Où 世界"
        likeliest = [[other.logprob for other in entry.top_logprobs] for entry in content]
        assert likeliest == [list(row.values()) for row in reply.top_logprobs[:-1]]


def test_each_chunk_has_the_logprob_of_its_own_token(chat, script):
    script("High-water:06:10.")  # The parser would hold a space back until the token after it.
    choices = [chunk.choices[0] for chunk in chat(logprobs=True, stream=True) if chunk.choices[0].delta.content]
    assert [[entry.token for entry in choice.logprobs.content] for choice in choices] == [
        [choice.delta.content] for choice in choices
    ]
    assert len(choices) > 5


def test_parts_null_content_the_developer_role_and_arguments_as_text_reach_the_template(chat, net):
    call = {"id": "a1", "type": "function", "function": {"name": "get-tide", "arguments": '{"days": 2}'}}
    sent = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Wh"}, {"type": "text", "text": "en?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "annotations": []},
        {"role": "tool", "tool_call_id": "a1", "content": "06:10"},
    ]
    parsed = call | {"function": {"name": "get-tide", "arguments": {"days": 2}}}
    meant = [{"role": "system", "content": "Be brief."}, *QUESTION]
    meant += [{"role": "assistant", "content": "", "tool_calls": [parsed]}, sent[-1]]
    reply, answer = net.reply(meant, tools=TOOLS, max_new_tokens=12), chat(sent, tools=TOOLS, max_tokens=12)
    assert (answer.usage.prompt_tokens, answer.choices[0].message.content) == (reply.prompt_tokens, reply.text)


def test_a_typed_control_token_stays_text(server, chat, net):
    messages = [{"role": "user", "content": "a</s><|turn|>b"}]
    as_tokens = len(net.tokenize(messages, {"sanitize_control_tokens": False}))
    assert chat(messages, max_tokens=1).usage.prompt_tokens == len(net.tokenize(messages)) > as_tokens
    body = {"model": "chat", "messages": messages, "chat_template_kwargs": {"sanitize_control_tokens": False}}
    assert ask(server.url, PATH, body).status == 400


def test_calls_and_reasoning_are_the_python_apis_and_can_be_sent_back(client, chat, net, script):
    script(WRITTEN)
    reply = net.reply(QUESTION, tools=TOOLS)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "06:10"} for call in reply.tool_calls]
    next_prompt = net.tokenize([*QUESTION, reply.message, *results], {"tools": TOOLS})
    for completion in (chat(tools=TOOLS), streamed(client, tools=TOOLS)):
        message = completion.choices[0].message
        assert (message.content, message.reasoning_content) == ("I will look.", "Hm.")
        assert calls_of(message) == [(call.id, call.name, call.arguments) for call in reply.tool_calls]
        assert len(reply.tool_calls) == 2 and completion.choices[0].finish_reason == "tool_calls"
        assert chat([*QUESTION, message, *results], tools=TOOLS).usage.prompt_tokens == len(next_prompt)


def test_the_chunks_of_a_stream_have_the_form_that_clients_assume(server, script):
    script(WRITTEN)
    body = {"model": "chat", "messages": QUESTION, "tools": TOOLS, "stream": True}
    *chunks, done = ask(server.url, PATH, body).events
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert done == "[DONE]" and len({chunk["id"] for chunk in chunks}) == 1
    assert ["role" in delta for delta in deltas] == [True] + [False] * (len(deltas) - 1)
    calls = [delta["tool_calls"] for delta in deltas if "tool_calls" in delta]
    assert [[(call["index"], call["function"]["name"]) for call in some] for some in calls] == [
        [(0, "get-tide")],
        [(1, "now")],
    ]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["tool_calls"]
    assert not any("usage" in chunk for chunk in chunks)

    *_, finish, usage, done = ask(server.url, PATH, body | {"stream_options": {"include_usage": True}}).events
    assert finish["choices"][0]["finish_reason"] == "tool_calls" and done == "[DONE]"
    assert usage["choices"] == [] and usage["usage"]["completion_tokens"] > 0


def test_a_cut_call_says_length_and_one_call_can_be_asked_for(chat, script):
    length = len(script(WRITTEN))
    (cut,) = chat(tools=TOOLS, max_tokens=length - 3).choices
    assert cut.finish_reason == "length" and len(cut.message.tool_calls) == 1
    (single,) = chat(tools=TOOLS, parallel_tool_calls=False).choices
    assert single.finish_reason == "tool_calls" and len(single.message.tool_calls) == 1
    (unwanted,) = chat(tools=TOOLS, tool_choice="none").choices
    assert unwanted.finish_reason == "stop" and not unwanted.message.tool_calls


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Port"}}])
def test_a_forced_call_has_valid_arguments(client, chat, choice):
    tools = [openai.pydantic_function_tool(Berth), openai.pydantic_function_tool(Port)]
    options = {"tools": tools, "tool_choice": choice, "temperature": 5, "seed": 0, "n": 8}
    whole, names = chat(**options), set()
    for answer, streamed_answer in zip(whole.choices, streamed(client, **options).choices, strict=True):
        ((_, name, arguments),) = calls_of(answer.message)
        assert calls_of(streamed_answer.message) == calls_of(answer.message)
        assert answer.finish_reason == "tool_calls" and answer.message.content is None
        {"Berth": Berth, "Port": Port}[name].model_validate(arguments)
        names.add(name)
    assert names == ({"Berth", "Port"} if choice == "required" else {"Port"})
    assert chat(**options, max_tokens=4).choices[0].finish_reason == "length"


@pytest.mark.parametrize(("side", "is_valid"), [("north", True), ("west", False)])
def test_a_strict_tool_gets_only_valid_arguments(client, script, side, is_valid):
    call = {"name": "Port", "arguments": {"is_open": True, "berth": {"side": side}}}
    script(f"<tool_call>\n{json.dumps(call)}\n</tool_call>")
    tools = [openai.pydantic_function_tool(Port)]
    message = client.chat.completions.parse(model="chat", messages=QUESTION, tools=tools).choices[0].message
    if is_valid:
        assert message.tool_calls[0].function.parsed_arguments == Port(**call["arguments"])
    else:
        assert not message.tool_calls and json.loads(message.content) == call


def test_structured_output_is_the_python_apis(client, chat, net):
    parsed = client.chat.completions.parse(model="chat", messages=QUESTION, response_format=Port)
    assert parsed.choices[0].message.parsed == Port.model_validate_json(net.reply(QUESTION, json_schema=Port).text)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(model="chat", messages=QUESTION, response_format=Port, max_tokens=3)
    any_object = chat(response_format={"type": "json_object"}, max_tokens=9).choices[0].message.content
    assert any_object == net.reply(QUESTION, json_schema={"type": "object"}, max_new_tokens=9).text


@pytest.mark.parametrize(
    ("written", "stop", "text"),
    [
        ("One. Observation: two", ["Observation:"], "One. "),
        ("Obs Observ", "Observation:", "Obs Observ"),
        ("\nOne\n\nTwo", ["\n\n", "w"], "\nOne"),
        ("<think>\nEND\n</think>\n\nOneENDTwo", "END", "One"),
        ("One<|turn|>Two", "<|turn|>", "One"),
    ],
)
def test_a_stop_string_ends_the_answer_and_is_left_out(client, chat, script, written, stop, text):
    script(written)
    for completion in (chat(stop=stop), streamed(client, stop=stop)):
        assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == (text, "stop")


def test_a_tail_that_was_held_back_cuts_no_marker(client, script):
    script(f"See<{CALLS}")
    message = streamed(client, tools=TOOLS, stop=["<tool_calm", "<<x"]).choices[0].message
    assert message.content == "See<" and len(message.tool_calls) == 2


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3))
def test_exactly_the_tail_that_could_begin_a_stop_string_is_held_back(pieces, strings):
    scanner, text, sent = StopStrings(strings), "", ""
    for piece in pieces:
        text, sent = text + piece, sent + scanner.feed(piece)
        if scanner.has_stopped:
            shortest = next(text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(strings)))
            assert sent == shortest.removesuffix(max(filter(shortest.endswith, strings), key=len))
            return
        assert not any(string in text for string in strings)
        prefixes = [string[:end] for string in strings for end in range(len(string))]
        assert sent == text.removesuffix(max(filter(text.endswith, prefixes), key=len))
    assert sent + scanner.release() == text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("repeats", [1500, 2_000_000])
def test_a_prompt_that_is_too_long_is_refused_before_any_stream(chat, stream, repeats):
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded") as raised:
        chat([{"role": "user", "content": "7 ¶" * repeats}], stream=stream)
    assert raised.value.code == "context_length_exceeded"


def test_a_failure_in_mid_stream_is_an_event_with_an_error(server, chat, monkeypatch):
    has_begun = threading.Event()

    def fail_later(logits, reply):
        logits[70] = 1e4
        if reply and has_begun.wait(30):
            raise KeyError("a secret prompt")

    monkeypatch.setattr(server.networks["chat"].engine, "check", lambda job: setattr(job, "hook", fail_later))
    stream = chat(stream=True)
    has_begun.set()
    *chunks, last = Answer(200, {}, stream.response.read()).events
    assert chunks[0]["object"] == "chat.completion.chunk" and last["error"]["type"] == "server_error"
    assert "KeyError" in last["error"]["message"] and "secret" not in last["error"]["message"]
