import pytest
import torch
from torch.export import Dim

from opcarve.capture.graph.signature import user_inputs
from opcarve.common.torch_private.programs import set_size_guards, size_checker, storage_of, symbols_of, version_of


class Pairs(torch.nn.Module):
    def forward(self, x):
        return x.view(-1, 2)


def test_sizes_guards_and_storage_of_a_traced_program():
    program = torch.export.export(Pairs(), (torch.ones(6),), dynamic_shapes=[{0: Dim.AUTO}])
    (placeholder,), (view,) = user_inputs(program), program.graph.output_node().all_input_nodes
    assert storage_of(placeholder.meta["val"]) == storage_of(view.meta["val"]) != storage_of(torch.ones(6))
    assert len(symbols_of(placeholder.meta["val"])) == 1
    check = size_checker(program, [placeholder])
    check([torch.ones(8)])
    with pytest.raises(AssertionError, match="Guard failed"):
        check([torch.ones(7)])
    set_size_guards(program, [])
    size_checker(program, [placeholder])([torch.ones(7)])


def test_a_write_raises_the_version():
    x = torch.ones(2)
    assert version_of(x) < version_of(x.add_(1))
