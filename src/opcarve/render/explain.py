"""This module prints the result of `opcarve explain`."""

from collections.abc import Iterator, Sequence

from rich.padding import Padding

from opcarve.common.records.explain import Decomposition, Dispatch, Explanation, Overload
from opcarve.common.records.verdicts import Verdict
from opcarve.render.terminal import console, print_indented, printable, table

_KEYS_NAMED = 3
_TABLE_INDENT = 4
_NO_SOURCE = "(no source recorded)"
_DECOMPOSITION_KINDS = {
    "composite": "a composite, defined by other operators",
    "core": "decomposed on the way to core ATen",
    "optional": "a compiler may ask for one",
}


def _keys_by_dispatch(overload: Overload) -> dict[Dispatch, list[str]]:
    """Group the dispatch keys for which the same code runs."""
    groups: dict[Dispatch, list[str]] = {}
    for key, dispatch in overload.dispatch.items():
        if key != "Undefined":
            groups.setdefault(dispatch, []).append(key)
    return groups


def _key_names(keys: Sequence[str], everything: bool) -> str:
    cpu_first = sorted(keys, key=lambda key: not key.endswith("CPU"))
    if everything or len(keys) <= _KEYS_NAMED:
        return ", ".join(cpu_first)
    return f"{', '.join(cpu_first[:_KEYS_NAMED])} and {len(keys) - _KEYS_NAMED} more"


def _dispatch_rows(overload: Overload, everything: bool) -> Iterator[tuple[str, str, str]]:
    """Yield the keys, the route and the source of each piece of code that serves the overload, or once did."""
    if "CPU" not in overload.dispatch:
        yield "CPU", "nothing", ""
    folded_keys = 0
    for dispatch, keys in _keys_by_dispatch(overload).items():
        if dispatch.route in ("fallback", "fallthrough") and "CPU" not in keys and not everything:
            folded_keys += len(keys)
        else:
            yield _key_names(keys, everything), dispatch.route, dispatch.source or _NO_SOURCE
    if folded_keys:
        yield f"{folded_keys} other keys", "fallback", "or fallthrough; --all names them"
    for kernel in overload.registrations:
        if not kernel.active:
            yield kernel.key, "overridden", kernel.source or _NO_SOURCE


def _decomposition_text(decomposition: Decomposition | None) -> str:
    if decomposition is None:
        return "none"
    source = f" ({decomposition.source})" if decomposition.source else ""
    into = f"; on float32 matrices, {', '.join(decomposition.into)}" if decomposition.into else ""
    return _DECOMPOSITION_KINDS[decomposition.kind] + source + into


def _target_row(name: str, verdict: Verdict) -> tuple[str, str, str]:
    status = f"{verdict.status} in part" if verdict.ok and verdict.partial else verdict.status
    into = f"into {', '.join(verdict.into)}" if verdict.into else ""
    return name, status, verdict.reason or into


def _print_overload(overload: Overload, everything: bool) -> None:
    out = console()
    out.print(printable(overload.schema or f"{overload.op} has kernels but no schema"), style="bold")
    out.print(printable(f"  Defined at: {overload.source or _NO_SOURCE}"))
    out.print(f"  Tags: {', '.join(overload.tags) or 'none'}")
    out.print(printable(f"  Decomposition: {_decomposition_text(overload.decomposition)}"))
    out.print("  What runs, by dispatch key:")
    out.print(Padding.indent(table(_dispatch_rows(overload, everything)), _TABLE_INDENT))
    if overload.targets:
        out.print("  Targets, by their registries and sample calls (`opcarve check` tries a real call):")
        rows = [_target_row(name, verdict) for name, verdict in overload.targets.items()]
        out.print(Padding.indent(table(rows), _TABLE_INDENT))
    out.print()


def print_explanation(explanation: Explanation, everything: bool = False) -> None:
    """Print every overload of the operator. With `everything`, no dispatch key is left unnamed."""
    for overload in explanation.overloads:
        _print_overload(overload, everything)
    if explanation.torchscript_only:
        console().print("In TorchScript only, with no kernel in the dispatcher:", style="bold")
        print_indented(explanation.torchscript_only)
    for target, reason in explanation.skipped.items():
        console().print(f"Skipped {target}: {reason}")
