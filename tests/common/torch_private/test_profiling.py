import torch

from opcarve.common.torch_private.profiling import called_operators


def test_inner_calls_come_with_their_overload_and_their_root():
    x = torch.ones(2, 2)
    with called_operators() as pairs, torch.profiler.record_function("aten::no_such_operator"):
        torch.relu(x)
        torch.nn.functional.linear(x, x, x)
    assert {("aten::clamp_min", "aten::relu"), ("aten::transpose.int", "aten::linear")} <= pairs
    assert {root for _, root in pairs} == {"aten::relu", "aten::linear"}
