"""An operator's explanation in the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.padding import Padding

from opcarve.common.records.explain import Decomposition, Dispatch, Explanation, Overload
from opcarve.common.records.verdicts import Verdict
from opcarve.render.terminal import console, printable, table

KEYS_NAMED = 3

_KINDS = {
    "composite": "a composite, defined by other operators",
    "core": "decomposed on the way to core ATen",
    "optional": "a compiler may ask for one",
}


def _kernel_rows(overload: Overload, everything: bool) -> Iterator[Sequence[str]]:
    groups: dict[Dispatch, list[str]] = {}
    for key, dispatch in overload.dispatch.items():
        if key != "Undefined":
            groups.setdefault(dispatch, []).append(key)
    if "CPU" not in overload.dispatch:
        yield "CPU", "nothing", ""
    shared = 0
    for dispatch, keys in groups.items():
        if dispatch.route in ("fallback", "fallthrough") and "CPU" not in keys and not everything:
            shared += len(keys)
            continue
        keys.sort(key=lambda key: not key.endswith("CPU"))
        more = len(keys) - KEYS_NAMED
        named = ", ".join(keys) if everything or more <= 0 else f"{', '.join(keys[:KEYS_NAMED])} and {more} more"
        yield named, dispatch.route, dispatch.source or "(no source recorded)"
    if shared:
        yield f"{shared} other keys", "fallback", "or fallthrough; --all names them"
    for kernel in overload.registrations:
        if not kernel.active:
            yield kernel.key, "overridden", kernel.source or "(no source recorded)"


def _decomposition_line(decomposition: Decomposition | None) -> str:
    if decomposition is None:
        return "none"
    source = f" ({decomposition.source})" if decomposition.source else ""
    into = f"; on float32 matrices, {', '.join(decomposition.into)}" if decomposition.into else ""
    return _KINDS[decomposition.kind] + source + into


def _status(verdict: Verdict) -> str:
    return f"{verdict.status} in part" if verdict.ok and verdict.partial else verdict.status


def _detail(verdict: Verdict) -> str:
    return verdict.reason or (f"into {', '.join(verdict.into)}" if verdict.into else "")


def _print_overload(out: Console, overload: Overload, everything: bool) -> None:
    out.print(printable(overload.schema or f"{overload.op} has kernels but no schema"), style="bold")
    out.print(printable(f"  Defined at: {overload.source or '(no source recorded)'}"))
    out.print(f"  Tags: {', '.join(overload.tags) or 'none'}")
    out.print(printable(f"  Decomposition: {_decomposition_line(overload.decomposition)}"))
    out.print("  What runs, by dispatch key:")
    out.print(Padding.indent(table(_kernel_rows(overload, everything)), 4))
    if overload.targets:
        out.print("  Targets, by their registries and sample calls (`opcarve check` tries a real call):")
        rows = ((name, _status(verdict), _detail(verdict)) for name, verdict in overload.targets.items())
        out.print(Padding.indent(table(rows), 4))
    out.print()


def print_explanation(explanation: Explanation, everything: bool = False) -> None:
    out = console()
    for overload in explanation.overloads:
        _print_overload(out, overload, everything)
    if explanation.torchscript_only:
        out.print("In TorchScript only, with no kernel in the dispatcher:", style="bold")
        out.print(printable("\n".join(f"  {schema}" for schema in explanation.torchscript_only)))
    for name, why in explanation.skipped.items():
        out.print(f"Skipped {name}: {why}")
