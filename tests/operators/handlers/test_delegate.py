"""Tests delegates on one real package, whose original graph and compiled code give different answers."""

import json
import zipfile

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch.nativert.backends._lower_utils import lower_exported_program, package_nativert_with_aoti_delegate

import opcarve
from opcarve.common.torch_private.profiling import called_operators


@torch.library.custom_op("opcarve_delegate::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return triple((x * self.scale).sin()).cos()


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    path = tmp_path_factory.mktemp("delegate") / "net.pt2"
    model, x = Net(), torch.randn(3, 4)
    with config.patch({"aot_inductor.precompile_headers": False}):
        program, files = lower_exported_program(torch.export.export(model, (x,)), "net", "aoti")
    package_nativert_with_aoti_delegate(str(path), "net", "aoti", torch.export.export(Net(), (x,)), program, files)
    return path, model, program


def test_a_package_runs_its_compiled_code(packaged, cli):
    path, model, _ = packaged
    compiled, x = opcarve.compile(path), torch.randn(4, 3).t()
    with called_operators() as called:
        result = compiled(x)
    torch.testing.assert_close(result, model(x))
    operators = {op for op, _ in called}
    assert "opcarve_delegate::triple" in operators and "aten::sin" not in operators
    assert json.loads(cli("run", path, "--json").stdout)["plan"]["pieces"] == [{"handler": "delegate", "calls": 1}]


def test_a_program_needs_its_compiled_code(packaged):
    path, model, program = packaged
    x = torch.randn(3, 4)
    torch.testing.assert_close(opcarve.compile(program, delegates=path)(x), model(x))
    with pytest.raises(opcarve.InputError, match="'net-aoti' is missing"):
        opcarve.compile(program)
    with pytest.raises(opcarve.UnservedError, match="original graph"):
        opcarve.compile(path, handlers="native,aten")


def test_calls_around_a_delegate_are_native(packaged):
    path, model, program = packaged
    lowered = next(child for child in program.graph_module.children() if hasattr(child, "backend_id"))

    class Around(nn.Module):
        def __init__(self):
            super().__init__()
            self.lowered = lowered

        def forward(self, x):
            return torch.ops.higher_order.executorch_call_delegate(self.lowered, x.tanh())[0].abs()

    x = torch.randn(3, 4)
    compiled = opcarve.compile(Around(), (x,), delegates=path)
    assert [partition.handler for partition in compiled.plan.pieces] == ["native", "delegate", "native"]
    torch.testing.assert_close(compiled(x), model(x.tanh()).abs())


@pytest.mark.parametrize(("kept_bytes", "word"), [(None, "missing"), (0, "damaged"), (5000, "damaged")])
def test_missing_or_damaged_code_is_an_error(packaged, cli, tmp_path, kept_bytes, word):
    with zipfile.ZipFile(packaged[0]) as source, zipfile.ZipFile(tmp_path / "bad.pt2", "w") as target:
        for name in source.namelist():
            if not name.endswith(".so"):
                target.writestr(name, source.read(name))
            elif kept_bytes is not None:
                target.writestr(name, source.read(name)[:kept_bytes])
    process = cli("run", tmp_path / "bad.pt2")
    assert process.returncode == 2 and f"is {word};" in process.stderr
