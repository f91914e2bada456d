"""A language model's part of an npm package.

JavaScript's Jinja is another program than the one that the build was verified with. So the package carries what Python
rendered for some conversations, and refuses those of a kind that it renders differently.
"""

import json
import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.errors import InputError
from opcarve.runtime import old_libraries
from opcarve.runtime.tasks.generate.chat_template import render_chat, symbols_of
from opcarve.runtime.tasks.generate.conversation import ChatTokenizer
from opcarve.runtime.tasks.generate.token_texts import token_texts
from opcarve.tasks.generate.npm_markers import marker_settings
from opcarve.tasks.npm import JINJA, JavaScript

if TYPE_CHECKING:
    from tokenizers import Tokenizer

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


def token_texts_checksum(tokenizer: "Tokenizer") -> int:
    """Return the checksum against which js/token_texts.js holds its own texts of the tokens."""
    return zlib.adler32(b"".join(text + b"\0" for text in token_texts(tokenizer)))


def _with_chat(scripts: JavaScript, chat: dict[str, Any], tokenizer: "Tokenizer") -> JavaScript:
    chat_settings = {
        "templates": {name: _template_settings(chat, name, tokenizer) for name in ("default", "tool_use")},
        "special_tokens": chat["special_tokens"],
        "trials": _rendered_trials(chat),
    }
    markers = marker_settings(chat["reply_format"], tokenizer)
    classes = {"Chat": "chat.js"} | ({"ReplyParser": "reply_parser.js"} if markers else {})
    return replace(
        scripts,
        settings={**scripts.settings, "chat": chat_settings, "reply_format": markers},
        more_scripts=[*scripts.more_scripts, *(_JS / script for script in classes.values())],
        shared_scripts=["template.js"],
        optional_classes=classes,
        dependencies=JINJA,
    )


def javascript(settings: dict[str, Any], tokenizer: "Tokenizer") -> JavaScript:
    """Return the scripts of a language model. Those of chat, and their dependency, come only with a chat template."""
    if old_libraries.lacks_generation_engine(settings):
        raise InputError("the build is of an earlier release, whose module has no generation engine; build it again")
    if settings["splits_special_tokens"]:
        raise InputError("the model's tokenizer splits special tokens, which JavaScript's cannot; use --format wheel")
    scripts = JavaScript(
        main_script=_JS / "generate.js",
        more_scripts=[_JS / "engine.js", _JS / "options.js", _JS / "token_texts.js"],
        types=_JS / "model.d.ts",
        settings=settings | {"token_texts_checksum": token_texts_checksum(tokenizer)},
    )
    return _with_chat(scripts, settings["chat"], tokenizer) if settings["chat"] else scripts
