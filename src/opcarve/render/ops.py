"""This module prints the result of `opcarve ops` as plain columns, as CSV or as Markdown."""

import csv
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

from opcarve.common.records.ops import ModelOperators, OperatorUse, SupportRow, SupportTable
from opcarve.common.records.verdicts import Site, Verdict
from opcarve.operators.vendors.onnx.opsets import opset_text
from opcarve.render.formatting import abridged, counted
from opcarve.render.terminal import printable

_SITES_SHOWN = 3
_WIDEST_COLUMN = 48
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*\[\]<>|~&!$@\#]
    | (?<![^\W_])_ | _(?![^\W_])  # An underscore is emphasis only at the edge of a word.
    | (?<=www)\. | :(?=//)        # These would make a link of an address.
    """,
    re.VERBOSE,
)

_Row = dict[str, str]
"""A row maps the heading of each column to its cell."""


def _verdict_text(verdict: Verdict) -> str:
    """Return the status, with whatever qualifies a yes, such as a fallback or a limit on the arguments."""
    is_qualified = verdict.status == "supported" or (verdict.ok and verdict.partial)
    if is_qualified and verdict.reason:
        return f"{verdict.status} ({verdict.reason.partition(': ')[0]})"
    return verdict.status


def _support_cells(support: Mapping[str, Verdict]) -> _Row:
    return {target: _verdict_text(verdict) for target, verdict in support.items()}


def _site_text(site: Site) -> str:
    return f"{site} ({site.module})" if site.module else str(site)


def _use_row(use: OperatorUse, all_sites: bool) -> _Row:
    return {
        "operator": use.op,
        "count": str(use.count),
        "dtypes": " ".join(use.dtypes),
        **_support_cells(use.support),
        "sites": ", ".join(map(_site_text, use.sites)) if all_sites else abridged(use.sites, _SITES_SHOWN),
    }


def _support_row(row: SupportRow, with_symbolic: bool) -> _Row:
    cells = {
        "operator": row.op,
        **_support_cells(row.support),
        **{f"{exporter} opsets": opset_text(opsets) for exporter, opsets in row.opsets.items()},
        "required": ", ".join(row.required),
        "optional": ", ".join(row.optional),
        "returns": ", ".join(row.returns),
    }
    if with_symbolic:
        cells["symbolic required"] = ", ".join(row.symbolic.required) if row.symbolic else ""
        cells["symbolic optional"] = ", ".join(row.symbolic.optional) if row.symbolic else ""
    return cells


def _header_and_rows(result: ModelOperators | SupportTable, all_sites: bool) -> list[list[str]]:
    if isinstance(result, ModelOperators):
        rows = [_use_row(use, all_sites) for use in result.operators]
        header = ["operator", "count", "dtypes", *result.targets, "sites"]
    else:
        with_symbolic = any(target.startswith("onnx-legacy") for target in result.targets)
        rows = [_support_row(row, with_symbolic) for row in result.operators]
        header = list(rows[0]) if rows else ["operator", *result.targets, "required", "optional", "returns"]
    return [header, *([row[column] for column in header] for row in rows)]


def _one_line(text: str) -> str:
    return " ".join(printable(text).splitlines())


def csv_cell(text: str) -> str:
    """Return the text as a cell, behind an apostrophe if a spreadsheet would otherwise run it as a formula."""
    return printable(f"'{text}" if _FORMULA_START.match(text) else text)


def markdown_cell(text: str) -> str:
    """Return the text on one line, with a backslash before whatever Markdown would interpret."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _one_line(text))


def _markdown_lines(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    for row in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(map(markdown_cell, row))} |"


def _aligned_lines(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Pad the columns without Rich, which takes longer to lay out thousands of rows than `ops` does to find them."""
    cells = [list(map(_one_line, row)) for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _footer(result: ModelOperators | SupportTable) -> str:
    text = counted(len(result.operators), "operator")
    if isinstance(result, ModelOperators):
        text += f", {sum(use.count for use in result.operators):,} of {result.calls:,} calls"
    if result.targets:
        text += "; support is as declared, and `opcarve check` tries the real tools"
    if result.targets or isinstance(result, SupportTable):
        text += "\n" + ", ".join(f"{name} {version}" for name, version in result.versions.items())
    return text


def print_ops(result: ModelOperators | SupportTable, form: str = "terminal") -> None:
    """Print a model's operators or the support table, in the form `terminal`, `csv` or `markdown`."""
    header, *rows = _header_and_rows(result, all_sites=form != "terminal")
    if form == "csv":
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(csv_cell, row) for row in (header, *rows))
    elif form == "markdown":
        sys.stdout.writelines(f"{line}\n" for line in _markdown_lines(header, rows))
    else:
        sys.stdout.writelines(f"{line}\n" for line in (*_aligned_lines([header, *rows]), "", _footer(result)))
