"""Decomposing repeated blocks once gives the graph that decomposing them all gives."""

from unittest.mock import patch

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.fx import map_arg

import opcarve
from native.harness import in_sweeps
from opcarve.capture.graph.calls import calls_of
from opcarve.common.torch_private.symbolic_sizes import size_guards
from opcarve.native import compiler
from opcarve.native.frontend import decompose, repeats, stubs
from opcarve.native.frontend.axes import expression_of
from opcarve.native.frontend.repeats import is_size, layout_of
from tasks.generate import checkpoints


def listing(program, calls):
    """Return all that later stages read of a decomposed program, without the names of its nodes."""
    nodes = [node for node in program.graph.nodes if not is_size(node)]
    numbers = {node: number for number, node in enumerate(nodes)}

    def operand(node):
        return ("node", numbers[node]) if node in numbers else ("size", expression_of(node.meta["val"]))

    lines = [
        (
            str(node.target),
            repr(map_arg((node.args, node.kwargs), operand)),
            layout_of(node.meta.get("val")) if node.op == "call_function" else None,
            decompose.call_behind(node, calls),
            node.meta.get("stack_trace"),
            node.meta.get("nn_module_stack"),
        )
        for node in nodes
    ]
    signature = program.graph_signature
    specs = [(spec.kind, spec.target) for spec in (*signature.input_specs, *signature.output_specs)]
    return [*lines, specs, size_guards(program)]


def compare_with_whole(program):
    """Assert that a program decomposes as it does whole. Return how many blocks were copied and not traced."""
    calls = calls_of(program)
    with (
        patch.object(repeats, "MIN_SAVED_NODES", 1),
        patch.object(stubs, "_expand", wraps=stubs._expand) as expand,
        patch.object(decompose, "_run_decompositions", wraps=decompose._run_decompositions) as run,
    ):
        once = decompose.decompose(program, calls)
    once.validate()
    actual = listing(once, calls)
    with patch.object(decompose, "find_repeats", return_value=[]):
        whole = decompose.decompose(program, calls)
    assert actual == listing(whole, calls)
    return expand.call_count if run.call_count == 1 else 0


def exported(model, *args, **options):
    with torch.no_grad():
        return torch.export.export(model.eval(), args, **options)


class Layer(nn.Module):
    """A layer that is large enough to count as a block, and ends in any function of its result and its input."""

    def __init__(self, finish=lambda layer, y, x: y + x, width=4):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, width), nn.Linear(width, 4), nn.LayerNorm(4)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("variance", torch.ones(4))
        self.finish = finish

    def forward(self, x):
        return self.finish(self, self.down(self.up(self.norm(x)).tanh().square()).sin(), x)


def stack(finish):
    return nn.Sequential(*(Layer(finish) for _ in range(3)))


def scaled(factor):
    return Layer(lambda layer, y, x: y * factor)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(True), nn.Conv2d(3, 3, 1))

    def forward(self, x):
        y = self.body(x)
        y += x
        return y.relu_()


class Branches(nn.Module):
    """Gives one input to all its layers, and returns any function of their results."""

    def __init__(self, finish, combine):
        super().__init__()
        self.layers, self.combine = stack(finish), combine

    def forward(self, input):
        x = input + 1
        return self.combine(x, [layer(x) for layer in self.layers])


def batch_norm_in_training(layer, y, x):
    return nn.functional.batch_norm(y.flatten(0, 1), layer.total, layer.variance, training=True).view_as(y)


def with_frozen_middle():
    model = stack(lambda layer, y, x: (y.transpose(0, 1) @ layer.up.weight).transpose(0, 1).contiguous())
    model[1].requires_grad_(False)
    return model


