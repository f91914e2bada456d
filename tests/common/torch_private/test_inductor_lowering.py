import torch

from opcarve.common.torch_private import inductor_lowering
from opcarve.common.torch_private.decompositions import fake_mode, trace

aten = torch.ops.aten


def test_registries():
    assert aten.sin.default in inductor_lowering.lowered_operators()
    assert aten.linalg_inv_ex.default not in inductor_lowering.lowered_operators()
    assert aten.silu.default in inductor_lowering.decompositions()


def test_lowering_reports_fallbacks_only():
    with fake_mode():
        x = torch.empty(3, 3)
    module = trace(lambda x: (torch.linalg.inv_ex(x)[0].sin(),), [x], {})
    assert inductor_lowering.fallbacks_of(module, [torch.eye(3)]) == [aten.linalg_inv_ex.default]
