"""Eager's answer, which every runtime is held against, and the work that it takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from opcarve.capture.calls import op_name
from opcarve.capture.factory import failure
from opcarve.capture.model import Captured
from opcarve.capture.signature import weights
from opcarve.compare import Difference, compare
from opcarve.errors import InputError
from opcarve.records.bench import Work
from opcarve.torch_private.graphs import pytree

_LOOKUPS = ("aten::embedding", "aten::index_select", "aten::index.Tensor", "aten::slice.Tensor", "aten::select.int")


def _run(module: Any, captured: Captured) -> list[Any]:
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (captured.args, captured.kwargs))
    with torch.no_grad():
        leaves = pytree.tree_leaves(module(*args, **kwargs))
        return [leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]


def _flops(captured: Captured) -> int | None:
    try:
        # The counter has no formula for the CPU's fused attention, so it is given the two products.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            _run(captured.program.module(check_guards=False), captured)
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
    """The tensors and numbers of eager's first result. It advances a model's state, so call it in a copy."""
    try:
        expected = [leaf for leaf in _run(captured.eager, captured) if isinstance(leaf, torch.Tensor | int | float)]
    except Exception as error:
        raise InputError(f"the model fails on its example inputs: {failure(error)}; correct the examples") from error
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
