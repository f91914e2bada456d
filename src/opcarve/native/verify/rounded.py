"""Are the kernels right? The model on the very numbers that a build with narrow weights holds.

The reference is the decomposed graph, with each constant as the build stores it. Kernels also round activations, and
there a difference in the last bit can pick the other of two levels, which grows from layer to layer until nothing
tight could be said. So where a build's steps can be watched, the reference takes each level that the build took, as
long as that is a right rounding of the reference's own value. Elsewhere it rounds for itself, and the build may then
be as far from the unrounded result as the reference is, within the usual factor.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opcarve.native.arithmetic import is_narrowed
from opcarve.native.emit.folder import GeneratedSources
from opcarve.native.frontend.constant_uses import ConstantUse, node_key
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.constants import without_repeats
from opcarve.native.ir.index import evaluate
from opcarve.native.ir.steps import Convolution, QuantizedInput
from opcarve.native.ir.weights import ByElement, Weight
from opcarve.native.kernels.formats.filters import Int8Filters
from opcarve.native.verify.activations import LevelChanges
from opcarve.native.verify.attention import AttentionChanges
from opcarve.reference.eager import EagerReference, NodeHooks
from opcarve.reference.tolerance import rtol_by_node
from opcarve.runtime import Network

Levels = Mapping[Buffer, Sequence[torch.Tensor]]
"""What each buffer of rounded activations held, every time that it was written."""


def _rounded_inputs(written: GeneratedSources) -> Iterator[tuple[str, ConstantUse, QuantizedInput]]:
    for entry, lowered in written.entries.items():
        for use in lowered.constant_uses:
            if use.step and use.step.quantized_input:
                yield lowered.variant_of or entry, use, use.step.quantized_input


@contextmanager
def recording_levels(written: GeneratedSources, network: Network) -> Iterator[Levels]:
    """Of the runs inside the block."""
    entries = {rounded.buffer: entry for entry, _, rounded in _rounded_inputs(written)}
    for entry, lowered in written.entries.items():
        entries |= {each.step.stored_codes: entry for each in lowered.quantization_points if each.step.stored_codes}
        for attention in lowered.program.bfloat16_attention.values():
            entries |= dict.fromkeys(filter(None, (*attention.operands, attention.result)), lowered.variant_of or entry)
    levels: dict[Buffer, list[torch.Tensor]] = defaultdict(list)
    from_data: dict[int, int] = {}
    unread: set[Buffer] = set()

    def after(step: int, addresses: Any) -> None:
        row = written.tables.rows[step]
        from_data.update(written.size_set_by(row, addresses))
        if row.kernel is None:
            return
        unread.difference_update(buffer.storage for buffer in row.kernel.reads())
        if (buffer := row.kernel.out.storage) not in entries:
            return
        sizes = {**from_data, **network.entries[entries[buffer]].sizes}
        shape = [evaluate(size, sizes) for size in buffer.shape]
        stored_codes = torch.empty_permuted(shape, buffer.order or tuple(range(buffer.rank)), dtype=buffer.dtype)
        ctypes.memmove(stored_codes.data_ptr(), addresses[row.buffers.index(buffer)], stored_codes.nbytes)
        if buffer in unread and row.kernel.out.alias:  # A padded image is written part by part.
            levels[buffer].pop()
        levels[buffer].append(stored_codes)
        unread.add(buffer)

    network.observe(after)
    try:
        yield levels
    finally:
        network.observe(None)


def _filters_of(weight: Weight) -> torch.Tensor:
    """As a convolution takes them: [outputs, inputs of a group, *taps]."""
    assert weight.format
    return weight.format.rounded(weight).movedim(-1, 2).flatten(0, 1)


def _transposed_filters(step: Convolution, filters: torch.Tensor) -> torch.Tensor:
    """Puts each phase's rounded filters back where the model has them."""
    rounded, places = filters.flatten().clone(), torch.arange(filters.numel()).view(filters.shape)
    for sibling in step.siblings:
        assert sibling.part and sibling.weight
        rounded[sibling.part.arrange(places)] = _filters_of(sibling.weight)
    return rounded.view(filters.shape)


def _as_matrix(weight: Weight, transposed: bool) -> Callable[[torch.Tensor], torch.Tensor] | None:
    stored_as = weight.format
    if stored_as is None or stored_as.exact:
        return None
    if isinstance(stored_as, ByElement):
        return stored_as.round
    if isinstance(stored_as, Int8Filters):
        return lambda _: _filters_of(weight)
    return lambda _: stored_as.rounded(weight)[0].T if transposed else stored_as.rounded(weight)[0]


