"""Makes the copy of a program that is planned, with scalars in Scalar overloads and `no_grad` blocks inlined."""

import copy
import dataclasses
import logging
import operator
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node, map_arg

from opcarve.capture.graph.calls import Call, bodies, op_name
from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.partition import example_value
from opcarve.common.torch_private.decompositions import is_dispatched
from opcarve.common.torch_private.graphs import OpOverload, named_arguments, pytree, schema
from opcarve.common.torch_private.programs import set_size_guards
from opcarve.common.torch_private.symbolic_sizes import size_guards

log = logging.getLogger(__name__)

REVISED_FROM = "opcarve_revised_from"
"""Under this key, a revised node's `meta` has the overload that the model called."""
_NUMBERS = int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool
_GRAD_MODE_BLOCK = "higher_order::wrap_with_set_grad_enabled"


def _argument_types(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema(op).arguments]


@cache
def _scalar_overload(op: OpOverload, scalars: frozenset[str]) -> OpOverload | None:
    """Return the overload that differs only in taking a Scalar for these arguments."""
    wanted = [(name, "number" if name in scalars else type_name) for name, type_name in _argument_types(op)]
    for overload_name in op.overloadpacket.overloads():
        overload: OpOverload = getattr(op.overloadpacket, overload_name)
        if _argument_types(overload) == wanted and is_dispatched(overload):
            return overload
    return None


def _revision(node: Node) -> OpOverload | None:
    """Return the Scalar overload for an ATen call that gives a number in the place of a tensor."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return None
    values = map_arg(named_arguments(op, node.args, node.kwargs), lambda source: source.meta.get("val"))
    tensors = [name for name, type_name in _argument_types(op) if type_name == "Tensor"]
    scalars = frozenset(name for name in tensors if isinstance(values[name], _NUMBERS))
    # With no tensor left, a Scalar overload would give its result another dtype.
    return _scalar_overload(op, scalars) if 0 < len(scalars) < len(tensors) else None


def _copy_nodes(
    module: GraphModule, graph: Graph, copies: dict[Node, Any], attributes: dict[str, Any], prefix: str
) -> Any:
    """Copy a module's nodes into `graph`, revised, and return its outputs there.

    `copies` has the nodes that exist already, and `attributes` receives the module's, each named with `prefix`.
    """
    for node in module.graph.nodes:
        if node in copies or node.op == "output":
            continue
        if node.op == "get_attr":
            if all(op_name(user.target) == _GRAD_MODE_BLOCK for user in node.users):
                continue
            value = operator.attrgetter(node.target)(module)
            attributes[prefix + node.target] = _copy_module(value) if isinstance(value, GraphModule) else value
            copies[node] = graph.create_node("get_attr", prefix + node.target, name=node.name)
        elif op_name(node.target) == _GRAD_MODE_BLOCK:
            # Nothing here records gradients, and one call without a kernel should not hold back its whole block.
            (body,) = bodies(node)
            _mode, _body, *operands = node.args
            placeholders = body.graph.find_nodes(op="placeholder")
            body_copies = dict(zip(placeholders, map_arg(operands, copies.__getitem__), strict=True))
            copies[node] = _copy_nodes(body, graph, body_copies, attributes, f"{prefix}{node.name}_")
        elif node.target is operator.getitem and isinstance(copies[node.args[0]], tuple | list):
            inlined_block, index = node.args
            copies[node] = copies[inlined_block][index]
        else:
            copies[node] = _copy_node(node, graph, copies)
    return map_arg(module.graph.output_node().args[0], copies.__getitem__)


def _copy_node(node: Node, graph: Graph, copies: dict[Node, Any]) -> Node:
    new_node = graph.node_copy(node, copies.__getitem__)
    if node.op == "placeholder":
        new_node.name = node.name  # FX renames `input`, and the signature would no longer find it.
    if overload := _revision(new_node):
        new_node.meta[REVISED_FROM] = op_name(new_node.target)
        new_node.target = overload
    return new_node


def _copy_module(module: GraphModule) -> GraphModule:
    graph = Graph()
    attributes: dict[str, Any] = {}
    graph.output(_copy_nodes(module, graph, {}, attributes, ""))
    new_module = GraphModule(attributes, graph)
    new_module.meta.update(module.meta)
    return new_module


def revised(program: ExportedProgram) -> ExportedProgram:
    """Return the revised copy, which shares the weights. Its examples are zeroed, so cache keys ignore their values."""
    module = _copy_module(program.graph_module)
    signature = copy.deepcopy(program.graph_signature)
    results: Any = module.graph.output_node().args[0]
    for spec, result in zip(signature.output_specs, results, strict=True):
        if isinstance(result, Node):
            spec.arg = dataclasses.replace(spec.arg, name=result.name)
    # As in torch's own check, a lower limit of 2 is tracing's assumption, and not the model's.
    ranges = {
        size: type(limits)(1, limits.upper) if limits.lower == 2 else limits
        for size, limits in program.range_constraints.items()
    }
    examples = [example_value(node.meta.get("val")) for node in user_inputs(program)]
    new_program = ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=signature,
        state_dict=program.state_dict,
        range_constraints=ranges,
        module_call_graph=program.module_call_graph[:1],
        example_inputs=pytree.tree_unflatten(examples, program.call_spec.in_spec),
        constants=program.constants,
        verifiers=program.verifiers,
    )
    set_size_guards(new_program, size_guards(program))
    return new_program


def log_revisions(calls: tuple[Call, ...]) -> None:
    """Log each distinct revision with its source line."""
    revisions = [
        (call.node.meta[REVISED_FROM], call.op, str(call.site)) for call in calls if REVISED_FROM in call.node.meta
    ]
    for old_op, new_op, site in dict.fromkeys(revisions):
        log.info("revised %s to %s at %s", old_op, new_op, site)
