"""How much the model's outputs suffer from an error in each weight, from one backward pass a sample.

A random probe `v` of the outputs is chosen so that the mean of `(v · change)²` is the harm that a small change does.
Its gradient at a layer's result then says how much of an error made there arrives. Errors of different weights are
taken to be independent, so their harms add up.

Harm is counted in units of what a user would just accept of int8: see `TOLERABLE_KL` and `TOLERABLE_ERROR`.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.matmul.matmul_int8 import row_steps
from opcarve.native.precision.gptq import Patches
from opcarve.native.precision.outputs import output_kinds
from opcarve.native.precision.ranges import Spread
from opcarve.reference.quality import Kind, log_probabilities
from opcarve.reference.samples import Sample, round_robin
from opcarve.reference.synthetic import sample_candidates

log = logging.getLogger(__name__)

TOLERABLE_KL = 0.001
"""Of scores over a vocabulary, for each token. Generation samples from them, so their whole distribution matters."""
TOLERABLE_ERROR = 0.15
"""Of any other output, as a share of its length."""
SMALLEST_VOCABULARY = 1024
MOST_SAMPLES = 64
"""More would change the choice of formats very little."""

_VIEWS = torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default

Watched = Mapping[Node, Spread]
"""Nodes whose values are to be added to a spread."""


@dataclass
class Sensitivity:
    importance: dict[Weight, torch.Tensor] = field(default_factory=dict)
    """For each step of a weight's depth, the harm of an error of variance 1 there in every column."""
    row_harm: dict[Weight, float] = field(default_factory=lambda: defaultdict(float))
    """The harm of rounding the rows that a weight multiplies to 8 bits."""
    by_output: dict[Weight, torch.Tensor] = field(default_factory=dict)
    """For each output of a convolution, the harm of errors in its filter whose squares add up to 1."""
    patches: dict[Weight, Patches] = field(default_factory=dict)
    """Gathered only for the weights that are already in it."""


@dataclass(frozen=True)
class _Seen:
    use: ConstantUse | Spread
    """A spread stands for a node that is watched."""
    input: torch.Tensor | None
    result: torch.Tensor


class _Run(Interpreter):
    """Runs a graph with gradients, and keeps what goes into and comes out of each weighted step."""

    def __init__(
        self, module: GraphModule, constant_uses: Mapping[Node, ConstantUse], watched: Watched, seen: list[_Seen]
    ) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._readings, self._watched, self._seen = constant_uses, watched, seen

    def _body(self, module: GraphModule, operands: Sequence[Any]) -> Any:
        return _Run(module, self._readings, self._watched, self._seen).run(*operands)

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is torch.ops.higher_order.cond:
            return self._body(args[1] if args[0] else args[2], args[3])
        if node.target is torch.ops.higher_order.while_loop:
            condition, body, carried, operands = args
            while pytree.tree_leaves(self._body(condition, [*carried, *operands]))[0]:
                carried = self._body(body, [*carried, *operands])
            return carried
        if node.target is torch.ops.aten.copy.default:  # A write to a KV cache. Only the in-place form has a gradient.
            return torch.empty_like(args[0]).copy_(args[1])
        # With gradients, attention takes another kernel, whose result has other strides than were traced.
        result = args[0].reshape(args[1]) if node.target in _VIEWS else super().run_node(node)
        if (use := self._readings.get(node)) and result.is_floating_point() and result.numel():
            given = None if use.input_position is None else pytree.tree_leaves((args, kwargs))[use.input_position]
            self._seen.append(_Seen(use, None if given is None else given.detach().float(), result.requires_grad_()))
        if node in self._watched and result.numel():
            self._seen.append(_Seen(self._watched[node], None, result.requires_grad_()))
        return result


