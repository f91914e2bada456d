"""Holds the worker's side of a check. Every kernel and vendor's tool runs here, on the worker's copy of the model."""

import io
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from opcarve.capture import fingerprint
from opcarve.capture.graph.calls import Call, overwritten_nodes
from opcarve.capture.graph.excerpt import excerpt, live_nodes, with_results
from opcarve.capture.graph.recording import Recording, RecordingError, is_uninitialised, record_values
from opcarve.capture.graph.signature import weights
from opcarve.capture.model import Captured
from opcarve.capture.pipeline import capture
from opcarve.common.cache import digest
from opcarve.common.records.verdicts import Stage, Verdict
from opcarve.common.worker import Channel
from opcarve.errors import InputError, OpcarveError, first_line, listed
from opcarve.operators.checking import rewrites
from opcarve.operators.checking.settings import Settings
from opcarve.operators.plan import Handler, make_plan
from opcarve.operators.probe import Findings, JudgesModel, Probes, Trial
from opcarve.operators.vendors.reasons import reason_for
from opcarve.reference.sampled_program import SampledProgram
from opcarve.reference.synthetic import probe_inputs


@dataclass(frozen=True)
class Part:
    """A part says what to try, and names calls by their index. With no field set, it is the whole model."""

    call: int | None = None
    """This call is tried alone."""
    rewrite: rewrites.Rewrite | None = None
    """It is applied to that call first."""
    without: tuple[int, ...] = ()
    """The model is tried without these calls, whose recorded results become inputs."""
    no_grad: bool = False
    """The tool runs under `torch.no_grad()`, where attention picks other kernels and layouts."""

    @property
    def is_whole(self) -> bool:
        """Return whether the part is the user's model itself, and no excerpt of it."""
        return self.call is None and not self.without


@dataclass(frozen=True)
class CallFingerprint:
    """A fingerprint identifies a call for the cache. Calls with equal signatures convert alike."""

    signature: str
    values: str
    """This is a digest of the values that the samples give it."""


def failure_at(stage: Stage, reason: str) -> Verdict:
    """Return the verdict on a real tool that failed at a stage."""
    return Verdict("unsupported", "converted" if stage == "convert" else "executed", reason, stage=stage)


def declared_verdicts(model: Captured, handler: Handler) -> list[Verdict]:
    """Return the handler's cheap verdict on each call, by the same plan that `run` makes."""
    return [assignment.verdict for assignment in make_plan(model.calls, [handler]).assignments]


def live_nodes_of(model: Captured) -> set[Node]:
    """Return the nodes that are no dead code, in the main graph and in the bodies of its control flow."""
    return set[Node]().union(*map(live_nodes, {call.node.graph for call in model.calls}))


def _difference_from_eager(sampled: SampledProgram, module: torch.nn.Module, expected: Mapping[int, Any]) -> str | None:
    """Return how the module's outputs first differ from the expected ones of each sample, or None if they do not."""
    for sample, outputs in expected.items():
        if problem := sampled.difference(sampled.run_eagerly(module, sample), outputs):
            return problem
    return None


