"""Typed steps, weights that are stored once, and the IR's printer and checker."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_each_matches_eager, assert_equal, assert_matches_eager, built, kinds
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import add, assign, building, compute
from opcarve.native.ir.check import InvalidProgram, check
from opcarve.native.ir.index import loop
from opcarve.native.ir.program import Jump, Label, Program
from opcarve.native.ir.text import program_text
from opcarve.native.passes.pipeline import watching

R = torch.randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Tied(nn.Module):
    """One table, read in every way that a model reads one."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(R(304, 64))

    def forward(self, ids, x):
        logits = F.linear(F.embedding(ids, self.table), self.table)
        return (
            logits,
            F.linear(x, self.table),
            logits @ self.table,
            self.table[ids],
            self.table.T * x[0, 0],
            x @ self.table.T.contiguous(),
        )


@pytest.mark.parametrize(("precision", "bytes_per_element"), [("float32", 4), ("int8", 1.2)])
def test_a_weight_is_stored_once_whoever_reads_it(tmp_path, precision, bytes_per_element):
    model, inputs = Tied(), (torch.tensor([[0, 303, 17]]), R(5, 64))
    result = opcarve.build(model, inputs, out=tmp_path, precision=precision)
    assert result.weight_bytes <= 64 + bytes_per_element * model.table.numel()
    for actual, expected in zip(opcarve.load(tmp_path)(*inputs), model(*inputs), strict=True):
        assert_equal(actual, expected, atol=0.03 * expected.abs().max().item() if precision == "int8" else None)


def test_a_convolution_at_two_sizes_has_one_format(tmp_path):
    layer = nn.Conv2d(32, 32, 3, padding=1, bias=False)
    model = Fn(lambda layer, *images: [layer(image) for image in images], layer)
    result = opcarve.build(model, tuple(R(1, 32, side, side) for side in (24, 8, 2)), out=tmp_path)
    assert result.weight_bytes == 64 + 4 * 36 * 32 * 32


def rotated(x, sign=-1):
    first, second = x.chunk(2, -1)
    return torch.cat((-second if sign < 0 else second, first), -1)


def test_transformers_norms_and_rotations_stay_whole():
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    norms = [LlamaRMSNorm(33), T5LayerNorm(33), GemmaRMSNorm(33), nn.RMSNorm(33)]
    bfloat16_norm = LlamaRMSNorm(33).bfloat16()
    for norm in (*norms, bfloat16_norm):
        nn.init.normal_(norm.weight)
    cases = [(norm, R(2, 5, 33)) for norm in norms]
    cases.append((lambda x: x / (1e-3 + (x * x).mean(-1, keepdim=True)).sqrt(), R(7)))
    cases += [(apply_rotary_pos_emb, R(2, 4, 5, n), R(2, 2, 5, n), R(1, 5, n), R(1, 5, n)) for n in (6, 64)]
    network = assert_each_matches_eager(cases)
    assert (kinds(network).count("rms_norm"), kinds(network).count("rotary")) == (5, 4)
    assert "rms_norm" in kinds(built(bfloat16_norm, R(2, 5, 33).bfloat16()))


def test_lookalikes_of_norms_rotations_and_weights_stay_apart():
    def norm(x, y, axis=-1, count=8):
        return x * ((y * y).sum(axis, keepdim=True) / count + 1e-6).rsqrt()

    layer, near_copy = nn.Linear(32, 32), nn.Linear(32, 32)
    near_copy.weight.data = layer.weight.data.clone()
    near_copy.weight.data[-1, -1] += 1
    square = R(8, 8)
    network = assert_each_matches_eager(
        [
            (layer, R(2, 32)),
            (near_copy, R(2, 32)),
            (norm, square, R(8, 8)),
            (lambda x: norm(x, x, axis=0), square),
            (lambda x: norm(x, x, count=7), square),
            (lambda x: norm(x, x.T), square),
            (lambda x: norm(x, x.half().float()), square),
            (lambda x, c, s: x * c + rotated(x, sign=1) * s, square, R(8), R(8)),
            (lambda x, c, s: x * c + rotated(x.T) * s, square, R(8), R(8)),
            (lambda x, c, s: x * c + torch.cat((-x[:, 3:], x[:, :3]), -1) * s, square, R(8), R(8)),
        ]
    )
    assert not {"rms_norm", "rotary"} & set(kinds(network))


def test_the_printer_shows_each_stage():
    texts = {}
    model = Fn(lambda layer, x: torch.cond(x.sum() > 0, lambda: layer(x).relu(), lambda: x * 2), nn.Linear(20, 20))
    with watching(lambda name, program: texts.update({name: program_text(program)})):
        assert_matches_eager(model, R(3, 20))
    assert "MatMul(left=in0" in texts["lower"] and "goto label0 unless" in texts["lower"]
    assert "weight=float32" in texts["formats"]
    assert "MatMul" not in texts["select"] and "oc_matmul(left=&" in texts["select"]
    assert "maximum(" in texts["epilogues"].partition("oc_matmul")[2].splitlines()[1]
    assert "by vectors" in texts["schedule"]


def _reads_too_early(x):
    compute((4,), lambda i: Buffer((4,), torch.float32)[i])


def _writes_twice(x):
    assign(compute((4,), lambda i: x[i]), x)


def _uses_a_stray_variable(x):
    compute((4,), lambda _: x[loop(4)])


def _indexes_with_the_wrong_rank(x):
    compute((4,), lambda i: x[i, i])


def _jumps_nowhere(x):
    add(Jump(Label()))


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (_reads_too_early, "nothing has written"),
        (_writes_twice, "second writer"),
        (_uses_a_stray_variable, "not its own"),
        (_indexes_with_the_wrong_rank, "wrong rank"),
        (_jumps_nowhere, "no label"),
    ],
)
def test_the_checker_finds_a_broken_program(fault, problem):
    with building(program := Program()):
        fault(Buffer((4,), torch.float32, "input"))
    with pytest.raises(InvalidProgram, match=problem):
        check(program)
