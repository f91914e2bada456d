"""A text classifier's part of an npm package."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.runtime.tasks.classify import has_template
from opcarve.runtime.tasks.pair_template import render_pair
from opcarve.tasks.npm import JINJA, JavaScript
from opcarve.tasks.shared.texts import LONG_SENTENCE, MULTILINGUAL, ODD_SPACING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_JS = Path(__file__).parent / "js"
_TRIAL_PAIRS = ((ODD_SPACING, MULTILINGUAL), (MULTILINGUAL, ODD_SPACING), ("<a> & 'b'", LONG_SENTENCE))
"""JavaScript's Jinja is another program than the verified one, so it must render these as Python did."""


def javascript(settings: dict[str, Any], tokenizer: "Tokenizer") -> JavaScript:
    """Return the scripts of a classifier, which read the same settings as its Python class."""
    scripts = JavaScript(
        main_script=_JS / "classify.js", types=_JS / "model.d.ts", settings=settings, shared_scripts=["batches.js"]
    )
    if not has_template(settings):
        return scripts
    template = settings["text"].get("template") or settings["ranking"]["text"]["template"]
    pair_template = template | {
        "source": re.sub(r"\r\n?", "\n", template["source"]),  # As Jinja reads a template's line ends.
        "trials": [[pair, render_pair(template, pair)] for pair in _TRIAL_PAIRS],
    }
    return replace(
        scripts,
        settings=settings | {"pair_template": pair_template},
        more_scripts=[_JS / "pair_template.js"],
        shared_scripts=["batches.js", "template.js"],
        optional_classes={"PairTemplate": "pair_template.js"},
        dependencies=JINJA,
    )
