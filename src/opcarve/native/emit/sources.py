"""Renders the Jinja templates of a build's text files, and gathers the headers that those include."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2

from opcarve.native import headers
from opcarve.native.emit import text
from opcarve.native.extension import ExtraCApi

HEADERS_FOLDER = "opcarve"
"""The build's subfolder for the C that ships as it was written."""
TEMPLATES = Path(__file__).with_name("templates")

_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_environment.filters |= {"string": text.string, "comment": text.comment}


def render(template: str, values: Mapping[str, Any]) -> str:
    """Return the text of `templates/TEMPLATE.jinja`."""
    return _environment.get_template(f"{template}.jinja").render(values)


def render_extra(extra: ExtraCApi | None, name: str) -> dict[str, str]:
    """Return the text of each of an extension's templates, by its field. One that it lacks is empty."""
    texts = {}
    for part in ("declarations", "definitions", "js_helpers", "js_methods", "js_types"):
        texts[part] = ""
        if extra and (path := getattr(extra, part)):
            texts[part] = _environment.from_string(path.read_text(encoding="utf-8")).render(extra.values, name=name)
    return texts


def shipped_headers(sources: Iterable[str], extra: ExtraCApi | None = None) -> dict[str, str]:
    """Return the text of every header that these sources include, directly or not, by its path in the build."""
    available = headers.paths() | {path.name: path for path in (extra.headers if extra else ())}
    from_folder = re.compile(rf'^#include "{HEADERS_FOLDER}/(\w+\.h)"$', re.MULTILINE)
    from_beside = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)
    shipped: dict[str, str] = {}
    pending = [name for source in sources for name in from_folder.findall(source)]
    while pending:
        name = pending.pop()
        path = f"{HEADERS_FOLDER}/{name}"
        if path not in shipped:
            shipped[path] = available[name].read_text(encoding="utf-8")
            pending += from_beside.findall(shipped[path])
    return shipped