CASES = {
    "equal layers": (lambda: stack(lambda layer, y, x: y + x), 2),
    "one layer called again": (lambda: nn.Sequential(*[Layer()] * 3), 2),
    "two kinds in turn": (lambda: nn.Sequential(*(Layer(width=width) for width in (4, 8, 4, 8, 8))), 3),
    "literals that differ": (lambda: nn.Sequential(*map(scaled, (1, 1.0, 0.0, -0.0, 0.0))), 1),
    "a frozen layer": (with_frozen_middle, 1),
    "strides that differ": (lambda: stack(lambda layer, y, x: y.mT.contiguous().mT), 1),
    "a constant of the layer's own": (lambda: stack(lambda layer, y, x: y * torch.tensor([1.0, 2, 3, 4])), 2),
    "results that are outputs, or unused": (lambda: Branches(lambda layer, y, x: y + x, lambda x, ys: ys[1:]), 1),
    "state": (lambda: stack(lambda layer, y, x: y + layer.total.add_(y[0, 0])), 0),
    "state that no schema shows": (lambda: stack(batch_norm_in_training), 0),
    "random numbers": (lambda: stack(lambda layer, y, x: y + torch.rand_like(y)), 0),
    "a write to the input": (lambda: Branches(lambda layer, y, x: y + x.mul_(2), lambda x, ys: ys), 0),
    "a write to a result": (lambda: Branches(lambda layer, y, x: y[0], lambda x, ys: [y.add_(1) for y in ys]), 0),
    "a view of the input": (
        lambda: Branches(lambda layer, y, x: (y, x[0]), lambda x, ys: (x.add_(1), [y + view for y, view in ys])),
        0,
    ),
    "a view that no schema shows": (
        lambda: Branches(
            lambda layer, y, x: (y, torch.einsum("abc->bac", x)),
            lambda x, ys: (x.add_(1), [y.sum() + view for y, view in ys]),
        ),
        0,
    ),
    "sizes from the data": (lambda: stack(lambda layer, y, x: y + y[y > 0].sum()), 0),
    "a branch": (lambda: stack(lambda layer, y, x: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))), 0),
}
QUICK_CASES = ("literals that differ", "a frozen layer", "state that no schema shows", "a view that no schema shows")


@pytest.mark.parametrize("case", [case if case in QUICK_CASES else in_sweeps(case) for case in CASES])
def test_only_true_repeats_are_copied(case):
    make, copies = CASES[case]
    assert compare_with_whole(exported(make(), torch.randn(2, 3, 4))) == copies


def test_residual_blocks_that_write_in_place():
    model = nn.Sequential(*(Residual() for _ in range(3)))
    assert compare_with_whole(exported(model, torch.randn(1, 3, 5, 5))) == 2


def test_a_saved_program_with_dynamic_sizes(tmp_path):
    model = stack(lambda layer, y, x: (y.flatten(0, 1) * x.shape[1]).view_as(x) + x)
    program = exported(model, torch.randn(2, 3, 4), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")
    assert compare_with_whole(torch.export.load(tmp_path / "model.pt2")) >= 1


ENCODERS = {
    "bert": {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 3},
    "t5": {"d_model": 8, "d_ff": 12, "d_kv": 4, "num_heads": 2, "num_layers": 4},
}


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ENCODERS)
def test_encoders(model_type):
    config = transformers.AutoConfig.for_model(model_type, vocab_size=20, **ENCODERS[model_type])
    model = transformers.AutoModelForTextEncoding.from_config(config)
    program = exported(model, torch.randint(20, (2, 5)), dynamic_shapes=({1: Dim.AUTO},))
    assert compare_with_whole(program) >= 1


class GeneratedError(Exception):
    """Ends a build once its sources are written."""


DECODERS = {
    "llama": checkpoints.SIZES | {"num_hidden_layers": 3},
    "gemma2": checkpoints.SIZES | {"num_hidden_layers": 6, "head_dim": 8, "sliding_window": 8},
    "mamba": {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 4},
    "t5": ENCODERS["t5"] | {"decoder_start_token_id": 0},
}


@pytest.mark.parametrize("model_type", ["llama", *map(in_sweeps, ["gemma2", "mamba", "t5"])])
def test_a_decoder_has_the_same_graph_and_sources(tmp_path, monkeypatch, model_type):
    """Its layers differ in their offsets in the KV cache, which go into the weights file."""
    checkpoints.save(tmp_path / "model", model_type, DECODERS[model_type])
    files, copies = [], []
    generate_sources = compiler.generate_sources

    def read_sources(graphs, folder, settings):
        compiler.generate_weights(generate_sources(graphs, folder, settings), folder)
        files.append({path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()})
        if len(files) == 1:
            copies.extend(compare_with_whole(lowered.captured.program) for lowered in graphs.values())
        raise GeneratedError

    monkeypatch.setattr(compiler, "generate_sources", read_sources)
    for least in (1, 10**9):
        monkeypatch.setattr(repeats, "MIN_SAVED_NODES", least)
        with pytest.raises(GeneratedError):
            opcarve.build(tmp_path / "model", task="generate", max_length=32, out=tmp_path / "build")
    assert all(copies)
    assert {"model_kernels.c", "model.weights"} <= files[0].keys()
    assert files[0] == files[1]
