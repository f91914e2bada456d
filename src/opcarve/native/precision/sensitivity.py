"""Measures how much the model's outputs suffer from an error in each weight, by one backward pass for each sample.

A random probe `v` of the outputs is chosen so that the mean of `(v · change)²` is the error that a small change
causes. Its gradient at a layer's result then says how much of an error made there reaches the outputs. The errors of
different weights are taken to be independent, so they add up.

An estimated error is in units of what a user would just accept of int8: see `TOLERABLE_KL` and `TOLERABLE_ERROR`.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node

from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import storage_of
from opcarve.errors import InputError, first_line
from opcarve.native.frontend.constant_uses import ConstantUse
from opcarve.native.frontend.lower import Lowered, variant_for
from opcarve.native.ir.index import example
from opcarve.native.ir.steps import Convolution, Embedding, MatMul
from opcarve.native.ir.weights import Format, Weight
from opcarve.native.kernels.matmul.matmul_int8 import row_steps
from opcarve.native.precision.gptq import InputMoments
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
_VIEWS = torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default

_State = dict[object, Any]
"""What earlier samples wrote to the model's stored tensors, by `_storage_key`."""


@dataclass
class Sensitivity:
    """A Sensitivity holds what the measurement found, by weight."""

    importance: dict[Weight, torch.Tensor] = field(default_factory=dict)
    """For each input channel, the estimated error if that channel has noise of variance 1 in every column."""
    input_error: dict[Weight, float] = field(default_factory=lambda: defaultdict(float))
    """The estimated error of quantising to 8 bits the rows that a weight multiplies."""
    by_output: dict[Weight, torch.Tensor] = field(default_factory=dict)
    """For each output channel of a convolution, the estimated error if its filter is off by a vector of norm 1."""
    input_moments: dict[Weight, InputMoments] = field(default_factory=dict)
    """What GPTQ-style rounding needs. It is gathered only for the weights that are here from the start."""

    def error_of(self, weight: Weight, stored_as: Format | None) -> float:
        """Return the estimated error of storing a weight in a format."""
        if stored_as is None or stored_as.exact or weight.importance is None:
            return 0.0
        sampled = replace(weight, tensor=weight.tensor[:, :: max(1, weight.columns // _SAMPLED_COLUMNS)])
        variances = (stored_as.rounded(sampled).float() - sampled.tensor.float()).flatten(2).square().mean((0, 1))
        return float(variances @ weight.importance) + (self.input_error[weight] if stored_as.quantises_rows else 0.0)


@dataclass(frozen=True)
class _Activation:
    """An _Activation is a result whose gradient is wanted: that of a weighted step, or one for a histogram."""

    consumer: ConstantUse | Histogram
    input: torch.Tensor | None
    result: torch.Tensor


class _RecordingInterpreter(Interpreter):
    """A _RecordingInterpreter runs a graph with gradients, and adds the activations of interest to a list."""

    def __init__(
        self,
        module: GraphModule,
        uses: Mapping[Node, ConstantUse],
        histograms: Mapping[Node, Histogram],
        activations: list[_Activation],
    ) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._uses, self._histograms, self._activations = uses, histograms, activations

    def _run_subgraph(self, module: GraphModule, operands: Sequence[Any]) -> Any:
        return _RecordingInterpreter(module, self._uses, self._histograms, self._activations).run(*operands)

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is torch.ops.higher_order.cond:
            predicate, if_true, if_false, operands = args
            return self._run_subgraph(if_true if predicate else if_false, operands)
        if node.target is torch.ops.higher_order.while_loop:
            condition, body, carried, operands = args
            while pytree.tree_leaves(self._run_subgraph(condition, [*carried, *operands]))[0]:
                carried = self._run_subgraph(body, [*carried, *operands])
            return carried
        if node.target is torch.ops.aten.copy.default:  # A write to a KV cache. Only the in-place form has a gradient.
            return torch.empty_like(args[0]).copy_(args[1])
        # With gradients, attention takes another kernel, whose result has other strides than were traced.
        result = args[0].reshape(args[1]) if node.target in _VIEWS else super().run_node(node)
        if (use := self._uses.get(node)) and result.is_floating_point() and result.numel():
            x = None
            if use.input_position is not None:
                x = pytree.tree_leaves((args, kwargs))[use.input_position].detach().float()
            self._activations.append(_Activation(use, x, result.requires_grad_()))
        if node in self._histograms and result.numel():
            self._activations.append(_Activation(self._histograms[node], None, result.requires_grad_()))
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


def _is_out_of_memory(error: Exception) -> bool:
    # torch's allocator for the CPU raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


def _gradients(outputs: Sequence[tuple[Any, Kind]], activations: Sequence[_Activation]) -> Iterator[torch.Tensor]:
    """Yield the probe's gradient at each activation.

    Where none reaches an output, as through `argmax`, the activation's relative error is taken to arrive whole.
    """
    probes = [_probe(value, kind) for value, kind in outputs if value.requires_grad and value.numel()]
    results = [activation.result for activation in activations]
    gradients: Sequence[torch.Tensor | None] = [None] * len(results)
    try:
        if probes and results:
            total = torch.stack(probes).sum() / len(probes) ** 0.5
            gradients = torch.autograd.grad(total, results, allow_unused=True)
    except RuntimeError as error:
        if _is_out_of_memory(error):
            raise
        log.debug("an operator has no gradient: %s", first_line(error))
    for result, gradient in zip(results, gradients, strict=True):
        if gradient is None:
            norm = result.detach().float().norm().clamp(min=_TINY_NORM)
            gradient = torch.randn(result.shape) / (norm * TOLERABLE_ERROR)
        yield gradient.float().nan_to_num(0, 0, 0)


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
    use, x = activation.consumer, activation.input
    if isinstance(use, Histogram):
        use.add(activation.result.detach(), share * gradient.square())
        return
    step = use.step
    assert step and step.weight
    weight = step.weight
    if isinstance(step, Embedding):
        importance = gradient.square().reshape(-1, weight.depth).sum(0)
    elif isinstance(step, MatMul) and x is not None and use.is_plain_matrix:
        rows, gradient = x.reshape(-1, weight.depth), gradient.reshape(-1, weight.columns)
        importance = gradient.square().sum(1) @ rows.square()
        at_input = (gradient @ weight.tensor[0].float()).square()
        input_errors = at_input * row_steps(rows).square() / UNIFORM_VARIANCE_DIVISOR
        totals.input_error[weight] += share * float(input_errors.nansum())
    else:
        mean_square = 1 if x is None else x.square().mean()
        importance = (gradient.square().sum() * mean_square).expand(weight.depth)
    if isinstance(step, Convolution) and x is not None:
        _accumulate_convolution(step, x, gradient, share, totals)
    totals.importance[weight] = totals.importance.get(weight, 0) + share * importance.nan_to_num(0, 0, 0)


def _storage_key(program: ExportedProgram, name: str) -> object:
    """Return what identifies a stored tensor, which other entries may know by other names."""
    tensor = program.state_dict[name] if name in program.state_dict else program.constants[name]
    return storage_of(tensor), tensor.storage_offset(), tensor.shape


def _arguments(program: ExportedProgram, sample: Sample, state: _State) -> list[Any]:
    """Return the arguments of a program's graph: its stored tensors as they now are, and the sample's inputs."""
    stored, inputs = {**program.state_dict, **program.constants}, iter(sample.inputs.values())
    arguments = []
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.TOKEN:
            arguments.append(torch.empty(0))
        elif spec.target:
            arguments.append(state.get(_storage_key(program, spec.target), stored[spec.target]))
        else:
            arguments.append(next(inputs))
    return list(pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))


def _measure_sample(
    lowered: Lowered,
    sample: Sample,
    state: _State,
    share: float,
    histograms: Mapping[Node, Histogram],
    totals: Sensitivity,
) -> None:
    """Run one sample forwards and backwards. The graph is functional, so only `state` changes, not the model's own."""
    program = lowered.decomposed
    uses = {use.node: use for use in lowered.constant_uses if use.step and use.step.weight}
    activations: list[_Activation] = []
    interpreter = _RecordingInterpreter(program.graph_module, uses, histograms, activations)
    results = interpreter.run(*_arguments(program, sample, state))
    for spec, value in zip(program.graph_signature.output_specs, results, strict=True):
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            state[_storage_key(program, str(spec.target))] = value.detach()
    outputs = [(interpreter.env[node], kind) for node, kind in output_kinds(lowered).values()]
    for activation, gradient in zip(activations, _gradients(outputs, activations), strict=True):
        _accumulate(activation, gradient, share, totals)


def _model_refuses(sample: Sample, graphs: Mapping[str, Lowered], state: _State) -> bool:
    """Return whether a sample fails without calibration too. Verification then says whose fault that is."""
    try:
        lowered = graphs[variant_for(sample.entry, sample.inputs, graphs)]
        program = lowered.decomposed
        with torch.no_grad():
            _RecordingInterpreter(program.graph_module, {}, {}, []).run(*_arguments(program, sample, state))
    except Exception as error:
        return not _is_out_of_memory(error)
    return False


def _failure(sample: Sample, error: Exception) -> InputError:
    if _is_out_of_memory(error):
        remedy = "free some memory, or calibrate on smaller inputs"
        return InputError(f"calibration ran out of memory on {sample}; {remedy}")
    return InputError(f"calibration failed on {sample}: {first_line(error)}; build it with --precision float32")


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
    state: _State = {}
    refusals = []
    log.info("calibrating the weights on %d sets of inputs", len(samples))
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for sample in samples:
            try:
                lowered = graphs[variant_for(sample.entry, sample.inputs, graphs)]
                _measure_sample(lowered, sample, state, 1 / len(samples), histograms, totals)
            except Exception as error:
                if _is_out_of_memory(error) or not _model_refuses(sample, graphs, state):
                    raise _failure(sample, error) from error
                refusals.append(f"{sample}: {first_line(error)}")
    if refusals and len(refusals) == len(samples):
        raise InputError(
            f"no input could be calibrated on, since the model fails on {refusals[0]}; give --samples that it takes"
        )
    return totals
