"""What is relied on in a learned tensor holds for any values of the parameters."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from opcarve.native.frontend.learned import find_lineages
from opcarve.native.ir.constants import without_repeats
from opcarve.native.ir.lineage import Lineages

STEPS = [
    lambda x: x.repeat(2, 1, 1),
    lambda x: x[:, :1].repeat(1, 3, 1),
    lambda x: x.expand(2, *x.shape).flatten(0, 1),
    lambda x: x.transpose(0, 2),
    lambda x: x.transpose(1, 2).contiguous(),
    lambda x: x + torch.arange(x.shape[2]),
    lambda x: x.double().sin(),
    lambda x: x[-1:],
    lambda x: x[:1].expand(3, -1, -1),
    torch.ops.aten.clone.default,
]


def core_shape(parameter, steps):
    lineages = Lineages()
    lineages.add(parameter)
    for step in steps:
        parameter = lineages.fold(step, parameter)
    return without_repeats(parameter, lineages.of(parameter)).shape


@given(st.lists(st.sampled_from(STEPS), max_size=5))
def test_a_learned_tensor_loses_the_repeats_that_random_values_would_have_and_no_others(steps):
    tensor = varied = torch.randn(1, 3, 4, generator=torch.Generator().manual_seed(1))
    for step in steps:
        tensor = step(tensor)
    expected = without_repeats(tensor, None).shape
    assert core_shape(torch.zeros(1, 3, 4), steps) == core_shape(varied, steps) == expected


def test_a_copy_has_the_lineage_of_what_it_copies():
    lineages, table = Lineages(), torch.zeros(4, 4)
    lineages.add(table)
    copy = lineages.fold(torch.ops.aten.clone.default, table.T, memory_format=torch.contiguous_format)
    assert lineages.of(copy.T[None]) == lineages.of(table[None]) != lineages.of(copy[None])
    assert lineages.of(copy[1:]) != lineages.of(table[1:])


def test_folds_are_equal_only_if_their_calls_are():
    lineages, (first, second) = Lineages(), (torch.zeros(4), torch.zeros(4))
    lineages.add(first)
    lineages.add(second)
    calls = [(first, [0, 1]), (first, [0, 1]), (first, [1, 2]), (second, [0, 1])]
    folds = [lineages.fold(torch.take, tensor, torch.tensor(index)) for tensor, index in calls]
    assert [lineages.of(fold) == lineages.of(folds[0]) for fold in folds] == [True, True, False, False]
    assert lineages.of(first[:2]) != lineages.of(first[2:])


@pytest.mark.parametrize("is_copy", [True, False])
def test_entries_share_a_copied_matrix_by_its_name_and_no_vector(is_copy):
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2)]
    for layer in (models[0][1], *(models[1] if is_copy else ())):
        layer.load_state_dict(models[0][0].state_dict())
    lineages = find_lineages(torch.export.export(model, (torch.ones(4),)) for model in models)
    first, second = ([lineages.of(tensor) for tensor in model.parameters()] for model in models)
    assert len(set(first)) == len(set(second)) == 4
    assert [a == b for a, b in zip(first, second, strict=True)] == [is_copy, False] * 2
