"""Verdicts from a list of operators and a table of decompositions, with no tool run."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from opcarve.capture.graph.calls import Call, op_name
from opcarve.common.records.verdicts import Site, Verdict
from opcarve.common.torch_private import decompositions as tracing
from opcarve.common.torch_private.decompositions import Decompositions, fake_mode, is_composite, is_dispatched
from opcarve.common.torch_private.graphs import OpOverload, aliased_arguments, pytree, schema
from opcarve.errors import first_line
from opcarve.operators.catalog import samples
from opcarve.operators.catalog.opinfo import sample_calls
from opcarve.operators.catalog.overloads import functional_form, overload_named
from opcarve.operators.catalog.partial_support import combined
from opcarve.operators.catalog.samples import Sample, TensorOutline

_BOOKKEEPING = ("python::", "aten::sym_", "aten::_assert_", "prims::_make_token", "prims::_sink_tokens")
_TORCHSCRIPTS = ("aten::", "prim::", "onnx::")
"""The namespaces in which the legacy ONNX exporter has names that are no operators."""
_WITH_EFFECTS = torch.ops.higher_order.with_effects
_TRACED_VALUES = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool


def is_bookkeeping(op: str) -> bool:
    """Arithmetic on sizes and export's own assertions, which need no kernel."""
    return op.startswith(_BOOKKEEPING)


def _outline(node: Node) -> Any:
    """A value without its data, and with a number for each symbolic size."""

    def number(value: Any) -> Any:
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        return 2 if value.node.hint is None else value.node.hint

    value = node.meta.get("val")
    return (
        TensorOutline(tuple(map(number, value.shape)), value.dtype)
        if isinstance(value, torch.Tensor)
        else number(value)
    )


def sample_of(call: Call) -> Sample:
    assert isinstance(call.node.target, OpOverload)
    args, kwargs = map_arg((call.node.args, call.node.kwargs), _outline)
    return samples.by_name(call.node.target, args, kwargs)


def _plain_arguments(op: OpOverload) -> dict[str, Any] | None:
    """Arguments that suit most operators on matrices and numbers, or None if this one requires anything else."""
    # TorchScript's own operators and some in-place ones crash on fake tensors of the wrong kind.
    if not is_dispatched(op) or any(aliased_arguments(op).values()):
        return None
    usual = {"Tensor": TensorOutline((2, 2), torch.float32), "number": 1, "float": 1.0, "bool": False}
    found = {}
    for argument in schema(op).arguments:
        if not argument.has_default_value():
            kind = str(argument.type)
            if kind not in usual and (argument.name, kind) != ("dim", "int"):
                return None
            found[argument.name] = usual.get(kind, 0)
    return found if any(isinstance(value, TensorOutline) for value in found.values()) else None


def plain_call(op: OpOverload) -> Call | None:
    """A call of the operator on its plain arguments, if it takes them."""
    arguments = _plain_arguments(op)
    if arguments is None:
        return None
    graph, values, nodes = Graph(), {}, {}
    try:
        with fake_mode():
            for name, value in arguments.items():
                values[name] = nodes[name] = value
                if isinstance(value, TensorOutline):
                    nodes[name] = graph.placeholder(f"given_{name}")
                    values[name] = nodes[name].meta["val"] = torch.empty(value.shape, dtype=value.dtype)
            result = op(**values)
    except Exception:
        return None
    named = {each.name: nodes.pop(each.name) for each in schema(op).arguments if each.kwarg_only and each.name in nodes}
    node = graph.call_function(op, tuple(nodes.values()), named)
    node.meta["val"] = result
    graph.output(node)
    GraphModule(torch.nn.Module(), graph)  # It makes itself the graph's owner.
    return Call(node, op_name(op), Site(None, None, ""), None, constant=False)


def _is_given_complex(node: Node) -> bool:
    values = (source.meta.get("val") for source in node.all_input_nodes)
    return any(isinstance(value, torch.Tensor) and value.is_complex() for value in values)


