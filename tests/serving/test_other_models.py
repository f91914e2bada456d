"""Kinds of model that the shared server does not have."""

import openai
import pytest

import opcarve
from serving.wire import ask, wav
from tasks import saved_models
from tasks.generate import checkpoints

pytestmark = pytest.mark.sweep


def test_an_encoder_decoder_with_beams_and_no_chat_template(tmp_path):
    checkpoints.build(tmp_path, "bart", checkpoints.BART, generation={"num_beams": 3, "max_length": 12})
    net, prompts = opcarve.load(tmp_path / "build"), [f"Port {index}" for index in range(20)]
    replies = net.replies(prompts, max_new_tokens=9, logprobs=1)
    with opcarve.serve(tmp_path / "build", port=0, threads=1) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        choices = client.completions.create(model="build", prompt=prompts, max_tokens=9, logprobs=1).choices
        assert [choice.text for choice in choices] == [reply.text for reply in replies]
        logprobs = [
            logprob for token, logprob in zip(replies[0].tokens, replies[0].logprobs, strict=True) if token != 2
        ]
        assert choices[0].logprobs.token_logprobs == logprobs
        with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
            client.completions.create(model="build", prompt="7 ¶" * 50)
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.responses.create(model="build", input="When?")
        assert ask(server.url, "/v1/completions", {"prompt": "a", "echo": True, "logprobs": 1}).status == 400


def test_a_ctc_model(tmp_path):
    opcarve.build(saved_models.wav2vec2(tmp_path / "saved"), task="transcribe", max_length=60, out=tmp_path / "ctc")
    with opcarve.serve(tmp_path / "ctc", port=0, threads=1) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        text = client.audio.transcriptions.create(model="ctc", file=("a.wav", wav(4))).text
    assert text == opcarve.load(tmp_path / "ctc").transcribe(wav(4)) != ""
