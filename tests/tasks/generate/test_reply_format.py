"""A build takes the checkpoint's response template or derives one, and refuses tools where neither comes back."""

import json

import pytest

from tasks.generate.checkpoints import CHAT_TEMPLATE
from tasks.generate.reply_styles import STYLES, THINK, TOOLS, Model, for_arguments, for_calls, model_of, template

PROMPT = "<|turn|>assistant\n"
FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")


def response_template(**fields):
    return {"start_anchor": PROMPT, "fields": {"content": {"close": "</s>"}, **fields}}


def as_transformers_parses(model, reply):
    message = model.reference.parse_response(model.encode(reply), prefix=model.encode(PROMPT), tools=TOOLS)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
    return message.get("content", ""), message.get("thinking", ""), calls


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("reasons", [False, True])
def test_the_format_of_every_style_is_derived_as_plain_data(style, reasons):
    settings = model_of(style, reasons).settings
    assert settings["tools_refusal"] is None and json.loads(json.dumps(settings)) == settings
    assert bool(settings["reply_format"]["reasoning"]) == reasons


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}", "template does not read tools"),
        (CHAT_TEMPLATE, "does not write the name and the arguments"),
        (template("{{ raise_exception('No calls here') }}"), "No calls here"),
        (template(for_calls("<call>{{ f.name }} {{ f.arguments.values() | join(' ') }}</call>")), "neither as JSON"),
        (template(for_calls("{{ f.name }} {{ f.arguments | tojson }}")), "marks the start of a call"),
        (template(for_calls("<call>{{ f | tojson | replace('12.5', '12') }}</call>")), "a call with numbers"),
        (template(for_calls("<call>{{ f | tojson | replace('Mary', 'May') }}</call>")), "a call with quotes"),
    ],
)
def test_tools_are_refused_with_the_cause(source, cause):
    settings = Model(source).settings
    assert cause in settings["tools_refusal"] and settings["reply_format"] is None


def test_a_template_that_takes_one_call_at_a_time_has_tools():
    one_only = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One only') }}{% endif %}"
    model = Model(template(one_only + STYLES["all JSON"].calls))
    assert model.parse('{"name": "now", "parameters": {}}</s>') == ("", "", [("now", {})])


@pytest.mark.parametrize(
    ("source", "added", "prompt", "reply"),
    [
        (template(reasoning=THINK, opener="<think>\n"), (), "<think>\n", "Hm</think>Yes"),
        (
            template(reasoning="<think>{{ m.thinking }}</think>", opener="<think></think>"),
            (),
            "",
            "<think>Hm</think>Yes",
        ),
        (template(answer="{{ m.content.split('</plan>')[-1] }}", opener="<plan>"), (), "<plan>", "Hm</plan>Yes"),
        (template(), ("[THINK]", "[/THINK]"), "", "[THINK]Hm[/THINK]Yes"),
        (
            template(reasoning="{% if m.thinking %}My plan: {{ m.thinking }} My answer: {% endif %}"),
            (),
            "",
            "My plan: Hm\nMy answer: Yes",
        ),
        (
            template(reasoning=THINK, answer="<answer>{{ m.content }}</answer>"),
            (),
            "",
            "<think>Hm</think>\n<answer>Yes</answer>",
        ),
        (
            template(
                reasoning="{% if m.thinking %}<|to|>self<|is|>{{ m.thinking }}<|end|><|turn|>assistant{% endif %}",
                answer="<|to|>user<|is|>{{ m.content }}",
            ),
            ("<|to|>", "<|is|>", "<|end|>"),
            "",
            "<|to|>self<|is|>Hm<|end|><|turn|>assistant<|to|>user<|is|>Yes",
        ),
    ],
    ids=["opened", "closed", "cut out", "in the vocabulary", "words", "a marked answer", "channels"],
)
def test_the_markers_of_reasoning_are_derived(source, added, prompt, reply):
    assert Model(source, added).parse(reply + "</s>", prompt=PROMPT + prompt) == ("Yes", "Hm", [])


STATED = {
    "json": (
        STYLES["a tag around JSON"].calls,
        {
            "open": ["<tool_call>", "<call>"],
            "close_pattern": r"</(?:tool_)?call>\s*",
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        '<call>{"name": "get-tide", "arguments": {"from": "12", "days": "2"}}</call>',
    ),
    "xml-inline": (
        STYLES["tags throughout"].calls,
        {
            "open_pattern": r"\s*<tool_call>\s*<f(?:unction)?=(?P<name>[^>]+)>",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<p\w*=(?P<key>\w+)>\n?(?P<value>.*?)\n?</p\w*>"},
            "transform": FUNCTION,
        },
        "<tool_call><f=get-tide><p=from>12</p><p=days>2</p></f></tool_call>",
    ),
    "kv-lines": (
        for_calls("Use {{ f.name }} with\n" + for_arguments("{{ key }} := {{ value }}\n") + "Done."),
        {
            "open_pattern": r"(?:Use|Try) (?P<name>\S+) with\n",
            "close": "Done.",
            "content": "kv-lines",
            "content_args": {"kv_sep": ":="},
            "transform": FUNCTION,
        },
        "Try get-tide with\nfrom := 12\ndays := 2\nDone.",
    ),
}


@pytest.mark.parametrize("content", STATED)
def test_the_checkpoints_template_is_taken_and_parses_as_in_transformers(content):
    """Each reply uses markers that only the response template knows."""
    calls, field, call = STATED[content]
    stated = response_template(thinking={"open": "((", "close": "))"}, tool_calls=field | {"repeats": True})
    model = Model(template(calls), TAGS, response_template=stated)
    reply = f"((Hm))So{call}{call}</s>"
    expected = ("So", "Hm", [("get-tide", {"from": "12", "days": 2})] * 2)
    assert model.parse(reply) == as_transformers_parses(model, reply) == expected


@pytest.mark.parametrize(
    "stated",
    [
        "no template",
        response_template(tool_calls={"open": "<other>", "close": "</other>", "content": "json"}),
        response_template(
            tool_calls={"open": "<tool_call>", "content": "xml-inline", "content_args": {"tag_pattern": "("}}
        ),
        response_template(thinking={"open_pattern": "(?=.*</think>)", "close": "</think>"}),
        response_template(
            tool_calls=STATED["xml-inline"][1]
            | {"content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"}}
        ),
    ],
    ids=["malformed", "other markers", "a bad pattern", "loses cut reasoning", "loses indentation"],
)
def test_a_template_that_does_worse_gives_way_to_the_derived_one(stated):
    model = Model(template(STYLES["tags throughout"].calls, THINK), TAGS, response_template=stated)
    call = "<tool_call><function=get-tide><parameter=from>\n  Wick\n</parameter></function></tool_call>"
    assert model.parse(f"<think>Hm</think>{call}") == ("", "Hm", [("get-tide", {"from": "  Wick"})])
    assert model.parse("<think>Hm") == ("", "Hm", [])
