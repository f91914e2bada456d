"""The calls of an exported program: its nodes before decomposition, each with its line."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from opcarve.capture.graph.wrappers import EFFECT_WRAPPERS
from opcarve.capture.sites import site_of
from opcarve.common.compare import dtype_name
from opcarve.common.records.verdicts import Site
from opcarve.common.torch_private.graphs import (
    HigherOrderOperator,
    OpOverload,
    aliased_arguments,
    named_arguments,
    pytree,
    schema,
)

_NAMESPACES = {"linalg_": "torch.linalg", "fft_": "torch.fft", "special_": "torch.special"}


@dataclass(frozen=True, eq=False)
class Call:
    node: Node
    op: str
    """`aten::name.overload`, without `.default`."""
    site: Site
    written: str | None
    constant: bool
    """Its value follows from weights alone, so it can be computed before any input is known."""
    parent: "Call | None" = field(default=None, repr=False)
    """The control-flow call whose body holds this one."""
    program: ExportedProgram | None = field(default=None, repr=False)
    """None for a call that stands for an operator in general."""


def op_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        name, overload = schema(target).name, schema(target).overload_name
        return f"{name}.{overload}" if overload else name
    if isinstance(target, HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return f"python::{getattr(target, '__name__', target)}"


def is_random(node: Node) -> bool:
    """Whether the call draws random numbers. Dropout and its relatives do only when switched on."""
    if not isinstance(node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    arguments = named_arguments(node.target, node.args, node.kwargs)
    switches = [arguments[name] for name in ("train", "training", "dropout_p", "dropout") if name in arguments]
    if "train" in arguments and "p" in arguments:
        switches.append(arguments["p"])
    return all(switch is None or switch for switch in switches)


def bodies(node: Node) -> list[GraphModule]:
    """The subgraphs of a control-flow call."""
    owner = node.graph.owning_module
    attributes = [
        operator.attrgetter(str(each.target))(owner) for each in node.all_input_nodes if each.op == "get_attr"
    ]
    return [each for each in attributes if isinstance(each, GraphModule)]


def written_nodes(node: Node) -> list[Node]:
    """The arguments that a call modifies in place."""
    if not isinstance(node.target, OpOverload):
        return node.all_input_nodes if any(mutates(body) for body in bodies(node)) else []
    return _arguments_among(node, [name for name, writes in aliased_arguments(node.target).items() if writes])


def mutates(module: GraphModule) -> bool:
    return any(written_nodes(node) for node in module.graph.nodes if node.op == "call_function")


def _arguments_among(node: Node, names: list[str]) -> list[Node]:
    assert isinstance(node.target, OpOverload)
    arguments = named_arguments(node.target, node.args, node.kwargs)
    found: list[Node] = []
    torch.fx.map_arg([arguments[name] for name in names], found.append)
    return found


def overwritten_nodes(module: GraphModule) -> set[Node]:
    """Every value that some call modifies in place, directly or through a view."""
    found: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if node.op != "call_function":
            continue
        found.update(written_nodes(node))
        if node in found and isinstance(node.target, OpOverload):
            found.update(_arguments_among(node, list(aliased_arguments(node.target))))
        elif node in found:
            found.update(node.all_input_nodes)
    return found


def _written_as(node: Node) -> str | None:
    owner, _, name = node.meta.get("torch_fn", ("", ""))[1].rpartition(".")
    if not name:
        return None
    if owner.startswith("OpOverload"):
        return f"torch.ops.{node.target}".removesuffix(".default")
    if owner in ("method_descriptor", "wrapper_descriptor", "method-wrapper") or name.startswith("__"):
        return f"Tensor.{name}"
    for prefix, namespace in _NAMESPACES.items():
        if name.startswith(prefix):
            return f"{namespace}.{name.removeprefix(prefix)}"
    in_functional = hasattr(torch.nn.functional, name) and (
        owner == "function" or name.startswith("conv") or not hasattr(torch, name)
    )
    return f"torch.nn.functional.{name}" if in_functional else f"torch.{name}"


def _walk(program: ExportedProgram, module: GraphModule, constants: set[Node], parent: Call | None) -> Iterator[Call]:
    overwritten = overwritten_nodes(module)
    constants = constants - overwritten
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        foldable = node.target is operator.getitem or (isinstance(node.target, OpOverload) and not is_random(node))
        if foldable and node not in overwritten and constants.issuperset(node.all_input_nodes):
            constants.add(node)
        if node.target is operator.getitem:
            continue
        modules = list(node.meta.get("nn_module_stack", {}).values())
        site = site_of(node.meta.get("stack_trace"), modules[-1][0] if modules else "")
        if parent and parent.site.file and site.file in (None, "<string>"):
            site = parent.site
        call = Call(node, op_name(node.target), site, _written_as(node), node in constants, parent, program)
        yield call
        for body in bodies(node):
            yield from _walk(program, body, set(), call)


def calls_of(program: ExportedProgram) -> tuple[Call, ...]:
    """Every call in order, those inside control flow after the call that holds them."""
    signature = program.graph_signature
    changed = {spec.target for spec in signature.output_specs}
    kinds = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
    weights = {spec.arg.name for spec in signature.input_specs if spec.kind in kinds and spec.target not in changed}
    return tuple(
        _walk(program, program.graph_module, {node for node in program.graph.nodes if node.name in weights}, None)
    )


def inner_op(call: Call) -> str:
    """Return the operator that really runs in a call, which decomposition may have put inside a wrapper."""
    if call.op in EFFECT_WRAPPERS:
        for argument in call.node.args:
            if isinstance(argument, OpOverload):
                return op_name(argument)
    return call.op


def dtypes_of(call: Call) -> list[str]:
    """Return the names of the dtypes of the tensors that a call takes and gives."""
    values = pytree.tree_leaves([node.meta.get("val") for node in (*call.node.all_input_nodes, call.node)])
    return sorted({dtype_name(value) for value in values if isinstance(value, torch.Tensor)})