def _probe(output: torch.Tensor, kind: Kind) -> torch.Tensor:
    noise, values = torch.randn(output.shape), output.float()
    if kind != "features" and output.dim() and output.shape[-1] >= SMALLEST_VOCABULARY:
        logarithms = log_probabilities(values, kind)
        rows = output.numel() // output.shape[-1]
        return (logarithms * (logarithms.detach() / 2).exp() * noise).sum() / (2 * rows * TOLERABLE_KL) ** 0.5  # type: ignore[no-any-return]
    ordinary = values.where(values.abs() < torch.finfo(torch.float32).max / 4, 0)  # Without a mask's lowest float.
    return (ordinary * noise).sum() / (ordinary.detach().norm().clamp(min=1e-30) * TOLERABLE_ERROR)  # type: ignore[no-any-return]


def _is_out_of_memory(error: Exception) -> bool:
    """torch's allocator for the CPU raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


def _gradients(outputs: Sequence[tuple[Any, Kind]], seen: Sequence[_Seen]) -> Iterator[torch.Tensor]:
    """Where no gradient reaches an output, as through `argmax`, a layer's relative error is taken to arrive whole."""
    probes = [_probe(value, kind) for value, kind in outputs if value.requires_grad and value.numel()]
    found: Sequence[torch.Tensor | None] = [None] * len(seen)
    try:
        if probes and seen:
            total = torch.stack(probes).sum() / len(probes) ** 0.5
            found = torch.autograd.grad(total, [each.result for each in seen], allow_unused=True)
    except RuntimeError as error:
        if _is_out_of_memory(error):
            raise
        log.debug("an operator has no gradient: %s", first_line(error))
    for each, gradient in zip(seen, found, strict=True):
        if gradient is None:
            length = each.result.detach().float().norm().clamp(min=1e-30)
            gradient = torch.randn(each.result.shape) / (length * TOLERABLE_ERROR)
        yield gradient.float().nan_to_num(0, 0, 0)


def _channel_squares(x: torch.Tensor) -> torch.Tensor:
    return x.square().sum((0, *range(2, x.dim())))


def _account_convolution(
    step: Convolution, x: torch.Tensor, gradient: torch.Tensor, share: float, found: Sensitivity
) -> None:
    by_group = _channel_squares(x).view(step.groups, -1).sum(1, keepdim=True) * step.groups / x.numel()
    by_output = (_channel_squares(gradient).view(step.groups, -1) * by_group).nan_to_num(0, 0, 0)
    # Each phase of a transposed convolution has filters of its own, for its share of the result's pixels.
    phases = {part: example(part.filters.shape[0]) // by_output.numel() for part in step.siblings}
    for part, count in phases.items():
        assert part.weight
        own = by_output.repeat(1, count).flatten() / sum(phases.values())
        found.by_output[part.weight] = found.by_output.get(part.weight, 0) + share * own
    if step.weight in found.patches and not step.part:
        found.patches[step.weight].add(step, x)


def _account(seen: _Seen, gradient: torch.Tensor, share: float, found: Sensitivity) -> None:
    if isinstance(seen.use, Spread):
        seen.use.add(seen.result.detach(), share * gradient.square())
        return
    step, x = seen.use.step, seen.input
    assert step and step.weight
    weight = step.weight
    if isinstance(step, Embedding):
        importance = gradient.square().reshape(-1, weight.depth).sum(0)
    elif isinstance(step, MatMul) and x is not None and seen.use.is_plain_matrix:
        rows, gradient = x.reshape(-1, weight.depth), gradient.reshape(-1, weight.columns)
        importance = gradient.square().sum(1) @ rows.square()
        at_input = (gradient @ weight.tensor[0].float()).square()
        found.row_harm[weight] += share * float((at_input * row_steps(rows).square() / 12).nansum())
    else:
        importance = (gradient.square().sum() * (1 if x is None else x.square().mean())).expand(weight.depth)
    if isinstance(step, Convolution) and x is not None:
        _account_convolution(step, x, gradient, share, found)
    found.importance[weight] = found.importance.get(weight, 0) + share * importance.nan_to_num(0, 0, 0)


def _arguments(program: ExportedProgram, sample: Sample, state: Mapping[object, Any]) -> list[Any]:
    """`state` has what earlier samples wrote, by `_place_of`."""
    stored, given = {**program.state_dict, **program.constants}, iter(sample.inputs.values())
    arguments = []
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.TOKEN:
            arguments.append(torch.empty(0))
        elif spec.target:
            arguments.append(state.get(_place_of(program, spec.target), stored[spec.target]))
        else:
            arguments.append(next(given))
    return list(pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))


