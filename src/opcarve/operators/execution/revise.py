"""The copy of a program that is planned and run: scalars in Scalar overloads, and `no_grad` blocks opened."""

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
_NUMBERS = int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool


@cache
def _scalar_overload(op: OpOverload, scalars: frozenset[str]) -> OpOverload | None:
    """The overload that differs only in taking a Scalar for these arguments."""
    wanted = [(each.name, "number" if each.name in scalars else str(each.type)) for each in schema(op).arguments]
    others = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    fitting = (each for each in others if [(a.name, str(a.type)) for a in schema(each).arguments] == wanted)
    return next(filter(is_dispatched, fitting), None)


def revision(node: Node) -> OpOverload | None:
    if not isinstance(op := node.target, OpOverload) or op.namespace != "aten":
        return None
    given = map_arg(named_arguments(op, node.args, node.kwargs), lambda each: each.meta.get("val"))
    tensors = [each.name for each in schema(op).arguments if str(each.type) == "Tensor"]
    scalars = frozenset(name for name in tensors if isinstance(given[name], _NUMBERS))
    # With no tensor left, a Scalar overload would give its result another dtype.
    return _scalar_overload(op, scalars) if 0 < len(scalars) < len(tensors) else None


def _copy_nodes(module: GraphModule, graph: Graph, copies: dict[Node, Any], held: dict[str, Any], prefix: str) -> Any:
    for node in module.graph.nodes:
        if node in copies or node.op == "output":
            continue
        if node.op == "get_attr":
            if all(op_name(user.target) == "higher_order::wrap_with_set_grad_enabled" for user in node.users):
                continue
            value = operator.attrgetter(node.target)(module)
            held[prefix + node.target] = _copy_module(value) if isinstance(value, GraphModule) else value
            copies[node] = graph.create_node("get_attr", prefix + node.target, name=node.name)
        elif op_name(node.target) == "higher_order::wrap_with_set_grad_enabled":
            # Nothing here records gradients, and one call without a kernel should not hold back its whole block.
            (body,) = bodies(node)
            operands = map_arg(node.args[2:], copies.__getitem__)
            inner = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
            copies[node] = _copy_nodes(body, graph, inner, held, f"{prefix}{node.name}_")
        elif node.target is operator.getitem and isinstance(copies[node.args[0]], tuple | list):
            copies[node] = copies[node.args[0]][node.args[1]]
        else:
            copies[node] = made = graph.node_copy(node, copies.__getitem__)
            if node.op == "placeholder":
                made.name = node.name  # FX renames `input`, and the signature would no longer find it.
            if scalar := revision(made):
                made.meta[REVISED_FROM], made.target = op_name(made.target), scalar
    return map_arg(module.graph.output_node().args[0], copies.__getitem__)


def _copy_module(module: GraphModule) -> GraphModule:
    graph, held = Graph(), dict[str, Any]()
    graph.output(_copy_nodes(module, graph, {}, held, ""))
    copied = GraphModule(held, graph)
    copied.meta.update(module.meta)
    return copied


def revised(program: ExportedProgram) -> ExportedProgram:
    """Weights are shared with `program`. The examples are zeros, so that their values never reach a cache key."""
    module, signature = _copy_module(program.graph_module), copy.deepcopy(program.graph_signature)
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
    made = ExportedProgram(
        module,
        module.graph,
        signature,
        program.state_dict,
        ranges,
        program.module_call_graph[:1],
        pytree.tree_unflatten(examples, program.call_spec.in_spec),
        program.constants,
        verifiers=program.verifiers,
    )
    set_size_guards(made, size_guards(program))
    return made


def log_revisions(calls: tuple[Call, ...]) -> None:
    revisions = [
        (call.node.meta[REVISED_FROM], call.op, str(call.site)) for call in calls if REVISED_FROM in call.node.meta
    ]
    for each in dict.fromkeys(revisions):
        log.info("revised %s to %s at %s", *each)
