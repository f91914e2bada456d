"""Every form of MODEL, and the bad ones."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch
import transformers
from torch import nn

from cases import five_gaps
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
def place(tmp_path, monkeypatch):
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "factories", raising=False)
    return tmp_path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "five gäps.pt2"
    torch.export.save(capture(*five_gaps.model()).program, path)
    return path


def test_calls_carry_their_line_module_and_spelling(saved):
    for captured in (capture(*five_gaps.model()), capture(saved), capture(f"{five_gaps.__file__}:model")):
        (call,) = [call for call in captured.calls if call.op == "aten::erfinv"]
        line = five_gaps.Probit.forward.__code__.co_firstlineno + 1
        assert (call.site.file, call.site.line, call.site.module, call.written) == (
            five_gaps.__file__,
            line,
            "probit",
            "torch.erfinv",
        )


def test_a_helper_functions_own_line_is_named():
    def helper(x):
        return x.sin()

    (call,) = capture(Fn(helper), (torch.ones(2),)).calls
    assert (call.site.file, call.site.line) == (__file__, helper.__code__.co_firstlineno + 1)


def test_only_what_no_input_or_write_reaches_is_constant():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3))
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total[1:].add_(x[1:])
            return self.weight.exp() + self.total.cos() + torch.rand(3).sin()

    assert [call.op for call in capture(Net(), (torch.ones(3),)).calls if call.constant] == ["aten::exp"]


@pytest.mark.parametrize("where", ["factories.py", "factories"])
def test_factories(place, where):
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


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.parametrize(
    ("make", "shapes", "expected"),
    [
        (
            lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)),
            ["input_ids=2x7"],
            dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], (2, 7)),
        ),
        (
            lambda: transformers.ViTModel(transformers.ViTConfig(image_size=32, **SMALL)),
            [],
            {"pixel_values": (1, 3, 32, 32)},
        ),
        (
            lambda: transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=[8] * 7, **SMALL)),
            ["input_values=1x900"],
            {"input_values": (1, 900)},
        ),
    ],
)
def test_hugging_face_folders_find_their_own_inputs(tmp_path, make, shapes, expected):
    model = make()
    model.save_pretrained(tmp_path)
    captured = capture(tmp_path, shapes=shapes)
    assert type(captured.module) is type(model)
    assert {name: tuple(value.shape) for name, value in captured.inputs.items()} == expected


def test_a_saved_transformers_output_loads_in_a_fresh_process(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, **SMALL)).eval()
    torch.export.save(capture(model, (torch.ones(1, 3, 32, 32),)).program, tmp_path / "vit.pt2")
    done = subprocess.run(
        [sys.executable, "-m", "opcarve", "build", "vit.pt2", "-o", "out"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    outputs = json.loads((tmp_path / "out/manifest.json").read_text())["outputs"]
    assert [output["name"] for output in outputs] == ["last_hidden_state", "pooler_output"]


def _flip_a_weight(saved, path):
    with zipfile.ZipFile(saved) as archive:
        weight = archive.read(next(name for name in archive.namelist() if name.endswith("weight_0")))
    path.write_bytes(saved.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))


def _compiled_only(saved, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/archive_format", "pt2")
        archive.writestr("model/data/aotinductor/model/kernel.wrapper.so", "never loaded")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda saved, path: None, "does not exist"),
        (lambda saved, path: path.touch(), "is empty"),
        (lambda saved, path: path.write_bytes(saved.read_bytes()[:-100]), "is truncated"),
        (lambda saved, path: path.write_text("hello"), "not a .pt2 archive"),
        (_flip_a_weight, "weight_0 fails its checksum"),
        (lambda saved, path: torch.save(nn.Linear(2, 2).state_dict(), path), "state dict"),
        (lambda saved, path: torch.jit._script.script(nn.Linear(2, 2)).save(path), "TorchScript"),
        (_compiled_only, "AOTInductor package with no graph"),
    ],
)
def test_bad_files_get_their_own_message(saved, place, cli, make, message):
    make(saved, place / "model.pt2")
    done = cli("build", "model.pt2", "-o", "out")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and len(done.stderr.splitlines()) == 1
    assert not (place / "out").exists()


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
def test_bad_models_get_their_own_message(place, cli, arguments, message):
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
