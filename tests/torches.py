"""What tests may assume of the installed torch. `make torches` runs them on each supported release."""

import pytest
import torch

from opcarve.common.torch_private.oldest import IS_2_12

IS_RECORDED = torch.__version__ == "2.13.0+cpu"
"""The build of torch whose counts and tables some tests hold."""

on_recorded_torch = pytest.mark.skipif(not IS_RECORDED, reason="it holds figures of torch 2.13.0+cpu")

HAS_EXECUTORCH = not IS_2_12
"""ExecuTorch has no build for torch 2.12, and `make torches` hides it there."""

with_executorch = pytest.mark.skipif(not HAS_EXECUTORCH, reason="ExecuTorch has no build for this torch")


def executorch_case(*values):
    return pytest.param(*values, marks=with_executorch)


def available(*vendors):
    return [vendor for vendor in vendors if HAS_EXECUTORCH or not vendor.startswith("executorch")]
