"""A weight that arrives as codes which fit the blocks keeps them, and is not rounded again."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import opcarve
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.formats import UNROTATED_BLOCKS

INT4, INT5 = UNROTATED_BLOCKS


def quantised(columns, depth, group_size, *, codes=(-8, 8), has_zero_points=False, dtype=torch.bfloat16):
    groups = torch.arange(depth) // group_size
    shape = columns, int(groups[-1]) + 1
    scales = ((torch.rand(shape) + 0.5) * torch.randn(shape).sign() / 64).to(dtype).float()
    zero_points = torch.randint(-8, 8, shape) * has_zero_points
    return (torch.randint(*codes, (columns, depth)) - zero_points[:, groups]) * scales[:, groups]


@given(
    seed=st.integers(0, 999),
    columns=st.integers(1, 5),
    depth=st.sampled_from([64, 96, 200, 256]),
    group_size=st.sampled_from([64, 128, 256]),
    codes=st.sampled_from([(-8, 8), (-7, 8), (-4, 4), (-1, 2), (0, 1)]),
    has_zero_points=st.booleans(),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_codes_are_kept_and_only_their_scales_are_rounded(
    seed, columns, depth, group_size, codes, has_zero_points, dtype
):
    torch.manual_seed(seed)
    matrix = quantised(columns, depth, group_size, codes=codes, has_zero_points=has_zero_points, dtype=dtype)
    stored_as, weight = INT5 if has_zero_points else INT4, Weight(matrix[None])
    assert stored_as.keeps_codes_of(weight)
    torch.testing.assert_close(stored_as.rounded(weight)[0], matrix, rtol=2**-8, atol=0)


def test_codes_that_do_not_fit_are_not_claimed():
    torch.manual_seed(0)
    fitting = quantised(9, 256, 128)
    one_changed = fitting.clone()
    one_changed[-1, -1] += 1e-3
    for matrix in (quantised(9, 256, 32), fitting[:, torch.randperm(256)], one_changed, torch.randn(9, 256)):
        assert not any(stored_as.keeps_codes_of(Weight(matrix[None])) for stored_as in UNROTATED_BLOCKS)
    assert not INT4.keeps_codes_of(Weight(quantised(9, 256, 128, codes=(-8, 9))[None]))
    assert torch.equal(INT4.rounded(Weight(fitting[None]))[0], fitting)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(192, 192)
        self.symmetric, self.asymmetric, self.floats = (nn.Linear(192, n, bias=False) for n in (768, 192, 192))

    def forward(self, tokens, x):
        return self.table(tokens), self.symmetric(x), self.asymmetric(x), self.floats(x)


def test_a_build_keeps_them_and_its_library_takes_weights_that_have_none(tmp_path):
    torch.manual_seed(0)
    model = Layers()
    model.table.weight.data = quantised(192, 192, 192)
    model.symmetric.weight.data = quantised(768, 192, 64)
    model.asymmetric.weight.data = quantised(192, 192, 64, has_zero_points=True)
    # The build's rounding of activations leaves these as they are.
    inputs = torch.arange(192), torch.randint(-127, 128, (5, 192)).float().index_fill(1, torch.arange(0, 192, 64), 127)
    result = opcarve.build(model, inputs, out=tmp_path / "kept", precision="int4")
    formats = {weight.name: weight.format for weight in result.weights}
    assert "unrotated" not in formats.pop("floats")
    assert formats == {"table": INT4.name, "symmetric": INT4.name, "asymmetric": INT5.name}
    with opcarve.load(tmp_path / "kept") as network, torch.no_grad():
        table, symmetric, _, _ = map(torch.as_tensor, network(*inputs))
        assert torch.equal(table, model.table.weight)
        torch.testing.assert_close(symmetric, model.symmetric(inputs[1]), rtol=1e-5, atol=1e-3)

    retrained = opcarve.build(Layers(), inputs, out=tmp_path / "retrained", like=tmp_path / "kept")
    assert retrained.verification.ok
    assert (tmp_path / "retrained/libmodel.so").read_bytes() == (tmp_path / "kept/libmodel.so").read_bytes()
