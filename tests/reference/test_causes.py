"""A right build is not refused for rounding, and a refused one is told its true cause."""

import dataclasses
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opcarve
from cases.edge_cases import Fn
from opcarve.capture.pipeline import capture
from opcarve.native.lowering import LOWERINGS
from opcarve.render.build import print_build


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def refused(model, *args, **options):
    """Return the cause and the message with which verification refuses a build."""
    with pytest.raises(opcarve.VerificationError) as caught:
        opcarve.build(model, args or None, **options)
    assert ("--rtol" in str(caught.value)) == (caught.value.verification.cause == "rounding")
    return caught.value.verification.cause, str(caught.value)


class LogSpectrum(nn.Module):
    """This is Whisper's front end. Most bins of a tone are sums that cancel, and the log magnifies their rounding."""

    def __init__(self):
        super().__init__()
        angles = 2 * math.pi * torch.arange(201)[:, None] * torch.arange(400) / 400
        self.register_buffer("basis", torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(400))

    def forward(self, wave):
        real, imaginary = F.linear(wave.unfold(-1, 400, 160), self.basis).float().chunk(2, -1)
        return (real**2 + imaginary**2).clamp(min=1e-10).log10()


def spectrum():
    return LogSpectrum(), (torch.sin(torch.arange(4000) * 0.3) + 1e-3 * torch.randn(4000),)


def test_rounding_is_right_and_says_so_unless_a_tighter_tolerance_was_asked_for(tmp_path, cli):
    done = cli("build", f"{__file__}:spectrum", "-o", tmp_path, "--json")
    verification = json.loads(done.stdout)["verification"]
    (rounding,) = verification["rounding"]
    assert verification["ok"] and (rounding["output"], rounding["factor"]) == ("output", 4)
    assert 1e-3 < rounding["float64_error"] <= 4 * rounding["eager_float64_error"]
    model, examples = spectrum()
    assert refused(model, *examples, out=tmp_path, rtol=1e-6)[0] == "rounding"


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)

    def forward(self, x, padding):
        return self.body(x, src_key_padding_mask=padding)


PADDING = torch.arange(6) >= torch.tensor([[6], [4]])


def test_an_encoder_with_a_padding_mask_builds_and_says_how_padded_rows_differ(tmp_path):
    model, x = Encoder().eval(), torch.randn(2, 6, 16)
    (note,) = opcarve.build(model, (x, PADDING), out=tmp_path).verification.notes
    assert "zeros at padded positions" in note and torch.backends.mha.get_fastpath_enabled()
    torch.testing.assert_close(torch.from_numpy(opcarve.load(tmp_path)(x, PADDING)), model(x, PADDING).detach())


def test_a_model_in_bfloat16_is_held_against_float64_too(tmp_path, capsys):
    """Eager's own transposed convolution rounds each partial sum to 16 bits, and the build rounds once."""
    layer = nn.ConvTranspose1d(1, 1, 512, bias=False).bfloat16()
    with torch.backends.mkldnn.flags(enabled=False):  # On a CPU with bfloat16, oneDNN would round once too.
        result = opcarve.build(layer, (torch.randn(1, 1, 512).bfloat16(),), out=tmp_path)
    (rounding,) = result.verification.rounding
    assert rounding.float64_error < rounding.eager_float64_error
    print_build(result)
    assert "outside the tolerance, and right" in " ".join(capsys.readouterr().out.split())


def test_bags_get_sorted_offsets_at_every_size(tmp_path):
    seen = []

    class Bags(nn.EmbeddingBag):
        def forward(self, ids, offsets):
            if type(offsets) is torch.Tensor:
                seen.append((len(ids), offsets.tolist()))
            return super().forward(ids, offsets)

    examples = torch.randint(1000, (11,)), torch.tensor([0, 2, 5, 9])
    sizes = {"shapes": ["offsets=6"], "dynamic": ["ids:0=1..4096", "offsets:0=1..256"]}
    assert not opcarve.build(Bags(1000, 16, mode="sum"), examples, out=tmp_path, **sizes).verification.skipped
    assert all(offsets == sorted(offsets) and offsets[0] == 0 for _, offsets in seen)
    assert {1, 4096} <= {count for count, _ in seen} and {1, 256} <= {len(offsets) for _, offsets in seen}


