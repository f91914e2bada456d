"""Second opinions from a model's exported programs: as they are, in float64, and with ties broken another way.

The programs stand in for the module because a module cannot be put into float64 from outside: its code may cast to
float32, or take constants from its tensors' dtype. Each run works on its own copy of the weights and state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from opcarve.capture.calls import op_name
from opcarve.capture.sites import site_of
from opcarve.compare import as_array, typical_magnitude
from opcarve.errors import first_line
from opcarve.reference.oracle import Oracle, Outcome
from opcarve.reference.samples import Sample
from opcarve.reference.tolerance import rtol_by_node
from opcarve.torch_private.graphs import OpOverload, named_arguments, pytree

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_READ_BITS = ("aten::view.dtype", "aten::view_copy.dtype", "aten::nextafter")
"""In float64 these would compute something else, not the same thing more exactly."""
_ORDER = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min", "median", "kthvalue", "max_pool2d_with_indices")
_THRESHOLDS = ("gt", "ge", "lt", "le", "round", "floor", "ceil", "trunc", "sign", "bucketize", "searchsorted")
_DECISIONS = frozenset(f"aten::{name}" for name in (*_ORDER, *_THRESHOLDS))
"""Operators whose result jumps when an operand moves by a rounding error."""


@dataclass(kw_only=True)
class ExportedRun:
    """One pass of the exported programs over a sequence of samples."""

    in_float64: bool = False
    nudge: int = 0
    """1 or -1: move the operands of every decision by a rounding error, this way or the opposite one."""
    ties: list[str] = field(default_factory=list)
    """The calls that a nudge made decide otherwise, with their lines."""
    _copies: dict[tuple[int, torch.dtype], torch.Tensor] = field(default_factory=dict)

    def outcomes(self, oracle: Oracle, samples: Sequence[Sample]) -> Iterator[Outcome]:
        modules = {entry: each.program.module(check_guards=False) for entry, each in oracle.subjects.items()}
        for sample in samples:
            run = _Walker(modules[sample.entry], self).leaves
            try:
                yield oracle.subjects[sample.entry].values(self.widened(sample.inputs), run)
            except Exception as error:
                yield first_line(error)

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return _WIDER.get(dtype, dtype) if self.in_float64 else dtype

    def widened(self, values: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.dtype(tensor.dtype)), values)

    def own_copy(self, weight: torch.Tensor) -> torch.Tensor:
        """Its whole storage is copied, once, so that tensors which share memory still do."""
        storage = weight.untyped_storage()
        key = storage.data_ptr(), weight.dtype
        if key not in self._copies:
            whole = torch.empty(0, dtype=weight.dtype).set_(storage)
            self._copies[key] = whole.to(self.dtype(weight.dtype), copy=True)
        return self._copies[key].as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _stable_topk(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Eager leaves the order of equal values open. This puts the earlier one first."""
    given = named_arguments(torch.ops.aten.topk.default, args, kwargs)
    ordered = given["self"].sort(dim=given["dim"], descending=given["largest"], stable=True)
    return [each.narrow(given["dim"], 0, given["k"]) for each in ordered]


def _decisions(result: Any) -> torch.Tensor:
    """Of values with their positions, the positions."""
    decided: torch.Tensor = pytree.tree_leaves(result)[-1]
    return decided


class _Walker(Interpreter):
    def __init__(self, module: GraphModule, settings: ExportedRun) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._settings = settings

    def leaves(self, inputs: list[Any]) -> list[Any]:
        results: list[Any] = pytree.tree_leaves(self.run(*inputs, enable_io_processing=False))
        return results

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        if isinstance(value, GraphModule):  # The body of a branch or a loop.
            return lambda *operands: _Walker(value, self._settings).run(*operands)
        return self._settings.own_copy(value) if isinstance(value, torch.Tensor) else value

    def run_node(self, node: Node) -> Any:
        settings, op = self._settings, op_name(node.target)
        if not settings.in_float64 or not isinstance(node.target, OpOverload):
            return super().run_node(node)
        if op in _READ_BITS:
            raise NotImplementedError(f"{op} has no counterpart in float64")
        args, kwargs = pytree.tree_map_only(torch.dtype, settings.dtype, self.fetch_args_kwargs_from_env(node))
        result = settings.widened(node.target(*args, **kwargs))
        if not settings.nudge or op.partition(".")[0] not in _DECISIONS:
            return result
        nudged = pytree.tree_map_only(torch.Tensor, lambda tensor: self._nudged(tensor, self._rtols[node]), args)
        other = (_stable_topk if op == "aten::topk" else node.target)(*nudged, **kwargs)
        if not torch.allclose(_decisions(other).double(), _decisions(result).double(), 0, 0.5, equal_nan=True):
            settings.ties.append(f"{op} at {site_of(node.meta.get('stack_trace'), '')}")
        return other

    @cached_property
    def _rtols(self) -> dict[Node, float]:
        return rtol_by_node(self.graph)

    def _nudged(self, tensor: torch.Tensor, rtol: float) -> torch.Tensor:
        """Each element moved by up to a quarter of its tolerance.

        A kernel that mishandles equal values must not be excused. So the move follows from the element's value, and
        equal elements stay equal; and an element that float32 holds exactly was never rounded, and stays put.
        """
        if tensor.dtype != torch.float64:
            return tensor
        direction = self._settings.nudge * torch.sin(tensor.contiguous().view(torch.int64) % 1_000_003)
        moved = tensor + direction * rtol / 4 * (tensor.abs() + typical_magnitude(as_array(tensor)))
        return torch.where(tensor.float() == tensor, tensor, moved)
