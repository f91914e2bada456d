"""Messages keep their cause, and speak of the user's own file and inputs."""

import logging
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import opcarve
from capture.refusals import refusal
from cases.edge_cases import Fn
from opcarve.capture.pipeline import capture
from opcarve.errors import cause_of, first_line

HERE = r"\(at \S*test_messages.py:\d+\)"


def test_a_cause_over_several_lines_is_kept():
    def forward(x):
        raise ImportError("You can install it with pip:\n\n    pip install einops\nThen restart.")

    assert re.search(f"pip: pip install einops Then restart {HERE}", refusal(capture, Fn(forward), (torch.ones(2),)))
    assert first_line(ValueError("one of:\n  a, b\nmore")) == "ValueError: one of: a, b"


def test_a_long_cause_is_whole_with_verbose(caplog):
    error = ValueError("word\n" * 1000 + "end")
    with caplog.at_level(logging.INFO, "opcarve"):
        assert cause_of(error).endswith("...")
    with caplog.at_level(logging.DEBUG, "opcarve"):
        assert cause_of(error).endswith("word end")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch["x"] + torch.ones(4), rf"only where inputs_0_x.shape\[0\] is 4 {HERE}"),
        (lambda batch: 1 if batch["x"].sum() > 0 else 2, f"depends on a tensor's values {HERE}"),
        (lambda batch: nn.functional.linear(batch["x"], torch.ones(2, 3, 5)), HERE),
    ],
)
def test_a_failed_export_names_the_line(function, message):
    example = ({"x": torch.ones(4)},)
    assert re.search(message, refusal(capture, Fn(function), example, dynamic=["inputs_0_x:0=2..9"]))


def test_a_failed_guard_names_the_input(tmp_path):
    model, example = Fn(lambda batch: batch["x"] * (batch["x"].shape[0] % 3 == 0 or 2)), ({"x": torch.ones(6)},)
    captured = capture(model, example, dynamic=["inputs_0_x:0=2..30"])
    opcarve.build(captured.program, out=tmp_path, allow_holes=True)
    for network in (opcarve.load(tmp_path), opcarve.compile(captured.program, handlers="aten")):
        assert "where inputs_0_x.shape[0] % 3 == 0;" in refusal(network, {"x": torch.ones(7)})


def test_sizes_that_must_be_equal_name_the_input():
    size = {0: Dim("n")}
    program = torch.export.export(Fn(torch.add), (torch.ones(3), torch.ones(3)), dynamic_shapes=((size, size),))
    compiled = opcarve.compile(program, handlers="aten")
    assert "inputs_1.shape[0] to be equal to 4" in refusal(compiled, torch.ones(4), torch.ones(5))


def test_examples_that_eager_refuses_get_eagers_own_words():
    message = refusal(capture, Fn(lambda x: x.view(-1, 8)), (torch.ones(16),), dynamic="inputs_0:0=20..60")
    assert "fails in eager PyTorch on the example inputs (inputs_0=20)" in message and "input of size 20" in message


def test_carried_state_is_listed_at_the_models_lines():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.newer, self.older = torch.zeros(2), torch.zeros(2)

        def forward(self, x):
            y = x + self.older + len(list(self.buffers()))
            self.older, self.newer = self.newer, y.tanh()
            return y

    captured = capture(Delay(), (torch.ones(2),))
    assert {Path(call.site.file).name for call in captured.calls} == {"test_messages.py"}
    assert captured.program.module()(torch.ones(2)).tolist() == [1, 1]


def test_a_disk_that_fills_under_the_compiler(tmp_path, monkeypatch):
    compiler = tmp_path / "full-cc"
    compiler.write_text('#!/bin/sh\nexec cc -x c -E "$0" -w -dM > /dev/full\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    message = refusal(opcarve.build, nn.ReLU(), (torch.ones(2),), out=tmp_path / "out")
    assert "No space left on device; free some space" in message and "set CC" not in message
