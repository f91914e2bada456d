"""This module prints the summary of a build, or the calls that kept a model from being built."""

import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from opcarve.common.records.build import BuildRefusal, BuildResult, Quality, Rounding, Verification
from opcarve.common.records.manifest import qualified_name
from opcarve.common.records.task import TaskVerification
from opcarve.common.records.weights import WeightInfo
from opcarve.render.formatting import byte_size, counted
from opcarve.render.terminal import Field, console, print_summary, print_title, table
from opcarve.runtime.folder import this_machine

_TEXT_WIDTH = 100
"""Long texts are wrapped here even in a pipe, where they would otherwise widen the whole table."""
_WEIGHTS_NAMED = 3


def _count_and_names(count: int, names: Collection[str]) -> str:
    return f"{count}: {', '.join(names)}" if names else str(count)


def _content_fields(result: BuildResult) -> Iterator[Field]:
    if result.entries:
        yield "entries", ", ".join(result.entries)
    operators = [op.removeprefix("aten::") for op in result.operators]
    yield "operators", textwrap.fill(_count_and_names(len(operators), operators), _TEXT_WIDTH)
    kinds = Counter(kernel.kind for kernel in result.kernels)
    yield "kernels", _count_and_names(len(result.kernels), [f"{count} {kind}" for kind, count in kinds.most_common()])


def _format_fields(weights: Sequence[WeightInfo]) -> Iterator[Field]:
    """Describe each weight format, the weights with the most error, and those that fell back to a wider format."""
    for format_name in sorted({weight.format for weight in weights}):
        group = [weight for weight in weights if weight.format == format_name]
        size = byte_size(sum(weight.bytes for weight in group))
        error_share = sum(weight.error_share for weight in group)
        yield format_name, f"{counted(len(group), 'weight')}, {size}, {error_share:.0%} of the error"
    lossy = [weight for weight in weights if weight.error_share]
    if len(lossy) > 1:
        lossy.sort(key=lambda weight: weight.error_share, reverse=True)
        yield "most error", ", ".join(f"{weight.name} {weight.error_share:.0%}" for weight in lossy[:_WEIGHTS_NAMED])
    for weight in weights:
        if weight.note:
            yield "fallback", f"{weight.name} is in {weight.format}: {weight.note}"


def _size_fields(result: BuildResult) -> Iterator[Field]:
    is_quantised = result.verification.error_bound is not None
    is_bare_metal = result.library.endswith(".a")
    yield "code", byte_size(result.code_bytes)
    yield "weights", byte_size(result.weight_bytes)
    if is_quantised:
        yield from _format_fields(result.weights)
    yield "arena", byte_size(result.arena_bytes)
    if is_bare_metal:
        yield "flash", f"{result.code_bytes + result.weight_bytes:,} bytes, code and weights together"
        yield "RAM", f"{result.memory_bytes:,} bytes, besides the stack, the inputs and the outputs"


def _verdict_fields(verification: Verification, has_several_cpus: bool) -> Iterator[Field]:
    """Say whether the built code was run, on what, and with what largest error."""
    inputs = f"{verification.samples} sets of inputs"
    if verification.given_samples:
        inputs += f" ({verification.given_samples} of them yours)"
    error = f"largest error {verification.max_error:.2g}"
    if verification.ok is None:
        yield "unverified", str(verification.unverified)
        yield "sources", f"{inputs}, compiled for this machine's {verification.cpu}; {error}"
        return
    cpus = f" as {verification.cpu}" if has_several_cpus else ""
    emulator = f" under {verification.emulator}" if verification.emulator else ""
    yield "verified", f"{inputs}{cpus}{emulator}; {error}"
    if verification.unverified:
        yield "unverified", verification.unverified


def _quality_text(quality: Quality) -> str:
    figures = [f"cosine {quality.cosine:.5f}"]
    if quality.top1_agreement is not None:
        figures += [f"top-1 agrees on {quality.top1_agreement:.1%}", f"KL divergence {quality.kl_divergence:.2g}"]
    return f"{qualified_name(quality.entry, quality.output)}: {', '.join(figures)}, on {quality.samples} sets of inputs"


def _rounding_text(rounding: Rounding) -> str:
    return (
        f"{qualified_name(rounding.entry, rounding.output)} is outside the tolerance, and right: its largest error "
        f"against float64 is {rounding.float64_error:.2g}, eager's is {rounding.eager_float64_error:.2g}, and up to "
        f"{rounding.factor} times eager's is allowed"
    )


def _accuracy_fields(verification: Verification) -> Iterator[Field]:
    if verification.kernel_error is not None:
        yield "arithmetic", f"largest error {verification.kernel_error:.2g} against eager on the same quantised values"
    if verification.relative_error is not None:
        error = f"relative error {verification.relative_error:.3g} against float32"
        yield "error", f"{error}; the bound is {verification.error_bound:g}"
    for quality in verification.quality:
        yield "quality", _quality_text(quality)
    for rounding in verification.rounding:
        yield "rounding", _rounding_text(rounding)
    for sample in verification.skipped:
        yield "skipped", sample
    for note in verification.notes:
        yield "note", note


def _task_fields(task: TaskVerification) -> Iterator[Field]:
    if quality := task.quality:
        figure = f"{quality.measure} {quality.figure:.4g} against {task.reference}"
        yield task.task, f"{figure}, on {task.samples} answers; the bound is {quality.bound:g}"
    else:
        error = "" if task.max_error is None else f"; largest error {task.max_error:.2g}"
        yield task.task, f"{task.equal} of {task.samples} answers equal those of {task.reference}{error}"
    if task.ignored:
        yield "ignored", f"{', '.join(task.ignored)}, so answers may differ from those of the model as it was saved"
    for note in task.notes:
        yield "note", note


def _build_fields(result: BuildResult) -> Iterator[Field]:
    yield from _content_fields(result)
    yield from _size_fields(result)
    if result.variants:
        yield "variants", f"{result.variants} more, for other sizes"
    for hole in result.holes:
        yield "hole", hole
    yield from _verdict_fields(result.verification, has_several_cpus="," in result.cpu)
    yield from _accuracy_fields(result.verification)
    if result.verification.task:
        yield from _task_fields(result.verification.task)
    if result.like:
        yield "like", f"{result.like}, whose library it keeps; ship {', '.join(result.files_to_ship)}"
    for advice in result.advice:
        yield "advice", textwrap.fill(advice, _TEXT_WIDTH)


def print_build(result: BuildResult) -> None:
    """Print what the build holds, how large it is, and how it was verified."""
    machine = result.cpu if result.target == this_machine() else f"{result.target} ({result.cpu})"
    print_summary(f"built {result.folder}/{result.library} for {machine}", _build_fields(result))


def print_refusal(refusal: BuildRefusal) -> None:
    """Print every call that has no native kernel, with its source line and the reason."""
    rows = [(f"  {gap.op}", site, site.module, gap.reason) for gap in refusal.gaps for site in gap.sites]
    calls = "1 call has" if len(rows) == 1 else f"{len(rows)} calls have"
    print_title(f"{calls} no native kernel, so nothing was written")
    console().print(table(rows))
