"""The worker's side of a check. Every kernel and every vendor's tool runs here, on the worker's copy of the model."""

import io
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch.fx import Node

from opcarve.capture import fingerprint
from opcarve.capture.graph.calls import overwritten_nodes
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
    """What to try. Calls are named by their place in the model; with no field set, it is the whole model."""

    call: int | None = None
    rewrite: rewrites.Rewrite | None = None
    without: tuple[int, ...] = ()
    no_grad: bool = False
    """Run the tool under `torch.no_grad()`, where attention picks other kernels and layouts."""

    @property
    def is_whole(self) -> bool:
        return self.call is None and not self.without


@dataclass(frozen=True)
class Description:
    signature: str
    values: str


def failure_at(stage: Stage, reason: str) -> Verdict:
    return Verdict("unsupported", "converted" if stage == "convert" else "executed", reason, stage=stage)


class Prober:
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
        model, settings = self._model, self._settings
        samples = probe_inputs(model.program, model.inputs, model.ranges)
        return SampledProgram(
            program=model.program,
            samples=samples,
            reference=model.eager,
            module=model.module,
            python_state=model.notes.python_state,
            rtol=settings.rtol,
            atol=settings.atol,
            is_whole=True,
        )

    @cached_property
    def _recordings(self) -> list[Recording]:
        examples, *others = self._whole.samples
        try:
            recordings = [record_values(self._model.program, examples)]
        except RecordingError as error:
            where = "".join(f" (at {call.site})" for call in self._model.calls if call.node is error.node)
            if self._model.module is not None and self._whole.expected:  # It raises if the module fails too.
                raise OpcarveError(f"the exported program fails though the model runs: {error}{where}") from error
            raise InputError(
                f"the model fails in eager PyTorch: {error}{where}; give inputs that it accepts"
            ) from error
        for sample in others:
            with suppress(RecordingError):
                recordings.append(record_values(self._model.program, sample))
        return recordings

    @cached_property
    def _constants(self) -> set[Node]:
        program = self._model.program
        found = with_results(call.node for call in self._model.calls if call.constant)
        return (found | weights(program).keys()) - overwritten_nodes(program.graph_module)

    def model_key(self) -> str:
        return fingerprint.model_key(self._model)

    def describe(self) -> dict[int, Description]:
        """The calls that can be tried alone. The others (assertions, sizes, dead code) go with their neighbours."""
        calls, recording = self._model.calls, self._recordings[0]
        live = set().union(*map(live_nodes, {call.node.graph for call in calls}))
        return {
            place: Description(
                fingerprint.call_signature(call.node, recording, self._constants),
                fingerprint.call_values(call.node, self._recordings),
            )
            for place, call in enumerate(calls)
            if call.node in live
            and (call.parent is None or call.parent.node in live)
            and call.node in recording
            and call.node.meta.get("val") is not None
            and not call.op.startswith(("python::", "aten::sym_"))
        }

    def _sampled(self, part: Part) -> SampledProgram:
        """Made anew for each attempt: a tool leaves marks on a program that change what the next one does."""
        calls = self._model.calls
        if part.call is not None:
            chosen = {calls[part.call].node}
        elif part.without:
            left_out = {calls[place].node for place in part.without}
            chosen = {call.node for call in calls if not call.parent and not is_uninitialised(call.node)} - left_out
        else:
            return self._whole
        program, samples = excerpt(chosen, self._recordings, self._constants)
        sampled = SampledProgram(program, samples, program.module(check_guards=False))
        sampled = replace(sampled, rtol=self._settings.rtol, atol=self._settings.atol)
        if part.rewrite and part.call is not None:
            nodes = program.graph.find_nodes(op="call_function", target=calls[part.call].node.target)
            rewrites.apply(part.rewrite, nodes[-1], program)
            _verify(sampled, program.module(check_guards=False))
        return sampled

    def attempt(self, target: str, part: Part) -> Verdict:
        handler = self._handlers[target]
        assert isinstance(handler, Probes)
        if part.is_whole and (names := self._model.notes.carried_state):
            # The user will give this tool the module, and not the program in which opcarve carries that state.
            reason = f"an exporter freezes {listed(names)}; make it a buffer, and write to it with copy_"
            return Verdict("unsupported", reason=reason, stage="wrong")
        try:
            sampled = self._sampled(part)
        except Exception as error:
            traceback.print_exc()
            return Verdict("unknown", reason=f"it cannot be tried apart from the model: {reason_for(error)}")
        stages: list[Stage] = []

        def reach(stage: Stage) -> None:
            stages.append(stage)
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
            return Verdict("unknown", reason=f"the tool could not run here: {first_line(error)}", stage=stages[-1])
        except Exception as error:
            traceback.print_exc()
            return failure_at(stages[-1], reason_for(error))

    def declared(self, target: str) -> list[Verdict]:
        return declared(self._model, self._handlers[target])

    def judge(self, target: str) -> Findings:
        handler = self._handlers[target]
        assert isinstance(handler, JudgesModel)
        return handler.judge(self._model)

    def write_rewritten(self, chosen: Mapping[int, rewrites.Rewrite], path: Path) -> None:
        """Save the model with these rewrites, and hold the saved file against eager. It spoils this worker's model."""
        model = self._model
        expected = self._whole.expected
        for place, rewrite in chosen.items():
            rewrites.apply(rewrite, model.calls[place].node, model.program)
        model.program.example_inputs = model.args, model.kwargs
        # torch's own writer aborts on a full disk, and on a path that is not UTF-8.
        torch.export.save(model.program, archive := io.BytesIO())
        try:
            path.write_bytes(archive.getbuffer())
        except OSError as error:
            raise InputError(f"cannot write in {path.parent}: {error.strerror}; choose another place") from error
        saved = capture(path)
        sampled = replace(self._whole, program=saved.program)
        for sample, outputs in expected.items():
            if problem := sampled.difference(sampled.run_eagerly(saved.eager, sample), outputs):
                raise OpcarveError(f"it differs from eager: {problem}")


def _verify(sampled: SampledProgram, rewritten: torch.nn.Module) -> None:
    for sample, outputs in sampled.expected.items():
        if problem := sampled.difference(sampled.run_eagerly(rewritten, sample), outputs):
            raise OpcarveError(f"the rewrite differs from eager: {problem}")


def declared(model: Captured, handler: Handler) -> list[Verdict]:
    """The handler's cheap verdict on each call, by the same plan that `build` and `run` make."""
    return [assignment.verdicts[0][1] for assignment in make_plan(model.calls, [handler]).assignments]
