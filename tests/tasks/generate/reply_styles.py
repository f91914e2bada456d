"""Chat templates in the styles that models write tool calls and reasoning in, and scripted replies to parse."""

from dataclasses import dataclass, field
from functools import cache

import transformers
from tokenizers import AddedToken, Tokenizer

from opcarve.runtime.tasks.generate.reply_format import ReplyFormat
from opcarve.runtime.tasks.generate.reply_parser import ReplyParser
from opcarve.runtime.tasks.generate.tool_calls import parameters_by_tool
from opcarve.tasks.generate.reply_format import reply_settings
from tasks.generate import checkpoints

TIDE = {
    "type": "function",
    "function": {
        "name": "get-tide",
        "description": "Gives high water.",
        "parameters": {
            "type": "object",
            "properties": {
                "from": {"type": "string"},
                "days": {"type": "integer"},
                "depth": {"type": "number"},
                "spring": {"type": "boolean"},
                "buoys": {"type": "array"},
                "boat": {"type": "object"},
            },
        },
    },
}
TOOLS = [TIDE, {"type": "function", "function": {"name": "now", "description": "Gives the time."}}]
QUESTION = [{"role": "user", "content": "When?"}]
THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_BARE_VALUE = "{{ value if value is string else value | tojson }}"


def template(calls="", reasoning="", opener="", answer="{{ m.content }}", macros=""):
    """Return a chat template that writes an assistant's `m` as its reasoning, its answer and its calls."""
    return (
        f"{macros}{{% if tools %}}<|turn|>tools\n{{{{ tools | tojson }}}}</s>{{% endif %}}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        f"{reasoning}{answer}{{% if m.tool_calls %}}{calls}{{% endif %}}"
        "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant\n{opener}{{% endif %}}"
    )


def for_calls(body, separator=""):
    return (
        f"{{% for call in m.tool_calls %}}{{% set f = call.function %}}{body}"
        f"{{{{ '' if loop.last else {separator!r} }}}}{{% endfor %}}"
    )


def for_arguments(body, separator=""):
    return (
        f"{{% for key, value in f.arguments.items() %}}{body}{{{{ '' if loop.last else {separator!r} }}}}{{% endfor %}}"
    )


@dataclass(frozen=True)
class Style:
    calls: str
    added: tuple = ()
    special: tuple = ()
    options: dict = field(default_factory=dict)


