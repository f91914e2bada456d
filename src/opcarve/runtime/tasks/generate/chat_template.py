"""Rendering a conversation by a model's chat template, and finding what the template reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError, nodes

from ....errors import InputError, first_line
from ..templates import parse_template, render_template
from ..text import checked_text
from .messages import checked_messages


@dataclass(frozen=True, kw_only=True)
class TemplateSymbols:
    """The names and the texts that occur in a template's source."""

    variables: frozenset[str]
    fields: frozenset[str]
    """Whatever may name a field of a message: its attributes and its strings."""
    literals: str
    """All its fixed text, with a null character between the pieces."""


@lru_cache(maxsize=8)
def symbols_of(source: str) -> TemplateSymbols:
    """Parse a template, and return the names and texts in it."""
    try:
        tree = parse_template(source)
    except (TemplateError, RecursionError) as error:
        raise InputError(f"the model's chat template is not Jinja: {first_line(error)}; give a plain text") from error
    strings = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return TemplateSymbols(
        variables=frozenset(node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"),
        fields=frozenset([*strings, *(node.attr for node in tree.find_all(nodes.Getattr))]),
        literals="\0".join([*strings, *(node.data for node in tree.find_all(nodes.TemplateData))]),
    )


def render_chat(source: str, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
    """Return the conversation's text, up to where the assistant is to speak."""
    values = {"add_generation_prompt": True, **variables, "messages": checked_messages(messages)}
    try:
        text = render_template(source, values)
    except Exception as error:
        raise InputError(
            f"the model's chat template fails on these messages: {first_line(error)}; change them, or give a plain text"
        ) from error
    return checked_text(text, "the conversation")
