"""The stage that calibrates: it measures a quantised build's model, and revises the first choice of formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opcarve.common.records.weights import WeightInfo
from opcarve.native.earlier_build import ConvolutionChoices, WeightChoice
from opcarve.native.frontend.lower import Lowered
from opcarve.native.ir.weights import Weight, Weights
from opcarve.native.kernels.formats import BLOCKS
from opcarve.native.precision.allocation import allocate_bits, allocate_bytes
from opcarve.native.precision.bfloat16 import multiply_in_bfloat16
from opcarve.native.precision.choices import (
    had_int8_filters,
    label_of,
    record_choices,
    restore_byte_ranges,
    restore_formats,
)
from opcarve.native.precision.convolutions import ConvolutionCalibrator, advice_without_samples
from opcarve.native.precision.equalisation import equalise
from opcarve.native.precision.finished_work import FinishedWork
from opcarve.native.precision.formats import FormatChoice, describe_weights, first_format, settle_formats
from opcarve.native.precision.sensitivity import measure_sensitivity, sensitivity_of_weights
from opcarve.native.settings import Settings

_TOLERABLE_ERROR = 1.0
"""Estimated errors are scaled so that this is the largest that an int8 build should have."""


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A Calibration holds the weights with their final formats, and what the user is told of them."""

    weights: Weights
    summary: tuple[WeightInfo, ...]
    notes: tuple[str, ...]
    weight_choices: Sequence[WeightChoice]
    convolution_choices: ConvolutionChoices
    finished: FinishedWork


def _rearranged_weights(graphs: Mapping[str, Lowered]) -> set[Weight]:
    """Return the weights that a lowering has rearranged by more than a transposition.

    Verification gives eager the rounded weights. For these, only a rounding of single elements can be mapped back.
    """
    uses = (use for lowered in graphs.values() for use in lowered.constant_uses)
    return {use.step.weight for use in uses if use.step and use.step.weight and not use.is_plain_matrix}


def _revise_formats(
    graphs: Mapping[str, Lowered], formats: FormatChoice, settings: Settings, finished: FinishedWork
) -> ConvolutionChoices:
    """Measure the model, change the formats that the measurement speaks against, and note each weight's error.

    With `--like`, the formats are the earlier build's, and the measurement gives only their scales and factors.
    """
    arithmetic, weights, earlier = settings.arithmetic, formats.build.weights, settings.like
    rules = arithmetic.rules
    rearranged = _rearranged_weights(graphs)
    elementwise_formats = [offered for offered in formats.offered if offered.is_elementwise]
    for weight in rearranged:
        weight.format = first_format(weight, elementwise_formats)
    candidates = [weight for weight in weights if weight not in rearranged and BLOCKS[4].takes(weight)]

    earlier_filters = had_int8_filters(earlier, weights) if earlier else []
    has_int8_convolutions = bool(earlier_filters) if earlier else rules.has_int8_convolutions
    if earlier and earlier_filters and not settings.real_samples:
        raise earlier.refusal("its int8 convolutions need real inputs to calibrate on", "give --samples")
    convolutions = ConvolutionCalibrator(graphs, settings.real_samples if has_int8_convolutions else ())
    if histograms := convolutions.histograms:
        sensitivity = measure_sensitivity(graphs, settings.samples, histograms, convolutions.gptq_weights)
    else:
        sensitivity = sensitivity_of_weights(graphs, settings.calibration_samples, weights, finished)
    if earlier:
        convolution_errors = convolutions.quantise_like(earlier, earlier_filters, sensitivity)
    else:
        convolution_errors = convolutions.quantise(sensitivity, arithmetic.error_allowance)
    for weight in weights:
        weight.importance = None if weight in convolution_errors else sensitivity.importance.get(weight)
    equalise(candidates)

    if earlier:
        restore_formats(earlier, formats, settled=convolution_errors)
    elif arithmetic.max_weights is not None:
        allocate_bytes(arithmetic.max_weights, formats.build, candidates, sensitivity, settings.max_stored_zeros)
    elif rules.mean_bits:
        allocate_bits(rules.mean_bits, candidates, sensitivity)
    elif rules.fallback_format:
        total_error = sum(sensitivity.error_of(weight, weight.format) for weight in weights)
        if total_error > _TOLERABLE_ERROR:
            for weight in candidates:
                weight.format = rules.fallback_format
    if arithmetic.precision == "bfloat16" and arithmetic.has_bfloat16:
        multiply_in_bfloat16(graphs, weights)

    for weight in weights:
        weight.estimated_error = convolution_errors.get(weight, 0.0) + sensitivity.error_of(weight, weight.format)
    return convolutions.choices


def calibrate(graphs: Mapping[str, Lowered], formats: FormatChoice, settings: Settings) -> Calibration:
    """Give every weight its final format. In full precision there is nothing to measure."""
    weights, convolution_choices = formats.build.weights, ConvolutionChoices()
    finished = FinishedWork(graphs, weights, settings.calibration_samples)
    if settings.arithmetic.is_quantised:
        convolution_choices = _revise_formats(graphs, formats, settings, finished)
    labels = {weight: label_of(weight.format) for weight in weights}
    settle_formats(formats.build)
    if settings.like:
        restore_byte_ranges(settings.like, weights)
    notes: tuple[str, ...] = ()
    if settings.arithmetic.rules.has_int8_convolutions and not settings.like:
        notes = advice_without_samples(graphs, settings.real_samples)
    return Calibration(
        weights=weights,
        summary=describe_weights(weights),
        notes=notes,
        weight_choices=record_choices(labels),
        convolution_choices=convolution_choices,
        finished=finished,
    )