@pytest.mark.parametrize("function", [lambda x: x.squeeze(0) * 2, lambda x: x.squeeze(0).softmax(0).reshape(x.shape)])
def test_a_size_at_which_a_program_has_another_shape_is_a_hole(tmp_path, function):
    axes = (({0: torch.export.Dim.DYNAMIC},),)
    program = torch.export.export(Fn(function), (torch.randn(3, 4),), dynamic_shapes=axes)
    (hole,) = opcarve.build(program, out=tmp_path, allow_holes=True).holes
    assert "inputs_0:0=1" in hole and "build from the module" in hole
    with pytest.raises(opcarve.InputError, match="inputs_0:0 is above 1"):
        opcarve.load(tmp_path)(torch.randn(1, 4))


def test_a_model_that_differs_from_its_exported_program_is_not_blamed_on_a_kernel(tmp_path):
    captured = capture(Fn(lambda x: x * 2), (torch.randn(8),))
    captured = dataclasses.replace(captured, module=Fn(lambda x: x * 2.002))
    cause, message = refused(captured, out=tmp_path)
    assert cause == "export" and message.startswith("the exported program differs") and "kernel" not in message


def test_a_tie_in_the_examples_is_named_with_its_line(tmp_path):
    cause, message = refused(Fn(lambda x: x.relu().topk(40)), torch.randn(4, 50), out=tmp_path)
    assert cause == "tie" and "a tie in aten::topk at test_causes.py:" in message


def test_a_tie_that_only_synthetic_inputs_hold_is_reported_and_refuses_nothing(tmp_path):
    model = Fn(lambda x, mask: (x * mask).topk(40).indices)
    examples = torch.rand(4, 50) + 1, torch.ones(4, 50, dtype=torch.int64)
    verification = opcarve.build(model, examples, out=tmp_path).verification
    assert verification.max_error == 0
    assert verification.samples == 1 and ["a tie in aten::topk" in line for line in verification.skipped] == [True] * 2


def test_sizes_that_a_guard_excludes_are_reported_and_others_tried(tmp_path):
    model = Fn(lambda x: x.view(-1, 4).sum(1))
    verification = opcarve.build(model, (torch.randn(12),), out=tmp_path, dynamic=["inputs_0:0=8..99"]).verification
    assert [line.partition(",")[0] for line in verification.skipped] == [f"inputs_0:0={n}" for n in (99, 17, 37)]
    assert verification.samples == 3 + len([8, 96, 16, 36])


class Tally(nn.Module):
    def __init__(self, total, step):
        super().__init__()
        self.register_buffer("total", total)
        self.step = step

    def forward(self, x):
        return self.step(self.total, x)


def test_what_one_entry_writes_wrongly_is_caught_in_the_entry_that_reads_it(tmp_path, monkeypatch):
    total, x = torch.zeros(4), torch.rand(4)
    add, read = Tally(total, lambda total, x: (total.add_(x.sin()), -x)[1]), Tally(total, torch.mul)
    entries = {"add": (add, (x,)), "read": (read, (x,))}
    verification = opcarve.build(entries, out=tmp_path, samples={"add": [x, -x], "read": [x]}).verification
    assert (verification.samples, verification.given_samples) == (9, 3) and not total.any()
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, LOWERINGS[torch.ops.aten.tan.default])
    with pytest.raises(opcarve.VerificationError, match=r"example inputs of the entry read.*\(aten::sin") as caught:
        opcarve.build(entries, out=tmp_path)
    assert caught.value.verification.cause == "divergence"
