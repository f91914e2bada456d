"""Declares what the default ONNX exporter lists at each opset, and which calls its functions take."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch.fx import GraphModule

from opcarve.capture.graph.calls import op_name
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private import onnx_registries
from opcarve.operators.catalog.declared import DeclaredSupport
from opcarve.operators.catalog.samples import Sample
from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET, OPSETS
from opcarve.operators.vendors.reasons import reason_for

_RAISING_HELPERS = {
    "_unimplemented",
    "_onnx_unsupported",
    "_onnx_opset_unsupported",
    "_onnx_opset_unsupported_detailed",
}
_REFUSED = {
    "aten::chalf": "ONNX has no complex32",
    "aten::narrow.Tensor": "export cannot take the start from a tensor",
}
"""The exporter refuses these operators although it lists all their parts."""

_support_by_names: dict[frozenset[str], DeclaredSupport] = {}
"""Most opsets list the same operators, and so can share what was traced."""


@cache
def is_stub(function: Callable[..., Any]) -> bool:
    """Return whether a registered function does nothing but refuse: it raises before any statement can return."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    for statement in getattr(definition, "body", ()):
        value = getattr(statement, "value", None)
        callee = ast.unparse(value.func).rpartition(".")[2] if isinstance(value, ast.Call) else None
        if isinstance(statement, ast.Raise) or callee in _RAISING_HELPERS:
            return True
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return False
    return False


def _objection(opset: int, module: GraphModule, _sample: Sample) -> Verdict | None:
    """Translate a traced sample with the exporter's own functions, which refuse some arguments."""
    try:
        onnx_registries.translate(module, opset)
    except Exception as error:
        return Verdict("unsupported", reason=reason_for(error), partial=True)
    return None


@cache
def _listed_names(opset: int) -> frozenset[str]:
    by_operator = onnx_registries.exporter_functions(opset)
    return frozenset(op_name(op) for op, functions in by_operator.items() if not all(map(is_stub, functions)))


@cache
def onnx_support(opset: int) -> DeclaredSupport:
    """Return the default exporter's support at an opset."""
    names = _listed_names(opset)
    if names not in _support_by_names:
        _support_by_names[names] = DeclaredSupport(
            has=names.__contains__,
            decompositions=onnx_registries.exporter_decompositions(opset),
            missing_reason="no ONNX function for {}",
            has_complex=frozenset(map(op_name, onnx_registries.complex_operators(opset))).__contains__,
            objection=partial(_objection, opset),
            refused=_REFUSED,
        )
    return _support_by_names[names]


def opsets(op: str) -> list[int]:
    """Return the opsets at which the exporter takes the operator. Those that list the same parts share one verdict."""
    at_default = onnx_support(DEFAULT_OPSET).operator_verdict(op)

    def is_taken(opset: int) -> bool:
        differences = _listed_names(opset) ^ _listed_names(DEFAULT_OPSET)
        if differences.isdisjoint((op, *at_default.into)):
            return at_default.ok
        return onnx_support(opset).operator_verdict(op).ok

    return [opset for opset in OPSETS if is_taken(opset)]
