"""Shares the vendors' start-up among the tests of the operator layer."""

from importlib import import_module

import pytest

import speedups
from opcarve.capture.export.tracing import quiet_torch
from torches import available


@pytest.fixture(scope="session", autouse=True)
def warm_vendors():
    """Import the vendors and fill their tables here, once. Each worker that a test forks would do it for itself."""
    with quiet_torch():
        for vendor in available("onnx.exporters", "onnx.runtime", "onnx.selection", "executorch.selection", "coreml"):
            import_module(f"opcarve.operators.vendors.{vendor}")
        speedups.warm_up()