def _parts(module: GraphModule) -> list[tuple[str, Node]]:
    """The operators that a traced call consists of. A check, such as linalg's, is wrapped in `with_effects`."""
    targets = [(node.args[1] if node.target is _WITH_EFFECTS else node.target, node) for node in module.graph.nodes]
    return [(op_name(target), node) for target, node in targets if isinstance(target, OpOverload)]


@dataclass(frozen=True, eq=False)
class Declared:
    """What one target says that it has."""

    has: Callable[[str], bool]
    decompositions: Decompositions
    lack: str
    """The reason for a refusal, with `{}` for the operators."""
    device: str = "cpu"
    """Some composite operators choose their parts by device; `meta` gives the general ones."""
    functional: bool = True
    """Whether the target rewrites in-place calls before it looks them up."""
    exports: bool = True
    """Whether it decomposes as `torch.export` does, which keeps a composite operator whole unless the table has it."""
    takes_scripts: bool = False
    """Whether its tool also takes TorchScript, and so can meet the operators that only TorchScript has."""
    has_complex: Callable[[str], bool] = lambda _: True
    """Whether an operator that it has also takes complex tensors."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Operators that it does not take whatever it lists, with why."""
    objection: Callable[[GraphModule, Sample], Verdict | None] | None = None
    """A closer look at a traced sample, for a target whose kernels refuse some arguments. None is no objection."""
    objection_decides: bool = False
    """Whether `objection` alone says if the parts are taken, as for a target that computes constants beforehand."""
    _calls: dict[str, Verdict] = field(default_factory=dict)
    _operators: dict[str, Verdict] = field(default_factory=dict)

    def of_call(self, call: Call) -> Verdict:
        op = call.node.target
        if is_bookkeeping(call.op) or self._lists(call.op):
            return Verdict("supported")
        if not isinstance(op, OpOverload):
            return self._lacks(call.op)
        sample = sample_of(call)
        if (key := repr((op, sample))) not in self._calls:
            with self._tracing(op):
                verdict = self._of_sample(op, sample, closely=False)
            is_settled = verdict.status != "unknown" or self._can_decompose(op)
            self._calls[key] = verdict if is_settled else self._lacks(call.op)
        return self._calls[key]

    def of_operator(self, name: str) -> Verdict:
        if name not in self._operators:
            self._operators[name] = self._look_up(name)
        return self._operators[name]

    def _lists(self, name: str) -> bool:
        return self.has(name) or name.startswith("higher_order::wrap")

    def _lacks(self, name: str) -> Verdict:
        return Verdict("unsupported", reason=self.lack.format(name))

    def _look_up(self, name: str) -> Verdict:
        op = overload_named(name)
        if name in self.refused:
            return Verdict("unsupported", reason=self.refused[name])
        if op is None and name.startswith(_TORCHSCRIPTS) and not self.takes_scripts:
            return Verdict("unknown", reason="this torch has no such operator, so no exported model calls it")
        if op is None:
            return Verdict("supported") if self._lists(name) else self._lacks(name)
        # Export computes a Python bool away, or cannot capture it, so a target's list says nothing of such a call.
        gives_bool = self.exports and [str(result.type) for result in schema(op).returns] == ["bool"]
        is_listed = self.has(name) and not gives_bool
        if is_listed and not (self.objection and sample_calls(name)):
            return Verdict("supported")
        if not is_dispatched(op):
            if not self.takes_scripts:
                return Verdict("unknown", reason="it is TorchScript's own, for Python values; export computes it away")
            if self.has(name.partition(".")[0]):  # A TorchScript graph does not name overloads.
                return Verdict("supported")
            return Verdict("unsupported", reason=f"only a scripted model holds it, and {self.lack.format(name)}")
        functional = functional_form(op) if self.functional or is_composite(op) else None
        # A kernel that writes is taken if its functional form is, while a composite one may have other parts.
        if functional and not is_composite(op) and (verdict := self._as_functional(name, functional)).ok:
            return verdict
        verdict = self._of_samples(name, op)
        if verdict.status != "unknown":
            return verdict
        if is_listed:
            return Verdict("supported")
        if functional:
            return self._as_functional(name, functional)
        if not self._can_decompose(op) and not self.has(name):
            return self._lacks(name)
        # Export traces without data too, so it refuses a real call that could not be traced here.
        is_refused = self.exports and sample_calls(name) and not gives_bool
        return replace(verdict, status="unsupported") if is_refused else verdict

    def _as_functional(self, name: str, functional: str) -> Verdict:
        verdict = self.of_operator(functional)
        if not verdict.ok:
            return verdict
        if self.has(name):
            return replace(verdict, status="supported", into=())
        return replace(verdict, status="decomposed", into=verdict.into or (functional,))

    def _can_decompose(self, op: OpOverload) -> bool:
        return op in self.decompositions or (is_composite(op) and not (self.exports and tracing.can_stay_whole(op)))

    def _of_samples(self, name: str, op: OpOverload) -> Verdict:
        calls = sample_calls(name) or list(filter(None, [_plain_arguments(op)] if self._can_decompose(op) else []))
        if not calls:
            return Verdict("unknown", reason="what it becomes depends on its arguments; check a model that calls it")
        with self._tracing(op):
            judge = partial(self._of_sample, op, closely=True)
            # An operator with no parts is seldom rewritten, and one trace shows whether it is.
            if not (self.has(name) or self._can_decompose(op)) and not (first := judge(calls[0])).ok:
                return first
            return combined(op, calls, judge)

    @cached_property
    def _tables(self) -> tuple[Decompositions, Decompositions]:
        """The overrides of composite operators, and the decompositions of the others."""
        return tracing.split_as_export_does(self.decompositions) if self.exports else ({}, self.decompositions)

    def _tracing(self, op: OpOverload) -> AbstractContextManager[None]:
        """Overriding takes longer than a trace, so it is left out for an operator that calls no others."""
        calls_others = is_composite(op) or op in self.decompositions or schema(op).is_mutable
        if not self.exports or not calls_others:
            return nullcontext()
        return tracing.overriding_composites(self._tables[0])

    def _of_sample(self, op: OpOverload, sample: Sample, *, closely: bool) -> Verdict:
        try:
            module = self._traced(op, sample)
        except Exception as error:
            return Verdict("unknown", reason=f"it cannot be traced without data: {first_line(error)}")
        parts = tuple(dict.fromkeys(part for part, _ in _parts(module) if not is_bookkeeping(part)))
        if missing := self._missing(module):
            return Verdict("unsupported", reason=self.lack.format(", ".join(missing)), into=parts)
        if self.has(op_name(op)):
            verdict = Verdict("supported")
        else:
            verdict = Verdict("decomposed", reason="" if parts else "on these arguments it needs no kernel", into=parts)
        if closely and parts and self.objection and (objection := self.objection(module, sample)):
            status = verdict.status if objection.ok else objection.status
            return replace(verdict, status=status, partial=objection.ok or objection.partial, reason=objection.reason)
        return verdict

    def _missing(self, module: GraphModule) -> list[str]:
        missing = []
        for part, node in _parts(module):
            if is_bookkeeping(part) or (self.objection and self.objection_decides):
                continue
            if not self.has(part):
                missing.append(part)
            elif _is_given_complex(node) and not self.has_complex(part):
                missing.append(f"{part} on complex tensors")
        return list(dict.fromkeys(missing))

    def _traced(self, op: OpOverload, sample: Sample) -> GraphModule:
        """The operators that the call becomes for this target, without those whose results nothing reads."""
        sample = pytree.tree_map_only(torch.device, lambda _: torch.device(self.device), sample)
        written = [name for name, writes in aliased_arguments(op).items() if writes]

        def run(*tensors: torch.Tensor) -> Any:
            arguments = samples.with_tensors(sample, tensors)
            results = pytree.tree_leaves([samples.call(op, arguments), [arguments.get(name) for name in written]])
            return [result for result in results if isinstance(result, _TRACED_VALUES)]

        with fake_mode():
            outlines = samples.outlines_in(sample)
            fakes = [torch.empty(outline.shape, dtype=outline.dtype, device=self.device) for outline in outlines]
        module = tracing.trace(tracing.functionalised(run) if self.functional else run, fakes, self._tables[1])
        module.graph.eliminate_dead_code(
            lambda node: node.is_impure(impure_random=False) or node.target is _WITH_EFFECTS
        )
        return module
