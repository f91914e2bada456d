"""Scripted tokens are split into reasoning, an answer and tool calls, and nothing but markers is lost."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opcarve.errors import InputError
from opcarve.runtime.tasks.generate.arguments import cast_arguments, read_python
from opcarve.runtime.tasks.generate.conversation import ChatTokenizer
from opcarve.runtime.tasks.generate.detokenizer import Detokenizer
from opcarve.runtime.tasks.generate.markers import Marker
from opcarve.runtime.tasks.generate.tool_calls import ToolCall, parameters_by_tool
from tasks.generate.reply_styles import QUESTION, STYLES, THINK, TOOLS, Model, model_of, template

TAGGED = "a tag around JSON"
TIDE = ("get-tide", {"from": "Wick", "days": 2})
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def written(model, calls=(), content="", reasoning=None):
    """Return the tokens that the chat template has for an assistant's message."""
    chat = ChatTokenizer(model.settings, model.tokenizer)
    tool_calls = [ToolCall(name, arguments, f"call{index:05}") for index, (name, arguments) in enumerate(calls)]
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls, "reasoning": reasoning}
    whole = chat.tokenize([*QUESTION, message], {"tools": TOOLS, "add_generation_prompt": False})
    reply = whole[len(chat.tokenize(QUESTION, {"tools": TOOLS})) :]
    assert reply[-1] == model.reference.eos_token_id
    return reply


def whole_text(model, tokens):
    return Detokenizer(model.tokenizer, cleans_spaces=False).text(tokens)


_PIECES = ["a", "12", "true", " ", "\n", '"', "'", "\\", "}", "]", ")", ",", ":", "=", "<", "é", "港", "⛴"]
strings = st.lists(st.sampled_from([*_PIECES, "</tool_call>", "</call>", "</think>", "</s>"]), max_size=6).map("".join)
numbers = st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | numbers | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "é"]), inner),
    max_leaves=5,
)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "from": strings,
        "days": st.integers(),
        "depth": numbers,
        "spring": st.booleans(),
        "buoys": st.lists(values, max_size=2),
        "boat": st.dictionaries(st.just("name"), values),
    },
)
calls = st.lists(st.tuples(st.just("get-tide"), arguments) | st.just(("now", {})), min_size=1, max_size=3)


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=15)
@given(calls, st.sampled_from(["", "I will look."]), st.sampled_from([None, "Tides turn.\n\nSo ask."]))
def test_every_style_gives_back_the_message_that_was_written(style, calls, content, reasoning):
    model = model_of(style)
    parsed = model.parse(written(model, calls, content, reasoning))
    assert json.dumps(parsed) == json.dumps([content, reasoning or "", calls])


@pytest.mark.parametrize("style", ["all JSON", TAGGED, "tags throughout", "JSON with its own quotes"])
@pytest.mark.parametrize("reasons", [False, True])
def test_sentence_pieces_keep_their_spaces_and_bytes_beside_markers(style, reasons):
    model = model_of(style, reasons, sentence_pieces=True)
    calls = [("get-tide", {"from": " Å é"}), ("now", {})]
    reasoning = "Où ⛴" if reasons else None
    assert model.parse(written(model, calls, "Là", reasoning)) == ("Là", reasoning or "", calls)


@pytest.mark.parametrize("style", STYLES)
def test_a_call_that_the_length_cuts_stays_text(style):
    model = model_of(style)
    tokens = written(model, [TIDE], "So: ")[:-1]
    outcomes = [model.parse(tokens[:length], is_cut=True) for length in range(len(tokens))]
    texts = [length for length, (_, _, calls) in enumerate(outcomes) if not calls]
    assert all(outcomes[length][0] == whole_text(model, tokens[:length]) for length in texts)
    assert all(calls == [TIDE] for _, _, calls in outcomes if calls)
    assert "2" in outcomes[texts[-1]][0]


