"""Verdicts from a list of operators and a table of decompositions, with no tool run."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from opcarve.capture.calls import Call, mutates, op_name
from opcarve.catalog.opinfo import TensorOutline, sample_arguments
from opcarve.errors import first_line
from opcarve.records.verdicts import Verdict
from opcarve.torch_private.decompositions import Decompositions, fake_mode, is_composite, is_dispatched, trace
from opcarve.torch_private.graphs import OpOverload, aliased_arguments, pytree, schema

_BOOKKEEPING = ("python::", "aten::sym_", "aten::_assert_")


def is_bookkeeping(op: str) -> bool:
    """Arithmetic on sizes and export's own assertions, which need no kernel."""
    return op.startswith(_BOOKKEEPING)


def overload_named(op: str) -> OpOverload | None:
    namespace, _, rest = op.partition("::")
    name, _, overload = rest.partition(".")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    except (AttributeError, RuntimeError):
        return None
    return found if isinstance(found, OpOverload) else None


def _functional_form(op: OpOverload) -> str | None:
    """The overload that returns what this one writes in place, or to its `out` arguments."""

    def inputs(each: OpOverload) -> list[str]:
        return [str(argument.type) for argument in schema(each).arguments if not argument.is_out]

    if not any(aliased_arguments(op).values()):
        return None
    namespace, _, name = schema(op).name.partition("::")
    name = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    others = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    same = (other for other in others if inputs(other) == inputs(op) and not any(aliased_arguments(other).values()))
    return next(map(op_name, same), None)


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


def plain_arguments(op: OpOverload) -> dict[str, Any] | None:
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


def plain_call(op: OpOverload) -> Node | None:
    """A node that calls the operator on its plain arguments, if it takes them."""
    arguments = plain_arguments(op)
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
    return node


Parts = dict[str, bool]
"""The operators of a decomposition, each with whether it is given a complex tensor."""


def _is_given_complex(node: Node) -> bool:
    values = (each.meta.get("val") for each in node.all_input_nodes)
    return any(isinstance(value, torch.Tensor) and value.is_complex() for value in values)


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
    has_complex: Callable[[str], bool] = lambda _: True
    """Whether an operator that it has also takes complex tensors."""
    limits: Mapping[str, str] = field(default_factory=dict)
    """Operators of which it takes only some calls, with which those are."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Operators that it does not take whatever it lists, with why."""
    _parts: dict[str, Parts] = field(default_factory=dict)
    _operators: dict[str, Verdict] = field(default_factory=dict)

    def of_call(self, call: Call) -> Verdict:
        if is_bookkeeping(call.op) or self.has(call.op) or call.op.startswith("higher_order::wrap"):
            return Verdict("supported")
        op = call.node.target
        if not isinstance(op, OpOverload) or not self._can_decompose(op):
            return Verdict("unsupported", reason=self.lack.format(call.op))
        try:
            return self._of_parts(self._decompose(op, *map_arg((call.node.args, call.node.kwargs), _outline)))
        except Exception as error:
            return Verdict("unknown", reason=f"its decomposition cannot be traced without data: {first_line(error)}")

    def of_operator(self, name: str) -> Verdict:
        if name not in self._operators:
            verdict = self._look_up(name)
            limits = [self.limits[each] for each in (name, *verdict.into) if each in self.limits]
            self._operators[name] = replace(verdict, reason=limits[0]) if verdict.ok and limits else verdict
        return self._operators[name]

    def _look_up(self, name: str) -> Verdict:
        if name in self.refused:
            return Verdict("unsupported", reason=self.refused[name])
        op = overload_named(name)
        if self.functional and op is not None and [str(each.type) for each in schema(op).returns] == ["bool"]:
            return Verdict("unknown", reason="it gives a Python bool, which export computes away or cannot capture")
        if self.has(name) or name.startswith("higher_order::wrap"):
            return Verdict("supported")
        if op is not None and not is_dispatched(op):
            return Verdict("unknown", reason="it is TorchScript's own, for Python values; export computes it away")
        if op is None or not self._can_decompose(op):
            return Verdict("unsupported", reason=self.lack.format(name))
        if (functional := _functional_form(op)) and (self.functional or is_composite(op)):
            verdict = self.of_operator(functional)
            return Verdict("decomposed", into=verdict.into or (functional,)) if verdict.ok else verdict
        traced = []
        with suppress(Exception):  # The guessed arguments may not suit it.
            if arguments := plain_arguments(op):
                traced.append(self._decompose(op, (), arguments))
        with suppress(Exception):  # Its parts may depend on a tensor's values.
            if sample := sample_arguments(name):
                traced.append(self._decompose(op, *sample))
        if traced:
            verdicts = [self._of_parts(parts) for parts in traced]
            return min(verdicts, key=lambda each: (each.ok, not each.into))
        return Verdict("unknown", reason="what it becomes depends on its arguments; check a model that calls it")

    def _can_decompose(self, op: OpOverload) -> bool:
        writes = self.functional and any(aliased_arguments(op).values())
        return writes or op in self.decompositions or is_composite(op)

    def _of_parts(self, parts: Parts) -> Verdict:
        missing = [
            f"{part} on complex tensors" if self.has(part) else part
            for part, is_complex in parts.items()
            if not is_bookkeeping(part) and (not self.has(part) or (is_complex and not self.has_complex(part)))
        ]
        if missing:
            return Verdict("unsupported", reason=self.lack.format(", ".join(missing)), into=tuple(parts))
        return Verdict("decomposed", reason="" if parts else "on these arguments it needs no kernel", into=tuple(parts))

    def _decompose(self, op: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> Parts:
        key = repr((op, args, kwargs))
        if key not in self._parts:
            leaves, structure = pytree.tree_flatten((args, kwargs))
            leaves = [torch.device(self.device) if isinstance(leaf, torch.device) else leaf for leaf in leaves]
            writes = self.functional and any(aliased_arguments(op).values())

            def call(*tensors: torch.Tensor) -> Any:
                given = iter([tensor.clone() for tensor in tensors] if writes else tensors)
                filled = [next(given) if isinstance(leaf, TensorOutline) else leaf for leaf in leaves]
                args, kwargs = pytree.tree_unflatten(filled, structure)
                return op(*args, **kwargs)

            with fake_mode():
                outlines = [leaf for leaf in leaves if isinstance(leaf, TensorOutline)]
                fakes = [torch.empty(each.shape, dtype=each.dtype, device=self.device) for each in outlines]
            module = trace(call, fakes, self.decompositions)
            if self.functional and mutates(module):
                module = trace(torch.func.functionalize(module), fakes, self.decompositions)
            module.graph.eliminate_dead_code()
            # Such a target makes what is written back into an argument an output of the graph.
            written_back = "aten::copy_" if self.functional else None
            parts: Parts = {}
            for node in module.graph.nodes:
                if isinstance(node.target, OpOverload) and (part := op_name(node.target)) != written_back:
                    parts[part] = parts.get(part, False) or _is_given_complex(node)
            self._parts[key] = parts
        return self._parts[key]
