"""Models on an accelerator are captured on the CPU. Lazy tensors are an accelerator that every build of torch has."""

import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch._lazy import ts_backend

import opcarve
from cases.edge_cases import Fn
from opcarve.capture.pipeline import capture
from opcarve.operators.vendors.devices import try_calls


@pytest.fixture(scope="module", autouse=True)
def lazy_device():
    ts_backend.init()


class Net(nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.device = nn.Linear(4, 3).to(device), torch.device(device)
        self.tables = {"shift": torch.arange(3.0).to(device)}

    def forward(self, x):
        return self.layer(x) + self.tables["shift"] + torch.ones(3, device=self.device)


X = torch.linspace(-1, 1, 8).view(2, 4)


def test_a_model_elsewhere_builds_and_stays_there(tmp_path):
    model = Net("lazy").eval()
    opcarve.build(model, (X.to("lazy"),), out=tmp_path / "net", samples=[((X * 2).to("lazy"),)])
    np.testing.assert_allclose(opcarve.load(tmp_path / "net")(X.numpy()), Net("cpu")(X).detach(), rtol=1e-5)
    assert {model.layer.weight.device.type, model.tables["shift"].device.type, model.device.type} == {"lazy"}


def test_a_compiled_model_answers_on_its_inputs_device():
    compiled = opcarve.compile(Net("lazy").eval(), (X.to("lazy"),), handlers="aten")
    result = compiled(X.to("lazy"))
    assert result.device.type == "lazy"
    torch.testing.assert_close(result.cpu(), Net("cpu")(X))


def test_an_archive_that_names_a_gpu_opens_without_one(tmp_path):
    """torch writes a device's name beside each tensor and argument, and the same bytes wherever the tensor was."""
    torch.export.save(torch.export.export(Net("cpu").eval(), (X,)), tmp_path / "cpu.pt2")
    on_cpu, on_gpu = (json.dumps({"type": kind, "index": index}) for kind, index in (("cpu", None), ("cuda", 0)))
    with zipfile.ZipFile(tmp_path / "cpu.pt2") as source, zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(on_cpu.encode(), on_gpu.encode()))
    assert b'"cuda"' in (tmp_path / "gpu.pt2").read_bytes()
    opcarve.build(tmp_path / "gpu.pt2", out=tmp_path / "net")
    np.testing.assert_allclose(opcarve.load(tmp_path / "net")(X.numpy()), Net("cpu")(X).detach(), rtol=1e-5)


def test_calls_run_on_the_device_and_its_refusal_is_a_gap():
    """The meta device has no values to copy back, so it refuses every call. The CPU takes them."""
    model = capture(Fn(lambda x: (x @ x.T).relu()), (X,))
    assert {(verdict.status, verdict.evidence) for _, verdict in try_calls(model, "cpu", 120)} == {
        ("supported", "executed")
    }
    _, refused = next(try_calls(model, "meta", 120))
    assert (refused.status, refused.stage) == ("unsupported", "run") and "meta" in refused.reason
