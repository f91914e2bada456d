"""A build's tokenizer, and the checks on what a caller gives as text."""

from typing import TYPE_CHECKING, Any

from ...common import extras
from ...errors import InputError, first_line
from ..folder import damaged
from .base import TaskNetwork

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER_FILE = "tokenizer.json"
MAX_CHARACTERS = 10_000_000


def load_tokenizer(network: TaskNetwork) -> "Tokenizer":
    """Return the build's tokenizer as transformers had loaded it. It neither truncates nor pads."""
    extras.require("text", "a task on text")
    from tokenizers import Tokenizer, __version__

    if not __version__.startswith("0."):  # 1.0 is another library in all but name, and no build was verified with it.
        raise InputError(f"tokenizers {__version__} is installed, and a task needs 0.x; run pip install 'tokenizers<1'")
    content = network.read_file(TOKENIZER_FILE)
    try:
        return Tokenizer.from_buffer(content)
    except Exception as error:  # tokenizers raises Exception itself.
        raise damaged(network.folder, f"{TOKENIZER_FILE} cannot be read ({first_line(error)})") from error


def checked_text(text: Any, label: str) -> str:
    """Return `text` as a plain string, or refuse it if it is no Unicode text or is too long."""
    if not isinstance(text, str):
        raise InputError(f"{label} is of type {type(text).__name__}; give a string")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{label} has {len(text):,} characters, past the limit of {MAX_CHARACTERS:,}; split it")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{label} has a lone surrogate at character {error.start}, so it is not Unicode text; "
            "decode its bytes with the right encoding"
        ) from None
    return str(text)
