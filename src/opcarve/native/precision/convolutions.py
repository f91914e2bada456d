"""Static quantisation of convolutions: which of them run in int8, and the parameters of each tensor that those read."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from opcarve.native.earlier_build import ConvolutionChoices, EarlierBuild
from opcarve.native.frontend.constant_uses import ConstantUse
from opcarve.native.frontend.lower import Lowered
from opcarve.native.frontend.quantization_points import QuantizationPoint
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import assign, compute, inserting, result_of
from opcarve.native.ir.constants import calibrated
from opcarve.native.ir.index import example
from opcarve.native.ir.program import Map
from opcarve.native.ir.quantization import Dequantize, Quantize
from opcarve.native.ir.steps import Convolution
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.convolution.direct import without_padding
from opcarve.native.kernels.formats.filters import Int8Filters, fits_int8_filters
from opcarve.native.kernels.formats.int8 import not_finite
from opcarve.native.precision.gptq import MAX_GPTQ_DEPTH, round_to_nearest, round_with_gptq
from opcarve.native.precision.histograms import ActivationQuantisation, Histogram
from opcarve.native.precision.junctions import junctions
from opcarve.native.precision.sensitivity import Sensitivity
from opcarve.reference.samples import Sample

aten = torch.ops.aten

_MIN_SHARE_TO_EQUALISE = 0.005
"""Only a tensor that causes this share of all the tensors' error may have its channels equalised."""
_EQUALISATION_PAYS_BELOW = 0.6
"""Equalisation moves some error into the weights, so it must take the tensor's error down to this share."""
_MIN_SHARE_FOR_GPTQ = 0.001
"""A weight that causes less than this share of all the error is simply rounded to its nearest codes."""
_JUNCTIONS_SHARE = 0.5
"""Junctions may add this share to the convolutions' estimated error. The outputs' error then grows by at most 22%."""
_PRODUCTS_PER_ELEMENT = 32
"""Moving an element as a float and not as a code takes about as long as this many products in float."""

_Choices = dict[Histogram, ActivationQuantisation]


@dataclass(eq=False, kw_only=True)
class _Input:
    """An _Input is a tensor that convolutions read."""

    lowered: Lowered
    buffer: Buffer
    node: Node
    """The node whose value it is."""
    histogram: Histogram = field(default_factory=Histogram)
    readers: dict[Convolution, Node] = field(default_factory=dict)
    """The convolutions, each with the node that takes this tensor: its own, or that of the padding before it."""

    @property
    def weights(self) -> set[Weight]:
        return {step.weight for step in self.readers if step.weight}

    @property
    def before_pooling(self) -> Node | None:
        """The node of which this is a max pooling. If that is quantised instead, the pooling too runs on codes."""
        pool = self.node.all_input_nodes[0] if self.node.all_input_nodes else None
        if pool is None or pool.target is not aten.max_pool2d_with_indices.default or len(pool.users) != 1:
            return None
        source = pool.all_input_nodes[0]
        return source if len(source.users) == 1 and _producer(self.lowered, source) else None

    @property
    def other_users(self) -> set[Node]:
        return self.node.users.keys() - self.readers.values()

    @property
    def is_quantised_for_all(self) -> bool:
        """Whether its other users get the quantised values too. A residual addition then reads a quarter as much."""
        is_residual = bool(self.other_users) and all(user.target is aten.add.Tensor for user in self.other_users)
        return bool(self.before_pooling or (is_residual and _producer(self.lowered, self.node)))

    @property
    def measured_node(self) -> Node:
        return self.before_pooling or self.node

    @property
    def cost_in_float(self) -> int:
        """Roughly how long its convolutions take in float, counted in products."""
        products = sum(example(step.out.count) * step.weight.depth for step in self.readers if step.weight)
        return products + _PRODUCTS_PER_ELEMENT * example(self.buffer.count)


@dataclass(eq=False, kw_only=True)
class _Junction:
    """A _Junction is a convolution's result that may be kept in int8, though no convolution reads it."""

    name: str
    """What a manifest knows it by."""
    lowered: Lowered
    node: Node
    weight: Weight
    elements: int
    histogram: Histogram


