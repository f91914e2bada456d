"""Saved metrics, what grew between two of them, and the limits that CI sets."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from opcarve.common.byte_sizes import parse_size
from opcarve.common.records.diff import MetricsDiff
from opcarve.common.records.metrics import (
    KIND,
    CompilerMetrics,
    CounterChange,
    Excess,
    KernelCost,
    KernelGrowth,
    MetricsResult,
    metrics_from_json,
)
from opcarve.errors import InputError, first_line
from opcarve.operators.oplists.text import json_object, parse_json, read_text

FORMAT = 1
Limits = Mapping[str, float | str] | Iterable[str] | None

COSTS = {
    "generated_kernel_count": "uses",
    "num_bytes_accessed": "bytes_moved",
    "cpp_to_dtype_count": None,
    "flops": "flops",
    "text_bytes": "code_bytes",
    "code_bytes": "code_bytes",
    "weight_bytes": None,
    "arena_bytes": None,
}
"""The counters that a baseline holds down, each with the kernels' figure behind it. More of the others is no harm."""
_FIGURES = ("uses", "flops", "bytes_moved", "code_bytes")
_LIMIT = re.compile(r"\s*([\w.]+)\s*<?=(.*)", re.DOTALL)


def parse_limits(limits: Limits) -> dict[str, float]:
    given = [limits] if isinstance(limits, str) else limits or ()
    texts = [f"{name}={value}" for name, value in given.items()] if isinstance(given, Mapping) else given
    parsed = {}
    for text in texts:
        match = _LIMIT.fullmatch(text)
        if not match or (size := parse_size(match[2])) is None:
            raise InputError(
                f"--max {text} is not NAME=VALUE; write it as code_bytes=200kB or generated_kernel_count=12"
            )
        parsed[match[1]] = size
    return parsed


def _is_number(value: Any) -> bool:
    """NaN would pass every limit."""
    return isinstance(value, int | float) and abs(value) < 1e300


def _check_types(metrics: CompilerMetrics) -> None:
    figures = [getattr(kernel, name) for kernel in metrics.kernels for name in _FIGURES]
    if not all(each is None or _is_number(each) for each in (*figures, *map(metrics.counters.get, COSTS))):
        raise ValueError("a figure is not a number")
    for kernel in metrics.kernels:
        places = [text for site in kernel.sites for text in ("" if site.file is None else site.file, site.module)]
        if not all(isinstance(each, str) for each in (kernel.name, kernel.kind, *kernel.operators, *places)):
            raise ValueError("a name is not text")
        if not all(site.line is None or isinstance(site.line, int) for site in kernel.sites):
            raise ValueError("a line is not a number")


def result_from(document: Any, path: str) -> MetricsResult:
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise InputError(f"{path} is not a metrics result; write one with `opcarve metrics MODEL -o FILE`")
    if document.get("format") != FORMAT:
        raise InputError(
            f"{path} has format {document.get('format')!r}, which this release does not read; upgrade opcarve"
        )
    try:
        compilers = {name: metrics_from_json(each) for name, each in document["compilers"].items()}
        for metrics in compilers.values():
            _check_types(metrics)
        return MetricsResult(KIND, bool(document["ok"]), str(document["model"]), compilers, ())
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}); write it again") from error


def read_result(path: str | os.PathLike[str]) -> MetricsResult:
    text = json_object(read_text(path))
    return result_from(text and parse_json(text, path), os.fspath(path))


def kernel_changes(before: Iterable[KernelCost], after: Iterable[KernelCost]) -> tuple[KernelGrowth, ...]:
    """Kernels are matched by what they compute, since an edit renumbers both them and the model's lines."""
    groups: dict[tuple[str, tuple[str, ...]], tuple[list[KernelCost], list[KernelCost]]] = {}
    for side, kernels in enumerate((before, after)):
        for kernel in kernels:
            groups.setdefault((kernel.kind, kernel.operators), ([], []))[side].append(kernel)

    def figures(kernel: KernelCost) -> list[int]:
        return [getattr(kernel, name) or 0 for name in _FIGURES]

    changes = []
    for (_, operators), (old, new) in groups.items():
        for kernel in list(new):
            if same := next((each for each in old if figures(each) == figures(kernel)), None):
                old.remove(same)
                new.remove(kernel)
        growth = [sum(figures(k)[n] for k in new) - sum(figures(k)[n] for k in old) for n in range(len(_FIGURES))]
        if any(growth):
            sites = tuple(dict.fromkeys(site for kernel in new or old for site in kernel.sites))
            changes.append(KernelGrowth(tuple(kernel.name for kernel in new or old), operators, sites, *growth))
    return tuple(changes)


def compare_results(old: MetricsResult, new: MetricsResult, before: str, after: str) -> MetricsDiff:
    counters, kernels = [], list[KernelGrowth]()
    for compiler in dict.fromkeys([*old.compilers, *new.compilers]):
        was, now = (each.compilers.get(compiler, CompilerMetrics({}, {})) for each in (old, new))
        for name in dict.fromkeys([*was.counters, *now.counters]):
            a, b = (value if _is_number(value := each.counters.get(name)) else None for each in (was, now))
            if a != b:
                counters.append(CounterChange(compiler, name, a, b))
        kernels += kernel_changes(was.kernels, now.kernels)
    return MetricsDiff(
        kind=KIND,
        before=before,
        after=after,
        same=not (counters or kernels),
        counters=tuple(counters),
        kernels=tuple(kernels),
    )


def _blamed(name: str, now: CompilerMetrics, was: CompilerMetrics | None) -> tuple[KernelGrowth, ...]:
    figure = COSTS.get(name) or ("code_bytes" if "code" in name else "bytes_moved")
    changes = kernel_changes(was.kernels, now.kernels) if was else ()
    grown = [each for each in changes if getattr(each, figure) > 0]
    blamed = grown or [change for kernel in now.kernels for change in kernel_changes((), [kernel])]
    return tuple(sorted(blamed, key=lambda each: -getattr(each, figure))[: None if grown else 5])


def excesses(
    compilers: Mapping[str, CompilerMetrics], limits: Mapping[str, float], baseline: MetricsResult | None, path: str
) -> tuple[Excess, ...]:
    """A counter that has a limit may grow up to it, whatever the baseline says."""
    earlier = baseline.compilers if baseline else {}
    bounds = {
        (compiler, name): (limit, path)
        for compiler in compilers
        for name in COSTS
        if compiler in earlier and (limit := earlier[compiler].counters.get(name)) is not None
    }
    numeric = [(c, name) for c, each in compilers.items() for name, value in each.counters.items() if _is_number(value)]
    for typed, limit in limits.items():
        if not (matches := [pair for pair in numeric if typed in (pair[1], ".".join(pair))]):
            names = ", ".join(dict.fromkeys(name for _, name in numeric))
            raise InputError(
                f"--max: {typed} is not a number that {' or '.join(compilers)} reports; choose from {names}"
            )
        bounds |= dict.fromkeys(matches, (limit, "--max"))
    return tuple(
        Excess(
            compiler=compiler,
            name=name,
            value=value,
            limit=limit,
            source=source,
            kernels=_blamed(name, compilers[compiler], earlier.get(compiler)),
        )
        for (compiler, name), (limit, source) in bounds.items()
        if (value := compilers[compiler].counters.get(name)) is not None and value > limit
    )
