"""What the default ONNX exporter lists at each opset, and which calls its functions take."""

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
from opcarve.operators.catalog.declared import Declared
from opcarve.operators.catalog.samples import Sample
from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET, OPSETS
from opcarve.operators.vendors.reasons import reason_for

_REFUSALS = {"_unimplemented", "_onnx_unsupported", "_onnx_opset_unsupported", "_onnx_opset_unsupported_detailed"}
REFUSED = {
    "aten::chalf": "ONNX has no complex32",
    "aten::narrow.Tensor": "export cannot take the start from a tensor",
}
"""What it refuses although it lists all the parts."""


@cache
def is_stub(function: Callable[..., Any]) -> bool:
    """Whether a registered function does nothing but refuse."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    for statement in getattr(definition, "body", ()):
        value = getattr(statement, "value", None)
        called = ast.unparse(value.func).rpartition(".")[2] if isinstance(value, ast.Call) else None
        if isinstance(statement, ast.Raise) or called in _REFUSALS:
            return True
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return False
    return False


def _objection(opset: int, module: GraphModule, _sample: Sample) -> Verdict | None:
    try:
        onnx_registries.translate(module, opset)
    except Exception as error:
        return Verdict("unsupported", reason=reason_for(error), partial=True)
    return None


_BY_NAMES: dict[frozenset[str], Declared] = {}


@cache
def exporter(opset: int) -> Declared:
    names = _listed(opset)
    if names not in _BY_NAMES:  # Most opsets list the same operators, and can share what was traced.
        _BY_NAMES[names] = Declared(
            names.__contains__,
            onnx_registries.exporter_decompositions(opset),
            "no ONNX function for {}",
            has_complex=frozenset(map(op_name, onnx_registries.complex_operators(opset))).__contains__,
            objection=partial(_objection, opset),
            refused=REFUSED,
        )
    return _BY_NAMES[names]


@cache
def _listed(opset: int) -> frozenset[str]:
    functions = onnx_registries.exporter_functions(opset)
    return frozenset(op_name(op) for op, found in functions.items() if not all(map(is_stub, found)))


def opsets(op: str) -> list[int]:
    """The opsets at which the exporter takes the operator. Those that list the same parts share one verdict."""
    usual = exporter(DEFAULT_OPSET).of_operator(op)

    def takes(opset: int) -> bool:
        is_same = (_listed(opset) ^ _listed(DEFAULT_OPSET)).isdisjoint((op, *usual.into))
        return usual.ok if is_same else exporter(opset).of_operator(op).ok

    return [opset for opset in OPSETS if takes(opset)]
