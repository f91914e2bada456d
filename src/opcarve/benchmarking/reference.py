"""This module computes eager's outputs, with which every runtime's are compared, and counts the model's work."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from opcarve.capture.graph.calls import op_name
from opcarve.capture.graph.signature import user_outputs, weights
from opcarve.capture.model import Captured
from opcarve.common.compare import Difference, compare
from opcarve.common.records.bench import Work
from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.reference.eager import EagerReference, ReferenceEntry
from opcarve.reference.samples import EXAMPLES, Sample

_LOOKUPS = ("aten::embedding", "aten::index_select", "aten::index.Tensor", "aten::slice.Tensor", "aten::select.int")
"""These operators read only as much of a weight as they return."""


def _run_examples(captured: Captured, module: torch.nn.Module) -> list[Any]:
    """Return the leaves of what `module` gives for the captured examples, and leave its state as it was."""
    names = [str(index) for index in range(len(user_outputs(captured.program)))]
    entry = ReferenceEntry(
        program=captured.program, eager=module, python_state=captured.notes.python_state, outputs=names
    )
    reference = EagerReference({UNNAMED_ENTRY: entry})
    (result,), _ = reference.run([[Sample(inputs=captured.inputs, origin="example", label=EXAMPLES)]])
    return list(result.values.values())


def _count_flops(captured: Captured) -> int | None:
    """Return the FLOPs of one run by torch's own counter, or None if it cannot follow the model."""
    try:
        # The counter has no formula for the CPU's fused attention or oneDNN's LSTM, so they run as plain matmuls.
        without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
        with without_onednn, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            _run_examples(captured, captured.program.module(check_guards=False))
    except Exception:  # It cannot follow every higher-order operator.
        return None
    return int(counter.get_total_flops())


def _tensor_bytes(value: Any) -> int:
    return int(value.numel()) * value.element_size() if isinstance(value, torch.Tensor) else 0


def _weight_bytes_read(captured: Captured) -> int:
    """Return the bytes of the weights that a run reads. Tied weights count once, and a table only by its rows used."""
    bytes_by_address: dict[int, int] = {}
    for node, weight in weights(captured.program).items():
        if not isinstance(weight, torch.Tensor) or weight.layout != torch.strided:
            continue
        bytes_read = bytes_by_address.get(weight.data_ptr(), 0)
        for user in node.users:
            bytes_read += _tensor_bytes(user.meta.get("val") if op_name(user.target) in _LOOKUPS else weight)
        bytes_by_address[weight.data_ptr()] = min(bytes_read, _tensor_bytes(weight))
    return sum(bytes_by_address.values())


def outputs_and_work(captured: Captured) -> tuple[list[Any], Work]:
    """Return the tensors and numbers that eager gives for the examples, and the work of that call."""
    leaves = _run_examples(captured, captured.eager)
    outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor | int | float)]
    io_bytes = sum(map(_tensor_bytes, [*captured.inputs.values(), *outputs]))
    return outputs, Work(_count_flops(captured), _weight_bytes_read(captured) + io_bytes)


def _complex_from_pairs(actual: Any, expected: torch.Tensor) -> Any:
    """Return the array with complex elements if a graph format gave them as pairs of floats."""
    is_paired = expected.is_complex() and actual.dtype.kind == "f" and actual.shape == (*expected.shape, 2)
    return actual[..., 0] + 1j * actual[..., 1] if is_paired else actual


def compare_outputs(actual: Sequence[Any], expected: Sequence[Any]) -> Difference:
    """Return the largest error over all tensors, and the first one that is outside the tolerance.

    A runtime may leave out the plain numbers, and may add at the end the inputs that it wrote to.
    """
    if len(actual) < len(expected):
        expected = [leaf for leaf in expected if torch.is_tensor(leaf)]
    if len(actual) < len(expected):
        return Difference(np.inf, f"{len(actual)} outputs, but eager gives {len(expected)}")
    differences = [
        compare(_complex_from_pairs(array, tensor), tensor)
        for array, tensor in zip(actual, expected, strict=False)
        if torch.is_tensor(tensor)
    ]
    max_error = max((difference.max_error for difference in differences), default=0.0)
    for index, difference in enumerate(differences):
        if difference.problem:
            return Difference(max_error, f"output {index}: {difference.problem}")
    return Difference(max_error, None)
