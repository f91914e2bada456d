"""Chat templates and the spelling of replies, which need no build."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from opcarve.errors import InputError
from opcarve.runtime.tasks.generate.chat_template import render_chat
from opcarve.runtime.tasks.generate.detokenizer import Detokenizer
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


def _tokenizer(pieces, decoder):
    backend = Tokenizer(models.WordLevel({piece: place for place, piece in enumerate(["<s>", *pieces])}, "<s>"))
    backend.decoder = decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


_WITH_BYTES = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
TOKENIZERS = {
    "bytes": _tokenizer(["a", "Ġ", "Ã", "©", "ð", "Ł", "Ļ", "Ĥ", "aÃ", "."], decoders.ByteLevel()),
    "fallback": _tokenizer(
        ["▁a", "▁", "b", "<0x41>", "<0xC3>", "<0xA9>", "<0xFF>", "<0x20>"], decoders.Sequence(_WITH_BYTES)
    ),
    "metaspace": _tokenizer(["▁a", "▁", "n", "'", "t", "s", ".", "▁'", "ve", "▁,"], decoders.Metaspace()),
    "wordpiece": _tokenizer(["a", "##b", "'", "s", "n't", ".", "do", "not", "'s"], decoders.WordPiece()),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(tokens=st.lists(st.integers(0, 11), max_size=24), cleans=st.booleans())
def test_pieces_join_to_the_text_of_transformers(kind, tokens, cleans):
    tokenizer = TOKENIZERS[kind]
    spelling = Detokenizer(tokenizer.backend_tokenizer, cleans)
    expected = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=cleans)
    assert "".join(spelling.pieces(tokens)) == spelling.text(tokens) == expected


def test_a_piece_comes_as_soon_as_its_character_is_whole():
    tokenizer = TOKENIZERS["bytes"]
    tokens = iter(tokenizer.convert_tokens_to_ids(["a", "ð", "Ł", "Ļ", "Ĥ", "."]))
    pieces = Detokenizer(tokenizer.backend_tokenizer, cleans_spaces=False).pieces(tokens)
    assert (next(pieces), next(pieces), len(list(tokens))) == ("a", "🙂", 1)