@pytest.mark.parametrize("style", STYLES)
def test_without_tools_or_with_other_tools_nothing_is_a_call(style):
    model = model_of(style)
    tokens = written(model, [TIDE], "So: ")
    for tools in ([], TOOLS[1:]):
        assert model.parse(tokens, tools=tools) == (whole_text(model, tokens), "", [])


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=25)
@given(st.data())
def test_a_damaged_call_never_raises_and_is_a_call_or_all_there(style, data):
    model = model_of(style, reasons=False)
    tokens = written(model, [TIDE], "So: ")
    for _ in range(2):
        start = data.draw(st.integers(0, len(tokens) - 1))
        inserted = data.draw(st.lists(st.sampled_from(tokens) | st.integers(0, 400), min_size=1, max_size=2))
        tokens[start : start + data.draw(st.integers(0, 3))] = inserted
    text, _, calls = model.parse(tokens)
    assert calls or text == whole_text(model, tokens)


@pytest.mark.parametrize(
    ("style", "text"),
    [
        (TAGGED, '<tool_call>{"name": "now", "arguments": {]}</tool_call>'),
        (TAGGED, '<tool_call>{"name": "get-tide", "from": "Wick"}</tool_call>'),
        (TAGGED, '<tool_call>{"name": ["now"], "arguments": {}}</tool_call>'),
        (TAGGED, '<tool_call>{"name": "get-tide", "arguments": {"depth": NaN}}</tool_call>'),
        (TAGGED, '<tool_call>{"name": "get-tide", "arguments": {"from": "\\ud800"}}</tool_call>'),
        (TAGGED, "<tool_call>" + "[" * 3000 + "</tool_call>"),
        ("all JSON", '{"name": "Ada", "parameters": {"name": "now"}}'),
        ("tags throughout", "<tool_call><function=now><parameter=a>1<parameter=b>2</parameter></function></tool_call>"),
        ("tags throughout", "<tool_call><function=now><parameter=a>1</function></tool_call>"),
        ("a list of Python's calls", "[get-tide('Wick')]"),
    ],
    ids=lambda value: value[:60],
)
def test_a_call_that_does_not_parse_stays_text_and_the_next_is_found(style, text):
    model = model_of(style)
    tokens = model.encode(text)
    assert model.parse(tokens) == (text, "", [])
    if style != "a list of Python's calls":
        assert model.parse(tokens + written(model, [TIDE])) == (text, "", [TIDE])


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"arguments": {}, "name": "now"}</tool_call>',
        '<tool_call>{"name": "now"}</tool_call>',
        '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>',
        '<tool_call>{"name": "now", "arguments": {}}</s>',
    ],
)
def test_a_call_need_not_be_laid_out_as_the_template_does(text):
    assert model_of(TAGGED).parse(text) == ("", "", [("now", {})])


def test_only_the_true_token_is_a_marker():
    model = model_of(TAGGED)
    text = f"<think>Hm</think>{NOW}"
    assert model.parse(text) == ("", "Hm", [("now", {})])
    assert model.parse(model.spell(text)) == (text, "", [])
    tokens = model.encode("<think>") + model.spell("a</think>b") + model.encode("</think>c")
    assert model.parse(tokens) == ("c", "a</think>b", [])


def test_a_string_may_hold_the_true_closing_token():
    reply = '<tool_call>{"name": "get-tide", "arguments": {"from": "</tool_call>"}}</tool_call>'
    assert model_of(TAGGED).parse(reply) == ("", "", [("get-tide", {"from": "</tool_call>"})])


@pytest.mark.parametrize(
    ("style", "text", "sent"),
    [
        ("a tag of plain text around JSON", "a <ca", "a"),
        ("a tag of plain text around JSON", "a <cat", "a <cat"),
        ("a tag of plain text around JSON", "a<<", "a<"),
        (TAGGED, "a <tool_cal", "a <tool_cal"),
        ("all JSON", 'a{ "na', "a"),
        ("all JSON", 'a{"nap', 'a{"nap'),
        ("all JSON", '{"name": "Ada"} is', '{"name": "Ada"} is'),
    ],
)
def test_only_what_could_begin_a_marker_is_held_back(style, text, sent):
    model = model_of(style)
    parser = model.parser()
    assert "".join(delta.text for token in model.spell(text) for delta in parser.feed(token)) == sent
    assert sent + "".join(delta.text for delta in parser.finish(is_cut=True)) == text


def test_reasoning_and_calls_come_before_the_reply_ends():
    model = model_of(TAGGED)
    parser = model.parser()
    deltas = [delta for token in model.encode(f"<think>Hm</think>{NOW}\n{NOW}\n") for delta in parser.feed(token)]
    assert "".join(delta.reasoning for delta in deltas) == "Hm" and parser.finish(is_cut=False) == []
    ids = {delta.tool_call.id for delta in deltas if delta.tool_call}
    assert len(ids) == 2 and all(len(call_id) == 9 and call_id.isalnum() for call_id in ids)


