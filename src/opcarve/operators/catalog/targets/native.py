"""Declares what the native compiler takes of an operator in general, by decomposing and lowering its sample calls."""

from functools import cache

import torch
from torch.fx import GraphModule

from opcarve.capture.graph.calls import op_name
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private.decompositions import core_decompositions
from opcarve.common.torch_private.graphs import OpOverload
from opcarve.errors import first_line
from opcarve.native import support
from opcarve.native.frontend.decompose import decomposition_table
from opcarve.native.lowering import REWRITES
from opcarve.operators.catalog.declared import DeclaredSupport, is_bookkeeping
from opcarve.operators.catalog.overloads import overload_named
from opcarve.operators.catalog.partial_support import ONLY_CONSTANTS
from opcarve.operators.catalog.samples import Sample, specs_in


def _has_lowering(name: str) -> bool:
    op = overload_named(name)
    return op is not None and support.has_lowering(op)


def _without_lowering(module: GraphModule) -> list[str]:
    names = [op_name(node.target) for node in module.graph.nodes if isinstance(node.target, OpOverload)]
    return [name for name in dict.fromkeys(names) if not _has_lowering(name) and not is_bookkeeping(name)]


def _objection(module: GraphModule, sample: Sample) -> Verdict | None:
    """Lower a traced sample, and if that fails, again with every tensor but the first as a constant."""
    constants = {index: spec.filled() for index, spec in enumerate(specs_in(sample)) if index > 0}
    try:
        reason = support.refusal(module, {})
        if reason is None:
            return None
        if constants and support.refusal(module, constants) is None:
            return Verdict("supported", reason=ONLY_CONSTANTS)
        if reason == "no native kernel":
            reason += f" for {', '.join(_without_lowering(module))}"
    except Exception as error:
        reason = f"it cannot be lowered: {first_line(error)}"
    return Verdict("unsupported", reason=reason, partial=not _without_lowering(module))


@cache
def native_support() -> DeclaredSupport:
    """Return the native compiler's support, for the support table. A model's calls are lowered themselves."""
    # As in a build, a random operator is not taken apart further than core ATen or its own rewrite takes it.
    table = {
        op: function
        for op, function in decomposition_table().items()
        if op in core_decompositions() or op in REWRITES or torch.Tag.nondeterministic_seeded not in op.tags
    }
    return DeclaredSupport(
        _has_lowering, table, "no native kernel for {}", objection=_objection, objection_decides=True
    )
