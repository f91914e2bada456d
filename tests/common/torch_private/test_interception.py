import torch

from opcarve.common.torch_private.interception import intercepting


def test_composite_operators_arrive_as_the_ones_that_draw():
    seen = []

    def call(op, args, kwargs):
        seen.append(op)
        return op(*args, **kwargs)

    with torch.no_grad(), intercepting(call):
        torch.nn.functional.dropout(torch.ones(3), 0.5)
    assert [op for op in seen if torch.Tag.nondeterministic_seeded in op.tags] == [torch.ops.aten.bernoulli_.float]
