"""This module writes the result of `metrics` to a file, and reads it back as a baseline or for `diff`."""

import dataclasses
import json
import os
from typing import Any

from opcarve.api.budgets import COST_COUNTERS, KERNEL_FIGURES, is_number
from opcarve.common.files import write_text
from opcarve.common.records.metrics import KIND, CompilerMetrics, KernelCost, MetricsResult, metrics_from_json
from opcarve.errors import InputError, first_line
from opcarve.operators.oplists.text import json_object, parse_json, read_text
from opcarve.runtime.upgrade import check_format, upgrade_compiler_metrics

FORMAT = 1


def write_metrics(result: MetricsResult, path: str | os.PathLike[str]) -> None:
    """Save a result as JSON."""
    write_text(path, json.dumps({"format": FORMAT, **dataclasses.asdict(result)}, indent=2) + "\n")


def _check_names(kernel: KernelCost) -> None:
    names = [kernel.name, kernel.kind, *kernel.operators]
    names += [site.module for site in kernel.sites]
    names += [site.file for site in kernel.sites if site.file is not None]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a name is not text")
    if not all(isinstance(site.line, int | None) for site in kernel.sites):
        raise ValueError("a line is not a number")


def _check_types(metrics: CompilerMetrics) -> None:
    """Raise `ValueError` if a value that is later compared or printed has the wrong type."""
    figures = [getattr(kernel, name) for kernel in metrics.kernels for name in KERNEL_FIGURES]
    figures += [metrics.counters.get(name) for name in COST_COUNTERS]
    if not all(figure is None or is_number(figure) for figure in figures):
        raise ValueError("a figure is not a number")
    for kernel in metrics.kernels:
        _check_names(kernel)


def metrics_from_document(document: Any, path: str) -> MetricsResult:
    """Return the result that a parsed file holds, or raise `InputError` if it holds none or is damaged."""
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise InputError(f"{path} is not a metrics result; write one with `opcarve metrics MODEL -o FILE`")
    check_format(path, document.get("format"), FORMAT)
    try:
        compilers = {}
        for name, stored in document["compilers"].items():
            compilers[name] = metrics_from_json(upgrade_compiler_metrics(stored))
            _check_types(compilers[name])
        return MetricsResult(KIND, bool(document["ok"]), str(document["model"]), compilers, exceeded=())
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}); write it again") from error


def read_metrics(path: str | os.PathLike[str]) -> MetricsResult:
    """Return the result that `write_metrics` saved in this file."""
    text = json_object(read_text(path))
    return metrics_from_document(parse_json(text, path) if text else None, os.fspath(path))
