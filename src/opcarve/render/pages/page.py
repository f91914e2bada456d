"""From a result to its page, and the page to a file."""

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

from opcarve.common.files import user_path, write_text
from opcarve.common.records.bench import MAX_CONTENTION, OURS
from opcarve.common.records.census import Census
from opcarve.common.records.ops import ModelOperators, SupportTable
from opcarve.common.records.redaction import model_name, without_folders
from opcarve.common.records.report import Report
from opcarve.errors import InputError
from opcarve.render.bench import duration
from opcarve.render.check import counted
from opcarve.render.metrics import brief
from opcarve.render.pages import matrix, roofline, treemap
from opcarve.render.terminal import byte_size, printable

log = logging.getLogger(__name__)

Result = Report | Census | ModelOperators | SupportTable

_TEMPLATES = Path(__file__).parent / "templates"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.2g}"


def _ratio(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2f}"


def _percent(share: float) -> str:
    return "<1%" if share < 0.005 else f"{share:.0%}"


def _flops(count: int) -> str:
    return byte_size(count).removesuffix("B") + "FLOP"


def _breakable(name: str) -> Markup:
    """A name that a narrow screen breaks between its words, and not in the middle of one."""
    words = re.split(r"(?<=::)|(?<=[a-z0-9])(?=[._A-Z])", printable(name))
    return Markup("<wbr>").join(words)


def _shown(value: Any) -> Any:
    """A file name that is not UTF-8, or a name with control characters, appears with escapes."""
    if isinstance(value, Markup):
        return value
    return printable(str(value))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=byte_size,
        duration=duration,
        counted=counted,
        brief=brief,
        figure=_figure,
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


def _render(template: str, scripts: tuple[str, ...], **context: Any) -> str:
    """The page's policy lets it run this one script and fetch nothing, whatever a model's names may hold."""
    script = "\n".join((_TEMPLATES / f"{name}.js").read_text(encoding="utf-8") for name in scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    style = (_TEMPLATES / "page.css").read_text(encoding="utf-8")
    page = _environment().get_template(f"{template}.html.jinja")
    return page.render(script=Markup(script), script_digest=digest, style=Markup(style), **context)


def to_html(result: Result) -> str:
    match result:
        case Report():
            return _render(
                "report",
                ("matrix", "treemap", "roofline"),
                report=result,
                matrix=matrix.of_report(result),
                treemaps=treemap.of_report(result),
                chart=result.timing and roofline.chart(result.timing),
                costs={each.name: each for each in result.kernels},
            )
        case Census():
            return _render("census", ("matrix",), census=result, matrix=matrix.of_census(result))
        case ModelOperators() | SupportTable():
            model = result if isinstance(result, ModelOperators) else None
            return _render("ops", ("matrix",), model=model, versions=result.versions, matrix=matrix.of_ops(result))
    raise InputError(f"a {type(result).__name__} has no page; give the result of report, ops or census")


def is_page(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".html", ".htm")


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse now what would otherwise fail after the work, or write a page over a model."""
    target = user_path(path).absolute()
    if not is_page(path) or os.path.isdir(target):  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
        raise InputError(f"{path} is not an .html file; name one to write, such as -o report.html")
    folder = next(parent for parent in target.parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder; choose another place")


def write_page(result: Result, path: str | os.PathLike[str]) -> None:
    """Write the result of `report`, `ops` or `census` as one HTML file that needs no other."""
    check_destination(path)
    write_text(path, to_html(result))
    log.info("wrote %s", os.fspath(path))
