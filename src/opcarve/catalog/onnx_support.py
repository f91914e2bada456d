"""What each ONNX exporter lists, at each opset."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import cache
from typing import Any

from opcarve.capture.calls import op_name
from opcarve.catalog.declared import Declared
from opcarve.catalog.opsets import LEGACY_OPSETS, opset_text
from opcarve.records.ops import Symbolic
from opcarve.records.verdicts import Verdict
from opcarve.torch_private import onnx_registries

_REFUSALS = {"_unimplemented", "_onnx_unsupported", "_onnx_opset_unsupported", "_onnx_opset_unsupported_detailed"}
LIMITS = {
    "aten::amax": "only with dim",
    "aten::amin": "only with dim",
    "aten::scaled_dot_product_attention": "only with four axes",
    "aten::unique_consecutive": "only on int32 and int64",
}
"""What the default exporter lists, and yet refuses on a sample of OpInfo's. `make green` finds them."""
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


_BY_NAMES: dict[frozenset[str], Declared] = {}


@cache
def exporter(opset: int) -> Declared:
    functions = onnx_registries.exporter_functions(opset)
    names = frozenset(op_name(op) for op, found in functions.items() if not all(map(is_stub, found)))
    if names not in _BY_NAMES:  # Most opsets list the same operators, and can share what was traced.
        _BY_NAMES[names] = Declared(
            names.__contains__,
            onnx_registries.exporter_decompositions(opset),
            "no ONNX function for {}",
            has_complex=frozenset(map(op_name, onnx_registries.complex_operators(opset))).__contains__,
            limits=LIMITS,
            refused=REFUSED,
        )
    return _BY_NAMES[names]


def _legacy_function(op: str, opset: int) -> Callable[..., Any] | None:
    """The legacy exporter looks a name up without its overload, and takes `relu_` for `relu`."""
    name = op.partition(".")[0]
    functional = name.removesuffix("_")
    return onnx_registries.legacy_function(name, opset) or onnx_registries.legacy_function(functional, opset)


def legacy_opsets(op: str) -> list[int]:
    return [opset for opset in LEGACY_OPSETS if (found := _legacy_function(op, opset)) and not is_stub(found)]


def legacy_verdict(op: str, opset: int) -> Verdict:
    opsets = legacy_opsets(op)
    if opset in opsets:
        return Verdict("supported")
    if opsets:
        return Verdict("unsupported", reason=f"converted only at opset {opset_text(opsets)}")
    stub = any(_legacy_function(op, each) for each in LEGACY_OPSETS)
    return Verdict("unsupported", reason="its symbolic function only raises" if stub else "no conversion at any opset")


def legacy_symbolic(op: str, opset: int) -> Symbolic | None:
    """The symbolic function's own parameters at this opset, or else at the newest that has one."""
    found = [each for at in (opset, *reversed(LEGACY_OPSETS)) if (each := _legacy_function(op, at))]
    if not found:
        return None
    function = next((each for each in found if not is_stub(each)), found[0])
    required, optional = [], []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            optional.append(str(parameter.replace(annotation=parameter.empty)))
        elif parameter.default is not parameter.empty:
            optional.append(f"{parameter.name}={parameter.default!r}")
        elif place:  # The first is the graph being built.
            required.append(parameter.name)
    return Symbolic(tuple(required), tuple(optional))
