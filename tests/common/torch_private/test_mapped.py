"""A mapped tensor must give what an ordinary one with the same values gives, whatever is done to it."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

from opcarve.common import scratch
from opcarve.common.scratch import Scratch
from opcarve.common.torch_private import mapped
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.common.torch_private.programs import start_of, storage_of
from opcarve.errors import InputError


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(mapped, "_CHUNK_ELEMENTS", 100)
    monkeypatch.setattr(scratch, "MIN_SPILLED_BYTES", 1)
    torch.manual_seed(0)


def twins(*shape, stored=torch.bfloat16):
    values = randn(shape).to(stored)
    spilled = Scratch(0).spill(values, torch.float32)
    assert isinstance(spilled, MappedTensor)
    return spilled, values.float().clone()


USES = [
    lambda w: F.linear(torch.ones(5, 1, 24).cumsum(-1), w, torch.ones(37)),
    lambda w: F.linear(torch.ones(24, 3, 70).cumsum(0).permute(2, 1, 0), w),
    lambda w: torch.ones(3, 37).cumsum(-1) @ w,
    lambda w: torch.addmm(torch.ones(24), torch.ones(3, 37), w, beta=2),
    lambda w: torch.ones(0, 37) @ w,
    lambda w: w @ w.T,
    lambda w: F.embedding(torch.tensor([[36, 0]]), w),
    lambda w: w[torch.tensor([3, 1]), 2:],
    lambda w: w.T.reshape(-1),
    lambda w: w.double().expand(2, -1, -1).sum(0),
    lambda w: w.view(torch.int32)[5],
    lambda w: torch.cat(w.split(5)[::-1]),
    lambda w: torch.tensor(w.tolist()) + torch.from_numpy(np.asarray(w)),
    lambda w: copy.deepcopy(w),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_operators_give_what_they_give_on_an_ordinary_tensor(stored, mode):
    weight, plain = twins(37, 24, stored=stored)
    with mode():
        for use in USES:
            torch.testing.assert_close(use(weight), use(plain), rtol=1e-5, atol=1e-3)


def test_seeded_chains_of_views_stay_in_the_file():
    generator = random.Random(0)
    for _ in range(50):
        weight, plain = root, _ = twins(6, 4, 5)
        for _ in range(4):
            axis, start = generator.randrange(3), generator.randrange(2)
            index = (slice(None),) * axis + (slice(start, None, 2),)
            weight, plain = (x[index].transpose(0, axis) for x in (weight, plain))
        assert isinstance(weight, MappedTensor) and storage_of(weight) == storage_of(root)
        assert torch.equal(weight, plain)
    assert start_of(root) == start_of(root.mT) != start_of(twins(6, 4, 5)[0])


def test_gradients_pass_through_a_mapped_weight():
    gradients = []
    for weight in twins(37, 24):
        x = torch.ones(3, 24, requires_grad=True)
        F.linear(x, nn.Parameter(weight)).square().sum().backward(inputs=[x])
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_a_write_reaches_every_view_and_never_the_file():
    stored = randn(4, 6).bfloat16()
    before, weight = stored.clone(), MappedTensor.of(lambda: stored, stored.shape, torch.float32)
    view = weight.T
    weight[1].div_(3)
    assert torch.equal(view[:, 1], before[1].float() / 3) and torch.equal(stored, before)


def test_small_tensors_stay_in_memory_and_a_full_disk_is_named(monkeypatch):
    roomy = Scratch(1000)
    assert [type(roomy.spill(randn(100))) for _ in range(3)] == [torch.Tensor, torch.Tensor, MappedTensor]
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: open("/dev/full", "r+b"))  # noqa: PTH123, SIM115
    with pytest.raises(InputError, match=r"No space left on device; free some space"):
        Scratch(0).spill(randn(100))


def test_assigning_to_data_changes_the_weight_and_not_its_earlier_views():
    for weight in map(nn.Parameter, twins(4, 6)):
        earlier, before = weight.data, weight.detach().clone()
        weight.data = before * 2
        weight.data += 1
        assert torch.equal(weight, before * 2 + 1) and torch.equal(earlier, before)
