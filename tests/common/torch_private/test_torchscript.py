import torch

from opcarve.common.torch_private.torchscript import mobile_operators, operators_in_code


def test_the_operators_of_a_lite_model(tmp_path):
    script = torch.jit._trace.trace(torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Flatten()), torch.ones(2, 2))
    script._save_for_lite_interpreter(str(tmp_path / "model.ptl"))
    assert mobile_operators(tmp_path / "model.ptl") == ["aten::flatten.using_ints", "aten::tanh"]


def test_a_files_code_has_the_operators_that_torch_lists(tmp_path):
    script = torch.jit._script.script(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Flatten()))
    script.save(tmp_path / "model.pt")
    assert operators_in_code(tmp_path / "model.pt") == sorted(torch.jit.export_opnames(script))
