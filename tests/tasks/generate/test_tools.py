"""A build gives the reasoning and the tool calls of scripted tokens alike, whole, batched and streamed."""

import copy
import json

import numpy as np
import pytest

import opcarve
from opcarve.errors import InputError
from opcarve.runtime.tasks.generate import Generator
from opcarve.runtime.tasks.generate.detokenizer import Detokenizer
from opcarve.runtime.tasks.generate.reply_reader import ReplyReader
from opcarve.runtime.upgrade import upgrade_task_settings
from tasks.generate import checkpoints
from tasks.generate.reply_styles import QUESTION, TOOLS, Model, model_of, template

STYLE = "tags throughout"
CALL = (
    "<tool_call>\n<function=get-tide>\n<parameter=from>\n12\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
WRITTEN = f"<think>\nOù?\n</think>\n\nI will look.{CALL}\n{CALL}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tools"), model_of(STYLE).reference
    sizes = checkpoints.SIZES | {"num_hidden_layers": 1, "vocab_size": len(tokenizer)}
    checkpoints.save(folder / "model", "llama", sizes)
    tokenizer.save_pretrained(folder / "model")
    opcarve.build(folder / "model", task="generate", out=folder / "build", max_length=1024)
    return folder / "build"


@pytest.fixture
def net(folder, monkeypatch):
    """A network that the engine's hook makes write `WRITTEN`, and then its end token."""
    network = opcarve.load(folder, threads=1)
    script, check = model_of(STYLE).encode(WRITTEN + "</s>"), network.engine.check

    def force(logits, reply):
        logits[np.arange(len(logits)) != script[len(reply)]] = -np.inf

    def check_and_script(job):
        job.hook = force
        check(job)

    monkeypatch.setattr(network.engine, "check", check_and_script)
    return network


def test_a_reply_is_the_same_whole_batched_and_streamed(net):
    reply = net.reply(QUESTION, tools=TOOLS)
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("I will look.", "Où?", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("get-tide", {"from": "12", "days": 2})] * 2
    assert reply.prompt_tokens == len(net.tokenize(QUESTION, {"tools": TOOLS}))

    other, same, from_tokens = net.replies(
        [[{"role": "user", "content": "How?"}], QUESTION, net.tokenize(QUESTION, {"tools": TOOLS})], tools=TOOLS
    )
    assert same == from_tokens == reply
    assert len({call.id for call in other.tool_calls + reply.tool_calls}) == 4

    *deltas, last = net.stream_reply(QUESTION, tools=TOOLS)
    assert last.reply == reply and len(deltas) > 8
    assert "".join(delta.text for delta in deltas) == reply.text
    assert [delta.tool_call for delta in deltas if delta.tool_call] == reply.tool_calls


def test_the_message_puts_the_same_tokens_in_the_next_turn(net):
    reply = net.reply(QUESTION, tools=TOOLS)
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "06:10"}
    next_prompt = net.tokenize([*QUESTION, json.loads(json.dumps(reply.message)), result], {"tools": TOOLS})
    assert next_prompt[reply.prompt_tokens :][: len(reply.tokens)] == reply.tokens


def test_a_cut_call_stays_text_and_says_length(net):
    length = len(model_of(STYLE).encode(WRITTEN)) - 1
    reply = net.reply(QUESTION, tools=TOOLS, max_new_tokens=length)
    assert reply.finish_reason == "length" and len(reply.tool_calls) == 1
    assert reply.text == "I will look.\n" + CALL.removesuffix("</tool_call>")


def test_only_tools_have_calls_parsed_and_generate_gives_all(net):
    reply = net.reply(QUESTION, template_variables={"tools": TOOLS})
    assert (reply.text, reply.reasoning) == (f"I will look.{CALL}\n{CALL}", "Où?")
    assert reply.finish_reason == "stop" and reply.tool_calls == []
    assert net.generate(QUESTION, tools=TOOLS) == "".join(net.stream(QUESTION, tools=TOOLS)) == WRITTEN


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("When?", {"tools": TOOLS}, "a text does not"),
        (QUESTION, {"tools": TOOLS, "template_variables": {"tools": TOOLS}}, "given twice"),
        (QUESTION, {"tools": [{}]}, "tool 0 has no name"),
    ],
)
def test_bad_tools_are_refused_before_a_stream_starts(net, prompt, options, message):
    with pytest.raises(InputError, match=message):
        net.stream_reply(prompt, **options)


def test_a_build_with_markers_can_be_copied_and_needs_regex(folder):
    network = opcarve.load(folder, threads=1)
    options = {"tools": TOOLS, "max_new_tokens": 8}
    assert copy.deepcopy(network).reply(QUESTION, **options) == network.reply(QUESTION, **options)
    assert "regex" in Generator.required_packages(network.settings)


def test_tools_are_refused_where_no_call_could_be_read(tmp_path):
    model = Model(template())
    earlier = {"format": 2, "settings": {"chat": {"default": template(), "tool_use": template()}}}
    causes = {
        "does not write the name": model.settings,
        "build it again": upgrade_task_settings(earlier, tmp_path)["chat"],
        "no chat template": None,
    }
    for cause, chat in causes.items():
        reader = ReplyReader(Detokenizer(model.tokenizer, cleans_spaces=False), None, chat)
        assert reader.offered([]) == {} and "regex" not in Generator.required_packages({"chat": chat})
        with pytest.raises(InputError, match=cause):
            reader.offered(TOOLS)
