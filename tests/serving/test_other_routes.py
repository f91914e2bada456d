"""Every route but that of chat completions, against the answers of the Python API."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from opcarve.common.task_registry import TASKS
from opcarve.serving.tasks import service_class
from serving.test_chat import WRITTEN, Port
from serving.wire import ask, encoded, wav
from tasks.classify.answers import picture
from tasks.generate.reply_styles import QUESTION, TOOLS

TEXTS = ["", "A", "Hello, 世界 🙂", "two\nlines", "Far too long. " * 40, "so so"]
FLAT_TOOLS = [{"type": "function", "strict": False, "parameters": None, **tool["function"]} for tool in TOOLS]


def test_models_are_listed_with_their_routes(client, builds):
    models = {model.id: model for model in client.models.list()}
    assert list(models) == list(builds) and client.models.retrieve("search") == models["search"]
    assert all((model.object, model.owned_by) == ("model", "opcarve") and model.created for model in models.values())
    assert models["pictures"].routes == ["/v1/classify"] and "/v1/rerank" in models["ranker"].routes
    with pytest.raises(openai.NotFoundError, match="choose from chat, search"):
        client.models.retrieve("gpt/5")


def test_the_openapi_document_has_every_route_of_the_registry(server):
    document = ask(server.url, "/openapi.json").json
    for task in TASKS:
        assert set(task.routes) == service_class(task).endpoints.keys() <= document["paths"].keys()
    schema = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    assert validator.is_valid({"messages": QUESTION, "tools": TOOLS}) and not validator.is_valid({"messages": [1]})


@pytest.mark.parametrize("form", [openai.omit, "float"])
def test_embeddings_are_the_python_apis_in_order(client, networks, form):
    answer, net = client.embeddings.create(model="search", input=TEXTS, encoding_format=form), networks["search"]
    np.testing.assert_array_equal([item.embedding for item in answer.data], net.embed(TEXTS))
    assert [item.index for item in answer.data] == list(range(len(TEXTS)))
    assert answer.usage.prompt_tokens == sum(len(tokens.ids) for tokens in net.batcher.tokenize(TEXTS))


def test_base64_is_little_endian_float32_and_a_prompt_is_honoured(server, networks):
    body = {"input": "tide", "encoding_format": "base64", "prompt_name": "query", "dimensions": 32}
    (item,) = ask(server.url, "/v1/embeddings", body).json["data"]
    expected = networks["search"].embed("tide", prompt_name="query")
    np.testing.assert_array_equal(np.frombuffer(base64.b64decode(item["embedding"]), "<f4"), expected)


def test_a_large_batch_among_single_texts_changes_no_embedding(client, networks):
    texts = [f"{index} " * (index % 9) for index in range(2048)]
    inputs = [(texts, None), *(([text], "query" if len(text) % 4 else None) for text in texts[:64])]

    def embed(given):
        answer = client.embeddings.create(model="search", input=given[0], extra_body={"prompt_name": given[1]})
        return [item.embedding for item in answer.data]

    with ThreadPoolExecutor(16) as pool:
        for (some, name), vectors in zip(inputs, pool.map(embed, inputs), strict=True):
            np.testing.assert_array_equal(vectors, networks["search"].embed(some, prompt_name=name))


@pytest.mark.parametrize("tokens", [[9906, 1917], [[9906, 1917], [5]]])
def test_token_ids_are_not_embedded(client, tokens):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model="search", input=tokens)


def test_both_shapes_of_rerank_give_the_python_apis_scores(server, networks):
    net, body = networks["ranker"], {"model": "ranker", "query": "so", "documents": TEXTS, "top_n": len(TEXTS)}
    expected = [{"index": hit["index"], "relevance_score": hit["score"]} for hit in net.rank("so", TEXTS)]
    assert ask(server.url, "/v1/rerank", body).json["results"] == expected
    changes = {"documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": True}
    (best,) = ask(server.url, "/v2/rerank", body | changes).json["results"]
    assert best == expected[0] | {"document": {"text": TEXTS[best["index"]]}}

    body = {"query": "so", "texts": TEXTS, "raw_scores": True, "return_text": True}
    expected = [hit | {"text": TEXTS[hit["index"]]} for hit in net.rank("so", TEXTS, raw_scores=True)]
    assert ask(server.url, "/v1/rerank", body).json == ask(server.url, "/rerank", body).json == expected
    assert "shorten it" in ask(server.url, "/rerank", body | {"truncate": False}).error["message"]
    assert ask(server.url, "/v1/rerank", {"query": "so", "documents": []}).json["results"] == []


def test_texts_pairs_and_pictures_get_the_python_apis_labels(server, networks):
    inputs = ["Good", {"text": "a b", "text_pair": "c"}, TEXTS[4]]
    data = ask(server.url, "/v1/classify", {"model": "ranker", "input": inputs, "truncate": True}).json["data"]
    assert [item["labels"] for item in data] == networks["ranker"].classify(inputs, truncate=True)

    images = [picture(50, 40), picture(30, 60)]
    inputs = [{"image": encoded(images[0])}, {"image": "data:image/bmp;base64," + encoded(images[1], "BMP")}]
    data = ask(server.url, "/v1/classify", {"model": "pictures", "input": inputs, "top_k": 2}).json["data"]
    assert [item["labels"] for item in data] == networks["pictures"].classify(images, top_k=2)


def test_a_picture_is_never_a_path_a_url_or_a_program(server, tmp_path):
    picture(9, 9).save(tmp_path / "real.png")
    for image in (str(tmp_path / "real.png"), f"{server.url}/health", encoded(picture(9, 9), "EPS")):
        answer = ask(server.url, "/v1/classify", {"model": "pictures", "input": {"image": image}})
        assert answer.status == 400 and "opens no path or URL" in answer.error["message"]


def test_transcripts_are_the_python_apis_at_once_as_text_and_streamed(client, networks):
    recordings, create = [wav(seconds) for seconds in (0.4, 2.3, 3.1, 0.9)], client.audio.transcriptions.create
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda content: create(model="speech", file=("a.wav", content)), recordings))
    assert [answer.text for answer in answers] == list(map(networks["speech"].transcribe, recordings))
    assert [answer.usage.seconds for answer in answers] == [1, 3, 4, 1]

    options = {"model": "speech", "file": ("a.wav", recordings[1]), "language": "de"}
    text = networks["speech"].transcribe(recordings[1], language="de")
    assert create(**options, response_format="text", temperature=0) == text + "\n"
    *deltas, done = create(**options, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == text != ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"response_format": form}, "needs timestamps") for form in ("srt", "vtt", "verbose_json", "diarized_json")],
        ({"timestamp_granularities": ["word"]}, "cannot be honoured"),
        ({"prompt": "Wick"}, "prompt cannot be honoured"),
        ({"temperature": 0.5}, "greedily"),
        ({"language": "xx", "stream": True}, "does not know the language"),
        ({"file": ("a.wav", b"RIFF")}, "cannot read the audio"),
        ({"file": ("a.wav", b"")}, "cannot read the audio"),
    ],
)
def test_what_a_transcription_cannot_honour_is_refused(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.audio.transcriptions.create(**{"model": "speech", "file": ("a.wav", wav(0.2))} | options)


def test_completions_continue_texts_and_token_ids(client, networks):
    net = networks["chat"]
    prompts = ["High water", net.tokenize("At Wick")]
    expected = [
        text
        for prompt in prompts
        for text in net.generate(prompt, num_return_sequences=2, temperature=1, seed=4, max_new_tokens=16)
    ]
    options = {"model": "chat", "prompt": prompts, "n": 2, "temperature": 1, "seed": 4}
    assert [choice.text for choice in client.completions.create(**options).choices] == expected
    texts = [""] * 4
    for chunk in client.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_a_completion_leaves_markers_in_and_can_pass_its_end_token(client, script):
    length = len(script("<think>a</think>b"))
    answer = client.completions.create(model="chat", prompt="x", max_tokens=99)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("<think>a</think>b", "stop")
    answer = client.completions.create(model="chat", prompt="x", max_tokens=length, extra_body={"ignore_eos": True})
    assert answer.choices[0].finish_reason == "length"


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_log_probabilities_of_the_prompt(client, networks, max_tokens):
    net, prompt = networks["chat"], "High water at Wick"
    tokens = net.tokenize(prompt)
    options = {"model": "chat", "prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    (choice,) = client.completions.create(**options).choices
    reply = net.reply(prompt, max_new_tokens=2).tokens[:max_tokens]
    expected = []
    for end, token in enumerate([*tokens[1:], *reply], start=1):
        logits = net.next_logits([*tokens, *reply][:end]).astype(np.float64)
        expected.append(logits[token] - np.logaddexp.reduce(logits))
    assert choice.text == prompt + net.detokenize(reply) and choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[1 : len(tokens)]:
        assert prompt[offset:].startswith(token)


def test_a_response_is_the_python_apis_reply(client, networks):
    reply = networks["chat"].reply([{"role": "system", "content": "Be brief."}, *QUESTION], max_new_tokens=9)
    options = {"model": "chat", "input": "When?", "instructions": "Be brief.", "max_output_tokens": 9}
    with client.responses.stream(**options) as stream:
        for response in (client.responses.create(**options), stream.get_final_response()):
            assert (response.output_text, response.usage.input_tokens) == (reply.text, reply.prompt_tokens)
            assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    parsed = client.responses.parse(model="chat", input="When?", text_format=Port).output_parsed
    assert parsed == Port.model_validate_json(networks["chat"].reply(QUESTION, json_schema=Port).text)


def test_the_items_of_a_response_can_be_sent_back(client, networks, script):
    script(WRITTEN)
    net = networks["chat"]
    reply, response = net.reply(QUESTION, tools=TOOLS), client.responses.create(input=QUESTION, tools=FLAT_TOOLS)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    calls = [(item.call_id, item.name, json.loads(item.arguments)) for item in response.output[2:]]
    assert calls == [(call.id, call.name, call.arguments) for call in reply.tool_calls]

    outputs = [{"type": "function_call_output", "call_id": call.id, "output": "6"} for call in reply.tool_calls]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "6"} for call in reply.tool_calls]
    following = client.responses.create(input=[*QUESTION, *response.output, *outputs], tools=FLAT_TOOLS)
    assert following.usage.input_tokens == len(net.tokenize([*QUESTION, reply.message, *results], {"tools": TOOLS}))


def test_a_streamed_response_announces_and_finishes_every_item(server, script):
    script(WRITTEN)
    events = ask(server.url, "/v1/responses", {"input": "When?", "tools": FLAT_TOOLS, "stream": True}).events
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    finished, open_item, has_part, adapter = [], None, False, TypeAdapter(ResponseStreamEvent)
    for event in events:
        adapter.validate_python(event)
        kind = event["type"].removeprefix("response.")
        assert event.get("output_index", len(finished)) == len(finished)
        assert event.get("item_id", open_item) == open_item
        assert has_part or not kind.endswith("text.delta")
        if kind == "output_item.added":
            open_item, has_part = event["item"]["id"], False
        elif kind == "content_part.added":
            has_part = True
        elif kind == "output_item.done":
            assert event["item"]["id"] == open_item
            finished.append(event["item"])
    assert finished == events[-1]["response"]["output"] and len(finished) == 4
