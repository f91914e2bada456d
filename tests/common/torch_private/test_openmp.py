import torch

from opcarve.common.torch_private.openmp import limited_threads


def test_the_limit_holds_inside_the_block_only():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with limited_threads(1):
            assert torch.get_num_threads() == 1
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
