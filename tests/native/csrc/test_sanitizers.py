"""The generated C under the sanitizers."""

import re

import pytest
import torch
from torch import nn

import opcarve
from native.csrc.sanitized import assert_cases_are_clean, assert_clean, compile_sanitized, run_sanitized
from native.kernels import driver_cases
from native.lowering.random_graphs import random_graph


@pytest.mark.parametrize(("stride", "graphs"), [(12, 4), pytest.param(4, 8, marks=pytest.mark.sweep)])
def test_generated_code_is_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path, stride, graphs):
    torch.manual_seed(0)
    families = driver_cases.products, driver_cases.convolutions, driver_cases.attentions, driver_cases.rows
    cases = [case for family in families for case in family()[::stride]]
    cases += [random_graph(1000 + number) for number in range(graphs)]
    cases.append((lambda x: (x.topk(3), (x * 1e30).long(), x.int() << 40), torch.randn(5, 19)))
    assert_cases_are_clean(cases, tmp_path, "address,undefined")


def test_the_thread_pool_is_clean_under_thread_sanitizer(tmp_path):
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2)))
    assert_cases_are_clean([(layers, torch.randn(2, 150, 64))], tmp_path, "thread")


class Text(nn.Module):
    """A model whose widths end inside a vector and inside a tile. Two layers are too small for int8."""

    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(100, 67), nn.Linear(67, 131), nn.Linear(131, 35)
        self.norm, self.mix, self.head = nn.LayerNorm(35), nn.Conv1d(35, 35, 3, padding=1), nn.Linear(35, 9)

    def forward(self, ids):
        x = self.norm(self.down(self.up(self.embed(ids)).relu()))
        x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return self.head(self.mix(x.mT).mT).softmax(1).sort(1).values


@pytest.mark.sweep
def test_int8_at_dynamic_sizes_is_clean(tmp_path):
    torch.manual_seed(0)
    ranges = ["ids:0=1..3", "ids:1=1..70"]
    built = opcarve.build(Text().eval(), (torch.randint(100, (2, 9)),), out=tmp_path, precision="int8", dynamic=ranges)
    assert any("int8" in kernel.kind for kernel in built.kernels)
    compile_sanitized(tmp_path, "address,undefined")
    for shape in (1, 1), (1, 2), (2, 7), (3, 16), (1, 33), (3, 70):
        ids = torch.randint(100, shape)
        assert_clean(tmp_path, [ids], opcarve.load(tmp_path)(ids))


def test_an_overrun_between_two_buffers_of_the_arena_is_seen(tmp_path, monkeypatch):
    # Each result fills whole units of the arena, so the next buffer starts right after it.
    model, x = nn.Sequential(*(nn.Softmax(-1) for _ in range(3))), torch.rand(4, 16)
    opcarve.build(model, (x,), out=tmp_path)
    # In the second step, which goes from one buffer of the arena to another, a kernel reads byte $STRAY of the lower.
    stray = """
        volatile char *lower = frame->buffers[frame->buffers[1] < frame->buffers[0]];
        if (++steps_begun == 2) (void)lower[atoi(getenv("STRAY"))];
    """
    source = tmp_path / "model_kernels.c"
    planted, kernels = re.subn(r"(?m)^\w.*\(oc_frame \*frame\) \{$", lambda line: line[0] + stray, source.read_text())
    assert kernels > 0
    source.write_text(f"#include <stdlib.h>\nstatic int steps_begun;\n{planted}")
    compile_sanitized(tmp_path, "address")
    monkeypatch.setenv("STRAY", str(x.nbytes - 1))
    assert_clean(tmp_path, [x], model(x))
    monkeypatch.setenv("STRAY", str(x.nbytes))
    assert "AddressSanitizer" in run_sanitized(tmp_path, [x])[0].stderr