@pytest.mark.parametrize("added", [(), ("<think>", "</think>")])
@pytest.mark.parametrize(
    ("prompt", "reply", "text", "reasoning"),
    [
        ("<|turn|>assistant\n", "\n<think>\nHm\n</think>\n\nYes\n", "Yes\n", "Hm"),
        ("<|turn|>assistant\n", " Write <think> first", " Write <think> first", ""),
        ("<|turn|>assistant\n", "<think>Hm, but", "", "Hm, but"),
        ("<|turn|>assistant\n<think>\n", "Hm</think>Yes", "Yes", "Hm"),
        ("<|turn|>assistant\n<think>Well", " so</think>Yes", "Yes", " so"),
        ("<|turn|>assistant\n<think>\n\n</think>\n\n", "Yes", "Yes", ""),
        ("<|turn|>user\nWhat is <think></s><|turn|>assistant\n", "A tag", "A tag", ""),
        ("A plain text <think>", "Hm</think>Yes", "Yes", "Hm"),
    ],
)
def test_reasoning_is_kept_apart(added, prompt, reply, text, reasoning):
    assert Model(template(reasoning=THINK), added).parse(reply, prompt=prompt) == (text, reasoning, [])


def test_a_call_inside_reasoning_is_only_thought_of():
    assert model_of(TAGGED).parse(f"<think>{NOW}</think>No") == ("No", NOW, [])


@given(st.text("ab<>/ ", max_size=12), st.sampled_from(["<a>", r"<a\s*(?:/>)?", "a|ab<", "(?=<b)", "(?<=>)", "b>$"]))
def test_a_marker_is_found_in_a_growing_text_where_it_is_in_the_whole(text, pattern):
    marker = Marker(pattern)
    whole_position, whole_match = marker.find(text, 0, is_whole=True)
    for length in range(len(text) + 1):
        position, match = marker.find(text[:length], 0, is_whole=False)
        assert position <= whole_position
        assert match is None or match.span() == whole_match.span()


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("007", {"type": "string"}, "007"),
        ("007", {"type": "integer"}, 7),
        ("3.0", {"type": "integer"}, 3),
        ("many", {"type": "integer"}, "many"),
        ("1e999", {"type": "number"}, "1e999"),
        ("TRUE", {"type": "boolean"}, True),
        ("None", {"type": "string"}, "None"),
        ("None", {"type": "string", "nullable": True}, None),
        ("12", {"anyOf": [{"type": "string"}, {"type": "null"}]}, "12"),
        ("2", {"enum": ["1", "2"]}, "2"),
        ("{'a': [True]}", {"$ref": "#/$defs/boat"}, {"a": [True]}),
        ("[1]", {"$ref": "#/$defs/boat"}, "[1]"),
        ("[1]", {}, [1]),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(text, schema, value):
    boat = {"type": "object", "allOf": [{"$ref": "#/$defs/boat"}]}
    cast = cast_arguments({"x": text}, {"properties": {"x": schema}, "$defs": {"boat": boat}}, quotes_strings=False)
    assert json.dumps(cast) == json.dumps({"x": value})


def test_a_quoted_value_is_cast_only_if_it_cannot_be_a_string():
    schema = {"properties": {"a": {"type": "integer"}, "b": {"type": ["integer", "string"]}}}
    assert cast_arguments({"a": "1", "b": "1", "c": "1"}, schema, quotes_strings=True) == {"a": 1, "b": "1", "c": "1"}


@given(st.recursive(values | st.text(), lambda inner: st.lists(inner, max_size=2), max_leaves=3))
def test_pythons_literals_are_read_as_python_does(value):
    assert json.dumps(read_python(repr(value))) == json.dumps(value)


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (TOOLS[0], "tools is of type dict"),
        ([TOOLS[0], "now"], "tool 1 has no name"),
        ([TOOLS[0], TOOLS[0]], "two tools are named get-tide"),
        ([{"name": "now", "parameters": ["zone"]}], "parameters of the tool now"),
    ],
)
def test_tools_that_are_no_schemas_are_refused(tools, message):
    with pytest.raises(InputError, match=message):
        parameters_by_tool(tools)
