"""Calibrate convolutions: choose which of them run in int8, and the grid of each tensor that those read."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from opcarve.native.frontend.constant_uses import ConstantUse
from opcarve.native.frontend.lower import Lowered
from opcarve.native.frontend.quantization_points import QuantizationPoint
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import assign, compute, inserting, result_of
from opcarve.native.ir.constants import known
from opcarve.native.ir.index import example
from opcarve.native.ir.program import Map
from opcarve.native.ir.quantization import Dequantize, Quantize
from opcarve.native.ir.steps import Convolution
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.convolution.direct import without_padding
from opcarve.native.kernels.formats.filters import Int8Filters, can_hold
from opcarve.native.kernels.formats.int8 import not_finite
from opcarve.native.precision.gptq import DEEPEST_COMPENSATED, compensated, nearest_levels
from opcarve.native.precision.junctions import junctions
from opcarve.native.precision.ranges import Choice, Spread
from opcarve.native.precision.sensitivity import Sensitivity
from opcarve.reference.samples import Sample

aten = torch.ops.aten

NOTABLE_SHARE = 0.005
"""Of all the tensors' harm. The channels of one that does more may be evened out."""
EVENING_PAYS_BELOW = 0.6
"""Evening the channels out moves some error into the weights, and must take the harm down to this share."""
NEGLIGIBLE_SHARE = 0.001
"""Of all the harm. A weight that does less is simply rounded to its nearest levels."""
JUNCTIONS_SHARE = 0.5
"""Of the convolutions' harm: what keeping other tensors as levels may add. The error then grows by at most 22%."""
PRODUCTS_AN_ELEMENT = 32
"""Moving an element as a float and not as a level takes about as long as this many products in float."""


@dataclass(eq=False, kw_only=True)
class _Image:
    """A tensor that convolutions read."""

    lowered: Lowered
    buffer: Buffer
    node: Node
    """Whose value it is."""
    spread: Spread = field(default_factory=Spread)
    readers: dict[Convolution, Node] = field(default_factory=dict)
    """Each with the node that takes this tensor: its own, or that of the padding before it."""

    @property
    def weights(self) -> set[Weight]:
        return {step.weight for step in self.readers if step.weight}

    @property
    def pooled(self) -> Node | None:
        """The node of which this is a max pooling. If that is rounded instead, the pooling too runs on levels."""
        pool = self.node.all_input_nodes[0] if self.node.all_input_nodes else None
        if pool is None or pool.target is not aten.max_pool2d_with_indices.default or len(pool.users) != 1:
            return None
        source = pool.all_input_nodes[0]
        return source if len(source.users) == 1 and _producer(self.lowered, source) else None

    @property
    def others(self) -> set[Node]:
        """What else reads it."""
        return self.node.users.keys() - self.readers.values()

    @property
    def is_shared(self) -> bool:
        """Whether those too get the rounded values. A residual addition then reads a quarter of the bytes."""
        is_residual = bool(self.others) and all(user.target is aten.add.Tensor for user in self.others)
        return bool(self.pooled or (is_residual and _producer(self.lowered, self.node)))

    @property
    def measured(self) -> Node:
        return self.pooled or self.node


@dataclass(eq=False, kw_only=True)
class _Junction:
    """A convolution's result that may be kept as levels, though no convolution reads it (junctions.py)."""

    lowered: Lowered
    node: Node
    weight: Weight
    elements: int
    spread: Spread


def _producer(lowered: Lowered, node: Node) -> Map | None:
    """The loop that computes a node's value, if a rounding can be put between it and all its readers."""
    buffer = next((buffer for buffer, own in lowered.nodes.items() if own is node), None)
    if buffer is None or buffer.role != "temporary" or buffer.pinned or buffer.zero_padding:
        return None
    return next((step for step in lowered.program.steps if isinstance(step, Map) and step.out is buffer), None)


def _source(use: ConstantUse, step: Convolution) -> tuple[Buffer, Node]:
    """The step's image and the node that takes it. Zeros that only this step reads are left to its driver."""
    inner, before = without_padding(step.image, step.window)[0], use.node.all_input_nodes[0]
    if inner is not step.image and before.target is aten.constant_pad_nd.default and len(before.users) == 1:
        return inner, before
    return step.image, use.node


def _images(lowered: Lowered) -> list[_Image]:
    images: dict[object, _Image] = {}
    for use in lowered.constant_uses:
        step = use.step
        if not isinstance(step, Convolution) or use.input_position != 0:
            continue
        if all(part.weight and can_hold(part.weight) for part in step.siblings):
            buffer, taker = _source(use, step)
            node = taker.all_input_nodes[0]
            image = images.setdefault((node, step.region), _Image(lowered=lowered, buffer=buffer, node=node))
            image.readers |= dict.fromkeys(step.siblings, taker)
    return list(images.values())


