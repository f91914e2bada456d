"""A build's summary in the terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from opcarve.common.records.build import BuildRefusal, BuildResult, Quality, Verification
from opcarve.common.records.manifest import qualified_name
from opcarve.common.records.task import TaskVerification
from opcarve.render.terminal import byte_size, console, printable, table
from opcarve.render.weights import format_rows
from opcarve.runtime.folder import this_machine


def _quality_line(quality: Quality) -> str:
    figures = [f"cosine {quality.cosine:.5f}"]
    if quality.top1_agreement is not None:
        figures += [f"top-1 agrees on {quality.top1_agreement:.1%}", f"KL divergence {quality.kl_divergence:.2g}"]
    return f"{qualified_name(quality.entry, quality.output)}: {', '.join(figures)}, on {quality.samples} sets of inputs"


def _verification_rows(verification: Verification, fleet: bool) -> Iterator[tuple[str, str]]:
    given = f" ({verification.given_samples} of them yours)" if verification.given_samples else ""
    figures = f"{verification.samples} sets of inputs{given}", f"largest error {verification.max_error:.2g}"
    if verification.ok is None:
        yield "unverified", str(verification.unverified)
        yield "sources", f"{figures[0]}, compiled for this machine's {verification.cpu}; {figures[1]}"
    else:
        cpus = f" as {verification.cpu}" if fleet else ""
        emulator = f" under {verification.emulator}" if verification.emulator else ""
        yield "verified", f"{figures[0]}{cpus}{emulator}; {figures[1]}"
        if verification.unverified:
            yield "unverified", verification.unverified
    if (error := verification.kernel_error) is not None:
        yield "arithmetic", f"largest error {error:.2g} against eager on the same rounded numbers"
    if (relative := verification.relative_error) is not None:
        yield "error", f"relative error {relative:.3g} against float32; the bound is {verification.error_bound:g}"
    yield from (("quality", _quality_line(each)) for each in verification.quality)
    for each in verification.rounding:
        yield (
            "rounding",
            f"{qualified_name(each.entry, each.output)} is outside the tolerance, and right: its largest error against "
            f"float64 is {each.float64_error:.2g}, eager's is {each.eager_float64_error:.2g}, and up to {each.factor} "
            "times eager's is allowed",
        )
    yield from (("skipped", line) for line in verification.skipped)
    yield from (("note", line) for line in verification.notes)
    if verification.task:
        yield from _task_rows(verification.task)


def _task_rows(task: TaskVerification) -> Iterator[tuple[str, str]]:
    if quality := task.quality:
        figure = f"{quality.measure} {quality.figure:.4g} against {task.reference}"
        yield task.task, f"{figure}, on {task.samples} answers; the bound is {quality.bound:g}"
    else:
        largest = "" if task.max_error is None else f"; largest error {task.max_error:.2g}"
        yield task.task, f"{task.equal} of {task.samples} answers equal those of {task.reference}{largest}"
    if task.ignored:
        yield "ignored", f"{', '.join(task.ignored)}, so answers may differ from those of the model as it was saved"
    yield from (("note", line) for line in task.notes)


def _board_rows(result: BuildResult) -> Iterator[tuple[str, str]]:
    yield "flash", f"{result.code_bytes + result.weight_bytes:,} bytes, code and weights together"
    yield "RAM", f"{result.memory_bytes:,} bytes, besides the stack, the inputs and the outputs"


def print_build(result: BuildResult) -> None:
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(each.kind for each in result.kernels).most_common())
    names = ", ".join(op.removeprefix("aten::") for op in result.operators)
    rows = [
        *([("entries", ", ".join(result.entries))] if result.entries else []),
        ("operators", textwrap.fill(f"{len(result.operators)}: {names}".removesuffix(": "), 100)),
        ("kernels", f"{len(result.kernels)}: {kinds}".removesuffix(": ")),
        ("code", byte_size(result.code_bytes)),
        ("weights", byte_size(result.weight_bytes)),
        *(format_rows(result.weights) if result.verification.error_bound is not None else ()),
        ("arena", byte_size(result.arena_bytes)),
        *(_board_rows(result) if result.library.endswith(".a") else ()),
        *([("variants", f"{result.variants} more, for other sizes")] if result.variants else []),
        *(("hole", line) for line in result.holes),
        *_verification_rows(result.verification, "," in result.cpu),
        *(("advice", textwrap.fill(line, 100)) for line in result.advice),
    ]
    machine = result.cpu if result.target == this_machine() else f"{result.target} ({result.cpu})"
    out = console()
    out.print(printable(f"built {result.folder}/{result.library} for {machine}"), style="bold", soft_wrap=True)
    out.print(table((f"  {label}", value) for label, value in rows))


def print_refusal(refusal: BuildRefusal) -> None:
    rows = [(f"  {gap.op}", site, site.module, gap.reason) for gap in refusal.gaps for site in gap.sites]
    count = "1 call has" if len(rows) == 1 else f"{len(rows)} calls have"
    out = console()
    out.print(f"{count} no native kernel, so nothing was written", style="bold")
    out.print(table(rows))
