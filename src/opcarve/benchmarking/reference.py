"""Eager's answer, which every runtime is held against, and the work that it takes."""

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


def _answer(captured: Captured, eager: torch.nn.Module) -> list[Any]:
    names = [str(place) for place in range(len(user_outputs(captured.program)))]
    entry = ReferenceEntry(
        program=captured.program, eager=eager, python_state=captured.notes.python_state, outputs=names
    )
    oracle = EagerReference({UNNAMED_ENTRY: entry})
    (answer,), _ = oracle.run([[Sample(inputs=captured.inputs, origin="example", label=EXAMPLES)]])
    return list(answer.values.values())


def _flops(captured: Captured) -> int | None:
    try:
        # The counter has no formula for the CPU's fused attention or oneDNN's LSTM, so it is given their products.
        plain = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
        with plain, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            _answer(captured, captured.program.module(check_guards=False))
    except Exception:  # It cannot follow every higher-order operator.
        return None
    return int(counter.get_total_flops())


def _bytes(value: Any) -> int:
    return int(value.numel()) * value.element_size() if isinstance(value, torch.Tensor) else 0


def _weight_bytes(captured: Captured) -> int:
    """Of a table, only the rows that are looked up count; tied weights count once."""
    read: dict[int, int] = {}
    for node, weight in weights(captured.program).items():
        if isinstance(weight, torch.Tensor) and weight.layout == torch.strided:
            parts = (user.meta.get("val") if op_name(user.target) in _LOOKUPS else weight for user in node.users)
            address = weight.data_ptr()
            read[address] = min(read.get(address, 0) + sum(map(_bytes, parts)), _bytes(weight))
    return sum(read.values())


def reference(captured: Captured) -> tuple[list[Any], Work]:
    """The tensors and numbers of the oracle's answer to the examples, and the work of that call."""
    expected = [leaf for leaf in _answer(captured, captured.eager) if isinstance(leaf, torch.Tensor | int | float)]
    moved = sum(map(_bytes, [*captured.inputs.values(), *expected]))
    return expected, Work(_flops(captured), _weight_bytes(captured) + moved)


def _like(actual: Any, expected: torch.Tensor) -> Any:
    """Graph formats hold a complex number as a pair."""
    paired = expected.is_complex() and actual.dtype.kind == "f" and actual.shape == (*expected.shape, 2)
    return actual[..., 0] + 1j * actual[..., 1] if paired else actual


def difference(actual: Sequence[Any], expected: Sequence[Any]) -> Difference:
    """Over all tensors. A runtime may leave out the plain numbers, and add the inputs that it wrote to at the end."""
    if len(actual) < len(expected):
        expected = [leaf for leaf in expected if torch.is_tensor(leaf)]
    if len(actual) < len(expected):
        return Difference(np.inf, f"{len(actual)} outputs, but eager gives {len(expected)}")
    found = [
        compare(_like(got, want), want) for got, want in zip(actual, expected, strict=False) if torch.is_tensor(want)
    ]
    problems = (f"output {place}: {each.problem}" for place, each in enumerate(found) if each.problem)
    return Difference(max((each.max_error for each in found), default=0.0), next(problems, None))
