"""An embedder's part of an npm package."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.tasks.npm import JavaScript

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_JS = Path(__file__).parent / "js"


def javascript(settings: dict[str, Any], tokenizer: "Tokenizer") -> JavaScript:
    """Return the scripts of an embedder, which read the same settings as its Python class."""
    return JavaScript(
        main_script=_JS / "embed.js", types=_JS / "model.d.ts", settings=settings, shared_scripts=["batches.js"]
    )
