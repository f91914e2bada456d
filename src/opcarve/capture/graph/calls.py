"""This module lists the calls of an exported program: its nodes before decomposition, with their source lines."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from opcarve.capture.graph.wrappers import EFFECT_WRAPPERS
from opcarve.capture.sites import GENERATED, site_of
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
_METHOD_KINDS = ("method_descriptor", "wrapper_descriptor", "method-wrapper")


@dataclass(frozen=True, eq=False)
class Call:
    """A call is one node of an exported graph, with what is known of its place in the model."""

    node: Node
    op: str
    """The operator as `aten::name.overload`, without `.default`."""
    site: Site
    written: str | None
    """The function as the model spells it, such as `torch.nn.functional.linear`."""
    constant: bool
    """Whether its value follows from weights alone, so that it can be computed before any input is known."""
    parent: "Call | None" = field(default=None, repr=False)
    """The control-flow call whose body holds this one."""
    program: ExportedProgram | None = field(default=None, repr=False)
    """The program that holds it, or None for a call that stands for an operator in general."""


def op_name(target: Any) -> str:
    """Return the name of a node's target, such as `aten::add.Tensor`, `higher_order::cond` or `python::mul`."""
    if isinstance(target, OpOverload):
        name, overload = schema(target).name, schema(target).overload_name
        return f"{name}.{overload}" if overload else name
    if isinstance(target, HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return f"python::{getattr(target, '__name__', target)}"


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


def is_random(node: Node) -> bool:
    """Return whether a call draws random numbers. Dropout and its relatives do so only when switched on."""
    if not isinstance(node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    arguments = named_arguments(node.target, node.args, node.kwargs)
    switches = [arguments[name] for name in ("train", "training", "dropout_p", "dropout") if name in arguments]
    if "train" in arguments and "p" in arguments:
        switches.append(arguments["p"])
    return all(switch is None or switch for switch in switches)


def bodies(node: Node) -> list[GraphModule]:
    """Return the subgraphs of a control-flow call."""
    owner = node.graph.owning_module
    attribute_names = [str(operand.target) for operand in node.all_input_nodes if operand.op == "get_attr"]
    attributes = [operator.attrgetter(name)(owner) for name in attribute_names]
    return [attribute for attribute in attributes if isinstance(attribute, GraphModule)]


def written_nodes(node: Node) -> list[Node]:
    """Return the operands that a call modifies in place. For control flow that writes, all of them count."""
    if not isinstance(node.target, OpOverload):
        return node.all_input_nodes if any(mutates(body) for body in bodies(node)) else []
    return _operands_named(node, [name for name, writes in aliased_arguments(node.target).items() if writes])


def viewed_nodes(node: Node) -> list[Node]:
    """Return the operands whose memory a call's result may share, by its schema. An item shares its tuple's."""
    if isinstance(node.target, OpOverload):
        return _operands_named(node, list(aliased_arguments(node.target)))
    return node.all_input_nodes if node.target is operator.getitem else []


def mutates(module: GraphModule) -> bool:
    """Return whether any call of a graph writes in place."""
    return any(written_nodes(node) for node in module.graph.nodes if node.op == "call_function")


def _operands_named(node: Node, names: list[str]) -> list[Node]:
    """Return the nodes that a call passes for some parameters of its schema."""
    assert isinstance(node.target, OpOverload)
    if not names:
        return []
    arguments = named_arguments(node.target, node.args, node.kwargs)
    operands: list[Node] = []
    torch.fx.map_arg([arguments[name] for name in names], operands.append)
    return operands


def overwritten_nodes(module: GraphModule) -> set[Node]:
    """Return every value that some call modifies in place, directly or through a view."""
    overwritten: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if node.op != "call_function":
            continue
        overwritten.update(written_nodes(node))
        if node not in overwritten:
            continue
        overwritten.update(viewed_nodes(node) if isinstance(node.target, OpOverload) else node.all_input_nodes)
    return overwritten


def _written_as(node: Node) -> str | None:
    """Return the function that the model called, from the `KIND.NAME` that export records for a node."""
    _, recorded = node.meta.get("torch_fn", ("", ""))
    kind, _, name = recorded.rpartition(".")
    if not name:
        return None
    if kind.startswith("OpOverload"):
        return f"torch.ops.{node.target}".removesuffix(".default")
    if kind in _METHOD_KINDS or name.startswith("__"):
        return f"Tensor.{name}"
    for prefix, namespace in _NAMESPACES.items():
        if name.startswith(prefix):
            return f"{namespace}.{name.removeprefix(prefix)}"
    prefers_functional = kind == "function" or name.startswith("conv") or not hasattr(torch, name)
    if prefers_functional and hasattr(torch.nn.functional, name):
        return f"torch.nn.functional.{name}"
    return f"torch.{name}"


def _site_of_node(node: Node, parent: Call | None) -> Site:
    """Return a node's site. In a body of control flow, a node with no line of its own gets its parent's."""
    module_paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    site = site_of(node.meta.get("stack_trace"), module_paths[-1] if module_paths else "")
    if parent and parent.site.file and site.file in (None, GENERATED):
        return parent.site
    return site


def _calls_in(program: ExportedProgram, module: GraphModule, weights: set[Node], parent: Call | None) -> Iterator[Call]:
    overwritten = overwritten_nodes(module)
    constants = weights - overwritten
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        is_pure = node.target is operator.getitem or (isinstance(node.target, OpOverload) and not is_random(node))
        if is_pure and node not in overwritten and constants.issuperset(node.all_input_nodes):
            constants.add(node)
        if node.target is operator.getitem:
            continue
        site = _site_of_node(node, parent)
        call = Call(node, op_name(node.target), site, _written_as(node), node in constants, parent, program)
        yield call
        for body in bodies(node):
            yield from _calls_in(program, body, set(), call)


def calls_of(program: ExportedProgram) -> tuple[Call, ...]:
    """Return every call in order. Those inside control flow come after the call that holds them."""
    signature = program.graph_signature
    updated = {spec.target for spec in signature.output_specs}
    kinds = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
    names = {spec.arg.name for spec in signature.input_specs if spec.kind in kinds and spec.target not in updated}
    weights = {node for node in program.graph.nodes if node.name in names}
    return tuple(_calls_in(program, program.graph_module, weights, None))
