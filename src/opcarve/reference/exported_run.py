"""This module runs a model's exported programs for a second opinion: as they are, in float64, or with other roundings.

The programs stand in for the module because a module cannot be put into float64 from outside: its code may cast to
float32, or take constants from its tensors' dtype. A run works on its own copy of the state. It widens a weight
only while a node reads it, and unless the model has state, takes all its samples through one node before the next.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from opcarve.capture.eager.index_checks import checking_indices
from opcarve.capture.eager.layouts import is_strided
from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.graph.calls import op_name
from opcarve.capture.graph.signature import state_of
from opcarve.capture.sites import site_of
from opcarve.capture.state.tracking import mutable_weights
from opcarve.common.compare import as_array, typical_magnitude
from opcarve.common.scratch import Scratch
from opcarve.common.torch_private.graphs import OpOverload, named_arguments, pytree
from opcarve.common.torch_private.programs import storage_of
from opcarve.errors import first_line
from opcarve.reference.eager import EagerReference, NodeHooks, ReferenceEntry, RunResult
from opcarve.reference.lockstep import SteppedInterpreter, run_in_lockstep
from opcarve.reference.samples import Inputs, Sample
from opcarve.reference.tolerance import rtol_by_node

_WIDER_DTYPES = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_BITWISE_READS = ("aten::view.dtype", "aten::view_copy.dtype", "aten::nextafter")
"""In float64 these would compute something else, not the same thing more exactly."""
_ORDER = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min", "median", "kthvalue", "max_pool2d_with_indices")
_THRESHOLDS = ("gt", "ge", "lt", "le", "round", "floor", "ceil", "trunc", "sign", "bucketize", "searchsorted")
_DECISIONS = frozenset(f"aten::{name}" for name in (*_ORDER, *_THRESHOLDS))
"""The result of these operators jumps when an operand moves by a rounding error."""
_SUMS = re.compile(
    r"aten::(linear|bilinear|matmul|einsum|\w*mm|conv\w*|\w*norm|\w*softmax|\w*attention|sum|mean|lstm|gru|rnn_\w+)\b"
)
"""The last bit of these operators' results depends on the order of a sum, which is the kernel's own choice."""
_MAX_IN_LOCKSTEP = 16
_HASH_MODULUS = 1_000_003
"""The sine of a value's bits modulo this prime serves as a hash of it, from -1 to 1."""


