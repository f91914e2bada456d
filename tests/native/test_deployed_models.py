"""The models of `cases/deployed.py`, on their own runs and at every size in their ranges."""

import itertools

import pytest
import torch

import opcarve
from cases.deployed import CASES
from native.harness import assert_equal, built
from opcarve.capture.eager.resize import resized
from opcarve.capture.eager.runs import clone_tensors

pytestmark = pytest.mark.sweep

REFUSED = {
    "packed_sequences": r"packed sequences \(at .*deployed\.py:\d+.*padded batch",
    "converted_static_int8": r"enter \(Quantize\).*--precision int8 --samples",
}
"""What the build says of each case that it does not take."""


def _every_size(case, names):
    """Yield the example's inputs at each combination of lengths. Floats are drawn anew."""
    for lengths in itertools.product(*(range(low, high + 1) for low, high in case.dynamic.values())):
        wanted = dict(zip(case.dynamic, lengths, strict=True))
        inputs = [
            resized(x, [wanted.get(f"{name}:{axis}", size) for axis, size in enumerate(x.shape)])
            for name, x in zip(names, case.args, strict=True)
        ]
        yield [torch.randn_like(x) if x.is_floating_point() else x for x in inputs]


@pytest.fixture(autouse=True)
def without_the_fast_path():
    """On it `nn.TransformerEncoder` gives zeros at padded positions, which it does not when exported or trained."""
    torch.backends.mha.set_fastpath_enabled(False)
    yield
    torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.parametrize("name", [name for name in CASES if name not in (*REFUSED, "python_scalars_change")])
@torch.no_grad()
def test_matches_eager(name, tmp_path):
    case = CASES[name]()
    result = opcarve.build(case.model, case.args, dynamic=case.dynamic, out=tmp_path)
    network, eager = opcarve.load(tmp_path), CASES[name]().model
    assert not result.holes
    for args in [case.args, *case.others]:
        assert_equal(network(*clone_tensors(args)), eager(*clone_tensors(args)))
    if not case.dynamic:
        return
    for args in _every_size(case, [name for name, _ in network.manifest["parameters"]]):
        try:
            expected = eager(*args)
        except (RuntimeError, IndexError):
            continue
        assert_equal(network(*args), expected)


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_with_its_line(name, tmp_path):
    case = CASES[name]()
    with pytest.raises(opcarve.InputError, match=REFUSED[name]):
        opcarve.build(case.model, case.args, dynamic=case.dynamic, out=tmp_path)


def test_a_python_number_is_fixed_and_another_is_refused():
    case = CASES["python_scalars_change"]()
    network, (same, *changed) = built(case.model, *case.args), case.others
    assert_equal(network(*same), case.model(*same))
    for args in changed:
        with pytest.raises(opcarve.InputError, match="was fixed at"):
            network(*args)
