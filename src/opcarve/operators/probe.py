"""What a handler may offer `check` besides `accepts`. Each protocol is optional."""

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


def own_fault(doing: str, error: Exception) -> str:
    """The reason to give when opcarve's own code fails, which says nothing of the model or the target."""
    return f"opcarve could not {doing}, which is no fault of the model: {first_line(error)}; -v shows more"


@dataclass(frozen=True)
class Trial:
    """One attempt of one tool on a whole model or a part of it."""

    sampled: SampledProgram
    folder: Path
    """Scratch space that lasts while the same program is tried, so that targets can share a converted file."""
    reach: Callable[[Stage], None]
    """Announce a later stage than `convert`. An exception, an abort or a hang is a failure at the last one."""
    printed: Callable[[], str]
    """What the tool has printed during this stage, which is where some explain their errors."""

    @property
    def specimen(self) -> SampledProgram:
        """`sampled`, under the name that plug-ins for the first release use."""
        return self.sampled

    def execute(self, run: Run, start: Callable[[], Run] | None = None) -> Verdict:
        """Hold a runtime against eager on every sample. `run` maps the inputs' leaves to the computed outputs.

        `run` begins each call from the model's first state. `start` gives a function that keeps state from call to
        call, and that writes to the leaves which the model writes to: with it, a model's writes are compared too.
        """
        self.reach("run")
        raised: list[Exception] = []

        def watched(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any) -> Any:
                try:
                    return function(*args)
                except Exception as error:
                    raised.append(error)
                    raise

            return call

        try:
            problem = self.sampled.mismatch(watched(run))
            if start and not problem:
                problem = self.sampled.mismatch_in_turn(lambda: watched(watched(start)()))
        except Exception as error:
            if error in raised or isinstance(error, OpcarveError):
                raise
            return Verdict("unknown", reason=own_fault("compare the outputs with eager's", error), stage="wrong")
        if problem:
            return Verdict("unsupported", "executed", problem, stage="wrong")
        if self.sampled.unrepeatable:
            return Verdict("supported", "converted", "it runs, but its random outputs cannot be compared with eager's")
        return Verdict("supported", "executed")


@dataclass(frozen=True)
class Findings:
    evidence: Evidence
    """What stands behind the calls that are not among the gaps."""
    gaps: tuple[Gap, ...]
    remarks: tuple[Gap, ...] = ()
    """Calls that the target takes, but with something to know, such as a fallback."""


@runtime_checkable
class Probes(Protocol):
    def probe(self, trial: Trial) -> Verdict:
        """Try the real tool, in the worker process. `check` passes the whole model, then single calls if it fails.

        A passing verdict's `into` names the operators that the tool left to a fallback.
        """


@runtime_checkable
class JudgesModel(Protocol):
    def judge(self, model: Captured) -> Findings:
        """Find every gap in one go, in the worker process. It takes the place of `probe`."""


@runtime_checkable
class TracesModule(Protocol):
    def judge_module(self, source: EagerModel, ranges: Ranges, folder: Path, *, quick: bool) -> Findings:
        """Find every gap of a module that `torch.export` cannot capture, in the worker process."""


@runtime_checkable
class JudgesFile(Protocol):
    def judge_file(self, runtime: str, read: Callable[[Stamp], Requirements]) -> Findings:
        """Find every gap of a model in a runtime's own format, such as a `.pte` file. `read` gives what it needs."""


@runtime_checkable
class ExportsAgain(Protocol):
    def require_whole_ranges(self, model: Captured) -> None:
        """Raise an OpcarveError if the target, though it exports again, does not serve every size in the ranges."""


@runtime_checkable
class RunsOnDevice(Protocol):
    def device(self) -> str | None:
        """The torch device on which `check` can run the calls, if this machine has one."""


def sets_onnx_flag(handler: object) -> bool:
    """A handler has this attribute if its tool captures a module with `torch.onnx.is_in_onnx_export()` true."""
    return bool(getattr(handler, "sets_onnx_flag", False))


def calls_export(handler: object) -> bool:
    """A handler has this attribute if those who use its tool capture their module with plain `torch.export`."""
    return bool(getattr(handler, "calls_export", False))


@runtime_checkable
class NeedsExtra(Protocol):
    @property
    def extra(self) -> str:
        """The extra of opcarve that installs the tool."""


@runtime_checkable
class Cacheable(Protocol):
    def identity(self) -> Sequence[str]:
        """All that verdicts depend on besides the model, torch and opcarve: the argument, the tools' versions."""


@runtime_checkable
class HasAlternatives(Protocol):
    def alternatives(self) -> Sequence[str]:
        """Neighbouring targets to try on a call that this one refuses, the most promising first."""


@runtime_checkable
class Declares(Protocol):
    def declares(self, op: str) -> Verdict:
        """What the registries say of `aten::name.overload` whatever its arguments, for the support table."""
