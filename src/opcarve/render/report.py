"""A report's answer in the terminal."""

from opcarve.common.records.report import Report
from opcarve.render.bench import duration
from opcarve.render.check import summary
from opcarve.render.terminal import byte_size, console, printable, table


def print_report(report: Report) -> None:
    rows = [(name, summary(target)) for name, target in report.check.targets.items()]
    if report.build:
        sizes = f"{byte_size(report.build.code_bytes)} of code, {byte_size(report.build.weight_bytes)} of weights"
        rows.append(("build", sizes))
    if report.not_built:
        rows.append(("build", f"none: {report.not_built.reason}"))
    if report.timing:
        each = f", a call each of {', '.join(report.build.entries)}" if report.build and report.build.entries else ""
        rows.append(("one run", duration(report.timing.milliseconds) + each))
    out = console()
    out.print(printable(report.model), style="bold", soft_wrap=True)
    out.print(table((f"  {label}", value) for label, value in rows))
