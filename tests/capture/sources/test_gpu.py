"""Every command takes a model on a real GPU (`make gpu`). test_devices.py has what can be shown without one."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from cases.edge_cases import Fn
from opcarve.api.backend import backend

pytestmark = [pytest.mark.sweep, pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")]


class Net(nn.Module):
    """An LSTM's weights are views of one block of memory on a GPU, and the two linear layers share theirs."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.ReLU())
        self.memory = nn.LSTM(8, 8, batch_first=True)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight

    def forward(self, x):
        steps = self.memory(self.stem(x).mT)[0][:, None]
        attended = nn.functional.scaled_dot_product_attention(steps, self.first(steps), steps)
        return self.second(attended) + torch.arange(8, device=x.device)


@pytest.fixture
def case():
    torch.manual_seed(0)
    model, x = Net().eval(), torch.randn(2, 3, 10)
    expected = model(x).detach()
    yield model.cuda(), (x.cuda(),), expected
    assert all(weight.is_cuda for weight in model.state_dict().values())
    torch.testing.assert_close(model(x.cuda()).cpu(), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("form", ["module", "program", "file"])
def test_build(case, form, tmp_path):
    model, args, expected = case
    if form == "module":
        opcarve.build(model, args, out=tmp_path / "net", samples=[(args[0] * 2,)])
    else:
        program = torch.export.export(model, args)
        torch.export.save(program, tmp_path / "net.pt2")
        opcarve.build(program if form == "program" else tmp_path / "net.pt2", out=tmp_path / "net")
        assert all(weight.is_cuda for weight in program.state_dict.values())
    np.testing.assert_allclose(opcarve.load(tmp_path / "net")(args[0].cpu().numpy()), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("handlers", ["native", "aoti", "aten"])
def test_compile(case, handlers):
    model, args, expected = case
    result = opcarve.compile(model, args, handlers=[*dict.fromkeys([handlers, "aten"])])(*args)
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), expected, rtol=1e-4, atol=1e-5)


def test_the_backend_of_torch_compile():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()).cuda().eval(), torch.randn(3, 4, device="cuda")
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))


@pytest.mark.parametrize("target", ["native", "onnxruntime", "inductor", "cuda"])
def test_check(case, target):
    model, args, _ = case
    result = opcarve.check(model, args, targets=target, cache=False).targets[target]
    assert (result.ok, result.gaps) == (True, ())
    assert result.evidence == "executed" or target in ("native", "inductor")


def test_check_meets_the_gpu_s_own_refusal():
    integers = torch.ones(3, 3, dtype=torch.int64)
    (gap,) = opcarve.check(Fn(lambda x: (x @ x).sum()), (integers,), targets="cuda").targets["cuda"].gaps
    assert (gap.op, gap.evidence) == ("aten::matmul", "executed") and "Long" in gap.reason


def test_select(case):
    model, args, _ = case
    on_cpu = opcarve.select(copy.deepcopy(model).cpu(), (args[0].cpu(),), runtime="pytorch")
    assert opcarve.select(model, args, runtime="pytorch").text == on_cpu.text


def test_metrics(case):
    measured = opcarve.metrics(case[0].stem, case[1], compiler=["native", "inductor"]).compilers
    assert all(compiler.generated_kernel_count > 0 for compiler in measured.values())


def test_bench(case):
    runtimes = opcarve.bench(*case[:2], against="eager", threads=1, rounds=1).runtimes
    assert [(runtime.reason, runtime.mismatch) for runtime in runtimes.values()] == [(None, None)] * 2


def test_report(case, tmp_path):
    opcarve.report(*case[:2], out=tmp_path / "report.html")
    assert "aten::lstm" in (tmp_path / "report.html").read_text()
