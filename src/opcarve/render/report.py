"""This module prints the short summary that `opcarve report` gives beside its page."""

from opcarve.common.records.report import Report
from opcarve.render.check import target_summary
from opcarve.render.formatting import byte_size, duration
from opcarve.render.terminal import print_summary


def print_report(report: Report) -> None:
    """Print each target's verdict, the size of the build, and the time of one run."""
    fields = [(name, target_summary(target)) for name, target in report.check.targets.items()]
    if build := report.build:
        fields.append(("build", f"{byte_size(build.code_bytes)} of code, {byte_size(build.weight_bytes)} of weights"))
    if report.not_built:
        fields.append(("build", f"none: {report.not_built.reason}"))
    if report.timing:
        entries = f", a call each of {', '.join(build.entries)}" if build and build.entries else ""
        fields.append(("one run", duration(report.timing.milliseconds) + entries))
    print_summary(report.model, fields)
