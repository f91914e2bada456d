"""This module fills a result's template, and writes the page to a file."""

import base64
import hashlib
import logging
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from opcarve.api.destinations import require_writable
from opcarve.common.files import write_text
from opcarve.common.paths import user_path
from opcarve.common.records.bench import MAX_CONTENTION, OURS
from opcarve.common.records.census import Census
from opcarve.common.records.ops import ModelOperators, SupportTable
from opcarve.common.records.redaction import model_name, without_folders
from opcarve.common.records.report import Report
from opcarve.errors import InputError
from opcarve.render.formatting import abridged, byte_size, counted, duration
from opcarve.render.pages import matrix, roofline, treemap
from opcarve.render.terminal import printable

log = logging.getLogger(__name__)

Result = Report | Census | ModelOperators | SupportTable

_TEMPLATES = Path(__file__).parent / "templates"
_WORD_BOUNDARY = re.compile(r"(?<=::)|(?<=[a-z0-9])(?=[._A-Z])")


def _rate(value: float) -> str:
    """Return a rate such as GFLOPS with two significant digits, or as a whole number once it rounds to 100."""
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.2g}"


def _ratio(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2f}"


def _percent(share: float) -> str:
    return "<1%" if share < 0.005 else f"{share:.0%}"


def _flops(count: int) -> str:
    return byte_size(count).removesuffix("B") + "FLOP"


def _breakable(name: str) -> Markup:
    """Return a name that a narrow screen breaks between its words, and not in the middle of one."""
    return Markup("<wbr>").join(_WORD_BOUNDARY.split(printable(name)))


def _finalize(value: Any) -> Any:
    """Escape control characters, and the bytes of a file name that is not UTF-8, in all that a template prints."""
    return value if isinstance(value, Markup) else printable(str(value))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=byte_size,
        duration=duration,
        counted=counted,
        abridged=abridged,
        rate=_rate,
        ratio=_ratio,
        number="{:,}".format,
        percent=_percent,
        flops=_flops,
        main_first=treemap.main_first,
        family=treemap.family,
        breakable=_breakable,
        model_name=model_name,
        without_folders=without_folders,
    )
    environment.globals.update(OURS=OURS, MAX_CONTENTION=MAX_CONTENTION)
    return environment


def _render(template: str, scripts: tuple[str, ...], **variables: Any) -> str:
    """Fill a template, with the styles and the named scripts inside it."""
    script = "\n".join((_TEMPLATES / f"{name}.js").read_text(encoding="utf-8") for name in scripts)
    # With this digest, the page's policy lets it run this one script and fetch nothing, whatever a model's names hold.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    style = (_TEMPLATES / "page.css").read_text(encoding="utf-8")
    page = _environment().get_template(f"{template}.html.jinja")
    return page.render(script=Markup(script), script_digest=digest, style=Markup(style), **variables)


def _to_html(result: Result) -> str:
    match result:
        case Report():
            return _render(
                "report",
                ("matrix", "treemap", "roofline"),
                report=result,
                matrix=matrix.of_report(result),
                treemaps=treemap.of_report(result),
                chart=roofline.chart(result.timing) if result.timing else None,
                costs={kernel.name: kernel for kernel in result.kernels},
            )
        case Census():
            return _render("census", ("matrix",), census=result, matrix=matrix.of_census(result))
        case ModelOperators() | SupportTable():
            model = result if isinstance(result, ModelOperators) else None
            return _render("ops", ("matrix",), model=model, versions=result.versions, matrix=matrix.of_ops(result))
    raise InputError(f"a {type(result).__name__} has no page; give the result of report, ops or census")


def is_page(path: str | os.PathLike[str]) -> bool:
    """Return whether the path has the suffix of an HTML file."""
    return Path(path).suffix.lower() in (".html", ".htm")


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse, before any work is done, a path that cannot be written or that might be a model's file."""
    if not is_page(path) or os.path.isdir(user_path(path)):  # noqa: PTH112 - Path.is_dir raises on a long name.
        raise InputError(f"{path} is not an .html file; name one to write, such as -o report.html")
    require_writable(path)


def write_page(result: Result, path: str | os.PathLike[str]) -> None:
    """Write the result of `report`, `ops` or `census` to `path`, as one HTML file that needs no other.

    Missing folders are made, and an earlier file is replaced only once the new one is whole. `InputError` is raised
    if `path` does not end in `.html` or `.htm`, if it cannot be written, or if the result is of another kind.
    """
    check_destination(path)
    write_text(path, _to_html(result))
    log.info("wrote %s", os.fspath(path))
