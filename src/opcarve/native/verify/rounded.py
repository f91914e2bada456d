"""The reference for a quantised build's kernels: the model, run on the very numbers that the build holds.

It is the decomposed graph, with each constant as the build stores it. Kernels also quantise activations, and there a
difference in the last bit can pick the other of two codes, which grows from layer to layer until no tight tolerance
could hold. So where a build's steps can be observed, the reference takes each code that the build took, as long as
that is a right rounding of the reference's own value. Elsewhere it rounds for itself, and the build may then be as far
from the unrounded result as the reference is, within the usual factor.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opcarve.native.emit.build import GeneratedSources
from opcarve.native.frontend.constant_uses import ConstantUse, node_key
from opcarve.native.frontend.lower import Lowered
from opcarve.native.ir.constants import without_repeats
from opcarve.native.ir.steps import Convolution, QuantizedInput
from opcarve.native.kernels.formats.filters import rounded_filters
from opcarve.native.passes.constants import ConstantStorage, InHalves, InWeight
from opcarve.native.verify.activations import QuantizationHooks
from opcarve.native.verify.attention import AttentionHooks
from opcarve.native.verify.observing import Recorded
from opcarve.reference.eager import EagerReference, NodeHooks
from opcarve.reference.tolerance import rtol_by_node

_Rounding = Callable[[torch.Tensor], torch.Tensor]
"""Returns a constant of the model with the values that the kernels see."""


def _rounded_transposed_filters(step: Convolution, filters: torch.Tensor) -> torch.Tensor:
    """Put the rounded filters of each phase of a transposed convolution back where the model has them."""
    rounded = filters.flatten().clone()
    positions = torch.arange(filters.numel()).view(filters.shape)
    for sibling in step.siblings:
        assert sibling.part and sibling.weight
        rounded[sibling.part.arrange(positions)] = rounded_filters(sibling.weight)
    return rounded.view(filters.shape)


def _rounding_of(use: ConstantUse, position: int, storage: ConstantStorage) -> _Rounding | None:
    """Return what storing does to one of a node's constants, or None if it changes nothing."""
    constant, step = use.constants[position], use.step
    stored: InWeight | InHalves | None
    if position == use.weight_position and step and step.weight and step.format:
        if isinstance(step, Convolution) and step.part and step.format.reads_codes:
            return partial(_rounded_transposed_filters, step)
        matrices = step.matrices()
        assert matrices is not None
        stored = InWeight(step.weight, transposed=matrices[0].stride() != constant.stride())
    else:
        stored = storage.of(without_repeats(constant, storage.weights.lineages.of(constant)))
    return None if stored is None or stored.is_exact else stored.values


@dataclass(kw_only=True)
class _RoundedArguments:
    """A _RoundedArguments does to one node's arguments what the build does: to its constants, and to its input."""

    use: ConstantUse
    roundings: dict[int, _Rounding]
    """The rounding of each constant, by its position among the leaves of the arguments."""
    rtol: float
    recorded: Iterator[torch.Tensor] | None = None
    """The build's quantised inputs, each time that it wrote them. None where its steps cannot be observed."""

    def _rounded_input(self, x: torch.Tensor, quantisation: QuantizedInput) -> torch.Tensor:
        if self.recorded is None and x.dtype == torch.float64:
            return x
        exact = quantisation.rotate(x.to(torch.promote_types(x.dtype, torch.float32)))
        steps = quantisation.steps(exact)
        if self.recorded is None:
            return quantisation.restore(torch.where(steps > 0, (exact / steps).round() * steps, exact))
        # A build that took another branch has no record, or one of another size.
        if (stored := next(self.recorded, None)) is None:
            return x
        if (builds := quantisation.decode(stored, x.shape)).numel() != exact.numel():
            return x
        allowed = steps / 2 + self.rtol * (exact.abs() + exact.square().mean(-1, keepdim=True).sqrt())
        # Only what a rounding cannot explain is left as a difference, so a near miss does not grow into a whole step.
        nearest = builds.reshape(exact.shape).to(exact.dtype).clamp(exact - allowed, exact + allowed)
        chosen = torch.where(nearest.isfinite(), nearest, exact)
        if not quantisation.by_element:
            chosen = chosen.masked_fill(~exact.isfinite().all(-1, keepdim=True), torch.nan)
        return quantisation.restore(chosen)

    def constants(self) -> dict[int, torch.Tensor]:
        """Return the constants that the build rounds, by their positions."""
        return {position: rounding(self.use.constants[position]) for position, rounding in self.roundings.items()}

    def __call__(self, leaves: list[Any], constants: Mapping[int, torch.Tensor]) -> list[Any]:
        changed = dict(constants)
        step, source = self.use.step, self.use.input_position
        if step and step.quantized_input and source is not None and leaves[source].numel():
            # A convolution's result follows its image's strides, and the views after it need those that were traced.
            rounded = self._rounded_input(leaves[source], step.quantized_input)
            changed[source] = torch.empty_like(leaves[source]).copy_(rounded)
        return [
            changed[position].to(leaf.dtype).expand(leaf.shape) if position in changed else leaf
            for position, leaf in enumerate(leaves)
        ]

    def following(self, recorded: Recorded | None) -> "_RoundedArguments":
        """Return a copy for one pass over the samples, which starts at the first of the recorded inputs."""
        quantisation = self.use.step and self.use.step.quantized_input
        if not quantisation or recorded is None:
            return self
        return replace(self, recorded=iter(recorded.get(quantisation.buffer, ())))


