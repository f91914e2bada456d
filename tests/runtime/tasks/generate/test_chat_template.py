"""Chat templates render as in transformers, and stay in their sandbox."""

import pytest

from opcarve.errors import InputError
from opcarve.runtime.tasks.generate.chat_template import render_chat
from tasks.generate import checkpoints

MESSAGES = [{"role": "user", "content": "<é> & 'so'", "name": None}, {"role": "assistant", "content": " Yes "}]


@pytest.mark.parametrize(
    "template",
    [
        checkpoints.CHAT_TEMPLATE,
        "{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m | tojson(indent=1) }}{% endfor %}\n",
        "{% set s = namespace(n=0) %}{% for m in messages %}{% set s.n = s.n + 2 ** 3 %}{% endfor %}{{ '-' * s.n }}",
        "{% macro say(m) %}{{ m.content.strip().upper() }}{% endmacro %}{{ say(messages[1]) }}{{ documents is none }}",
        "{{ strftime_now('%Y') | length }} {{ 'name' in messages[0] }} {{ missing }} {{ range(3) | list }}",
    ],
)
def test_a_template_renders_as_in_transformers(template):
    tokenizer, tools = checkpoints.tokenizer(template), [{"name": "é<"}]
    expected = tokenizer.apply_chat_template(MESSAGES, tools=tools, add_generation_prompt=True, tokenize=False)
    assert render_chat(template, MESSAGES, {**tokenizer.special_tokens_map, "tools": tools}) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% for a in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "limit of"),
        ("{{ 'x' * 10 ** 12 }}", "too often"),
        ("{{ 9 ** 99999999 }}", "too large"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_a_template_stays_in_its_sandbox(template, cause):
    with pytest.raises(InputError, match=cause):
        render_chat(template, MESSAGES, {})
