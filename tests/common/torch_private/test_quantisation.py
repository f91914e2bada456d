import torch

from opcarve.common.torch_private.quantisation import decomposed_operators, qparams_per_token


def test_the_operators_are_defined_and_one_is_spelled_out():
    x = torch.linspace(-1, 3, 12).view(3, 4)
    expected = decomposed_operators().choose_qparams_per_token_asymmetric(x, torch.int8)
    assert all(map(torch.equal, qparams_per_token(x, torch.int8), expected))