def _place_of(program: ExportedProgram, name: str) -> object:
    """Identifies a stored tensor, which other entries may know by other names."""
    tensor = program.state_dict[name] if name in program.state_dict else program.constants[name]
    return storage_of(tensor), tensor.storage_offset(), tensor.shape


def _measure_one(
    lowered: Lowered,
    sample: Sample,
    state: dict[object, Any],
    share: float,
    watched: Watched,
    found: Sensitivity,
) -> None:
    """The graph is functional, so the model's own state stays as it is."""
    program = lowered.decomposed
    constant_uses = {use.node: use for use in lowered.constant_uses if use.step and use.step.weight}
    run = _Run(program.graph_module, constant_uses, watched, seen := list[_Seen]())
    results = run.run(*_arguments(program, sample, state))
    for spec, value in zip(program.graph_signature.output_specs, results, strict=True):
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            state[_place_of(program, str(spec.target))] = value.detach()
    outputs = [(run.env[node], kind) for node, kind in output_kinds(lowered).values()]
    for layer, gradient in zip(seen, _gradients(outputs, seen), strict=True):
        _account(layer, gradient, share, found)


def _model_refuses(sample: Sample, entries: Mapping[str, Lowered], state: Mapping[object, Any]) -> bool:
    """Whether the sample fails without calibration too. Verification then says whether it or the model is at fault."""
    try:
        lowered = entries[variant_for(sample.entry, sample.inputs, entries)]
        program = lowered.decomposed
        with torch.no_grad():
            _Run(program.graph_module, {}, {}, []).run(*_arguments(program, sample, state))
    except Exception as error:
        return not _is_out_of_memory(error)
    return False


def _failure(sample: Sample, error: Exception) -> InputError:
    if _is_out_of_memory(error):
        remedy = "free some memory, or calibrate on smaller inputs"
        return InputError(f"calibration ran out of memory on {sample}; {remedy}")
    return InputError(f"calibration failed on {sample}: {first_line(error)}; build it with --precision float32")


def measure_sensitivity(
    entries: Mapping[str, Lowered], given: Sequence[Sample], watched: Watched, patched: Iterable[Weight]
) -> Sensitivity:
    """On the user's samples. An entry that has none is measured on its examples and variations of them."""
    public = (entry for entry, lowered in entries.items() if lowered.variant_of is None)
    others = (entry for entry in public if all(sample.entry != entry for sample in given))
    invented = (
        [choices[-1] for choices in sample_candidates(entry, entries[entry].captured.inputs, [])] for entry in others
    )
    samples = [*round_robin(invented), *given[:MOST_SAMPLES]]
    found, state = Sensitivity(patches={weight: Patches() for weight in patched}), dict[object, Any]()
    refusals = []
    log.info("calibrating the weights on %d sets of inputs", len(samples))
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for sample in samples:
            try:
                lowered = entries[variant_for(sample.entry, sample.inputs, entries)]
                _measure_one(lowered, sample, state, 1 / len(samples), watched, found)
            except Exception as error:
                if _is_out_of_memory(error) or not _model_refuses(sample, entries, state):
                    raise _failure(sample, error) from error
                refusals.append(f"{sample}: {first_line(error)}")
    if refusals and len(refusals) == len(samples):
        raise InputError(
            f"no input could be calibrated on, since the model fails on {refusals[0]}; give --samples that it takes"
        )
    return found
