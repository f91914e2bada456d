"""GPTQ-style rounding of linear layers, and the reuse of what calibration has finished."""

import pytest
import torch
from torch import nn, randn

import opcarve
from opcarve.common import cache
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.formats import BLOCKS
from opcarve.native.kernels.formats.rotation import Rotation
from opcarve.native.precision import block_gptq, finished_work, rounding, sensitivity
from opcarve.native.precision.block_gptq import feedback_for, round_blocks_with_gptq


def correlated(rows, depth):
    """Return rows that mostly lie in a few directions, which are the same in every call."""
    directions = randn(12, depth, generator=torch.Generator().manual_seed(1))
    return randn(rows, 12) @ directions + 0.3 * randn(rows, depth)


@pytest.mark.parametrize("bits", BLOCKS)
@pytest.mark.parametrize(("columns", "depth"), [(1, 64), (70, 200), (200, 130)])
def test_a_packed_weight_is_read_back_as_it_was_rounded(bits, columns, depth):
    torch.manual_seed(bits)
    weight = Weight(randn(1, columns, depth), format=BLOCKS[bits], equalisation=1 + torch.rand(depth))
    direct = BLOCKS[bits].rounded(weight)
    weight.packed = BLOCKS[bits].pack(weight)
    torch.testing.assert_close(BLOCKS[bits].rounded(weight), direct)


@pytest.mark.parametrize(("bits", "depth"), [(4, 256), (5, 330), (6, 100)])
def test_error_feedback_lowers_the_error_on_rows_that_it_has_not_seen(monkeypatch, bits, depth):
    monkeypatch.setattr(block_gptq, "_MAX_SEGMENT", 192)
    monkeypatch.setattr(block_gptq, "_PART_COLUMNS", 64)
    monkeypatch.setattr(block_gptq, "_STRETCH", 128)
    torch.manual_seed(0)
    blocks, weight = BLOCKS[bits], Weight(randn(1, 150, depth), format=BLOCKS[bits])
    weight.tensor[0, 7] = 0
    rows, unseen = correlated(1000, depth), correlated(500, depth)
    rows[0] *= 1e4
    rows[1], rows[2, 5] = 0, torch.nan
    nearest = blocks.rounded(weight)
    feedback = feedback_for(rows.split(300), Rotation.of(weight))
    weight.packed = blocks.pack_parts(weight, round_blocks_with_gptq(weight, feedback, blocks.zero_point))
    errors = [
        ((rounded - weight.tensor)[0] @ unseen.T).square().mean() for rounded in (nearest, blocks.rounded(weight))
    ]
    assert errors[1] < 0.4 * errors[0] and not blocks.rounded(weight)[0, 7].any()
    assert feedback_for([torch.zeros(3, depth)], Rotation.of(weight)) is None


def build(out, samples, seed=0, **options):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 128))
    opcarve.build(net, (randn(64, 256),), out=out, precision="int4", samples=samples, **options)
    return net, (out / "model.weights").read_bytes()


@pytest.fixture
def samples():
    torch.manual_seed(2)
    return [(correlated(64, 256) / 4,) for _ in range(16)]


def test_a_build_with_samples_is_rounded_on_them(tmp_path, monkeypatch, samples):
    passes, measure = [], sensitivity._measure_sample
    monkeypatch.setattr(sensitivity, "_measure_sample", lambda *args: passes.append(measure(*args)))
    net, _ = build(tmp_path / "gptq", samples)
    assert len(passes) == 512 // 64
    monkeypatch.setattr(rounding, "_GPTQ_FORMATS", [])
    build(tmp_path / "nearest", samples)
    x = correlated(64, 256) / 4
    errors = [(opcarve.load(tmp_path / name)(x) - net(x).detach().numpy()).std() for name in ("gptq", "nearest")]
    assert errors[0] < 0.8 * errors[1]


def test_an_interrupted_build_goes_on_from_what_it_finished(tmp_path, monkeypatch, samples):
    monkeypatch.setenv("OPCARVE_CACHE_DIR", str(tmp_path / "cache"))
    _, expected = build(tmp_path / "plain", samples)
    monkeypatch.setattr(finished_work, "MIN_ELEMENTS", 0)
    work, measure = [], sensitivity.measure_sensitivity

    def round_noting(weight, *args):
        work.append(weight.name)
        if work == ["sensitivity", "0", "2"]:
            raise KeyboardInterrupt
        return round_blocks_with_gptq(weight, *args)

    monkeypatch.setattr(rounding, "round_blocks_with_gptq", round_noting)
    monkeypatch.setattr(sensitivity, "measure_sensitivity", lambda *args: work.append("sensitivity") or measure(*args))

    def work_of(*args, **options):
        work.clear()
        return build(tmp_path / "out", *args, **options)[1] == expected, list(work)

    with pytest.raises(KeyboardInterrupt):
        work_of(samples)
    assert work_of(samples) == (True, ["2"])
    assert work_of(samples, max_memory="1GB") == (True, [])

    work_of_all = ["sensitivity", "0", "2"]
    monkeypatch.setattr(
        rounding, "round_blocks_with_gptq", lambda w, *a: work.append(w.name) or round_blocks_with_gptq(w, *a)
    )
    for path in (cache.root() / "v1/calibration").iterdir():
        damaged = bytearray(path.read_bytes())
        damaged[400] ^= 1
        path.write_bytes(damaged)
    assert work_of(samples) == (True, work_of_all)
    assert work_of(samples, seed=1) == (False, work_of_all)
    assert work_of(samples[::-1]) == (False, work_of_all)
