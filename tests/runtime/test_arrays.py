"""What a loaded network makes of inputs that are not quite what the model takes."""

import numpy as np
import pytest
import torch

import opcarve
from cases.edge_cases import Fn


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def forward(ids, small, x, total):
        total.add_(x.sum(0))
        return ids + small, x * 2

    examples = torch.tensor([1, 2]), torch.tensor([3, 4], dtype=torch.int32), torch.randn(3, 2), torch.randn(2)
    folder = tmp_path_factory.mktemp("inputs")
    opcarve.build(Fn(forward), examples, out=folder, dynamic="inputs_2:0=1..9")
    return folder


def inputs(**changes):
    """Return the model's arguments in order, with these replaced."""
    given = {"ids": np.int64([1, 2]), "small": np.int32([3, 4]), "x": np.ones((2, 2), "f"), "total": np.zeros(2, "f")}
    return list((given | changes).values())


@pytest.mark.parametrize(
    "changes",
    [
        {"ids": np.int32([1, 2])},
        {"ids": torch.tensor([1, 2], dtype=torch.uint8)},
        {"ids": np.uint64([1, 2])},
        {"small": np.int64([3, 4])},
        {"x": np.ones((2, 2)) + 1e-12},
        {"x": np.ones((2, 2), np.float16)},
        {"x": np.ones((2, 2), np.uint8)},
        {"x": torch.ones(2, 2, dtype=torch.bfloat16)},
        {"x": [[1, 1], [1, 1]]},
        {"total": np.zeros(2)},
    ],
)
def test_casts_that_lose_nothing_are_made_and_float64_is_rounded(folder, changes):
    given = inputs(**changes)
    sums, doubled = opcarve.load(folder)(*given)
    assert (sums.tolist(), doubled.tolist(), given[3].tolist()) == ([4, 6], [[2, 2], [2, 2]], [2, 2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": np.float32([1, 2])}, "inputs_0 has dtype float32, not int64"),
        ({"ids": np.uint64([1, 2**63])}, "inputs_0 has dtype uint64, not int64"),
        ({"ids": [1.5, 2]}, "inputs_0 has dtype float64, not int64"),
        ({"small": np.int64([3, 2**31])}, "inputs_1 has dtype int64, not int32"),
        ({"x": np.ones((2, 2), np.int32)}, "inputs_2 has dtype int32, not float32"),
        ({"x": np.ones((2, 2), complex)}, "inputs_2 has dtype complex128, not float32"),
        ({"x": "text"}, "inputs_2 has dtype <U4, not float32"),
        ({"total": np.zeros(2, np.float16)}, "writes float32 to its input inputs_3, which has dtype float16"),
        ({"x": np.ones((2, 3), "f")}, r"inputs_2 has shape \[2, 3\], not \[\*, 2\]; resize it"),
    ],
)
def test_other_mismatches_name_the_input(folder, changes, message):
    with pytest.raises(opcarve.InputError, match=message):
        opcarve.load(folder)(*inputs(**changes))


@pytest.mark.parametrize("memory", [np.ones((3, 4), "f"), np.ones((3, 4)), torch.ones(3, 4, dtype=torch.bfloat16)])
def test_a_written_input_may_lie_between_the_elements_of_another_but_not_on_them(folder, memory):
    network = opcarve.load(folder)
    with pytest.raises(opcarve.InputError, match="inputs_3, which shares memory with the input inputs_2"):
        network(*inputs(x=memory[:, ::2], total=memory[1, 1:3]))
    network(*inputs(x=memory[:, ::2], total=memory[1, 1::2]))
    assert memory[1].tolist() == [1, 4, 1, 4]


def test_an_extra_array_in_a_file_is_ignored_with_a_warning(folder, tmp_path, cli):
    np.savez(tmp_path / "in.npz", *inputs(), labels=np.arange(5))
    done = cli("run", folder, "--input", tmp_path / "in.npz")
    assert done.returncode == 0 and "ignoring labels" in done.stderr and "4 6" in done.stdout
