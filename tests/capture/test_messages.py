"""Messages keep their cause and speak of the user's own file and inputs; ordinary spellings are taken."""

import json
import logging
import re
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch._export.serde.schema import SCHEMA_VERSION
from torch._export.serde.serialize import serialize
from torch.export import Dim

import opcarve
from cases.edge_cases import Fn
from opcarve.api.budgets import parse_limits
from opcarve.capture.pipeline import capture
from opcarve.capture.sizes import parse_dynamic, parse_shapes
from opcarve.capture.sources.saved_graph import saved_calls
from opcarve.errors import InputError, cause_of, first_line

HERE = r"\(at \S*test_messages.py:\d+\)"


def refusal(call, *args, **kwargs):
    with pytest.raises(InputError) as caught:
        call(*args, **kwargs)
    assert not re.search(r"L\[|\.size\(\)|<string>|TORCH_LOGS|draft_export|\*args|:;", str(caught.value))
    return str(caught.value)


def test_a_cause_over_several_lines_is_kept():
    def forward(x):
        raise ImportError("You can install it with pip:\n\n    pip install einops\nThen restart.")

    assert re.search(f"pip: pip install einops Then restart {HERE}", refusal(capture, Fn(forward), (torch.ones(2),)))
    assert first_line(ValueError("one of:\n  a, b\nmore")) == "ValueError: one of: a, b"


def test_a_long_cause_is_whole_with_verbose(caplog):
    error = ValueError("word\n" * 1000 + "end")
    with caplog.at_level(logging.INFO, "opcarve"):
        assert cause_of(error).endswith("...")
    with caplog.at_level(logging.DEBUG, "opcarve"):
        assert cause_of(error).endswith("word end")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch["x"] + torch.ones(4), rf"only where inputs_0_x.shape\[0\] is 4 {HERE}"),
        (lambda batch: 1 if batch["x"].sum() > 0 else 2, f"depends on a tensor's values {HERE}"),
        (lambda batch: nn.functional.linear(batch["x"], torch.ones(2, 3, 5)), HERE),
    ],
)
def test_a_failed_export_names_the_line(function, message):
    example = ({"x": torch.ones(4)},)
    assert re.search(message, refusal(capture, Fn(function), example, dynamic=["inputs_0_x:0=2..9"]))


def test_a_failed_guard_names_the_input(tmp_path):
    model, example = Fn(lambda batch: batch["x"] * (batch["x"].shape[0] % 3 == 0 or 2)), ({"x": torch.ones(6)},)
    captured = capture(model, example, dynamic=["inputs_0_x:0=2..30"])
    opcarve.build(captured.program, out=tmp_path, allow_holes=True)
    for network in (opcarve.load(tmp_path), opcarve.compile(captured.program, handlers="aten")):
        assert "where inputs_0_x.shape[0] % 3 == 0;" in refusal(network, {"x": torch.ones(7)})


def test_sizes_that_must_be_equal_name_the_input():
    size = {0: Dim("n")}
    program = torch.export.export(Fn(torch.add), (torch.ones(3), torch.ones(3)), dynamic_shapes=((size, size),))
    compiled = opcarve.compile(program, handlers="aten")
    assert "inputs_1.shape[0] to be equal to 4" in refusal(compiled, torch.ones(4), torch.ones(5))


def test_examples_that_eager_refuses_get_eagers_own_words():
    said = refusal(capture, Fn(lambda x: x.view(-1, 8)), (torch.ones(16),), dynamic="inputs_0:0=20..60")
    assert "fails in eager PyTorch on the example inputs (inputs_0=20)" in said and "input of size 20" in said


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


def test_carried_state_is_listed_at_the_models_lines():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.newer, self.older = torch.zeros(2), torch.zeros(2)

        def forward(self, x):
            y = x + self.older + len(list(self.buffers()))
            self.older, self.newer = self.newer, y.tanh()
            return y

    captured = capture(Delay(), (torch.ones(2),))
    assert {Path(call.site.file).name for call in captured.calls} == {"test_messages.py"}
    assert captured.program.module()(torch.ones(2)).tolist() == [1, 1]


def test_a_line_of_torchs_own_says_so():
    (call,) = capture(nn.Sequential(nn.Linear(2, 2)), (torch.ones(2),)).calls
    assert re.fullmatch(r"linear.py:\d+ \(in torch\)", str(call.site))
    assert call.site.module == "0"


