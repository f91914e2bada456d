"""The task of an npm package: index.js, the scripts that it imports, and the settings that they read.

JavaScript's tokenizer is another program than the one that the build was verified with. So the package carries what
the verified one gave for every character and for some texts, and refuses an input on which its own differs.
"""

import base64
import json
import random
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opcarve.common import extras
from opcarve.errors import InputError
from opcarve.runtime.tasks import registered_task
from opcarve.runtime.tasks.text import TOKENIZER_FILE
from opcarve.shipping.contents import Contents, render
from opcarve.tasks.parts import npm_module

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

_TOKENIZERS = {"@huggingface/tokenizers": "0.2.0"}
"""The version is exact, because scripts/tokenizer.js corrects what this release does."""
_SCRIPTS = Path(__file__).parent / "scripts"
_TOKENIZER_SCRIPTS = ("text.js", "tokenizer.js", "characters.js")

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
"""Each range is a start, an end, and how many code points share a hash. In alphabets and symbols none share one."""
_HASH_MULTIPLIER = 251
_HASH_MODULUS = 65521
_TEXTS_PER_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class TaskPackage:
    """What a task adds to an npm package."""

    texts: dict[str, str]
    """The content of each file, by its path in the package."""
    dependencies: dict[str, str]


def _layout(encoding: "Encoding") -> list[dict[str, int]]:
    """Return where the tokenizer puts its special tokens around one text or two, and the token type of each part."""
    parts: list[dict[str, int]] = []
    for token, token_type, sequence in zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True):
        if sequence is None:
            parts.append({"id": token, "type": token_type})
        elif (part := {"text": sequence, "type": token_type}) not in parts:
            parts.append(part)
    return parts


def _require_supported(description: dict[str, Any]) -> None:
    """Refuse a tokenizer.json with something that JavaScript's tokenizer reads and then does not do."""
    model = description["model"]
    is_used = {
        "single_word": any(token["single_word"] for token in description["added_tokens"]),
        "continuing_subword_prefix": model["type"] == "BPE" and model.get("continuing_subword_prefix"),
        "WordLevel": model["type"] == "WordLevel",
    }
    for feature, used in is_used.items():
        if used:
            raise InputError(f"the model's tokenizer uses {feature}, which JavaScript's lacks; use --format wheel")


def _trial_text(first_point: int, end_point: int) -> str:
    """Return a text that has each of these characters in a few surroundings."""
    return " ".join(
        f"a{character}a {character * 2}1!{character}" for character in map(chr, range(first_point, end_point))
    )


def _hash(tokens: list[int]) -> int:
    value = 0
    for token in tokens:
        value = (value * _HASH_MULTIPLIER + token + 1) % _HASH_MODULUS
    return value


def _character_hashes(tokenizer: "Tokenizer") -> str:
    """Return in base64 a 16-bit hash of the tokens of each group of characters, as scripts/characters.js makes it."""
    groups = [group for start, end, step in _CHARACTER_RANGES for group in pairwise(range(start, end + 1, step))]
    texts = [_trial_text(*group) for group in groups]
    hashes: list[int] = []
    for start in range(0, len(texts), _TEXTS_PER_BATCH):
        encodings = tokenizer.encode_batch_fast(texts[start : start + _TEXTS_PER_BATCH], add_special_tokens=False)
        hashes += (_hash(encoding.ids) for encoding in encodings)
    return base64.b64encode(np.array(hashes, "<u2").tobytes()).decode()


def tokenizer_settings(tokenizer: "Tokenizer") -> dict[str, Any]:
    """Return what scripts/text.js needs beside tokenizer.json."""
    _require_supported(json.loads(tokenizer.to_str()))
    seeded = random.Random(0).choices(range(tokenizer.get_vocab_size()), k=200)
    return {
        "layouts": [_layout(tokenizer.encode("a")), _layout(tokenizer.encode("a", "a"))],
        "probes": [[text, tokenizer.encode(text, add_special_tokens=False).ids] for text in _PROBES],
        "decoded": [seeded, tokenizer.decode(seeded)],
        "characters": {"ranges": _CHARACTER_RANGES, "hashes": _character_hashes(tokenizer)},
    }


def task_package(contents: Contents) -> TaskPackage:
    """Return the files and dependencies of a build's task, or refuse a task that JavaScript cannot do."""
    task = registered_task(str(contents.task), contents.folder)
    module = npm_module(task)
    if module is None or TOKENIZER_FILE not in contents.manifest["files"]:
        raise InputError("an npm package does tasks on text alone; build without --task, or use --format wheel")
    extras.require("text", "packaging a task for npm")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(contents.folder / TOKENIZER_FILE))
    javascript = module.javascript(contents.task_settings(), tokenizer)
    index = render(
        "index.js",
        contents=contents,
        settings={**javascript.settings, **tokenizer_settings(tokenizer)},
        class_name=task.class_name,
        classes={task.class_name: javascript.main_script.name, **javascript.optional_classes},
        optional_classes=javascript.optional_classes,
    )
    types = render("index.d.ts", contents=contents, types=javascript.types.read_text(encoding="utf-8"))
    texts = {"index.js": index, "index.d.ts": types}
    shared_scripts = [_SCRIPTS / name for name in (*_TOKENIZER_SCRIPTS, *javascript.shared_scripts)]
    for script in (*shared_scripts, javascript.main_script, *javascript.more_scripts):
        texts[f"task/{script.name}"] = script.read_text(encoding="utf-8")
    return TaskPackage(texts=texts, dependencies={**_TOKENIZERS, **javascript.dependencies})