class ExportedRun:
    """A run is one pass of the exported programs over a sequence of samples. Its findings are by a sample's index.

    With a `nudge` of 1 or -1, the operands of every decision move by a rounding error, one way or the opposite.
    With a `seed`, sums in float32 move at random by up to their last bit, as they would in another order.
    """

    def __init__(
        self,
        reference: EagerReference,
        samples: Sequence[Sample],
        *,
        in_float64: bool = False,
        nudge: int = 0,
        seed: int | None = None,
    ) -> None:
        self.in_float64 = in_float64
        self.nudge = nudge
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.hooks: NodeHooks | None = reference.make_hooks() if reference.make_hooks else None
        self.outcomes: list[RunResult] = [""] * len(samples)
        self.ties: dict[int, str] = {}
        """The first call that the nudge made decide otherwise."""
        self.other_ranks: dict[int, str] = {}
        """The first call whose result has another rank than export traced, as `squeeze` has at a size of 1."""
        programs = [program for entry in reference.entries.values() for program in entry.programs]
        self._mutable_storages = {storage_of(weight) for program in programs for weight in mutable_weights(program)}
        self._storage_copies: dict[tuple[object, torch.dtype], torch.Tensor] = {}
        self._scratch = Scratch(reference.memory_bytes)
        self._run_samples(reference, samples, has_state=any(map(state_of, programs)))
        self._storage_copies.clear()
        self.hooks = None  # They hold the last weight that they rounded.

    def _run_samples(self, reference: EagerReference, samples: Sequence[Sample], has_state: bool) -> None:
        rng_scope = reference.make_rng_scope()
        for program, indices in _batches(reference, samples, in_turn=has_state or rng_scope is not nullcontext):
            if program not in reference.unlifted:
                reference.unlifted[program] = program.module(check_guards=False)
            runs = []
            for index in indices:
                interpreter = _SampleInterpreter(reference.unlifted[program], self, index)
                entry = reference.entries[samples[index].entry]
                runs.append((interpreter, self._steps(interpreter, entry, samples[index].inputs, index)))
            with rng_scope(), torch.no_grad(), checking_indices(program):
                run_in_lockstep(runs)

    def _steps(
        self, interpreter: SteppedInterpreter, entry: ReferenceEntry, inputs: Inputs, index: int
    ) -> Iterator[Node]:
        """Run one sample a node at a time, and then store its outcome."""
        inputs = clone_tensors(self.widened(inputs))
        try:
            result = yield from interpreter.steps(inputs.values())
            outputs = entry.named_results(pytree.tree_leaves(self.widened(result)), inputs)
        except Exception as error:
            self.outcomes[index] = first_line(error)
        else:
            self.outcomes[index] = self._scratch.spill_all(outputs)

    def dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype that this run uses in place of the model's."""
        return _WIDER_DTYPES.get(dtype, dtype) if self.in_float64 else dtype

    def widened(self, values: Any) -> Any:
        """Return a pytree with its tensors in this run's dtypes."""
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.dtype_for(tensor.dtype)), values)

    def own(self, weight: torch.Tensor) -> torch.Tensor:
        """Return a weight, or this run's copy if a call may change it. Views of one storage still share memory."""
        if storage_of(weight) not in self._mutable_storages:
            return weight
        key = storage_of(weight), weight.dtype
        if key not in self._storage_copies:
            elements = weight.detach().as_strided((weight.untyped_storage().nbytes() // weight.itemsize,), (1,), 0)
            self._storage_copies[key] = elements.to(self.dtype_for(weight.dtype), copy=True)
        return self._storage_copies[key].as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _batches(
    reference: EagerReference, samples: Sequence[Sample], in_turn: bool
) -> Iterator[tuple[ExportedProgram, Sequence[int]]]:
    """Yield the indices of the samples that run together, with their program. `in_turn`, each runs alone."""
    indices_of: dict[ExportedProgram, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        program = reference.entries[sample.entry].program_for(sample.inputs)
        if in_turn:
            yield program, [index]
        else:
            indices_of[program].append(index)
    for program, indices in indices_of.items():
        for start in range(0, len(indices), _MAX_IN_LOCKSTEP):
            yield program, indices[start : start + _MAX_IN_LOCKSTEP]


def _stable_topk(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Compute `topk` with the earlier of two equal values first. Eager leaves their order open."""
    arguments = named_arguments(torch.ops.aten.topk.default, args, kwargs)
    values_and_indices = arguments["self"].sort(dim=arguments["dim"], descending=arguments["largest"], stable=True)
    return [tensor.narrow(arguments["dim"], 0, arguments["k"]) for tensor in values_and_indices]


def _decisions(result: Any) -> torch.Tensor:
    """Return the whole numbers in a decision's result. If it gives values and their indices, these are the indices."""
    decided: torch.Tensor = pytree.tree_leaves(result)[-1].double()
    return decided


def _describe(node: Node) -> str:
    return f"{op_name(node.target)} at {site_of(node.meta.get('stack_trace'), '')}"


class _SampleInterpreter(SteppedInterpreter):
    """This interpreter runs one graph on one sample of an ExportedRun, and reports its findings to that run."""

    def __init__(self, module: GraphModule, run: ExportedRun, sample_index: int) -> None:
        super().__init__(module)
        self._run = run
        self._sample_index = sample_index

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        if isinstance(value, GraphModule):  # It is the body of a branch or a loop.
            return lambda *operands: _SampleInterpreter(value, self._run, self._sample_index).run(*operands)
        return self._run.own(value) if isinstance(value, torch.Tensor) else value

    def fetch_args_kwargs_from_env(self, node: Node) -> Any:
        arguments = super().fetch_args_kwargs_from_env(node)
        if self._run.hooks is None or not self._run.hooks.applies_to(node):
            return arguments
        leaves, structure = pytree.tree_flatten(arguments)
        return pytree.tree_unflatten(self._run.hooks.arguments(node, leaves), structure)

    def run_node(self, node: Node) -> Any:
        if self._run.in_float64 and isinstance(node.target, OpOverload):
            result = self._run_in_float64(node, node.target)
        else:
            result = super().run_node(node)
        traced = node.meta.get("val")
        if torch.is_tensor(result) and torch.is_tensor(traced) and result.dim() != traced.dim():
            finding = f"{_describe(node)} gives {result.dim()} axes, where export traced {traced.dim()}"
            self._run.other_ranks.setdefault(self._sample_index, finding)
        if self._run.generator and _SUMS.match(op_name(node.target)):
            result = pytree.tree_map_only(torch.Tensor, self._with_other_last_bit, result)
        if (hooks := self._run.hooks) and hooks.applies_to(node):
            return hooks.result(node, self.map_nodes_to_values(node.args, node), result)  # type: ignore[arg-type]
        return result

    def _with_other_last_bit(self, sums: torch.Tensor) -> torch.Tensor:
        if sums.dtype != torch.float32 or not is_strided(sums) or not sums.is_cpu:
            return sums
        direction = torch.randint(-1, 2, sums.shape, generator=self._run.generator)
        moves = (direction != 0) & (sums != 0) & sums.isfinite()
        return torch.where(moves, sums.nextafter(direction * torch.finfo(sums.dtype).max), sums)

    def _run_in_float64(self, node: Node, op: OpOverload) -> Any:
        name = op_name(op)
        if name in _BITWISE_READS:
            raise NotImplementedError(f"{name} has no counterpart in float64")
        args, kwargs = pytree.tree_map_only(torch.dtype, self._run.dtype_for, self.fetch_args_kwargs_from_env(node))
        args, kwargs = self._run.widened((args, kwargs))
        result = self._run.widened(op(*args, **kwargs))
        if not self._run.nudge or name.partition(".")[0] not in _DECISIONS:
            return result
        nudged_args = pytree.tree_map_only(torch.Tensor, lambda tensor: self._nudged(tensor, self._rtols[node]), args)
        nudged_result = (_stable_topk if name == "aten::topk" else op)(*nudged_args, **kwargs)
        if ((_decisions(nudged_result) - _decisions(result)).abs() > 0.5).any():
            self._run.ties.setdefault(self._sample_index, _describe(node))
        return nudged_result

    @cached_property
    def _rtols(self) -> dict[Node, float]:
        return rtol_by_node(self.graph)

    def _nudged(self, tensor: torch.Tensor, rtol: float) -> torch.Tensor:
        """Return the tensor with every element moved by up to a quarter of its tolerance.

        A kernel that mishandles equal values must not be excused. So the move follows from the element's value, and
        equal elements stay equal; and an element that float32 holds exactly was never rounded, and stays put.
        """
        if tensor.dtype != torch.float64:
            return tensor
        direction = self._run.nudge * torch.sin(tensor.contiguous().view(torch.int64) % _HASH_MODULUS)
        moved = tensor + direction * rtol / 4 * (tensor.abs() + typical_magnitude(as_array(tensor)))
        return torch.where(tensor.float() == tensor, tensor, moved)
