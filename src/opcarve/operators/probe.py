"""Defines what a handler may offer to `check` besides `accepts`. Each protocol here is optional."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from opcarve.common.records.verdicts import Evidence, Gap, Stage, Verdict
from opcarve.errors import OpcarveError, first_line

if TYPE_CHECKING:
    from opcarve.capture.eager.model import EagerModel
    from opcarve.capture.model import Captured
    from opcarve.capture.sizes import Ranges
    from opcarve.common.records.select import Requirements
    from opcarve.operators.oplists.lists import Stamp
    from opcarve.reference.sampled_program import SampledProgram

Run = Callable[[list[Any]], Sequence[Any]]
"""It runs a converted program, from the leaves of its inputs to the outputs that it computes."""


def internal_fault(action: str, error: Exception) -> str:
    """Return the reason to give when opcarve's own code fails, which says nothing of the model or the target."""
    return f"opcarve could not {action}, which is no fault of the model: {first_line(error)}; -v shows more"


@dataclass(frozen=True)
class Trial:
    """A trial is one attempt of one tool on a whole model or a part of it."""

    sampled: SampledProgram
    """This is the program to try, with its sample inputs and eager's outputs."""
    folder: Path
    """This scratch folder lasts while the same program is tried, so that targets can share a converted file."""
    reach: Callable[[Stage], None]
    """It announces a later stage than `convert`. An exception, an abort or a hang is a failure at the last one."""
    printed: Callable[[], str]
    """It returns what the tool has printed during this stage, which is where some explain their errors."""

    def execute(self, run: Run, start: Callable[[], Run] | None = None) -> Verdict:
        """Compare a runtime with eager on every sample.

        `run` begins each call from the model's first state. `start` gives a function that keeps state from call to
        call, and that writes to the leaves which the model writes to: with it, a model's writes are compared too.
        """
        self.reach("run")
        runtime_errors: list[Exception] = []

        def watched(function: Callable[..., Any]) -> Callable[..., Any]:
            """Wrap a function of the runtime, so that its errors can be told from those of the comparison."""

            def call(*args: Any) -> Any:
                try:
                    return function(*args)
                except Exception as error:
                    runtime_errors.append(error)
                    raise

            return call

        try:
            problem = self.sampled.mismatch(watched(run))
            if start and not problem:
                watched_start = watched(start)
                problem = self.sampled.mismatch_in_turn(lambda: watched(watched_start()))
        except Exception as error:
            if error in runtime_errors or isinstance(error, OpcarveError):
                raise
            return Verdict("unknown", reason=internal_fault("compare the outputs with eager's", error), stage="wrong")
        if problem:
            return Verdict("unsupported", "executed", problem, stage="wrong")
        if self.sampled.unrepeatable:
            return Verdict("supported", "converted", "it runs, but its random outputs cannot be compared with eager's")
        return Verdict("supported", "executed")


@dataclass(frozen=True)
class Findings:
    """The findings are a handler's answer for a whole model at once."""

    evidence: Evidence
    """This stands behind the calls that are not among the gaps."""
    gaps: tuple[Gap, ...]
    remarks: tuple[Gap, ...] = ()
    """The target takes these calls, but there is something to know of them, such as a fallback."""


@runtime_checkable
class Probes(Protocol):
    """Such a handler has a real tool, with which `check` searches for the calls that fail."""

    def probe(self, trial: Trial) -> Verdict:
        """Try the real tool, in the worker process. `check` passes the whole model, then single calls if it fails.

        A passing verdict's `into` names the operators that the tool left to a fallback.
        """


@runtime_checkable
class JudgesModel(Protocol):
    """Such a handler needs no search, since it sees all of a model's gaps at once."""

    def judge(self, model: Captured) -> Findings:
        """Find every gap, in the worker process. It takes the place of `probe`."""


@runtime_checkable
class TracesModule(Protocol):
    """Such a handler's tool traces the module itself, and so can take one that `torch.export` cannot capture."""

    def judge_module(self, source: EagerModel, ranges: Ranges, folder: Path, *, quick: bool) -> Findings:
        """Find every gap of that module, in the worker process."""


@runtime_checkable
class JudgesFile(Protocol):
    """Such a handler takes a model that is already in a runtime's own format, such as a `.pte` file."""

    def judge_file(self, runtime: str, read: Callable[[Stamp], Requirements]) -> Findings:
        """Find every gap of the file. `read` returns what the file needs of the runtime."""


@runtime_checkable
class ExportsAgain(Protocol):
    """Such a target exports the module again for the sizes at which its first program does not hold."""

    def require_whole_ranges(self, model: Captured) -> None:
        """Raise an OpcarveError if even so it does not serve every size in the ranges."""


@runtime_checkable
class RunsOnDevice(Protocol):
    """Such a target is an accelerator, on which `check` runs the calls where there is one."""

    def device(self) -> str | None:
        """Return the torch device, or None if this machine has none."""


@runtime_checkable
class NeedsExtra(Protocol):
    """Such a handler's tool is an optional dependency."""

    @property
    def extra(self) -> str:
        """Return the extra of opcarve that installs the tool."""


@runtime_checkable
class Cacheable(Protocol):
    """Such a handler's verdicts may be cached."""

    def identity(self) -> Sequence[str]:
        """Return all that they depend on besides the model, torch and opcarve: the argument, the tools' versions."""


@runtime_checkable
class HasAlternatives(Protocol):
    """Such a target has neighbours, such as other opsets, which `check` tries as fixes."""

    def alternatives(self) -> Sequence[str]:
        """Return the targets to try on a call that this one refuses, the most promising first."""


@runtime_checkable
class Declares(Protocol):
    """Such a handler fills a column of the support table from its registries."""

    def declares(self, op: str) -> Verdict:
        """Return what they say of `aten::name.overload`, whatever its arguments."""


def sets_onnx_flag(handler: object) -> bool:
    """Return whether the handler says that its tool captures a module with `torch.onnx.is_in_onnx_export()` true."""
    return bool(getattr(handler, "sets_onnx_flag", False))


def calls_export(handler: object) -> bool:
    """Return whether the handler says that those who use its tool capture their module with plain `torch.export`."""
    return bool(getattr(handler, "calls_export", False))