def _with_siblings(weight: Weight) -> list[Weight]:
    """The weights of a transposed convolution's phases share their rounded image, so all are in int8 or none is."""
    parts = (part for step in weight.readers if isinstance(step, Convolution) for part in step.siblings)
    return [part.weight for part in parts if part.weight]


def _all_alike(samples: Sequence[Sample]) -> bool:
    """Whether each input holds one value throughout, so that every range would come from the biases alone."""
    for name in samples[0].inputs:
        given = [x for sample in samples if torch.is_tensor(x := sample.inputs[name]) and x.numel()]
        if any((x != given[0].flatten()[0]).any() for x in given):
            return False
    return True


class Calibration:
    """Made before the model is measured, since it says which tensors to watch."""

    def __init__(self, entries: Mapping[str, Lowered], samples: Sequence[Sample]) -> None:
        self._images: list[_Image] = []
        self._junctions: list[_Junction] = []
        spreads: dict[object, Spread] = defaultdict(Spread)
        for name, lowered in entries.items():
            entry = lowered.variant_of or name
            given = [sample for sample in samples if sample.entry == entry]
            # A model that rounds its own activations has been calibrated by its maker.
            images = _images(lowered) if given and not lowered.quantization_points else []
            if images and _all_alike(given):
                for weight in (weight for image in images for weight in image.weights):
                    weight.note = "the samples hold a single value, which leaves its input with no range"
                continue
            # Samples need not reach each variant of an entry, so the same use of a weight has one spread in all.
            uses = Counter[Weight | None]()
            for image in images:
                uses[first := next(iter(image.readers)).weight] += 1
                image.spread = spreads[entry, first, uses[first]]
            self._images += images
            for node, step in junctions(lowered) if images else ():
                if step.weight and _producer(lowered, node):
                    uses[step.weight] += 1
                    spread = spreads[entry, step.weight, "result", uses[step.weight]]
                    self._junctions.append(
                        _Junction(
                            lowered=lowered,
                            node=node,
                            weight=step.weight,
                            elements=example(step.out.count),
                            spread=spread,
                        )
                    )
        self.watched = {image.measured: image.spread for image in self._images}
        self.watched |= {junction.node: junction.spread for junction in self._junctions}
        weights = {weight for image in self._images for weight in image.weights}
        self.patched = [weight for weight in weights if weight.depth <= DEEPEST_COMPENSATED]

    def apply(self, sensitivity: Sensitivity, error_allowance: float) -> dict[Weight, float]:
        """Give the chosen weights their format and round their images. Returns the harm of each, with its images'."""
        spreads_of = self._possible()
        readers: dict[Spread, list[Weight]] = defaultdict(list)
        for weight, spreads in spreads_of.items():
            for spread in spreads:
                readers[spread].append(weight)
        choices = {spread: spread.clipped() for spread in readers}
        notable = NOTABLE_SHARE * sum(choice.estimated_error for choice in choices.values())
        for spread, choice in choices.items():
            pays = (
                choice.estimated_error > notable
                and spread.evened().estimated_error < EVENING_PAYS_BELOW * choice.estimated_error
            )
            if pays and self._may_even(spread, spreads_of):
                choices[spread] = spread.evened()
        formats = {
            weight: nearest_levels(weight, choices[spreads[0]].factors) for weight, spreads in spreads_of.items()
        }
        harms = {weight: _harm(weight, stored_as, sensitivity) for weight, stored_as in formats.items()}
        negligible = NEGLIGIBLE_SHARE * sum([*harms.values(), *(choice.estimated_error for choice in choices.values())])
        for weight, estimated_error in harms.items():
            if estimated_error > negligible and (patches := sensitivity.patches.get(weight)) and patches.count:
                formats[weight], share = compensated(weight, formats[weight], patches)
                harms[weight] *= share
            harms[weight] += sum(
                choices[spread].estimated_error / len(readers[spread]) for spread in spreads_of[weight]
            )

        costs = {image.spread: _cost_in_float(image) for image in self._images}
        while sum(harms.values()) > error_allowance:
            worst = max(
                readers, key=lambda spread: sum(harms.get(weight, 0) for weight in readers[spread]) / costs[spread]
            )
            for weight in harms.keys() & readers[worst]:
                del harms[weight]
                weight.note = "int8 there would cost the outputs too much"
        for image in self._images:
            image.readers = {step: node for step, node in image.readers.items() if step.weight in harms}
            for weight in image.weights:
                weight.format = formats[weight]
            if image.readers:
                _round(image, choices[image.spread])
        self._round_junctions(harms, error_allowance)
        return harms

    def _round_junctions(self, harms: dict[Weight, float], error_allowance: float) -> None:
        """Takes those with the least harm for their size first, while the allowance lasts. `harms` takes on theirs."""
        allowance = min(JUNCTIONS_SHARE * sum(harms.values()), error_allowance - sum(harms.values()))
        possible = (junction for junction in self._junctions if junction.weight in harms)
        choices = {junction: junction.spread.clipped() for junction in possible if not junction.spread.problem}
        for junction in sorted(choices, key=lambda junction: choices[junction].estimated_error / junction.elements):
            if (choice := choices[junction]).estimated_error <= allowance:
                allowance -= choice.estimated_error
                harms[junction.weight] += choice.estimated_error
                _round_result(junction.lowered, junction.node, choice)

    def _possible(self) -> dict[Weight, list[Spread]]:
        """The weights of which every reader has an image with a range, each with those images' spreads."""
        found: dict[Weight, list[Spread]] = defaultdict(list)
        for image in self._images:
            for step in image.readers:
                assert step.weight
                found[step.weight].append(image.spread)
        whole = {weight: spreads for weight, spreads in found.items() if len(spreads) == len(weight.readers)}
        for weight, spreads in whole.items():
            problems = *map(not_finite, _with_siblings(weight)), *(spread.problem for spread in spreads)
            weight.note = next(filter(None, problems), None)
        return {weight: list(dict.fromkeys(spreads)) for weight, spreads in whole.items() if not weight.note}

    def _may_even(self, spread: Spread, spreads_of: Mapping[Weight, list[Spread]]) -> bool:
        """Whether all that will read its levels is weights that can take its factors."""
        return all(
            all(spreads_of.get(weight) == [spread] for weight in image.weights)
            and not (image.is_shared and image.others)
            for image in self._images
            if image.spread is spread
        )


