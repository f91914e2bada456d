"""This module sets the flag behind `torch.onnx.is_in_onnx_export()`, on which models branch."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from opcarve.common.torch_private.tracing import exporting


@contextmanager
def in_onnx_export(enabled: bool = True) -> Iterator[None]:
    """Set the flag within the block, as it is while the default exporter captures a module."""
    if not enabled:
        yield
        return
    with exporting, patch("torch.onnx._internal.exporter._flags._is_onnx_exporting", True):
        yield