def _rounded_nodes(lowered: Lowered, storage: ConstantStorage) -> Iterator[_RoundedArguments]:
    """Yield the changes to each node of a graph that reads a constant which the build rounds."""
    module = lowered.decomposed.graph_module
    graphs = [submodule.graph for submodule in module.modules() if isinstance(submodule, GraphModule)]
    rtols = {node: rtol for graph in graphs for node, rtol in rtol_by_node(graph).items()}
    for use in lowered.constant_uses:
        roundings = {}
        for position in use.constants:
            if rounding := _rounding_of(use, position, storage):
                roundings[position] = rounding
        if roundings:
            yield _RoundedArguments(use=use, roundings=roundings, rtol=rtols[use.node])


def decomposed_reference(reference: EagerReference, sources: GeneratedSources) -> EagerReference:
    """Return the same reference, with the graphs that were lowered as its exported programs."""
    programs = {lowered.captured.program: lowered.decomposed for lowered in sources.graphs.values()}
    entries = {name: entry.with_programs(programs) for name, entry in reference.entries.items()}
    return replace(reference, entries=entries)


def rounded_reference(
    reference: EagerReference, sources: GeneratedSources, recorded: Recorded | None
) -> EagerReference:
    """Return a reference whose exported runs use the build's numbers, with its `recorded` activations if any."""
    graphs = sources.graphs.values()
    nodes = [node for lowered in graphs for node in _rounded_nodes(lowered, sources.scheduled.constants)]
    points = [point for lowered in graphs for point in lowered.quantization_points]
    attentions = {key: buffers for lowered in graphs for key, buffers in lowered.program.bfloat16_attention.items()}

    def make_hooks() -> NodeHooks:
        by_key: dict[int | None, _RoundedArguments] = {node.use.key: node.following(recorded) for node in nodes}
        quantisation, attention = QuantizationHooks(points, recorded), AttentionHooks(attentions, recorded)

        @lru_cache(maxsize=1)  # The samples come to a node one after another.
        def constants_of(key: int) -> dict[int, torch.Tensor]:
            return by_key[key].constants()

        def arguments(node: Node, leaves: list[Any]) -> list[Any]:
            if rounded := by_key.get(node_key(node)):
                leaves = rounded(leaves, constants_of(rounded.use.key))
            return quantisation.arguments(node, leaves)

        def result(node: Node, arguments: Sequence[Any], plain: Any) -> Any:
            return attention.result(node, arguments, quantisation.result(node, arguments, plain))

        return NodeHooks(applies_to=lambda node: node_key(node) is not None, arguments=arguments, result=result)

    return replace(decomposed_reference(reference, sources), make_hooks=make_hooks)