def _producer(lowered: Lowered, node: Node) -> Map | None:
    """Return the loop that computes a node's value, if a quantisation can be put between it and all its readers."""
    buffer = next((buffer for buffer, its_node in lowered.nodes.items() if its_node is node), None)
    if buffer is None or buffer.role != "temporary" or buffer.pinned or buffer.zero_padding:
        return None
    return next((step for step in lowered.program.steps if isinstance(step, Map) and step.out is buffer), None)


def _unpadded_image(use: ConstantUse, step: Convolution) -> tuple[Buffer, Node]:
    """Return the step's image and the node that takes it. Zeros that only this step reads are left to its driver."""
    inner, _ = without_padding(step.image, step.window)
    previous = use.node.all_input_nodes[0]
    if inner is not step.image and previous.target is aten.constant_pad_nd.default and len(previous.users) == 1:
        return inner, previous
    return step.image, use.node


def _convolution_inputs(lowered: Lowered) -> list[_Input]:
    """Return the tensors that are read by convolutions which could run in int8."""
    inputs: dict[object, _Input] = {}
    for use in lowered.constant_uses:
        step = use.step
        if not isinstance(step, Convolution) or use.input_position != 0:
            continue
        if all(part.weight and fits_int8_filters(part.weight) for part in step.siblings):
            buffer, taker = _unpadded_image(use, step)
            node = taker.all_input_nodes[0]
            image = inputs.setdefault((node, step.region), _Input(lowered=lowered, buffer=buffer, node=node))
            image.readers |= dict.fromkeys(step.siblings, taker)
    return list(inputs.values())


def _with_siblings(weight: Weight) -> list[Weight]:
    """Return the weights of all phases of a transposed convolution. They share an input, so all are int8 or none."""
    parts = (part for step in weight.readers if isinstance(step, Convolution) for part in step.siblings)
    return [part.weight for part in parts if part.weight]


def _are_constant(samples: Sequence[Sample]) -> bool:
    """Return whether each input holds one value throughout, so that every range would come from the biases alone."""
    for name in samples[0].inputs:
        values = (sample.inputs[name] for sample in samples)
        tensors = [x for x in values if torch.is_tensor(x) and x.numel()]
        if any((x != tensors[0].flatten()[0]).any() for x in tensors):
            return False
    return True