def test_a_disk_that_fills_under_the_compiler(tmp_path, monkeypatch):
    compiler = tmp_path / "full-cc"
    compiler.write_text('#!/bin/sh\nexec cc -x c -E "$0" -w -dM > /dev/full\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    message = refusal(opcarve.build, nn.ReLU(), (torch.ones(2),), out=tmp_path / "out")
    assert "No space left on device; free some space" in message and "set CC" not in message


@pytest.mark.parametrize(
    "given",
    [
        *("x=[1,128]", "x=(1, 128)", " x = 1 x 128 ", "x=1 128", "x=1*128", "x=torch.Size([1, 128])", "x=(1,128,)"),
        *({"x": "1x128"}, {"x": torch.Size([1, 128])}),
    ],
)
def test_spellings_of_a_shape(given):
    assert parse_shapes(given) == {"x": (1, 128)}


@pytest.mark.parametrize(
    "given",
    [
        *(f"x:0={limits}" for limits in ("1-8", "1:8", "1,8", "[1, 8]", "(1,8)", "1 .. 8", "1...8", "1 to 8")),
        *("x[0]=1..8", "x.shape[0]=1..8", "x : 0 = 1..8", {"x:0": [1, 8]}, {"x:0": "1-8"}),
    ],
)
def test_spellings_of_a_range(given):
    assert parse_dynamic(given) == {("x", 0): (1, 8)}


@pytest.mark.parametrize("given", ["x:2=64..640/32", "x:2=50-650 / 32", {"x:2": (64, 640, 32)}, {"x:2": "64..640/32"}])
def test_spellings_of_multiples(given):
    assert str(parse_dynamic(given)["x", 2]) == "64..640/32"


@pytest.mark.parametrize("given", ["x:2=64..640/0", "x:2=64..90/32"])
def test_a_range_needs_two_multiples(given):
    assert "fewer than two multiples" in refusal(parse_dynamic, given)


def test_several_in_one_flag_and_axes_from_the_end():
    assert parse_shapes("a=1,2,b=[3, 4] x=5 x 6") == {"a": (1, 2), "b": (3, 4), "x": (5, 6)}
    assert parse_shapes("a=1 x 2, b=3") == {"a": (1, 2), "b": (3,)}
    assert parse_dynamic("x:0=1..8,x:1=2-9") == {("x", 0): (1, 8), ("x", 1): (2, 9)}
    assert capture(nn.ReLU(), (torch.ones(2, 3),), dynamic="input:-1=1..8").ranges == {("input", 1): (1, 8)}


@pytest.mark.parametrize("value", ["200,000", "200 000", "200_000", "200 kB", "0.2MB", ".2m", "200,000 bytes", "2e5"])
def test_spellings_of_a_limit(value):
    assert parse_limits(f"code_bytes={value}") == {"code_bytes": 200_000}


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((parse_limits, f"code_bytes={value}") for value in ("1,5MB", "0,200MB", "2,00,000")),
        *((parse_shapes, text) for text in ("x=[1,128", "x=", "=1x2", "x=1.5x2", "x=[-1,2]")),
        *((parse_dynamic, text) for text in ("x=1..8", "x:0=8", "x:0=1-8-9", "x:0=-1..8")),
    ],
)
def test_what_could_be_misread_is_refused(parse, text):
    assert "is not NAME" in refusal(parse, text)


def test_an_archive_in_the_layout_of_torch_2_7(tmp_path):
    model, x = nn.Linear(2, 3), torch.randn(4, 2)
    parts = serialize(torch.export.export(model, (x,)))
    with zipfile.ZipFile(path := tmp_path / "old.pt2", "w") as archive:
        archive.writestr("serialized_exported_program.json", parts.exported_program)
        for name in ("state_dict", "constants", "example_inputs"):
            archive.writestr(f"serialized_{name}.pt", getattr(parts, name))
        archive.writestr("version", ".".join(map(str, SCHEMA_VERSION)))
    assert [call.op for call in saved_calls(path)] == ["aten::linear"]
    torch.testing.assert_close(opcarve.compile(path, handlers="aten")(x), model(x))


@pytest.fixture
def checkpoint(tmp_path):
    """A small BERT's folder, with other settings, more weights or fewer."""

    def save(more=(), fewer=(), **settings):
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).save_pretrained(tmp_path)
        weights = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
        kept = {name: weights.get(name, torch.ones(8)) for name in {*weights, *more}.difference(fewer)}
        save_file(kept, tmp_path / "model.safetensors")
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        return tmp_path

    return save


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModel": "own.GatedBert"}}, "code of its own (own.GatedBert)"),
        ({"auto_map": {"AutoModel": "own.BertModel"}, "more": ["gate"]}, "code of its own (own.BertModel)"),
        ({"fewer": ["embeddings.LayerNorm.bias"]}, "lacks embeddings.LayerNorm.bias, so"),
        ({"vocab_size": 10}, "other shapes for embeddings.word_embeddings.weight"),
    ],
)
def test_a_checkpoint_that_is_not_the_stock_model_is_refused(checkpoint, changes, message):
    assert message in refusal(capture, checkpoint(**changes))


def test_a_checkpoint_with_another_head_is_taken_with_a_warning(checkpoint, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("opcarve"), "propagate", True)
    capture(checkpoint(more=["head.bias"], fewer=["pooler.dense.bias"]))
    assert "left out: head.bias" in caplog.text and "random: pooler.dense.bias" in caplog.text
