"""A language model's part of an npm package.

JavaScript's Jinja is another program than the one that the build was verified with. So the package carries what Python
rendered for some conversations, and refuses those of a kind that it renders differently.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.errors import InputError
from opcarve.runtime.tasks.generate.chat_template import render_chat, symbols_of
from opcarve.runtime.tasks.generate.conversation import ChatTokenizer
from opcarve.tasks.npm import JavaScript

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_JINJA = {"@huggingface/jinja": "0.5.13"}
"""The version is exact, because js/template.js corrects what this release does."""
_JS = Path(__file__).parent / "js"

_QUESTION = {"role": "user", "content": ' \nWhen\'s the <tide>, "é" 🙂?\n '}
_ANSWER = {"role": "assistant", "content": "\n<think>\n Hm. \n</think>\n\n At six. "}
_ARGUMENTS = {"port": "é", "late": True, "day": None, "depth": 0.5, "boats": [1, "a"], "crew": {"size": 2}}
_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Gives it.", "parameters": _PARAMETERS}}]
_CALL = {"type": "function", "id": "a1b2c3d4e", "function": {"name": "tide", "arguments": _ARGUMENTS}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "tide", "tool_call_id": "a1b2c3d4e", "content": "noon"}
_TRIALS: tuple[tuple[str, list[Any], dict[str, Any]], ...] = (
    ("user", [_QUESTION], {}),
    ("assistant", [_QUESTION, _ANSWER, _QUESTION], {}),
    ("system", [{"role": "system", "content": " Be brief.\n"}, _QUESTION], {}),
    ("reasoning_content", [_QUESTION, _ANSWER | {"reasoning_content": "\n So. \n", "thinking": "\n So. \n"}], {}),
    ("tool_calls", [_QUESTION, _CALLED], {}),
    ("tool_calls", [_QUESTION, {"role": "assistant", "tool_calls": [_CALL]}], {"tools": _TOOLS}),
    ("tool", [_QUESTION, _CALLED, _RESULT], {}),
    ("tools", [_QUESTION], {"tools": _TOOLS}),
    ("documents", [_QUESTION], {"documents": [{"title": "Tides", "text": "At six."}]}),
)
"""Each trial is the role, field or variable that it tries, its messages, and its variables."""


def _template_settings(chat: dict[str, Any], name: str, tokenizer: "Tokenizer") -> dict[str, Any]:
    symbols = symbols_of(chat[name])
    return {
        "source": re.sub(r"\r\n?", "\n", chat[name]),  # As Jinja reads a template's line ends.
        "variables": sorted(symbols.variables),
        "fields": sorted(symbols.fields),
        "control_tokens": ChatTokenizer(chat, tokenizer).control_tokens(name),
    }


def _rendered_trials(chat: dict[str, Any]) -> list[dict[str, str]]:
    trials = []
    for feature, messages, variables in _TRIALS:
        source = chat["tool_use" if "tools" in variables else "default"]
        try:
            text = render_chat(source, messages, chat["special_tokens"] | variables | {"strftime_now": str})
        except InputError:  # The template refuses such a conversation by itself.
            continue
        call = json.dumps([messages, variables])  # As a string, so that index.js keeps the order of its keys.
        trials.append({"feature": feature, "call": call, "text": text})
    return trials


def javascript(settings: dict[str, Any], tokenizer: "Tokenizer") -> JavaScript:
    """Return the scripts of a language model. Those of chat, and their dependency, come only with a chat template."""
    if settings["splits_special_tokens"]:
        raise InputError("the model's tokenizer splits special tokens, which JavaScript's cannot; use --format wheel")
    without_chat = JavaScript(main_script=_JS / "generate.js", types=_JS / "model.d.ts", settings=settings)
    chat = settings["chat"]
    if not chat:
        return without_chat
    chat_settings = {
        "templates": {name: _template_settings(chat, name, tokenizer) for name in ("default", "tool_use")},
        "special_tokens": chat["special_tokens"],
        "trials": _rendered_trials(chat),
    }
    return replace(
        without_chat,
        settings=settings | {"chat": chat_settings},
        more_scripts=[_JS / "chat.js", _JS / "template.js"],
        optional_classes={"Chat": "chat.js"},
        dependencies=_JINJA,
    )
