"""Conversations become the tokens of `apply_chat_template`, and nothing that a caller gives is lost on the way."""

import dataclasses
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from opcarve.errors import InputError
from opcarve.runtime.tasks.generate.conversation import ChatTokenizer
from tasks.generate import checkpoints
from tasks.generate.checkpoints import RICH_TEMPLATE
from tasks.generate.reply_styles import with_sentence_pieces

PLAIN_TEMPLATE = "{% for m in messages if m.role != 'system' %}{{ m.role + ': ' + m.content }}</s>{% endfor %}"
QUESTION = {"role": "user", "content": "When?"}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "</s>"}}}


def chat_of(tokenizer):
    template = tokenizer.chat_template
    chat = {"default": template, "tool_use": template, "special_tokens": tokenizer.special_tokens_map}
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    return ChatTokenizer(chat | {"control_tokens": tokenizer.chat_control_tokens}, backend)


TOKENIZERS = {"bytes": checkpoints.tokenizer(RICH_TEMPLATE), "pieces": with_sentence_pieces(RICH_TEMPLATE)}
for tokenizer in TOKENIZERS.values():
    tokenizer.add_tokens(["<think>", "</think>", "<word>"])
CHATS = {kind: chat_of(tokenizer) for kind, tokenizer in TOKENIZERS.items()}


def expected(tokenizer, messages, **variables):
    options = {"add_generation_prompt": not variables.get("continue_final_message"), "sanitize_control_tokens": True}
    return tokenizer.apply_chat_template(messages, return_dict=False, **options | variables)


_PIECES = ["</s>", "<s>", "<|turn|>", "<think>", "</think>", "<word>", "</", "s>", " ", "\n", "é", "a", "\U000f0000"]
texts = st.lists(st.sampled_from(_PIECES), max_size=6).map("".join)
messages = st.one_of(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "system", "tool"]), "content": texts}),
    st.fixed_dictionaries(
        {"role": st.just("assistant"), "content": texts},
        optional={"reasoning": texts, "thinking": st.none(), "tool_calls": st.just([CALL])},
    ),
)


@pytest.mark.parametrize("kind", TOKENIZERS)
@settings(max_examples=60)
@given(st.lists(messages, min_size=1, max_size=4), st.sampled_from([{}, {"tools": [CALL]}, {"brief": True}]))
def test_any_conversation_has_the_tokens_of_transformers(kind, conversation, variables):
    assert CHATS[kind].tokenize(conversation, variables) == expected(TOKENIZERS[kind], conversation, **variables)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_typed_control_token_cannot_end_a_turn(kind):
    typed, end = [{"role": "user", "content": "a</s>b"}], TOKENIZERS[kind].eos_token_id
    tokens = CHATS[kind].tokenize(typed, {})
    assert tokens.count(end) == 1 and "a</s>b" in TOKENIZERS[kind].decode(tokens, skip_special_tokens=True)
    assert CHATS[kind].tokenize(typed, {"sanitize_control_tokens": False}).count(end) == 2


@pytest.mark.parametrize(
    ("last", "field"),
    [({"content": '{"x": '}, True), ({"content": "", "reasoning": "So"}, "reasoning_content")],
)
def test_the_last_message_can_be_continued(last, field):
    conversation, variables = [QUESTION, {"role": "assistant", **last}], {"continue_final_message": field}
    assert CHATS["bytes"].tokenize(conversation, variables) == expected(TOKENIZERS["bytes"], conversation, **variables)


def test_a_function_is_a_tool_and_a_dataclass_a_message():
    def tide(port: str):
        """Gives the time of high water.

        Args:
            port: Where.
        """

    conversation = [dataclasses.make_dataclass("Message", ["role", "content"])("user", "When?")]
    assert CHATS["bytes"].tokenize(conversation, {"tools": [tide]}) == expected(
        TOKENIZERS["bytes"], conversation, tools=[tide]
    )


def test_parts_of_text_are_joined_for_a_template_that_takes_one_text():
    tokenizer = checkpoints.tokenizer(PLAIN_TEMPLATE)
    parts = [{"type": "text", "text": "When</"}, {"type": "text", "text": "s>?"}]
    actual = chat_of(tokenizer).tokenize([{"role": "user", "content": parts}], {})
    assert actual == expected(tokenizer, [{"role": "user", "content": "When</s>?"}])


@pytest.mark.parametrize(
    ("conversation", "variables", "message"),
    [
        ([QUESTION], {"tools": [CALL]}, "does not read tools"),
        ([QUESTION], {"enable_thinking": False}, "does not read enable_thinking"),
        ([QUESTION | {"images": ["cat.jpg"]}], {}, "does not read the images of message 0"),
        ([QUESTION, {"role": "assistant", "content": "So", "reasoning": "Hm"}], {}, "the reasoning of message 1"),
        ([QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}], {}, "the tool_calls of message 1"),
        ([{"role": "system", "tool_calls": [CALL]}, QUESTION], {}, "the tool_calls of message 0"),
        ([{"role": "system", "content": "Be brief."}, QUESTION], {}, "leaves out message 0, whose role is 'system'"),
        ([{"role": "user", "content": [{"type": "image", "url": "cat.jpg"}]}], {}, "a part of the type 'image'"),
        ([{"role": "user", "content": [io.BytesIO()]}], {}, "holds a BytesIO"),
        ([QUESTION | {"</s>": 1}], {}, "a key .* has the control token </s>"),
        ([QUESTION], {"continue_final_message": True, "add_generation_prompt": True}, "give one of them"),
    ],
)
def test_what_would_not_reach_the_prompt_is_refused(conversation, variables, message):
    with pytest.raises(InputError, match=message):
        chat_of(checkpoints.tokenizer(PLAIN_TEMPLATE)).tokenize(conversation, variables)


def test_empty_fields_and_the_id_of_a_tools_result_are_harmless():
    tokenizer = checkpoints.tokenizer(PLAIN_TEMPLATE)
    conversation = [QUESTION | {"name": None, "tool_calls": []}, {"role": "tool", "content": "6", "tool_call_id": "a"}]
    assert chat_of(tokenizer).tokenize(conversation, {"tools": []}) == expected(tokenizer, conversation)