class ConvolutionCalibrator:
    """A ConvolutionCalibrator says which tensors to measure, and once they are measured, quantises the convolutions."""

    def __init__(self, graphs: Mapping[str, Lowered], samples: Sequence[Sample]) -> None:
        self._inputs: list[_Input] = []
        self._junctions: list[_Junction] = []
        # Samples need not reach each variant of an entry, so the same use of a weight has one histogram in all.
        self._shared_histograms: dict[object, Histogram] = defaultdict(Histogram)
        self._input_names: dict[Histogram, str] = {}
        self.choices = ConvolutionChoices()
        """What was chosen besides the formats, once the convolutions are quantised."""
        for key, lowered in graphs.items():
            entry = lowered.variant_of or key
            given = [sample for sample in samples if sample.entry == entry]
            # A model that quantises its own activations has been calibrated by its maker.
            if given and not lowered.quantization_points:
                self._add_graph(key, lowered, given)

    def _add_graph(self, key: str, lowered: Lowered, samples: Sequence[Sample]) -> None:
        entry = lowered.variant_of or key
        if not (inputs := _convolution_inputs(lowered)):
            return
        if _are_constant(samples):
            for image in inputs:
                for weight in image.weights:
                    weight.note = "the samples hold a single value, which leaves its input with no range"
            return
        uses = Counter[Weight | None]()
        for number, image in enumerate(inputs):
            first_weight = next(iter(image.readers)).weight
            uses[first_weight] += 1
            image.histogram = self._shared_histograms[entry, first_weight, uses[first_weight]]
            self._input_names.setdefault(image.histogram, f"{key}:{number}")
        self._inputs += inputs
        for number, (node, step) in enumerate(junctions(lowered)):
            if step.weight and _producer(lowered, node):
                uses[step.weight] += 1
                histogram = self._shared_histograms[entry, step.weight, "result", uses[step.weight]]
                elements = example(step.out.count)
                self._junctions.append(
                    _Junction(
                        name=f"{key}:{number}",
                        lowered=lowered,
                        node=node,
                        weight=step.weight,
                        elements=elements,
                        histogram=histogram,
                    )
                )

    @property
    def histograms(self) -> dict[Node, Histogram]:
        """The histograms that the measurement must fill, by the node whose values they count."""
        of_inputs = {image.measured_node: image.histogram for image in self._inputs}
        return of_inputs | {junction.node: junction.histogram for junction in self._junctions}

    @property
    def gptq_weights(self) -> set[Weight]:
        """The weights for which the measurement must gather the moments of their inputs."""
        return {weight for image in self._inputs for weight in image.weights if weight.depth <= MAX_GPTQ_DEPTH}

    def quantise(self, sensitivity: Sensitivity, allowance: float) -> dict[Weight, float]:
        """Put as many convolutions in int8 as the allowance of error permits, and quantise their inputs.

        The result has the estimated error of each int8 weight, that of its inputs included.
        """
        inputs_of = self._quantisable_weights()
        readers = _readers_of(inputs_of)
        choices = self._choose_ranges(list(readers), inputs_of)
        formats, errors = _round_filters(inputs_of, choices, sensitivity)
        self._leave_worst_in_float(errors, readers, allowance)
        self._apply(formats, errors, choices, self._affordable_junctions(errors, allowance))
        return errors

    def quantise_like(
        self, earlier: EarlierBuild, weights: Sequence[Weight], sensitivity: Sensitivity
    ) -> dict[Weight, float]:
        """Do as `quantise` did in an earlier build, which put `weights` in int8, but with this model's own ranges."""
        chosen = earlier.choices.convolutions
        quantisable = self._quantisable_weights()
        kept_junctions = [junction for junction in self._junctions if junction.name in chosen.quantised_junctions]
        problems = [(weight, weight.note or "no sample reaches it") for weight in weights if weight not in quantisable]
        problems += [
            (junction.weight, "the samples give its result no finite range")
            for junction in kept_junctions
            if junction.histogram.problem
        ]
        for weight, problem in problems:
            raise earlier.refusal(f"the library runs {weight.name} in int8, and {problem}", "give other --samples")
        inputs_of = {weight: quantisable[weight] for weight in weights}
        choices = {
            histogram: histogram.equalised()
            if self._input_names[histogram] in chosen.equalised_inputs
            else histogram.clipped()
            for histogram in _readers_of(inputs_of)
        }
        formats, errors = _round_filters(inputs_of, choices, sensitivity)
        self._apply(formats, errors, choices, {junction: junction.histogram.clipped() for junction in kept_junctions})
        return errors

    def _apply(
        self,
        formats: Mapping[Weight, Int8Filters],
        errors: dict[Weight, float],
        choices: _Choices,
        junction_choices: Mapping[_Junction, ActivationQuantisation],
    ) -> None:
        """Put the weights that are in `errors` in int8, and quantise their inputs and the junctions."""
        equalised: dict[str, None] = {}
        for image in self._inputs:
            image.readers = {step: node for step, node in image.readers.items() if step.weight in errors}
            for weight in image.weights:
                weight.format = formats[weight]
            if image.readers:
                _quantise_input(image, choices[image.histogram])
                if choices[image.histogram].factors is not None:
                    equalised[self._input_names[image.histogram]] = None
        kept_junctions = [junction for junction in self._junctions if junction in junction_choices]
        for junction in kept_junctions:
            errors[junction.weight] += junction_choices[junction].estimated_error
            _quantise_result(junction.lowered, junction.node, junction_choices[junction])
        names = [junction.name for junction in kept_junctions]
        self.choices = ConvolutionChoices(equalised_inputs=list(equalised), quantised_junctions=names)

    def _quantisable_weights(self) -> dict[Weight, list[Histogram]]:
        """Return the weights of which every reader has an input with a range, each with those inputs' histograms."""
        histograms_of: dict[Weight, list[Histogram]] = defaultdict(list)
        for image in self._inputs:
            for step in image.readers:
                assert step.weight
                histograms_of[step.weight].append(image.histogram)
        quantisable = {}
        for weight, histograms in histograms_of.items():
            if len(histograms) == len(weight.readers):
                problems = *map(not_finite, _with_siblings(weight)), *(histogram.problem for histogram in histograms)
                weight.note = next(filter(None, problems), None)
                if not weight.note:
                    quantisable[weight] = list(dict.fromkeys(histograms))
        return quantisable

    def _choose_ranges(self, histograms: Sequence[Histogram], inputs_of: Mapping[Weight, list[Histogram]]) -> _Choices:
        """Return how to quantise each input: with clipping, or where it pays, with channel equalisation."""
        choices = {histogram: histogram.clipped() for histogram in histograms}
        threshold = _MIN_SHARE_TO_EQUALISE * sum(choice.estimated_error for choice in choices.values())
        for histogram, clipped in choices.items():
            if clipped.estimated_error > threshold and self._can_equalise(histogram, inputs_of):
                equalised = histogram.equalised()
                if equalised.estimated_error < _EQUALISATION_PAYS_BELOW * clipped.estimated_error:
                    choices[histogram] = equalised
        return choices

    def _can_equalise(self, histogram: Histogram, inputs_of: Mapping[Weight, list[Histogram]]) -> bool:
        """Return whether all that will read a tensor's codes is weights that can take on its factors."""
        for image in self._inputs:
            if image.histogram is histogram:
                if image.is_quantised_for_all and image.other_users:
                    return False
                if any(inputs_of.get(weight) != [histogram] for weight in image.weights):
                    return False
        return True

    def _leave_worst_in_float(
        self, errors: dict[Weight, float], readers: Mapping[Histogram, list[Weight]], allowance: float
    ) -> None:
        """Drop weights from `errors` until the rest fit the allowance, first where int8 saves the least time for it."""
        costs = {image.histogram: image.cost_in_float for image in self._inputs}

        def error_per_cost(histogram: Histogram) -> float:
            return sum(errors.get(weight, 0) for weight in readers[histogram]) / costs[histogram]

        while sum(errors.values()) > allowance:
            for weight in errors.keys() & readers[max(readers, key=error_per_cost)]:
                del errors[weight]
                weight.note = "int8 there would cost the outputs too much"

    def _affordable_junctions(
        self, errors: Mapping[Weight, float], allowance: float
    ) -> dict[_Junction, ActivationQuantisation]:
        """Choose junctions to quantise, the least error per element first, while the allowance lasts."""
        spent = sum(errors.values())
        spare = min(_JUNCTIONS_SHARE * spent, allowance - spent)
        possible = (junction for junction in self._junctions if junction.weight in errors)
        choices = {junction: junction.histogram.clipped() for junction in possible if not junction.histogram.problem}
        for junction in sorted(choices, key=lambda junction: choices[junction].estimated_error / junction.elements):
            if choices[junction].estimated_error <= spare:
                spare -= choices[junction].estimated_error
            else:
                del choices[junction]
        return choices


