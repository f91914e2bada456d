"""The task of an npm package: its scripts, and the reference's answers by which they check themselves.

JavaScript's tokenizer and template engine are other programs than the ones that the build was verified with. So the
package carries what those gave for every character and for some conversations, and refuses an input where it differs.
"""

import base64
import json
import random
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opcarve.common import extras
from opcarve.errors import InputError
from opcarve.shipping.contents import Contents, render

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

TOKENIZERS = {"@huggingface/tokenizers": "0.2.0"}
JINJA = {"@huggingface/jinja": "0.5.13"}
"""Exact, because the scripts correct what these releases do."""

_SCRIPTS = Path(__file__).parent / "scripts"
_PROBES = (
    "The quick brown fox, 12345 times!",
    "Ça coûte 3,50 € à Zürich.",
    "  two  spaces...\n\nand a line?! It's\tso\r\n ",
    "東京 привет",
)
_CHARACTER_RANGES = (
    (0, 0x3100, 1),
    (0x3100, 0xD800, 64),
    (0xE000, 0xFE00, 64),
    (0xFE00, 0x10000, 1),
    (0x10000, 0x32400, 64),
    (0xE0000, 0xE0200, 64),
)
"""Each is a start, an end, and how many code points share a hash. Alphabets and symbols have one each."""
_HASH_MODULUS = 65521

_QUESTION = {"role": "user", "content": ' \nWhen\'s the <tide>, "é" 🙂?\n '}
_ANSWER = {"role": "assistant", "content": "\n<think>\n Hm. \n</think>\n\n At six. "}
_ARGUMENTS = {"port": "é", "late": True, "day": None, "depth": 0.5, "boats": [1, "a"], "crew": {"size": 2}}
_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Gives it.", "parameters": _PARAMETERS}}]
_CALL = {"type": "function", "id": "a1b2c3d4e", "function": {"name": "tide", "arguments": _ARGUMENTS}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "tide", "tool_call_id": "a1b2c3d4e", "content": "noon"}
_CONVERSATIONS: tuple[tuple[str, list[Any], dict[str, Any]], ...] = (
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
"""Each tries one role, field or variable, which the package refuses if it renders the conversation otherwise."""


def _layout(encoding: "Encoding") -> list[dict[str, int]]:
    """Where the tokenizer puts its own tokens around one text or two, and the type of each part."""
    parts: list[dict[str, int]] = []
    for token, kind, owner in zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True):
        part = {"id": token, "type": kind} if owner is None else {"text": owner, "type": kind}
        if owner is None or part not in parts:
            parts.append(part)
    return parts


def _require_known_stages(description: dict[str, Any]) -> None:
    """What JavaScript's tokenizer reads from tokenizer.json and then does not do."""
    lacking = ["single_word"] if any(token["single_word"] for token in description["added_tokens"]) else []
    if description["model"]["type"] == "BPE" and description["model"].get("continuing_subword_prefix"):
        lacking.append("continuing_subword_prefix")
    if description["model"]["type"] == "WordLevel":
        lacking.append("WordLevel")
    if lacking:
        raise InputError(f"the model's tokenizer uses {lacking[0]}, which JavaScript's lacks; use --format wheel")


def _character_hashes(tokenizer: "Tokenizer") -> str:
    """For each group of characters, a hash of their tokens in a few contexts, as scripts/characters.js makes it."""
    groups = [group for start, end, step in _CHARACTER_RANGES for group in pairwise(range(start, end + 1, step))]
    texts = [" ".join(f"a{chr(point)}a {chr(point) * 2}1!{chr(point)}" for point in range(*group)) for group in groups]
    hashes = []
    for start in range(0, len(texts), 256):
        for encoding in tokenizer.encode_batch_fast(texts[start : start + 256], add_special_tokens=False):
            value = 0
            for token in encoding.ids:
                value = (value * 251 + token + 1) % _HASH_MODULUS
            hashes.append(value)
    return base64.b64encode(np.array(hashes, "<u2").tobytes()).decode()


def tokenizer_settings(tokenizer: "Tokenizer") -> dict[str, Any]:
    """What scripts/text.js needs beside tokenizer.json."""
    _require_known_stages(json.loads(tokenizer.to_str()))
    seeded = random.Random(0).choices(range(tokenizer.get_vocab_size()), k=200)
    return {
        "layouts": [_layout(tokenizer.encode("a")), _layout(tokenizer.encode("a", "a"))],
        "probes": [[text, tokenizer.encode(text, add_special_tokens=False).ids] for text in _PROBES],
        "decoded": [seeded, tokenizer.decode(seeded)],
        "characters": {"ranges": _CHARACTER_RANGES, "hashes": _character_hashes(tokenizer)},
    }


def chat_settings(chat: dict[str, Any], tokenizer: "Tokenizer") -> dict[str, Any]:
    """What scripts/chat.js needs: each template, what it reads, and how it renders the trial conversations."""
    from opcarve.runtime.tasks.generate.chat_template import render_chat, symbols_of
    from opcarve.runtime.tasks.generate.conversation import ChatTokenizer

    templates = {
        name: {
            "source": re.sub(r"\r\n?", "\n", chat[name]),  # As Jinja reads a template's line ends.
            "variables": sorted(symbols_of(chat[name]).variables),
            "fields": sorted(symbols_of(chat[name]).fields),
            "control_tokens": ChatTokenizer(chat, tokenizer).control_tokens(name),
        }
        for name in ("default", "tool_use")
    }
    trials = []
    for feature, messages, variables in _CONVERSATIONS:
        source = chat["tool_use" if "tools" in variables else "default"]
        with suppress(InputError):  # The template refuses such a conversation by itself.
            text = render_chat(source, messages, chat["special_tokens"] | variables | {"strftime_now": str})
            call = json.dumps([messages, variables])  # As a string, so that index.js keeps the order of its keys.
            trials.append({"feature": feature, "call": call, "text": text})
    return {"templates": templates, "special_tokens": chat["special_tokens"], "trials": trials}


def task_settings(contents: Contents) -> dict[str, Any]:
    settings = contents.task_settings()
    if contents.task == "transcribe" or "pictures" in settings:
        raise InputError("an npm package does tasks on text alone; build without --task, or use --format wheel")
    if settings.get("splits_special_tokens"):
        raise InputError("the model's tokenizer splits special tokens, which JavaScript's cannot; use --format wheel")
    extras.require("text", "packaging a task for npm")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(contents.folder / "tokenizer.json"))
    if settings.get("chat"):
        settings["chat"] = chat_settings(settings["chat"], tokenizer)
    return settings | tokenizer_settings(tokenizer)


def task_files(contents: Contents, settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    values = {"contents": contents, "settings": settings, "chats": bool(settings.get("chat"))}
    yield from ((f"index.{suffix}", render(f"index.{suffix}", **values)) for suffix in ("js", "d.ts"))
    scripts = ["text", "tokenizer", "characters", str(contents.task)]
    scripts += ["batches"] if contents.task != "generate" else ["chat", "template"] if values["chats"] else []
    for script in scripts:
        yield f"task/{script}.js", (_SCRIPTS / f"{script}.js").read_text(encoding="utf-8")