def advice_without_samples(entries: Mapping[str, Lowered], samples: Sequence[Sample]) -> tuple[str, ...]:
    """What samples would bring to the entries that have none."""
    given = {sample.entry for sample in samples}
    bare = (each for name, each in entries.items() if (each.variant_of or name) not in given)
    weights = {
        weight for each in bare if not each.quantization_points for image in _images(each) for weight in image.weights
    }
    if not weights:
        return ()
    size = sum(weight.bytes_as(weight.format) for weight in weights)
    smaller = sum(weight.tensor.numel() for weight in weights)
    count = "1 convolution stays" if len(weights) == 1 else f"{len(weights)} convolutions stay"
    return (
        f"{count} in float; with real inputs to calibrate on (--samples), they can run in int8, which is faster and "
        f"takes their filters from {size:,} bytes to about {smaller:,}",
    )


def _harm(weight: Weight, stored_as: Int8Filters, sensitivity: Sensitivity) -> float:
    variances = (stored_as.rounded(weight) - weight.tensor).flatten(2).square().sum(2).flatten()
    return float((variances * sensitivity.by_output.get(weight, 0)).sum())


def _cost_in_float(image: _Image) -> int:
    products = sum(example(step.out.count) * step.weight.depth for step in image.readers if step.weight)
    return products + PRODUCTS_AN_ELEMENT * example(image.buffer.count)


def _rounded(x: Buffer, choice: Choice) -> tuple[Quantize, Buffer]:
    """The result stays divided by the choice's factors."""
    if choice.factors is not None:
        plain, inverses = x, known(1 / choice.factors)
        x = compute(x.shape, lambda *index: plain[index] * inverses[index[1]])
    step = Quantize(x, 1 / choice.qparams.scale, choice.qparams.zero_point)
    return step, result_of(Dequantize(result_of(step), choice.qparams))


def _round_result(lowered: Lowered, node: Node, choice: Choice) -> None:
    """Everything that reads the node then gets its rounded value."""
    producer = _producer(lowered, node)
    assert producer
    out = producer.out
    producer.store = replace(producer.store, out=Buffer(out.shape, out.dtype))
    with inserting(lowered.program, lowered.program.steps.index(producer) + 1, producer):
        step, rounded = _rounded(producer.out, choice)
        assign(out, rounded)
    lowered.quantization_points.append(QuantizationPoint(node=node, step=step, place="result", factors=choice.factors))


def _round(image: _Image, choice: Choice) -> None:
    if image.is_shared:
        _round_result(image.lowered, image.measured, choice)
        return
    program, quantization_points = image.lowered.program, image.lowered.quantization_points
    first = next(iter(image.readers))
    with inserting(program, program.steps.index(first), first):
        step, rounded = _rounded(image.buffer, choice)
        for reader, node in image.readers.items():
            padding = None if reader.image is image.buffer else reader.image.zero_padding
            reader.image = views.pad(rounded, padding[1], reader.image.shape) if padding else rounded
            quantization_points.append(
                QuantizationPoint(node=node, step=step, place="argument", factors=choice.factors)
            )
