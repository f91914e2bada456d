"""What `package` wrote, in the terminal."""

from opcarve.common.records.package import PackageResult
from opcarve.render.terminal import console, printable, table


def print_package(result: PackageResult) -> None:
    is_wheel = result.kind == "wheel"
    use = f"import {result.module}; {result.module}.load()" if is_wheel else f'import {{ load }} from "{result.module}"'
    rows = [
        ("needs", ", ".join(result.requires) or "nothing"),
        ("use", use),
        *(("note", each) for each in result.notes),
    ]
    out = console()
    out.print(printable(f"wrote {result.path}"), style="bold", soft_wrap=True)
    out.print(table((f"  {label}", value) for label, value in rows))
