"""Writes docs/json.md from the records, so that its fields cannot fall behind theirs: `make docs`."""

import ast
import dataclasses
import inspect
import sys
import typing
from collections.abc import Mapping
from itertools import pairwise
from types import NoneType, UnionType

from opcarve.common.records import (
    bench,
    build,
    cache,
    census,
    check,
    diff,
    explain,
    metrics,
    ops,
    package,
    report,
    run,
    select,
    serve,
    verify,
)

INTRODUCTION = """\
# JSON fields

What each command prints with `--json`, besides `format`. [formats.md](formats.md) has the conventions and exit codes.
`make docs` writes this page from the records in `src/opcarve/common/records`, which the Python functions return.
"""
COMMANDS = {
    "bench": [bench.BenchResult, bench.TaskBenchResult],
    "build": [build.BuildResult, build.BuildRefusal],
    "cache": [cache.CacheContents],
    "census": [census.Census],
    "check": [check.CheckResult],
    "diff": [diff.SnapshotDiff, diff.ListDiff, diff.MetricsDiff],
    "explain": [explain.Explanation],
    "metrics": [metrics.MetricsResult],
    "ops": [ops.ModelOperators, ops.SupportTable],
    "package": [package.PackageResult],
    "report": [report.Report],
    "run": [run.RunResult, run.CorpusResult],
    "select": [select.Selection],
    "serve": [serve.ServeResult],
    "verify": [verify.VerifyResult],
}
_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null", typing.Any: "any"}


def _link(record):
    return f"[{record.__name__}](#{record.__name__.lower()})"


def _type(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if dataclasses.is_dataclass(annotation):
        return _link(annotation)
    if origin is typing.Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (UnionType, typing.Union):
        return " or ".join(map(_type, arguments))
    if origin is tuple:
        return f"list of {_type(arguments[0])}"
    if origin in (dict, Mapping):
        return f"map to {_type(arguments[1])}"
    return _PLAIN[annotation]


def _fields(record):
    """The types of the fields that the JSON has."""
    types = typing.get_type_hints(record)
    return {field.name: types[field.name] for field in dataclasses.fields(record) if field.repr}


def _collect(annotation, records):
    """Append each record that the annotation leads to, once."""
    if not dataclasses.is_dataclass(annotation):
        inner = typing.get_args(annotation)
    elif annotation in records:
        return
    else:
        records.append(annotation)
        inner = _fields(annotation).values()
    for annotation in inner:
        _collect(annotation, records)


def _definition(record):
    return ast.parse(inspect.getsource(record)).body[0]


def _meanings(record):
    """The docstring under each field, which Python does not keep."""
    statements = [
        statement for owner in filter(dataclasses.is_dataclass, record.__mro__) for statement in _definition(owner).body
    ]
    return {
        field.target.id: " ".join(below.value.value.split())
        for field, below in pairwise(statements)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _section(record):
    lines = ["", f"### {record.__name__}", ""]
    if summary := ast.get_docstring(_definition(record)):
        lines += [summary, ""]
    meanings = _meanings(record)
    lines += ["| Field | Type | Note |", "|---|---|---|"]
    return lines + [
        f"| `{name}` | {_type(kind)} | {meanings.get(name, '')} |" for name, kind in _fields(record).items()
    ]


def page():
    lines, records = [INTRODUCTION, "| Command | Prints |", "|---|---|"], []
    for command, results in COMMANDS.items():
        lines.append(f"| `{command}` | {' or '.join(map(_link, results))} |")
        for result in results:
            _collect(result, records)
    lines += ["", "## Records", "", "Python's None is null."]
    return "\n".join([*lines, *(line for record in records for line in _section(record))]) + "\n"


if __name__ == "__main__":
    sys.stdout.write(page())