class Prober:
    """The prober is the worker's service, whose public methods the parent process calls by name."""

    def __init__(
        self, model: Captured, handlers: Mapping[str, Handler], settings: Settings, folder: Path, channel: Channel
    ) -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and waiting for them would hang.
        self._model = model
        self._handlers = handlers
        self._settings = settings
        self._folder = folder
        self._channel = channel

    @cached_property
    def _whole(self) -> SampledProgram:
        model = self._model
        return SampledProgram(
            program=model.program,
            samples=probe_inputs(model.program, model.inputs, model.ranges),
            reference=model.eager,
            module=model.module,
            python_state=model.notes.python_state,
            rtol=self._settings.rtol,
            atol=self._settings.atol,
            is_whole=True,
        )

    @cached_property
    def _recordings(self) -> list[Recording]:
        """Record every call's values: first on the examples, and then on each synthetic sample that runs."""
        examples, *synthetic = self._whole.samples
        try:
            recordings = [record_values(self._model.program, examples)]
        except RecordingError as error:
            where = "".join(f" (at {call.site})" for call in self._model.calls if call.node is error.node)
            if self._model.module is not None and self._whole.expected:  # It raises if the module fails too.
                raise OpcarveError(f"the exported program fails though the model runs: {error}{where}") from error
            raise InputError(
                f"the model fails in eager PyTorch: {error}{where}; give inputs that it accepts"
            ) from error
        for sample in synthetic:
            with suppress(RecordingError):
                recordings.append(record_values(self._model.program, sample))
        return recordings

    @cached_property
    def _constants(self) -> set[Node]:
        """Return the weights and what follows from them alone, unless the model writes to it."""
        program = self._model.program
        folded = with_results(call.node for call in self._model.calls if call.constant)
        return (folded | weights(program).keys()) - overwritten_nodes(program.graph_module)

    def model_key(self) -> str:
        """Return the cache key of the whole model."""
        return fingerprint.model_key(self._model)

    def fingerprints(self) -> dict[int, CallFingerprint]:
        """Fingerprint the calls that can be tried alone. Assertions, sizes and dead code go with their neighbours."""
        recording = self._recordings[0]
        live = live_nodes_of(self._model)

        def can_stand_alone(call: Call) -> bool:
            is_live = call.node in live and (call.parent is None or call.parent.node in live)
            has_result = call.node in recording and call.node.meta.get("val") is not None
            return is_live and has_result and not call.op.startswith(("python::", "aten::sym_"))

        return {
            index: CallFingerprint(
                signature=fingerprint.call_signature(call.node, recording, self._constants),
                values=fingerprint.call_values(call.node, self._recordings),
            )
            for index, call in enumerate(self._model.calls)
            if can_stand_alone(call)
        }

    def _program_for(self, part: Part) -> SampledProgram:
        """Make the part a program of its own. Each attempt gets a new one, since a tool leaves marks on a program."""
        if part.is_whole:
            return self._whole
        calls = self._model.calls
        if part.call is not None:
            nodes = {calls[part.call].node}
        else:
            nodes = {call.node for call in calls if not call.parent and not is_uninitialised(call.node)}
            nodes -= {calls[index].node for index in part.without}
        program, samples = excerpt(nodes, self._recordings, self._constants)
        sampled = SampledProgram(
            program, samples, program.module(check_guards=False), rtol=self._settings.rtol, atol=self._settings.atol
        )
        if part.rewrite and part.call is not None:
            node = program.graph.find_nodes(op="call_function", target=calls[part.call].node.target)[-1]
            rewrites.apply(part.rewrite, node, program)
            if problem := _difference_from_eager(sampled, program.module(check_guards=False), sampled.expected):
                raise OpcarveError(f"the rewrite differs from eager: {problem}")
        return sampled

    def attempt(self, target: str, part: Part) -> Verdict:
        """Try the target's real tool on the part."""
        handler = self._handlers[target]
        assert isinstance(handler, Probes)
        if part.is_whole and (names := self._model.notes.carried_state):
            # The user will give this tool the module, and not the program in which opcarve carries that state.
            reason = f"an exporter freezes {listed(names)}; make it a buffer, and write to it with copy_"
            return Verdict("unsupported", reason=reason, stage="wrong")
        try:
            sampled = self._program_for(part)
        except Exception as error:
            traceback.print_exc()
            return Verdict("unknown", reason=f"it cannot be tried apart from the model: {reason_for(error)}")
        return self._probe(handler, sampled, part)

    def _probe(self, handler: Probes, sampled: SampledProgram, part: Part) -> Verdict:
        """Call the handler's `probe`, and turn what it raises into a verdict at the stage that it had reached."""
        reached: list[Stage] = []

        def reach(stage: Stage) -> None:
            reached.append(stage)
            self._channel.announce(stage)

        folder = self._folder / digest(repr(part))
        folder.mkdir(exist_ok=True)
        reach("convert")
        try:
            with torch.set_grad_enabled(not part.no_grad):
                return handler.probe(Trial(sampled, folder, reach, self._channel.printed))
        except InputError as error:
            if part.is_whole:
                raise
            return Verdict("unknown", reason=f"it cannot be tried apart from the model: {error}")
        except (ImportError, OSError, MemoryError) as error:
            traceback.print_exc()
            return Verdict("unknown", reason=f"the tool could not run here: {first_line(error)}", stage=reached[-1])
        except Exception as error:
            traceback.print_exc()
            return failure_at(reached[-1], reason_for(error))

    def declared(self, target: str) -> list[Verdict]:
        """Return the target's cheap verdict on each call."""
        return declared_verdicts(self._model, self._handlers[target])

    def judge(self, target: str) -> Findings:
        """Return the findings of a handler that sees all the gaps at once."""
        handler = self._handlers[target]
        assert isinstance(handler, JudgesModel)
        return handler.judge(self._model)

    def write_rewritten(self, chosen: Mapping[int, rewrites.Rewrite], path: Path) -> None:
        """Save the model with these rewrites, and compare the saved file with eager. It spoils this worker's model."""
        model = self._model
        expected = self._whole.expected  # It is computed before the program changes.
        for index, rewrite in chosen.items():
            rewrites.apply(rewrite, model.calls[index].node, model.program)
        model.program.example_inputs = model.args, model.kwargs
        # torch's own writer aborts on a full disk, and on a path that is not UTF-8.
        archive = io.BytesIO()
        torch.export.save(model.program, archive)
        try:
            path.write_bytes(archive.getbuffer())
        except OSError as error:
            raise InputError(f"cannot write in {path.parent}: {error.strerror}; choose another place") from error
        saved = capture(path)
        if problem := _difference_from_eager(replace(self._whole, program=saved.program), saved.eager, expected):
            raise OpcarveError(f"it differs from eager: {problem}")
