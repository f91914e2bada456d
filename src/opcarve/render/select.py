"""A selection in the terminal."""

from opcarve.common.records.select import SelectedOperator, Selection
from opcarve.operators.oplists.kernel_keys import dtype_names, kernel_dtypes
from opcarve.render.terminal import byte_size, console, printable, table


def _detail(operator: SelectedOperator, runtime: str) -> str:
    if runtime == "pytorch":
        return "root" if operator.root else "called by a kernel"
    if runtime == "executorch":
        return ", ".join(dtype_names(kernel_dtypes(frozenset(operator.types)) or ()))
    return ", ".join(sorted({each.partition(": ")[2] for each in operator.types}))


def print_selection(selection: Selection) -> None:
    out, operators = console(), selection.operators
    runtime = f"{selection.runtime} on {selection.platform}" if selection.platform else selection.runtime
    roots = f", {sum(each.root for each in operators)} of them roots" if selection.runtime == "pytorch" else ""
    out.print(f"{len(operators)} operators for {runtime}{roots}", style="bold")
    several = len(selection.models) > 1
    out.print(
        table([each.name, _detail(each, selection.runtime), ", ".join(each.models) * several] for each in operators)
    )
    if selection.generated:
        out.print()
        counts = ((each.name, f"{each.kept:,}", f"{each.total:,}") for each in selection.generated)
        out.print(table(counts, ("Generated file", "Kept", "Total"), right=(1, 2)))
    if runner := selection.runner:
        out.print(f"\nThe runner is {byte_size(runner.bytes)}, and {byte_size(runner.full_bytes)} with every kernel.")
    covered = [f"{model}: {'; '.join(runs)}" for model, runs in selection.covered.items() if runs]
    sections = {
        "Covered": covered,
        "Proved": selection.proved,
        "Not proved": selection.not_proved,
        "Build with": selection.settings,
    }
    for title, lines in sections.items():
        if lines:
            out.print(f"\n{title}", style="bold")
            out.print(printable("\n".join(f"  {line}" for line in lines)), soft_wrap=True)
    out.print(printable(f"\nWrote {selection.output}" if selection.output else "\nAdd -o FILE to write the list."))
