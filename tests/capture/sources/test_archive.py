"""An old `.pt2` file opens, and every kind of bad one gets its own message."""

import zipfile

import pytest
import torch
from torch import nn
from torch._export.serde.schema import SCHEMA_VERSION
from torch._export.serde.serialize import serialize

import opcarve
from cases import five_gaps
from opcarve.capture.pipeline import capture
from opcarve.capture.sources.saved_graph import saved_calls


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "five_gaps.pt2"
    torch.export.save(capture(*five_gaps.model()).program, path)
    return path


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
def test_bad_files_get_their_own_message(saved, tmp_path, monkeypatch, cli, make, message):
    monkeypatch.chdir(tmp_path)
    make(saved, tmp_path / "model.pt2")
    done = cli("build", "model.pt2", "-o", "out")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and len(done.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()
