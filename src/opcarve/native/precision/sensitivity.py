"""Measures how much the model's outputs suffer from an error in each weight, by backward passes.

A random probe `v` of the outputs is chosen so that the mean of `(v · change)²` is the error that a small change
causes. Its gradient at a layer's result then says how much of an error made there reaches the outputs. The errors of
different weights are taken to be independent, so they add up. A few hundred rows are enough for linear layers. Only
int8 convolutions, whose ranges are chosen here too, need all the samples.

An estimated error is in units of what a user would just accept of int8: see `TOLERABLE_KL` and `TOLERABLE_ERROR`.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node

from opcarve.common.progress import tracked
from opcarve.common.scratch import Scratch
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.errors import InputError, first_line
from opcarve.native.frontend.constant_uses import ConstantUse
from opcarve.native.frontend.lower import Lowered, variant_for
from opcarve.native.ir.index import example
from opcarve.native.ir.steps import Convolution, Embedding, MatMul
from opcarve.native.ir.weights import Format, Weight, Weights
from opcarve.native.kernels.matmul.matmul_int8 import row_steps
from opcarve.native.precision.finished_work import FinishedWork
from opcarve.native.precision.gptq import InputMoments
from opcarve.native.precision.graph_runs import (
    CalibrationInterpreter,
    State,
    calibration_failure,
    graph_arguments,
    is_out_of_memory,
    rough_products,
    storage_key,
)
from opcarve.native.precision.histograms import UNIFORM_VARIANCE_DIVISOR, Histogram
from opcarve.native.precision.outputs import output_kinds
from opcarve.reference.quality import Kind, log_probabilities
from opcarve.reference.samples import Sample, round_robin
from opcarve.reference.synthetic import sample_candidates

log = logging.getLogger(__name__)

TOLERABLE_KL = 0.001
"""The tolerable KL divergence of logits, per token. Generation samples from them, so all of them matter."""
TOLERABLE_ERROR = 0.15
"""The tolerable error of any other output, as a share of its norm."""
_MIN_VOCABULARY = 1024
"""Fewer logits than this are taken for a classifier's."""
_MAX_SAMPLES = 64
"""More samples would change the choice of formats very little."""
_SAMPLED_COLUMNS = 48
"""A format's rounding error is estimated from about this many of a weight's columns."""
_TINY_NORM = 1e-30
_ENOUGH_ROWS = 512
"""Without histograms to fill, no further sample of an entry is measured once a product has had this many rows."""


