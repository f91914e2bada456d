"""Derives a target's verdicts from its list of operators and its table of decompositions, without running its tool.

A call is traced on fake tensors through the decompositions, and is supported if the target lists every part.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opcarve.capture.graph.calls import Call, op_name
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private import decompositions as tracing
from opcarve.common.torch_private.decompositions import Decompositions, fake_mode, is_composite, is_dispatched
from opcarve.common.torch_private.graphs import OpOverload, pytree, schema
from opcarve.errors import first_line
from opcarve.operators.catalog import samples
from opcarve.operators.catalog.opinfo import sample_calls
from opcarve.operators.catalog.overloads import functional_form, overload_named, written_arguments
from opcarve.operators.catalog.partial_support import combined_verdict
from opcarve.operators.catalog.samples import Sample

_BOOKKEEPING = ("python::", "aten::sym_", "aten::_assert_", "prims::_make_token", "prims::_sink_tokens")
_TORCHSCRIPT_NAMESPACES = ("aten::", "prim::", "onnx::")
"""In these namespaces the legacy ONNX exporter lists names that are no operators."""
_WITH_EFFECTS = torch.ops.higher_order.with_effects
_TRACED_TYPES = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool


def is_bookkeeping(op: str) -> bool:
    """Return whether the operator is arithmetic on sizes or one of export's own assertions, which need no kernel."""
    return op.startswith(_BOOKKEEPING)


def _has_complex_input(node: Node) -> bool:
    values = (source.meta.get("val") for source in node.all_input_nodes)
    return any(isinstance(value, torch.Tensor) and value.is_complex() for value in values)


def _parts(module: GraphModule) -> list[tuple[str, Node]]:
    """Return the operators that a traced call consists of, with their nodes and without the bookkeeping."""
    parts = []
    for node in module.graph.nodes:
        # A check, such as linalg's, is wrapped in `with_effects`.
        target = node.args[1] if node.target is _WITH_EFFECTS else node.target
        if isinstance(target, OpOverload) and not is_bookkeeping(op_name(target)):
            parts.append((op_name(target), node))
    return parts


