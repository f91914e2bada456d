"""Second opinions from a model's exported programs: as they are, in float64, and with other roundings or ties.

The programs stand in for the module because a module cannot be put into float64 from outside: its code may cast to
float32, or take constants from its tensors' dtype. Each run works on its own copy of the weights and state.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from opcarve.capture.eager.layouts import is_strided
from opcarve.capture.graph.calls import op_name
from opcarve.capture.sites import site_of
from opcarve.common.compare import as_array, typical_magnitude
from opcarve.common.torch_private.graphs import OpOverload, named_arguments, pytree
from opcarve.errors import first_line
from opcarve.reference.eager import EagerReference, NodeHooks, RunResult
from opcarve.reference.samples import Sample
from opcarve.reference.tolerance import rtol_by_node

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
_SUMS = re.compile(
    r"aten::(linear|bilinear|matmul|einsum|\w*mm|conv\w*|\w*norm|\w*softmax|\w*attention|sum|mean|lstm|gru|rnn_\w+)\b"
)
"""Operators whose last bit depends on the order of a sum, which is the kernel's own choice."""


class ExportedRun:
    """One pass of the exported programs over a sequence of samples. Its findings are by a sample's place.

    With a `nudge` of 1 or -1, the operands of every decision move by a rounding error, one way or the opposite.
    With a `seed`, sums in float32 move at random by up to their last bit, as they would in another order.
    """

    def __init__(
        self,
        oracle: EagerReference,
        samples: Sequence[Sample],
        *,
        in_float64: bool = False,
        nudge: int = 0,
        seed: int | None = None,
    ) -> None:
        self.in_float64, self.nudge = in_float64, nudge
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.outcomes: list[RunResult] = []
        self.ties: dict[int, str] = {}
        """The first call that the nudge made decide otherwise."""
        self.other_ranks: dict[int, str] = {}
        """The first call whose result has another rank than export traced, as `squeeze` has at a size of 1."""
        self._copies: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        self.alter: NodeHooks | None = oracle.make_hooks() if oracle.make_hooks else None
        modules = {
            each: each.module(check_guards=False) for subject in oracle.entries.values() for each in subject.programs
        }
        draws = oracle.make_rng_scope()
        for place, sample in enumerate(samples):
            walker = _Walker(modules[oracle.entries[sample.entry].program_for(sample.inputs)], self, place)
            try:
                with draws():
                    values = oracle.entries[sample.entry].values(self.widened(sample.inputs), walker.leaves)
                self.outcomes.append(values)
            except Exception as error:
                self.outcomes.append(first_line(error))
        self._copies.clear()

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
    """Whole numbers: of values with their positions, the positions."""
    decided: torch.Tensor = pytree.tree_leaves(result)[-1].double()
    return decided


def _described(node: Node) -> str:
    return f"{op_name(node.target)} at {site_of(node.meta.get('stack_trace'), '')}"


class _Walker(Interpreter):
    """Runs one graph on the sample at `place`."""

    def __init__(self, module: GraphModule, whole: ExportedRun, place: int) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._whole, self._place = whole, place

    def leaves(self, inputs: list[Any]) -> list[Any]:
        results: list[Any] = pytree.tree_leaves(self.run(*inputs, enable_io_processing=False))
        return results

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        if isinstance(value, GraphModule):  # The body of a branch or a loop.
            return lambda *operands: _Walker(value, self._whole, self._place).run(*operands)
        return self._whole.own_copy(value) if isinstance(value, torch.Tensor) else value

    def fetch_args_kwargs_from_env(self, node: Node) -> Any:
        arguments = super().fetch_args_kwargs_from_env(node)
        if self._whole.alter is None:
            return arguments
        leaves, structure = pytree.tree_flatten(arguments)
        return pytree.tree_unflatten(self._whole.alter.arguments(node, leaves), structure)

    def run_node(self, node: Node) -> Any:
        in_float64 = self._whole.in_float64 and isinstance(node.target, OpOverload)
        result, traced = self._in_float64(node) if in_float64 else super().run_node(node), node.meta.get("val")
        if torch.is_tensor(result) and torch.is_tensor(traced) and result.dim() != traced.dim():
            finding = f"{_described(node)} gives {result.dim()} axes, where export traced {traced.dim()}"
            self._whole.other_ranks.setdefault(self._place, finding)
        if self._whole.generator and _SUMS.match(op_name(node.target)):
            result = pytree.tree_map_only(torch.Tensor, self._rounded_otherwise, result)
        if alter := self._whole.alter:
            return alter.result(node, self.map_nodes_to_values(node.args, node), result)  # type: ignore[arg-type]
        return result

    def _rounded_otherwise(self, sums: torch.Tensor) -> torch.Tensor:
        if sums.dtype != torch.float32 or not is_strided(sums) or not sums.is_cpu:
            return sums
        direction = torch.randint(-1, 2, sums.shape, generator=self._whole.generator)
        moves = (direction != 0) & (sums != 0) & sums.isfinite()
        return torch.where(moves, sums.nextafter(direction * torch.finfo(sums.dtype).max), sums)

    def _in_float64(self, node: Node) -> Any:
        whole, op = self._whole, op_name(node.target)
        assert isinstance(node.target, OpOverload)
        if op in _READ_BITS:
            raise NotImplementedError(f"{op} has no counterpart in float64")
        args, kwargs = pytree.tree_map_only(torch.dtype, whole.dtype, self.fetch_args_kwargs_from_env(node))
        result = whole.widened(node.target(*args, **kwargs))
        if not whole.nudge or op.partition(".")[0] not in _DECISIONS:
            return result
        nudged = pytree.tree_map_only(torch.Tensor, lambda tensor: self._nudged(tensor, self._rtols[node]), args)
        other = (_stable_topk if op == "aten::topk" else node.target)(*nudged, **kwargs)
        if ((_decisions(other) - _decisions(result)).abs() > 0.5).any():
            whole.ties.setdefault(self._place, _described(node))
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
        direction = self._whole.nudge * torch.sin(tensor.contiguous().view(torch.int64) % 1_000_003)
        moved = tensor + direction * rtol / 4 * (tensor.abs() + typical_magnitude(as_array(tensor)))
        return torch.where(tensor.float() == tensor, tensor, moved)
