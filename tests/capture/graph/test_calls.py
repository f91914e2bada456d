"""A call knows its line, its module, its spelling, and whether it is constant."""

import re

import torch
from torch import nn

from cases import five_gaps
from cases.edge_cases import Fn
from opcarve.capture.pipeline import capture


def test_calls_carry_their_line_module_and_spelling(tmp_path):
    saved = tmp_path / "five gäps.pt2"
    torch.export.save(capture(*five_gaps.model()).program, saved)
    for captured in (capture(*five_gaps.model()), capture(saved), capture(f"{five_gaps.__file__}:model")):
        (call,) = [call for call in captured.calls if call.op == "aten::erfinv"]
        line = five_gaps.Probit.forward.__code__.co_firstlineno + 1
        assert (call.site.file, call.site.line, call.site.module, call.written) == (
            five_gaps.__file__,
            line,
            "probit",
            "torch.erfinv",
        )


def test_a_helper_functions_own_line_is_named():
    def helper(x):
        return x.sin()

    (call,) = capture(Fn(helper), (torch.ones(2),)).calls
    assert (call.site.file, call.site.line) == (__file__, helper.__code__.co_firstlineno + 1)


def test_only_what_no_input_or_write_reaches_is_constant():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3))
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total[1:].add_(x[1:])
            return self.weight.exp() + self.total.cos() + torch.rand(3).sin()

    assert [call.op for call in capture(Net(), (torch.ones(3),)).calls if call.constant] == ["aten::exp"]


def test_a_line_of_torchs_own_says_so():
    (call,) = capture(nn.Sequential(nn.Linear(2, 2)), (torch.ones(2),)).calls
    assert re.fullmatch(r"linear.py:\d+ \(in torch\)", str(call.site))
    assert call.site.module == "0"