def _readers_of(inputs_of: Mapping[Weight, list[Histogram]]) -> dict[Histogram, list[Weight]]:
    """Return the weights that read each input."""
    readers: dict[Histogram, list[Weight]] = defaultdict(list)
    for weight, histograms in inputs_of.items():
        for histogram in histograms:
            readers[histogram].append(weight)
    return readers


def _filter_error(weight: Weight, filters: Int8Filters, sensitivity: Sensitivity) -> float:
    squared_norms = (filters.rounded(weight) - weight.tensor).flatten(2).square().sum(2).flatten()
    return float((squared_norms * sensitivity.by_output.get(weight, 0)).sum())


def _round_filters(
    inputs_of: Mapping[Weight, list[Histogram]], choices: _Choices, sensitivity: Sensitivity
) -> tuple[dict[Weight, Int8Filters], dict[Weight, float]]:
    """Return every weight in int8, and its estimated error with its inputs'. Those that matter are rounded by GPTQ."""
    formats = {weight: round_to_nearest(weight, choices[inputs[0]].factors) for weight, inputs in inputs_of.items()}
    errors = {weight: _filter_error(weight, filters, sensitivity) for weight, filters in formats.items()}
    threshold = _MIN_SHARE_FOR_GPTQ * sum([*errors.values(), *(choice.estimated_error for choice in choices.values())])
    for weight, error in errors.items():
        moments = sensitivity.input_moments.get(weight)
        if error > threshold and moments and moments.count:
            formats[weight], share = round_with_gptq(weight, formats[weight], moments)
            errors[weight] *= share
    readers = _readers_of(inputs_of)
    for weight, histograms in inputs_of.items():
        errors[weight] += sum(choices[read].estimated_error / len(readers[read]) for read in histograms)
    return formats, errors


