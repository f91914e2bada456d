"""This module prints the result of `opcarve select`."""

from opcarve.common.records.select import SelectedOperator, Selection
from opcarve.operators.oplists.kernel_keys import dtype_names, kernel_dtypes
from opcarve.render.formatting import byte_size
from opcarve.render.terminal import console, print_indented, print_line, print_title, table


def _operator_detail(operator: SelectedOperator, runtime: str) -> str:
    """Return what the runtime's list says of an operator besides its name: why it is kept, or for which dtypes."""
    if runtime == "pytorch":
        return "root" if operator.root else "called by a kernel"
    if runtime == "executorch":
        return ", ".join(dtype_names(kernel_dtypes(frozenset(operator.types)) or ()))
    dtypes = {typed_argument.partition(": ")[2] for typed_argument in operator.types}
    return ", ".join(sorted(dtypes))


def _print_operators(selection: Selection) -> None:
    title = f"{len(selection.operators)} operators for {selection.runtime}"
    if selection.platform:
        title += f" on {selection.platform}"
    if selection.runtime == "pytorch":
        title += f", {sum(operator.root for operator in selection.operators)} of them roots"
    print_title(title)
    rows = []
    for operator in selection.operators:
        models = ", ".join(operator.models) if len(selection.models) > 1 else ""
        rows.append((operator.name, _operator_detail(operator, selection.runtime), models))
    console().print(table(rows))


def print_selection(selection: Selection) -> None:
    """Print the selected operators, what the list was proved on, and how to build a runtime with it."""
    _print_operators(selection)
    if selection.generated:
        rows = [(file.name, f"{file.kept:,}", f"{file.total:,}") for file in selection.generated]
        console().print()
        console().print(table(rows, ("Generated file", "Kept", "Total"), right=(1, 2)))
    if runner := selection.runner:
        print_line(f"\nThe runner is {byte_size(runner.bytes)}, and {byte_size(runner.full_bytes)} with every kernel.")
    sections = {
        "Covered": [f"{model}: {'; '.join(runs)}" for model, runs in selection.covered.items() if runs],
        "Proved": selection.proved,
        "Not proved": selection.not_proved,
        "Build with": selection.settings,
    }
    for title, lines in sections.items():
        if lines:
            print_title(f"\n{title}")
            print_indented(lines)
    print_line(f"\nWrote {selection.output}" if selection.output else "\nAdd -o FILE to write the list.")
