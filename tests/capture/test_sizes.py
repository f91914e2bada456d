"""Ordinary spellings of `--shape`, `--dynamic` and limits are taken, and those that could be misread are not."""

import pytest
import torch
from torch import nn

from capture.refusals import refusal
from opcarve.api.budgets import parse_limits
from opcarve.capture.pipeline import capture
from opcarve.capture.request import ModelRequest
from opcarve.capture.sizes import parse_dynamic, parse_shapes


@pytest.mark.parametrize(
    "option",
    [
        *("x=[1,128]", "x=(1, 128)", " x = 1 x 128 ", "x=1 128", "x=1*128", "x=torch.Size([1, 128])", "x=(1,128,)"),
        *({"x": "1x128"}, {"x": torch.Size([1, 128])}),
    ],
)
def test_spellings_of_a_shape(option):
    assert parse_shapes(option) == {"x": (1, 128)}


@pytest.mark.parametrize(
    "option",
    [
        *(f"x:0={limits}" for limits in ("1-8", "1:8", "1,8", "[1, 8]", "(1,8)", "1 .. 8", "1...8", "1 to 8")),
        *("x[0]=1..8", "x.shape[0]=1..8", "x : 0 = 1..8", {"x:0": [1, 8]}, {"x:0": "1-8"}),
    ],
)
def test_spellings_of_a_range(option):
    assert parse_dynamic(option) == {("x", 0): (1, 8)}


@pytest.mark.parametrize("option", ["x:2=64..640/32", "x:2=50-650 / 32", {"x:2": (64, 640, 32)}, {"x:2": "64..640/32"}])
def test_spellings_of_multiples(option):
    assert str(parse_dynamic(option)["x", 2]) == "64..640/32"


@pytest.mark.parametrize("option", ["x:2=64..640/0", "x:2=64..90/32"])
def test_a_range_needs_two_multiples(option):
    assert "fewer than two multiples" in refusal(parse_dynamic, option)


def test_several_in_one_flag_and_axes_from_the_end():
    assert parse_shapes("a=1,2,b=[3, 4] x=5 x 6") == {"a": (1, 2), "b": (3, 4), "x": (5, 6)}
    assert parse_shapes("a=1 x 2, b=3") == {"a": (1, 2), "b": (3,)}
    assert parse_dynamic("x:0=1..8,x:1=2-9") == {("x", 0): (1, 8), ("x", 1): (2, 9)}
    assert capture(nn.ReLU(), (torch.ones(2, 3),), dynamic="input:-1=1..8").ranges == {("input", 1): (1, 8)}


@pytest.mark.parametrize("value", ["200,000", "200 000", "200_000", "200 kB", "0.2MB", ".2m", "200,000 bytes", "2e5"])
def test_spellings_of_a_limit(value):
    assert parse_limits(f"code_bytes={value}") == {"code_bytes": 200_000}


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((parse_limits, f"code_bytes={value}") for value in ("1,5MB", "0,200MB", "2,00,000")),
        *((parse_shapes, text) for text in ("x=[1,128", "x=", "=1x2", "x=1.5x2", "x=[-1,2]")),
        *((parse_dynamic, text) for text in ("x=1..8", "x:0=8", "x:0=1-8-9", "x:0=-1..8")),
    ],
)
def test_what_could_be_misread_is_refused(parse, text):
    assert "is not NAME" in refusal(parse, text)


def test_a_request_can_be_read_twice_though_its_options_are_generators():
    request = ModelRequest("demo", shapes=iter(["x=2x3"]), dynamic=iter(["x:0=1..4"]))
    assert (request.input_shapes, request.ranges) == ({"x": (2, 3)}, {("x", 0): (1, 4)})
    assert (request.shapes, request.dynamic) == (["x=2x3"], ["x:0=1..4"])