@dataclass(frozen=True, eq=False)
class DeclaredSupport:
    """A `DeclaredSupport` holds what one target says that it has, and gives verdicts on calls and on operators."""

    has: Callable[[str], bool]
    """It says whether the target lists `aten::name.overload`."""
    decompositions: Decompositions
    missing_reason: str
    """This is the reason for a refusal, with `{}` in the place of the missing operators."""
    device: str = "cpu"
    """Calls are traced on this device. Some composite operators choose their parts by it; `meta` gives general ones."""
    functionalises: bool = True
    """The target rewrites in-place calls before it looks them up."""
    exports: bool = True
    """The target decomposes as `torch.export` does, which keeps a composite operator whole unless the table has it."""
    takes_scripts: bool = False
    """Its tool also takes TorchScript, and so can meet the operators that only TorchScript has."""
    has_complex: Callable[[str], bool] = lambda _: True
    """It says whether a listed operator also takes complex tensors."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """These operators are refused whatever the target lists, each for the given reason."""
    objection: Callable[[GraphModule, Sample], Verdict | None] | None = None
    """It looks closer at a traced sample, for a target whose kernels refuse some arguments. None is no objection."""
    objection_decides: bool = False
    """Only `objection` says whether the parts are taken, as for a target that folds constants."""
    _call_verdicts: dict[str, Verdict] = field(default_factory=dict)
    _operator_verdicts: dict[str, Verdict] = field(default_factory=dict)

    def call_verdict(self, call: Call) -> Verdict:
        """Return the verdict on one call of a model, with its own arguments."""
        op = call.node.target
        if is_bookkeeping(call.op) or self._lists(call.op):
            return Verdict("supported")
        if not isinstance(op, OpOverload):
            return self._unsupported(call.op)
        sample = samples.sample_of(call)
        key = repr((op, sample))
        if key not in self._call_verdicts:
            with self._overrides_for(op):
                verdict = self._sample_verdict(op, sample, with_objection=False)
            if verdict.status == "unknown" and not self._can_decompose(op):
                verdict = self._unsupported(call.op)
            self._call_verdicts[key] = verdict
        return self._call_verdicts[key]

    def operator_verdict(self, name: str) -> Verdict:
        """Return the verdict on `aten::name.overload` in general, which is a cell of the support table."""
        if name not in self._operator_verdicts:
            self._operator_verdicts[name] = self._look_up(name)
        return self._operator_verdicts[name]

    def _lists(self, name: str) -> bool:
        """Return whether the target has the operator. Every target sees through a wrapper such as `no_grad`'s."""
        return self.has(name) or name.startswith("higher_order::wrap")

    def _unsupported(self, name: str) -> Verdict:
        return Verdict("unsupported", reason=self.missing_reason.format(name))

    def _look_up(self, name: str) -> Verdict:
        if name in self.refused:
            return Verdict("unsupported", reason=self.refused[name])
        op = overload_named(name)
        if op is None:
            if name.startswith(_TORCHSCRIPT_NAMESPACES) and not self.takes_scripts:
                return Verdict("unknown", reason="this torch has no such operator, so no exported model calls it")
            return Verdict("supported") if self._lists(name) else self._unsupported(name)
        if self._is_listed(name, op) and not (self.objection and sample_calls(name)):
            return Verdict("supported")
        if not is_dispatched(op):
            return self._torchscript_verdict(name)
        return self._dispatched_verdict(name, op)

    def _is_computed_away(self, op: OpOverload) -> bool:
        """Return whether the operator gives a Python bool, which export computes beforehand or cannot capture."""
        return self.exports and [str(result.type) for result in schema(op).returns] == ["bool"]

    def _is_listed(self, name: str, op: OpOverload) -> bool:
        """Return whether the target lists an operator that can reach it."""
        return self.has(name) and not self._is_computed_away(op)

    def _torchscript_verdict(self, name: str) -> Verdict:
        """Return the verdict on an operator that only TorchScript has."""
        if not self.takes_scripts:
            return Verdict("unknown", reason="it is TorchScript's own, for Python values; export computes it away")
        if self.has(name.partition(".")[0]):  # A TorchScript graph does not name overloads.
            return Verdict("supported")
        return Verdict("unsupported", reason=f"only a scripted model holds it, and {self.missing_reason.format(name)}")

    def _dispatched_verdict(self, name: str, op: OpOverload) -> Verdict:
        """Return the verdict on an operator of the dispatcher, from its sample calls or else from what is listed."""
        functional = functional_form(op) if self.functionalises or is_composite(op) else None
        # A kernel that writes is taken if its functional form is, while a composite one may have other parts.
        if functional and not is_composite(op):
            verdict = self._through_functional_form(name, functional)
            if verdict.ok:
                return verdict
        verdict = self._samples_verdict(name, op)
        if verdict.status != "unknown":
            return verdict
        if self._is_listed(name, op):
            return Verdict("supported")
        if functional:
            return self._through_functional_form(name, functional)
        if not self._can_decompose(op) and not self.has(name):
            return self._unsupported(name)
        # Export traces without data too, so it refuses a real call that could not be traced here.
        if self.exports and sample_calls(name) and not self._is_computed_away(op):
            return replace(verdict, status="unsupported")
        return verdict

    def _through_functional_form(self, name: str, functional: str) -> Verdict:
        """Give an operator that writes to its arguments the verdict on its functional form."""
        verdict = self.operator_verdict(functional)
        if not verdict.ok:
            return verdict
        if self.has(name):
            return replace(verdict, status="supported", into=())
        return replace(verdict, status="decomposed", into=verdict.into or (functional,))

    def _can_decompose(self, op: OpOverload) -> bool:
        if op in self.decompositions:
            return True
        return is_composite(op) and not (self.exports and tracing.can_stay_whole(op))

    def _samples_verdict(self, name: str, op: OpOverload) -> Verdict:
        """Trace every sample call of the operator, and combine the verdicts."""
        calls = sample_calls(name)
        if not calls and self._can_decompose(op) and (default := samples.default_sample(op)):
            calls = [default]
        if not calls:
            return Verdict("unknown", reason="what it becomes depends on its arguments; check a model that calls it")
        with self._overrides_for(op):
            verdict_on = partial(self._sample_verdict, op, with_objection=True)
            # An operator with no parts is seldom rewritten, and one trace shows whether it is.
            if not self.has(name) and not self._can_decompose(op):
                verdict = verdict_on(calls[0])
                if not verdict.ok:
                    return verdict
            return combined_verdict(op, calls, verdict_on)

    @cached_property
    def _split_table(self) -> tuple[Decompositions, Decompositions]:
        """Return the overrides of composite operators, and the decompositions of the others."""
        return tracing.split_as_export_does(self.decompositions) if self.exports else ({}, self.decompositions)

    def _overrides_for(self, op: OpOverload) -> AbstractContextManager[None]:
        """Override composite operators as export does. That takes longer than a trace, so it is done only if needed."""
        calls_others = is_composite(op) or op in self.decompositions or schema(op).is_mutable
        if not self.exports or not calls_others:
            return nullcontext()
        overrides, _ = self._split_table
        return tracing.overriding_composites(overrides)

    def _sample_verdict(self, op: OpOverload, sample: Sample, *, with_objection: bool) -> Verdict:
        try:
            module = self._trace(op, sample)
        except Exception as error:
            return Verdict("unknown", reason=f"it cannot be traced without data: {first_line(error)}")
        parts = tuple(dict.fromkeys(part for part, _ in _parts(module)))
        if missing := self._missing_parts(module):
            return Verdict("unsupported", reason=self.missing_reason.format(", ".join(missing)), into=parts)
        if self.has(op_name(op)):
            verdict = Verdict("supported")
        else:
            verdict = Verdict("decomposed", reason="" if parts else "on these arguments it needs no kernel", into=parts)
        objection = self.objection(module, sample) if with_objection and parts and self.objection else None
        if objection is None:
            return verdict
        if objection.ok:
            return replace(verdict, partial=True, reason=objection.reason)
        return replace(verdict, status=objection.status, partial=objection.partial, reason=objection.reason)

    def _missing_parts(self, module: GraphModule) -> list[str]:
        if self.objection and self.objection_decides:
            return []
        missing = []
        for part, node in _parts(module):
            if not self.has(part):
                missing.append(part)
            elif _has_complex_input(node) and not self.has_complex(part):
                missing.append(f"{part} on complex tensors")
        return list(dict.fromkeys(missing))

    def _trace(self, op: OpOverload, sample: Sample) -> GraphModule:
        """Return the graph that the call becomes for this target, without the nodes whose results nothing reads."""
        sample = pytree.tree_map_only(torch.device, lambda _: torch.device(self.device), sample)
        written = written_arguments(op)

        def run(*tensors: torch.Tensor) -> Any:
            arguments = samples.with_tensors(sample, tensors)
            results = pytree.tree_leaves([samples.call(op, arguments), [arguments.get(name) for name in written]])
            return [result for result in results if isinstance(result, _TRACED_TYPES)]

        with fake_mode():
            fakes = [spec.empty(self.device) for spec in samples.specs_in(sample)]
        _, decompositions = self._split_table
        module = tracing.trace(tracing.functionalised(run) if self.functionalises else run, fakes, decompositions)
        module.graph.eliminate_dead_code(
            lambda node: node.is_impure(impure_random=False) or node.target is _WITH_EFFECTS
        )
        return module
