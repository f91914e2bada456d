import torch

from opcarve.torch_private.torchscript import mobile_operators


def test_the_operators_of_a_lite_model(tmp_path):
    script = torch.jit._trace.trace(torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Flatten()), torch.ones(2, 2))
    script._save_for_lite_interpreter(str(tmp_path / "model.ptl"))
    assert mobile_operators(tmp_path / "model.ptl") == ["aten::flatten.using_ints", "aten::tanh"]