@dataclass
class Sensitivity:
    """A Sensitivity holds what the measurement found, by weight."""

    importance: dict[Weight, torch.Tensor] = field(default_factory=dict)
    """For each input channel, the estimated error if that channel has noise of variance 1 in every column."""
    input_error: dict[Weight, float] = field(default_factory=lambda: defaultdict(float))
    """The estimated error of quantising to 8 bits the rows that a weight multiplies, if its first format does."""
    by_output: dict[Weight, torch.Tensor] = field(default_factory=dict)
    """For each output channel of a convolution, the estimated error if its filter is off by a vector of norm 1."""
    input_moments: dict[Weight, InputMoments] = field(default_factory=dict)
    """What GPTQ-style rounding needs. It is gathered only for the weights that are here from the start."""

    def error_of(self, weight: Weight, stored_as: Format | None) -> float:
        """Return the estimated error of storing a weight in a format."""
        if stored_as is None or stored_as.exact or weight.importance is None:
            return 0.0
        sampled = replace(weight, tensor=weight.tensor[:, :: max(1, weight.columns // _SAMPLED_COLUMNS)].clone())
        variances = (stored_as.rounded(sampled).float() - sampled.tensor.float()).flatten(2).square().mean((0, 1))
        return float(variances @ weight.importance) + (self.input_error[weight] if stored_as.quantises_rows else 0.0)


@dataclass(eq=False, kw_only=True)
class _Activation:
    """An _Activation is a result whose gradient is wanted: that of a weighted step, or one for a histogram."""

    consumer: ConstantUse | Histogram
    values: torch.Tensor | None
    """The step's input, or the result that the histogram counts."""
    shape: torch.Size
    norm: float


class _Pass:
    """A _Pass is one sample's way forwards and backwards. Each gradient is added to the totals as soon as it is known.

    What the backward pass needs of a large model's activations waits in a temporary file.
    """

    def __init__(
        self, lowered: Lowered, histograms: Mapping[Node, Histogram], share: float, totals: Sensitivity
    ) -> None:
        self.uses = {use.node: use for use in lowered.constant_uses if use.step and use.step.weight}
        self.histograms = histograms
        self.scratch = Scratch()
        self.rows = 0
        """The most rows that a weight has multiplied."""
        self._share, self._totals = share, totals
        self._waiting: dict[_Activation, None] = {}
        self._sources: list[torch.Tensor] = []
        self._failure: Exception | None = None

    def watch(self, consumer: ConstantUse | Histogram, values: torch.Tensor | None, result: torch.Tensor) -> None:
        """Ask for the gradient of a result."""
        kept = None if values is None else self.scratch.spill(values.detach())
        norm = float(result.detach().float().norm().clamp(min=_TINY_NORM))
        activation = _Activation(consumer=consumer, values=kept, shape=result.shape, norm=norm)
        self._waiting[activation] = None
        if not result.requires_grad:
            self._sources.append(result.requires_grad_())
        result.register_hook(partial(self._receive, activation))
        if isinstance(consumer, ConstantUse) and isinstance(consumer.step, MatMul):
            self.rows = max(self.rows, result.shape[:-1].numel())

    def _receive(self, activation: _Activation, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        del self._waiting[activation]
        try:
            _accumulate(activation, gradient.float().nan_to_num(0, 0, 0), self._share, self._totals)
        except Exception as error:  # It must not pass for an operator that has no gradient.
            self._failure = error
        activation.values = None

    def backward(self, outputs: Sequence[tuple[Any, Kind]]) -> None:
        """Where no gradient reaches an output, as through `argmax`, a relative error is taken to arrive whole."""
        probes = [_probe(value, kind) for value, kind in outputs if value.requires_grad and value.numel()]
        try:
            if probes and self._sources:
                torch.autograd.grad(torch.stack(probes).sum() / len(probes) ** 0.5, self._sources, allow_unused=True)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            log.debug("an operator has no gradient: %s", first_line(error))
        self._sources.clear()
        for activation in list(self._waiting):
            self._receive(activation, torch.randn(activation.shape) / (activation.norm * TOLERABLE_ERROR))
        if self._failure:
            raise self._failure


class _RecordingInterpreter(CalibrationInterpreter):
    """A _RecordingInterpreter runs a graph with gradients, and shows a pass the results of interest."""

    def __init__(self, module: GraphModule, current: _Pass) -> None:
        super().__init__(module)
        self._pass = current

    def for_body(self, body: GraphModule) -> CalibrationInterpreter:
        return _RecordingInterpreter(body, self._pass)

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if (use := self._pass.uses.get(node)) and result.is_floating_point() and result.numel():
            x = None
            if use.input_position is not None:
                x = pytree.tree_leaves(self.fetch_args_kwargs_from_env(node))[use.input_position].float()
            self._pass.watch(use, x, result)
        if node in self._pass.histograms and result.numel():
            self._pass.watch(self._pass.histograms[node], result, result)
        return result


def _probe(output: torch.Tensor, kind: Kind) -> torch.Tensor:
    """Return a random projection of an output, scaled so that a tolerable change of the output moves it by about 1."""
    noise, values = torch.randn(output.shape), output.float()
    projection: torch.Tensor
    if kind != "features" and output.dim() and output.shape[-1] >= _MIN_VOCABULARY:
        logarithms = log_probabilities(values, kind)
        tokens = output.numel() // output.shape[-1]
        projection = (logarithms * (logarithms.detach() / 2).exp() * noise).sum() / (2 * tokens * TOLERABLE_KL) ** 0.5
    else:
        unmasked = values.where(values.abs() < torch.finfo(torch.float32).max / 4, 0)  # A mask holds the lowest float.
        projection = (unmasked * noise).sum() / (unmasked.detach().norm().clamp(min=_TINY_NORM) * TOLERABLE_ERROR)
    return projection


def _channel_squares(x: torch.Tensor) -> torch.Tensor:
    return x.square().sum((0, *range(2, x.dim())))


def _accumulate_convolution(
    step: Convolution, x: torch.Tensor, gradient: torch.Tensor, share: float, totals: Sensitivity
) -> None:
    by_group = _channel_squares(x).view(step.groups, -1).sum(1, keepdim=True) * step.groups / x.numel()
    by_output = (_channel_squares(gradient).view(step.groups, -1) * by_group).nan_to_num(0, 0, 0)
    # Each phase of a transposed convolution has filters of its own, for its share of the result's pixels.
    phases = {part: example(part.filters.shape[0]) // by_output.numel() for part in step.siblings}
    for part, count in phases.items():
        assert part.weight
        of_part = by_output.repeat(1, count).flatten() / sum(phases.values())
        totals.by_output[part.weight] = totals.by_output.get(part.weight, 0) + share * of_part
    if step.weight in totals.input_moments and not step.part:
        totals.input_moments[step.weight].add(step, x)


def _accumulate(activation: _Activation, gradient: torch.Tensor, share: float, totals: Sensitivity) -> None:
    """Add one activation of one sample, which counts for `share` of all, to its histogram or its weight's totals."""
    use, x = activation.consumer, activation.values
    x = x.read() if isinstance(x, MappedTensor) else x
    if isinstance(use, Histogram):
        assert x is not None
        use.add(x, share * gradient.square())
        return
    step = use.step
    assert step and step.weight
    weight = step.weight
    if isinstance(step, Embedding):
        importance = gradient.square().reshape(-1, weight.depth).sum(0)
    elif isinstance(step, MatMul) and x is not None and use.is_plain_matrix:
        rows, gradient = x.reshape(-1, weight.depth), gradient.reshape(-1, weight.columns)
        importance = gradient.square().sum(1) @ rows.square()
        if weight.format and weight.format.quantises_rows:
            at_input = (gradient @ weight.tensor[0].float()).square()
            input_errors = at_input * row_steps(rows).square() / UNIFORM_VARIANCE_DIVISOR
            totals.input_error[weight] += share * float(input_errors.nansum())
    else:
        mean_square = 1 if x is None else x.square().mean()
        importance = (gradient.square().sum() * mean_square).expand(weight.depth)
    if isinstance(step, Convolution) and x is not None:
        _accumulate_convolution(step, x, gradient, share, totals)
    totals.importance[weight] = totals.importance.get(weight, 0) + share * importance.nan_to_num(0, 0, 0)


def _measure_sample(lowered: Lowered, sample: Sample, state: State, current: _Pass) -> None:
    """Run one sample forwards and backwards, and note in `state` what it writes."""
    program = lowered.decomposed
    interpreter = _RecordingInterpreter(program.graph_module, current)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: current.scratch.spill(x.detach()), lambda x: x):
        results = interpreter.run(*graph_arguments(program, sample, state))
    for spec, value in zip(program.graph_signature.output_specs, results, strict=True):
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            state[storage_key(program, str(spec.target))] = value.detach()
    value_of = dict(zip(program.graph.output_node().args[0], results, strict=True))
    current.backward([(value_of[node], kind) for node, kind in output_kinds(lowered).values()])


def _model_refuses(sample: Sample, graphs: Mapping[str, Lowered], state: State) -> bool:
    """Return whether a sample fails without calibration too. Verification then says whose fault that is."""
    try:
        lowered = graphs[variant_for(sample.entry, sample.inputs, graphs)]
        program = lowered.decomposed
        with torch.no_grad():
            CalibrationInterpreter(program.graph_module).run(*graph_arguments(program, sample, state))
    except Exception as error:
        return not is_out_of_memory(error)
    return False


def _calibration_samples(graphs: Mapping[str, Lowered], given: Sequence[Sample]) -> list[Sample]:
    """Return the given samples, after the examples and their variations for each entry that has none."""
    sampled = {sample.entry for sample in given}
    synthetic = []
    for entry, lowered in graphs.items():
        if lowered.variant_of is None and entry not in sampled:
            # The last of a sample's candidates is the least varied, and so the likeliest to be valid.
            synthetic.append([candidates[-1] for candidates in sample_candidates(entry, lowered.captured.inputs, [])])
    return [*round_robin(synthetic), *given[:_MAX_SAMPLES]]


def measure_sensitivity(
    graphs: Mapping[str, Lowered],
    given: Sequence[Sample],
    histograms: Mapping[Node, Histogram],
    gptq_weights: Iterable[Weight],
) -> Sensitivity:
    """Measure every weight on the samples. On the way, fill the `histograms` of nodes and gather moments for GPTQ."""
    samples = _calibration_samples(graphs, given)
    totals = Sensitivity(input_moments={weight: InputMoments() for weight in gptq_weights})
    state: State = {}
    refusals, measured = [], 0
    rows = Counter[str]()
    log.info("calibrating the weights")
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]), rough_products():
        torch.manual_seed(0)
        needed = samples if histograms else (sample for sample in samples if rows[sample.entry] < _ENOUGH_ROWS)
        for sample in tracked("calibrating on", needed, "samples"):
            measured += 1
            try:
                lowered = graphs[variant_for(sample.entry, sample.inputs, graphs)]
                current = _Pass(lowered, histograms, 1 / len(samples), totals)
                _measure_sample(lowered, sample, state, current)
                rows[sample.entry] += current.rows
            except Exception as error:
                if is_out_of_memory(error) or not _model_refuses(sample, graphs, state):
                    raise calibration_failure(sample, error) from error
                refusals.append(f"{sample}: {first_line(error)}")
    if refusals and len(refusals) == len(samples):
        raise InputError(
            f"no input could be calibrated on, since the model fails on {refusals[0]}; give --samples that it takes"
        )
    if measured < len(samples):  # Each was given its share of all the samples.
        for weight in totals.importance:
            totals.importance[weight] *= len(samples) / measured
            totals.input_error[weight] *= len(samples) / measured
    return totals


def sensitivity_of_weights(
    graphs: Mapping[str, Lowered], given: Sequence[Sample], weights: Weights, finished: FinishedWork
) -> Sensitivity:
    """Return the measurement of a build that has no int8 convolutions, or take an earlier build's."""
    numbered = {str(number): weight for number, weight in enumerate(weights)}

    def measure() -> dict[str, torch.Tensor]:
        totals = measure_sensitivity(graphs, given, {}, ())
        importance = {
            name: totals.importance[weight] for name, weight in numbered.items() if weight in totals.importance
        }
        input_errors = [totals.input_error[weight] for weight in weights]
        return importance | {"input_errors": torch.tensor(input_errors, dtype=torch.float64)}

    quantises_rows = [bool(weight.format and weight.format.quantises_rows) for weight in weights]
    tensors = finished.get_or_compute(measure, "sensitivity", quantises_rows)
    input_errors = dict(zip(weights, tensors.pop("input_errors").tolist(), strict=True))
    return Sensitivity(
        importance={numbered[name]: tensor for name, tensor in tensors.items()}, input_error=input_errors
    )
