"""Reading a checkpoint's `response_template` as the data of a `ReplyFormat`."""

import re
from collections.abc import Mapping
from typing import Any

from opcarve.runtime.tasks.generate.messages import REASONING_FIELDS

_SYNTAXES_OF_CALLS = ("json", "python-call-list", "xml-inline", "kv-lines")


def _marker(field: Mapping[str, Any], key: str) -> str | None:
    """Return the pattern of a marker that is given as a pattern, a text, or a list of texts."""
    if key not in field:
        return field.get(f"{key}_pattern")
    texts = [field[key]] if isinstance(field[key], str) else field[key]
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _markers(field: Mapping[str, Any]) -> dict[str, Any]:
    return {"open": _marker(field, "open"), "close": _marker(field, "close")}


def _calls(field: Mapping[str, Any]) -> dict[str, Any] | None:
    content, options = field.get("content"), field.get("content_args", {})
    if content not in _SYNTAXES_OF_CALLS or _marker(field, "open") is None:
        return None
    if content == "kv-lines":  # These are tags without an opening marker.
        line_end, key_end = re.escape(options.get("line_sep", "\n")), re.escape(options.get("kv_sep", ":"))
        content = "xml-inline"
        options = {
            "tag_pattern": rf"(?P<key>(?=\S)(?:(?!{line_end}).)+?) *{key_end}(?P<value>.*?)(?:{line_end}|\Z)",
            "value_parser": options.get("value_parser", {"name": "text"}),
        }
    syntax = {"content": content, "content_args": options, "transform": field.get("transform")}
    return _markers(field) | syntax | {"transform_each": field.get("transform_each", False)}


def read_response_template(template: Any) -> dict[str, Any] | None:
    """Return the reply format that a response template states, or None if transformers would not take it."""
    try:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        load_response_template(template)
    except (ImportError, ValueError, TypeError):  # Earlier releases of transformers have no response templates.
        return None
    fields = template["fields"]
    reasoning = next((_markers(fields[name]) for name in REASONING_FIELDS if name in fields), None)
    return {
        "anchor": _marker(template, "start_anchor"),
        "reasoning": reasoning if reasoning and all(reasoning.values()) else None,
        "answer": _markers(fields.get("content", {})),
        "calls": _calls(fields.get("tool_calls", {})),
    }