def _storing(written: GeneratedSources, use: ConstantUse, place: int) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """What storing does to one of a node's constants, if it changes it. This follows passes/formats.py."""
    constant, step = use.constants[place], use.step
    if place == use.weight_position and step and step.weight and step.format:
        if isinstance(step, Convolution) and step.part and isinstance(step.format, Int8Filters):
            return partial(_transposed_filters, step)
        matrices = step.matrices()
        assert matrices is not None
        return _as_matrix(step.weight, transposed=matrices[0].stride() != constant.stride())
    core = without_repeats(constant)
    if twin := written.weights.packed_twin(core):
        return _as_matrix(*twin)
    narrow = written.arithmetic.constants
    return (lambda tensor: tensor.to(narrow)) if is_narrowed(core, narrow) else None


@dataclass(kw_only=True)
class _Change:
    """What the build does to the arguments of one node."""

    use: ConstantUse
    storings: dict[int, Callable[[torch.Tensor], torch.Tensor]]
    rtol: float
    levels: Iterator[torch.Tensor] | None = None

    def _activations(self, x: torch.Tensor, rounded: QuantizedInput) -> torch.Tensor:
        if self.levels is None and x.dtype == torch.float64:
            return x
        wide = rounded.rotate(x.to(torch.promote_types(x.dtype, torch.float32)))
        steps = rounded.steps(wide)
        if self.levels is None:
            return rounded.restore(torch.where(steps > 0, (wide / steps).round() * steps, wide))
        # A build that took another branch has none, or those of another size.
        stored_codes = next(self.levels, None)
        if stored_codes is None or (taken := rounded.decode(stored_codes, x.shape)).numel() != wide.numel():
            return x
        taken = taken.reshape(wide.shape)
        allowed = steps / 2 + self.rtol * (wide.abs() + wide.square().mean(-1, keepdim=True).sqrt())
        # Only what a rounding cannot explain is left as a difference, so a near miss does not grow into a whole step.
        nearest = taken.to(wide.dtype).clamp(wide - allowed, wide + allowed)
        chosen = torch.where(nearest.isfinite(), nearest, wide)
        if not rounded.by_element:
            chosen = chosen.masked_fill(~wide.isfinite().all(-1, keepdim=True), torch.nan)
        return rounded.restore(chosen)

    def __call__(self, leaves: list[Any]) -> list[Any]:
        changed = {place: store(self.use.constants[place]) for place, store in self.storings.items()}
        step, source = self.use.step, self.use.input_position
        if step and step.quantized_input and source is not None and leaves[source].numel():
            # A convolution's result follows its image's strides, and the views after it need those that were traced.
            rounded = self._activations(leaves[source], step.quantized_input)
            changed[source] = torch.empty_like(leaves[source]).copy_(rounded)
        return [
            changed[place].to(leaf.dtype).expand(leaf.shape) if place in changed else leaf
            for place, leaf in enumerate(leaves)
        ]


def _changes(written: GeneratedSources, entry: str) -> list[_Change]:
    lowered = written.entries[entry]
    module = lowered.decomposed.graph_module
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    rtols = {node: rtol for graph in graphs for node, rtol in rtol_by_node(graph).items()}
    changes = []
    for use in lowered.constant_uses:
        storings = {place: store for place in use.constants if (store := _storing(written, use, place))}
        if storings:
            changes.append(_Change(use=use, storings=storings, rtol=rtols[use.node]))
    return changes


def decomposed(oracle: EagerReference, written: GeneratedSources) -> EagerReference:
    """The same oracle, with the graphs that were lowered as its programs."""
    programs = {lowered.captured.program: lowered.decomposed for lowered in written.entries.values()}
    return replace(oracle, entries={entry: each.with_programs(programs) for entry, each in oracle.entries.items()})


def on_stored_numbers(oracle: EagerReference, written: GeneratedSources, levels: Levels | None) -> EagerReference:
    """An oracle whose exported runs use the build's numbers."""
    changes = [change for entry in written.entries for change in _changes(written, entry)]
    programs = [lowered.program for lowered in written.entries.values()]
    attention_buffers = {key: own for program in programs for key, own in program.bfloat16_attention.items()}

    def start() -> NodeHooks:
        fresh: dict[int | None, _Change] = {}
        for change in changes:
            rounded = change.use.step and change.use.step.quantized_input
            own = iter(levels.get(rounded.buffer, ())) if rounded and levels is not None else None
            fresh[change.use.key] = replace(change, levels=own)

        rounder = LevelChanges(
            [each for lowered in written.entries.values() for each in lowered.quantization_points], levels
        )
        attention = AttentionChanges(attention_buffers, levels)

        def alter(node: Node, leaves: list[Any]) -> list[Any]:
            return rounder.arguments(node, fresh[key](leaves) if (key := node_key(node)) in fresh else leaves)

        def result(node: Node, arguments: Sequence[Any], plain: Any) -> Any:
            return attention.result(node, arguments, rounder.result(node, arguments, plain))

        return NodeHooks(arguments=alter, result=result)

    return replace(decomposed(oracle, written), make_hooks=start)