_OWN_QUOTES = (
    "{% macro write(v) %}{% if v is string %}<q|>{{ v }}<q|>{% elif v is mapping %}{{ '{' }}{% for k in v %}"
    "{{ k }}:{{ write(v[k]) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}{% elif v is sequence %}["
    "{% for item in v %}{{ write(item) }}{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v | tojson }}"
    "{% endif %}{% endmacro %}"
)
_PYTHON_CALL = (
    "{{ f.name }}(" + for_arguments("{{ key }}={{ value if value is boolean else value | tojson }}", ", ") + ")"
)
STYLES = {
    "all JSON": Style(for_calls("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}")),
    "a tag around JSON": Style(
        for_calls("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n"), added=("<tool_call>", "</tool_call>")
    ),
    "a tag of plain text around JSON": Style(for_calls("<call>{{ f | tojson }}</call>")),
    "a list after a token": Style(
        "[CALLS][" + for_calls("{{ dict(f, id=call.id) | tojson }}", ", ") + "]", special=("[CALLS]",)
    ),
    "a token before each part": Style(
        for_calls("[CALL]{{ f.name }}[ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"),
        special=("[CALL]", "[ID]", "[ARGS]"),
    ),
    "tags throughout": Style(
        for_calls(
            "<tool_call>\n<function={{ f.name }}>\n"
            + for_arguments("<parameter={{ key }}>\n{{ value }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        ),
        added=("<tool_call>", "</tool_call>"),
    ),
    "tokens around keys and values": Style(
        for_calls(
            "<use>{{ f.name }}\n" + for_arguments(f"<key>{{{{ key }}}}</key><value>{_BARE_VALUE}</value>") + "</use>"
        ),
        added=("<use>", "</use>", "<key>", "</key>", "<value>", "</value>"),
    ),
    "tags with attributes": Style(
        "<calls>\n"
        + for_calls(
            '<invoke name="{{ f.name }}">{% if f.arguments %}<with>'
            + for_arguments(
                f'<arg name="{{{{ key }}}}" text="{{{{ (value is string) | tojson }}}}">{_BARE_VALUE}</arg>', "\n"
            )
            + "</with>{% endif %}</invoke>",
            "\n",
        )
        + "\n</calls>"
    ),
    "tags around JSON values": Style(
        for_calls(
            "<run><name>{{ f.name }}</name>" + for_arguments("<arg {{ key }}>{{ value | tojson }}</arg>") + "</run>"
        )
    ),
    "the name outside JSON that must be text": Style(
        "<†calls▁begin†>"
        + for_calls("<†call†>{{ f.name }}:{{ loop.index0 }}\n```json\n{{ '' + f.arguments }}\n```<†over†>", "\n")
        + "<†calls▁end†>",
        added=("<†call†>", "<†over†>"),
        special=("<†calls▁begin†>", "<†calls▁end†>"),
    ),
    "JSON with its own quotes": Style(
        for_calls("<|do>call:{{ f.name }}{{ write(f.arguments) }}<do|>"),
        special=("<|do>", "<do|>", "<q|>"),
        options={"macros": _OWN_QUOTES},
    ),
    "a list of Python's calls": Style("[" + for_calls(_PYTHON_CALL, ", ") + "]"),
    "lines of Python's calls": Style("<run>" + for_calls(_PYTHON_CALL, "\n") + "</run>", special=("<run>", "</run>")),
}


def with_sentence_pieces(template):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[], legacy=False, chat_template=template)
    tokenizer.add_tokens([AddedToken("<|turn|>", rstrip=True, special=True, normalized=False)], special_tokens=True)
    return tokenizer


class Model:
    """A tokenizer with a chat template, and the settings that a build would store for it."""

    def __init__(self, source, added=(), special=(), sentence_pieces=False, response_template=None):
        self.reference = with_sentence_pieces(source) if sentence_pieces else checkpoints.tokenizer(source)
        self.reference.add_tokens(list(added))
        self.reference.add_tokens(["<|turn|>", *special], special_tokens=True)
        self.reference.response_template = response_template
        self.tokenizer = Tokenizer.from_str(self.reference.backend_tokenizer.to_str())
        self.settings = {"default": source, "tool_use": source, "special_tokens": {}, "control_tokens": None}
        self.settings |= reply_settings(self.settings, self.tokenizer, self.reference)
        stored = self.settings["reply_format"]
        self.format = stored and ReplyFormat(stored, self.tokenizer)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def spell(self, text):
        """Return the text's tokens, a character at a time, so that none is an added token."""
        return [token for character in text for token in self.encode(character)]

    def parser(self, prompt="<|turn|>assistant\n", tools=TOOLS):
        return ReplyParser(self.format, self.encode(prompt), parameters_by_tool(tools))

    def parse(self, reply, is_cut=False, **options):
        """Return the answer, the reasoning and the calls of a reply, which is a text or tokens."""
        parser = self.parser(**options)
        tokens = self.encode(reply) if isinstance(reply, str) else reply
        deltas = [delta for token in tokens for delta in parser.feed(token)] + parser.finish(is_cut)
        calls = [(delta.tool_call.name, delta.tool_call.arguments) for delta in deltas if delta.tool_call]
        return "".join(delta.text for delta in deltas), "".join(delta.reasoning for delta in deltas), calls


@cache
def model_of(style_name, reasons=True, sentence_pieces=False):
    style = STYLES[style_name]
    source = template(style.calls, THINK if reasons else "", **style.options)
    added = style.added + (("<think>", "</think>") if reasons else ())
    return Model(source, added, style.special, sentence_pieces)
