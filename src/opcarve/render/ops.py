"""A model's operators and the support table: for a terminal, as CSV and as Markdown."""

import csv
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from opcarve.common.records.ops import ModelOperators, OperatorUse, SupportRow, SupportTable
from opcarve.common.records.verdicts import Verdict
from opcarve.operators.vendors.onnx.opsets import opset_text
from opcarve.render.terminal import printable

_SITES_SHOWN = 3
_WIDEST_COLUMN = 48
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_MARKUP = re.compile(r"[\\`*\[\]<>|~&!$@#]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=//)")

Row = dict[str, str]


def _support(support: Mapping[str, Verdict]) -> Row:
    """What qualifies a yes, such as a fallback or a limit on the arguments, is shown with it."""
    return {
        target: f"{verdict.status} ({verdict.reason.partition(': ')[0]})"
        if verdict.reason and (verdict.status == "supported" or (verdict.ok and verdict.partial))
        else verdict.status
        for target, verdict in support.items()
    }


def _use_row(use: OperatorUse, brief: bool) -> Row:
    if brief:
        lines = list(dict.fromkeys(map(str, use.sites)))
        sites = lines[:_SITES_SHOWN]
        if len(lines) > _SITES_SHOWN:
            sites.append(f"and {len(lines) - _SITES_SHOWN} more")
    else:
        sites = [f"{site} ({site.module})" if site.module else str(site) for site in use.sites]
    fixed = {"operator": use.op, "count": str(use.count), "dtypes": " ".join(use.dtypes)}
    return {**fixed, **_support(use.support), "sites": ", ".join(sites)}


def _table_row(row: SupportRow, legacy: bool) -> Row:
    cells = {"operator": row.op, **_support(row.support)}
    cells |= {f"{exporter} opsets": opset_text(opsets) for exporter, opsets in row.opsets.items()}
    cells |= {"required": ", ".join(row.required), "optional": ", ".join(row.optional)}
    cells["returns"] = ", ".join(row.returns)
    if legacy:
        cells["symbolic required"] = ", ".join(row.symbolic.required) if row.symbolic else ""
        cells["symbolic optional"] = ", ".join(row.symbolic.optional) if row.symbolic else ""
    return cells


def _cells(result: ModelOperators | SupportTable, brief: bool) -> list[list[str]]:
    """The header, then the rows."""
    if isinstance(result, ModelOperators):
        rows = [_use_row(use, brief) for use in result.operators]
        header = ["operator", "count", "dtypes", *result.targets, "sites"]
    else:
        legacy = any(target.startswith("onnx-legacy") for target in result.targets)
        rows = [_table_row(row, legacy) for row in result.operators]
        header = list(rows[0]) if rows else ["operator", *result.targets, "required", "optional", "returns"]
    return [header, *([row[column] for column in header] for row in rows)]


def csv_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return printable(f"'{text}" if _FORMULA.match(text) else text)


def markdown_cell(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return " ".join(printable(text).splitlines())


def _aligned(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    """Plain columns: laying out thousands of rows with Rich takes longer than finding them."""
    cells = [list(map(_one_line, row)) for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _footer(result: ModelOperators | SupportTable) -> str:
    count = len(result.operators)
    text = f"{count:,} {'operator' if count == 1 else 'operators'}"
    if isinstance(result, ModelOperators):
        text += f", {sum(use.count for use in result.operators):,} of {result.calls:,} calls"
    if result.targets:
        text += "; support is as declared, and `opcarve check` tries the real tools"
    if result.targets or isinstance(result, SupportTable):
        text += "\n" + ", ".join(f"{name} {version}" for name, version in result.versions.items())
    return text


def print_ops(result: ModelOperators | SupportTable, form: str = "terminal") -> None:
    header, *rows = _cells(result, brief=form == "terminal")
    if form == "csv":
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(csv_cell, row) for row in (header, *rows))
        return
    if form == "markdown":
        lines = [f"| {' | '.join(map(markdown_cell, row))} |" for row in (header, ["---"] * len(header), *rows)]
    else:
        lines = [*_aligned([header, *rows]), "", _footer(result)]
    sys.stdout.writelines(f"{line}\n" for line in lines)
