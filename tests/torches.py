"""What tests may assume of the installed torch. `make torches` runs them on each supported release."""

import pytest
import torch

IS_RECORDED = torch.__version__ == "2.13.0+cpu"
"""The build of torch whose counts and tables some tests hold."""

on_recorded_torch = pytest.mark.skipif(not IS_RECORDED, reason="it holds figures of torch 2.13.0+cpu")
