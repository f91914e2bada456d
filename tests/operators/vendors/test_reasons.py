"""Tests how a vendor's error becomes one line."""

import pytest

from opcarve.operators.vendors.reasons import reason_for, tidy


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            "No ONNX function found for <OpOverload(op='prims.erf_inv', overload='default')>. Failure message: none",
            "No ONNX function found for prims::erf_inv",
        ),
        (
            "[ONNXRuntimeError] : 9 : NOT_IMPLEMENTED : Could not find Conv(11) node with name 'node_conv2d_3'",
            "Could not find Conv(11)",
        ),
        ("\nThese differ:\n  a and b\nmore", "These differ: a and b"),
    ],
)
def test_a_reason_is_one_line_without_what_varies(text, reason):
    assert tidy(text) == reason


def test_the_innermost_cause_is_the_reason():
    outer = RuntimeError("Failed to convert. Create an issue")
    outer.__cause__ = KeyError("mode")
    assert reason_for(outer) == "KeyError: 'mode'"