def _add_quantisation(x: Buffer, choice: ActivationQuantisation) -> tuple[Quantize, Buffer]:
    """Add a `Quantize` and a `Dequantize`. Return the first, and the result, which stays divided by any factors."""
    source = x
    if choice.factors is not None:
        inverses = calibrated(1 / choice.factors)
        source = compute(x.shape, lambda *index: x[index] * inverses[index[1]])
    step = Quantize(source, 1 / choice.qparams.scale, choice.qparams.zero_point)
    return step, result_of(Dequantize(result_of(step), choice.qparams))


def _quantise_result(lowered: Lowered, node: Node, choice: ActivationQuantisation) -> None:
    """Quantise a node's value for everything that reads it."""
    producer = _producer(lowered, node)
    assert producer
    out = producer.out
    producer.store = replace(producer.store, out=Buffer(out.shape, out.dtype))
    with inserting(lowered.program, lowered.program.steps.index(producer) + 1, producer):
        step, quantised = _add_quantisation(producer.out, choice)
        assign(out, quantised)
    lowered.quantization_points.append(QuantizationPoint(node=node, step=step, place="result", factors=choice.factors))


def _quantise_input(image: _Input, choice: ActivationQuantisation) -> None:
    """Quantise a tensor for the convolutions that read it, and where that is quicker, for its other users too."""
    if image.is_quantised_for_all:
        _quantise_result(image.lowered, image.measured_node, choice)
        return
    program, points = image.lowered.program, image.lowered.quantization_points
    first = next(iter(image.readers))
    with inserting(program, program.steps.index(first), first):
        step, quantised = _add_quantisation(image.buffer, choice)
        for reader, node in image.readers.items():
            padding = None if reader.image is image.buffer else reader.image.zero_padding
            reader.image = views.pad(quantised, padding[1], reader.image.shape) if padding else quantised
            points.append(QuantizationPoint(node=node, step=step, place="argument", factors=choice.factors))


def advice_without_samples(graphs: Mapping[str, Lowered], samples: Sequence[Sample]) -> tuple[str, ...]:
    """Say what samples would bring to the convolutions of the entries that have none."""
    sampled = {sample.entry for sample in samples}
    weights: set[Weight] = set()
    for key, lowered in graphs.items():
        if (lowered.variant_of or key) not in sampled and not lowered.quantization_points:
            weights.update(weight for image in _convolution_inputs(lowered) for weight in image.weights)
    if not weights:
        return ()
    size = sum(weight.bytes_as(weight.format) for weight in weights)
    size_in_int8 = sum(weight.tensor.numel() for weight in weights)
    subject = "1 convolution stays" if len(weights) == 1 else f"{len(weights)} convolutions stay"
    return (
        f"{subject} in float; with real inputs to calibrate on (--samples), they can run in int8, which is faster and "
        f"takes their filters from {size:,} bytes to about {size_in_int8:,}",
    )
