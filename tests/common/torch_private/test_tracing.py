"""Canaries for the adjustments to `torch.export`."""

from unittest.mock import patch

import torch
from torch import nn
from torch.utils._traceback import CapturedTraceback

from opcarve.common.torch_private import tracing


def helper(x):
    return x.sin() + x.cos()


class Layer(nn.Module):
    def forward(self, x):
        x = helper(x)
        return helper(x)


def stack_traces():
    with tracing.full_stack_traces():
        program = torch.export.export(nn.Sequential(Layer(), Layer()), (torch.ones(2),))
    return [node.stack_trace for node in program.graph.nodes if node.op == "call_function"]


def test_shared_summaries_are_the_stacks_that_torch_captures():
    stacks = tracing._Stacks()
    with patch.object(tracing, "_Stacks", return_value=stacks):
        shared = stack_traces()
    with patch.object(tracing, "_Stacks", return_value=CapturedTraceback):
        assert shared == stack_traces()
    assert 0 < len(stacks._summaries) < len(shared)
    assert all("x.sin() + x.cos()" in trace for trace in shared)
