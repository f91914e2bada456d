"""The stage that rounds the weights in blocks, one at a time, while the C compiler runs.

With real samples, those of fewer than 8 bits get GPTQ-style rounding. The graph then runs on all the samples in
lockstep, so that only one layer's inputs are in memory, and each weight is rounded as the run reaches it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from opcarve.common.progress import Progress
from opcarve.common.scratch import Scratch
from opcarve.common.torch_private.graphs import pytree
from opcarve.native.frontend.constant_uses import ConstantUse
from opcarve.native.frontend.lower import Lowered, variant_for
from opcarve.native.ir.steps import MatMul
from opcarve.native.ir.weights import Weight, Weights
from opcarve.native.kernels.formats import BLOCKS
from opcarve.native.kernels.formats.blocks import Blocks
from opcarve.native.kernels.formats.rotation import Rotation
from opcarve.native.precision.block_gptq import feedback_for, round_blocks_with_gptq
from opcarve.native.precision.finished_work import FinishedWork
from opcarve.native.precision.graph_runs import (
    CalibrationInterpreter,
    calibration_failure,
    graph_arguments,
    is_out_of_memory,
    rough_products,
)
from opcarve.reference.samples import Sample

_GPTQ_FORMATS = [blocks for bits, blocks in BLOCKS.items() if bits < 8]
_MAX_SAMPLES = 64
_MAX_ROWS = 8192
_MAX_LIVE_BYTES = 2 << 30
"""Samples are left out once those before them have so many rows, or activations of so many bytes."""


def _uses_for_gptq(lowered: Lowered) -> dict[Node, list[ConstantUse]]:
    """Return the products that GPTQ can round, by the first node of each group that multiplies the same rows.

    What makes up for an error in one product would add to it in another, so a weight must have one reader in its graph.
    """
    uses_of: dict[Weight, list[ConstantUse]] = defaultdict(list)
    for use in lowered.constant_uses:
        if use.step and use.step.weight:
            uses_of[use.step.weight].append(use)
    groups: dict[object, list[ConstantUse]] = defaultdict(list)
    for weight, (use, *other_uses) in uses_of.items():
        is_only_multiplied = weight.allows_rotation and all(isinstance(step, MatMul) for step in weight.readers)
        is_reached = use.node.graph is lowered.decomposed.graph and use.is_plain_matrix and not other_uses
        if weight.format in _GPTQ_FORMATS and weight.packed is None and is_only_multiplied and is_reached:
            assert isinstance(use.step, MatMul)
            groups[use.step.left, id(weight.equalisation)].append(use)
    return {uses[0].node: uses for uses in groups.values()}


class _Lockstep:
    """A _Lockstep takes the runs of one graph on some samples from node to node, together."""

    def __init__(self, lowered: Lowered, samples: Sequence[Sample]) -> None:
        program = lowered.decomposed
        self._runs: dict[Sample, tuple[CalibrationInterpreter, Iterator[Node]]] = {}
        for sample in samples[:_MAX_SAMPLES]:
            interpreter = CalibrationInterpreter(program.graph_module)
            self._runs[sample] = interpreter, interpreter.steps(graph_arguments(program, sample, {}))

    def rows_at(self, use: ConstantUse, depth: int) -> list[torch.Tensor]:
        """Run up to a product, and return the rows that it multiplies in each run."""
        assert use.input_position is not None
        parts: list[torch.Tensor] = []
        live_bytes = 0
        for sample, (interpreter, steps) in list(self._runs.items()):
            if sum(map(len, parts)) < _MAX_ROWS and live_bytes < _MAX_LIVE_BYTES and _reaches(steps, use.node, sample):
                leaves = pytree.tree_leaves(interpreter.fetch_args_kwargs_from_env(use.node))
                parts.append(leaves[use.input_position].reshape(-1, depth).float())
                live_bytes += interpreter.live_bytes
            else:
                del self._runs[sample]
        return parts


def _reaches(steps: Iterator[Node], node: Node, sample: Sample) -> bool:
    """Advance a run to a node. If the model refuses the sample, verification will say whose fault that is."""
    try:
        return node in steps
    except Exception as error:
        if is_out_of_memory(error):
            raise calibration_failure(sample, error) from error
        return False


class _Rounder:
    """A _Rounder packs weights, and keeps them out of memory until the file is written."""

    def __init__(self, weights: Weights, finished: FinishedWork) -> None:
        self._numbers = {weight: number for number, weight in enumerate(weights) if isinstance(weight.format, Blocks)}
        self._finished = finished
        self._scratch = Scratch()
        self._progress = Progress("rounding", len(self._numbers), "weights")

    def _keep(self, weight: Weight, packed: torch.Tensor) -> None:
        weight.packed = self._scratch.spill(packed)
        self._progress.advance()

    def _subject(self, weight: Weight) -> tuple[Any, ...]:
        assert weight.format
        return "GPTQ", self._numbers[weight], weight.format.name, weight.equalisation

    def round_with_gptq(self, lowered: Lowered, samples: Sequence[Sample]) -> None:
        """Round those of a graph's weights that can gain from it, unless an earlier build has."""
        for uses in _uses_for_gptq(lowered).values():
            for weight in map(_weight_of, uses):
                if earlier := self._finished.get(*self._subject(weight)):
                    self._keep(weight, earlier["packed"])
        lockstep = _Lockstep(lowered, samples)
        for uses in _uses_for_gptq(lowered).values():
            group = list(map(_weight_of, uses))
            rows = lockstep.rows_at(uses[0], group[0].depth)
            if not rows or not (feedback := feedback_for(rows, Rotation.of(group[0]))):
                continue
            for weight in group:
                blocks = weight.format
                assert isinstance(blocks, Blocks)
                packed = blocks.pack_parts(weight, round_blocks_with_gptq(weight, feedback, blocks.zero_point))
                self._finished.put({"packed": packed}, *self._subject(weight))
                self._keep(weight, packed)

    def round_the_rest(self) -> None:
        for weight in self._numbers:
            if weight.format and weight.packed is None:
                self._keep(weight, weight.format.pack(weight))


def _weight_of(use: ConstantUse) -> Weight:
    assert use.step and use.step.weight
    return use.step.weight


@torch.no_grad()
def round_weights(
    graphs: Mapping[str, Lowered], weights: Weights, samples: Sequence[Sample], finished: FinishedWork
) -> None:
    """Give every weight in blocks its packed codes. The formats must be final, and the `samples` real."""
    samples_of: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        samples_of[variant_for(sample.entry, sample.inputs, graphs)].append(sample)
    rounder = _Rounder(weights, finished)
    with torch.random.fork_rng(devices=[]), rough_products():
        torch.manual_seed(0)
        for key in sorted(samples_of, key=lambda key: -len(samples_of[key])):
            rounder.round_with_gptq(graphs[key], samples_of[key])
    rounder.round_the_rest()
    finished.trim()
