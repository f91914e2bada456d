"""Every form of MODEL is captured, and a bad one gets its own message."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from capture.refusals import refusal
from cases.edge_cases import Fn
from opcarve.capture.pipeline import capture
from opcarve.errors import InputError

FACTORIES = """
import torch
from torch import nn

class Net(nn.Module):
    def forward(self, x, *, Scale):
        return x * Scale

def keywords():
    print("noise")
    return Net(), (torch.ones(2, 3),), {"Scale": torch.ones(3)}

def program():
    return torch.export.export(nn.ReLU(), (torch.ones(2),))

def raises():
    return 1 / 0

def exits():
    raise SystemExit(3)

def bare():
    return nn.ReLU()

class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

def branching():
    return Branching(), (torch.ones(2),)
"""


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "factories", raising=False)
    return tmp_path


@pytest.mark.parametrize("where", ["factories.py", "factories"])
def test_factories(workspace, where):
    captured = capture(f"{where}:keywords", shapes=["x=5x3"])
    assert {name: tuple(value.shape) for name, value in captured.inputs.items()} == {"x": (5, 3), "Scale": (3,)}
    assert [call.op for call in capture(f"{where}:program").calls] == ["aten::relu"]


def test_one_tensor_given_twice_is_two_inputs():
    x = torch.ones(2)
    assert capture(Fn(torch.sub), (x, x)).program.module()(x * 3, x).tolist() == [2, 2]


def test_a_program_without_examples_gets_some():
    program = torch.export.export(nn.Embedding(5, 2), (torch.tensor([[4, 3]]),))
    program.example_inputs = None
    (ids,) = capture(program).args
    assert (ids.shape, ids.dtype) == ((1, 2), torch.int64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py:model"], "missing.py does not exist"),
        (["no.such.package:model"], "there is no module no.such.package"),
        (["factories.py"], "needs the name of a factory"),
        (["factories.py:nothing"], "has no factory 'nothing'; choose from keywords, program"),
        (["factories.py:raises"], "ZeroDivisionError: division by zero (at "),
        (["factories.py:exits"], "raised SystemExit"),
        (["factories.py:bare"], "returned ReLU; return (module, args)"),
        (["factories.py:branching"], "factories.py:27)"),
        (["factories.py:program", "--shape", "input=3"], "already exported"),
        (["demo", "--shape", "x=1x3"], "no input 'x'; its inputs are image"),
        (["demo", "--shape", "image=3"], "has 4 axes, not 1"),
        (["demo", "--shape", "image=-1x3"], "is not NAME=SIZES"),
        (["demo", "--shape", "image=99999x99999x9x9"], "past the limit"),
        (["demo", "--dynamic", "image:0=4..2"], "MIN < MAX"),
        (["demo", "--dynamic", "image:4=1..2"], "has 4 axes"),
        (["."], "no config.json"),
    ],
)
def test_bad_models_get_their_own_message(workspace, cli, arguments, message):
    done = cli("build", *arguments, "-o", "out")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and len(done.stderr.removeprefix("exporting\n").splitlines()) == 1


def test_what_is_not_a_model_is_refused():
    with pytest.raises(InputError, match="needs example inputs"):
        capture(nn.ReLU())
    with pytest.raises(InputError, match="a list is not a model"):
        capture([])


@pytest.mark.parametrize("name", ['a"b', "a\\x", "a\nb"])
def test_a_name_that_fx_cannot_write_is_named(name):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(2, 2))
    with pytest.raises(InputError, match=r"weight'; rename it"):
        capture(model, torch.ones(2))


def test_a_factorys_missing_package_is_named(tmp_path):
    (tmp_path / "needy.py").write_text("def model():\n    import no_such_package\n")
    assert "install the package that provides no_such_package" in refusal(capture, f"{tmp_path}/needy.py:model")


def test_torchscript_and_onnx_are_named(tmp_path):
    layer, example = nn.Linear(2, 2), (torch.ones(2),)
    scripted = torch.jit._script.script(layer)
    assert "is a TorchScript module" in refusal(capture, scripted, example)
    assert "give 0 as the nn.Module" in refusal(capture, nn.Sequential(scripted), example)
    (tmp_path / "net.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")
    assert "is an ONNX model" in refusal(capture, tmp_path / "net.onnx")


@pytest.mark.parametrize("module", ["request", "sizes", "sites", "sources.archive", "sources.saved_graph"])
def test_the_readers_of_files_and_options_import_without_torch(module):
    code = f"import sys, opcarve.capture.{module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
