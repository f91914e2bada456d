"""This module exposes the `.pt2` loader behind `torch.export.load`, which keeps every graph and a failure's cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._export.serde import serialize
from torch.export.pt2_archive import _package
from torch.export.pt2_archive._package import load_pt2

from opcarve.common.torch_private.tracing import exporting

__all__ = ["load_pt2", "loading_on_cpu"]


@contextmanager
def loading_on_cpu() -> Iterator[None]:
    """Make the loader put tensors on the CPU. It has no `map_location`, and would ask for the GPU that saved them."""

    def device(saved: Any) -> torch.device:
        return torch.device("meta" if saved.type == "meta" else "cpu")

    with (
        exporting,
        patch.object(serialize, "deserialize_device", device),
        patch.object(_package, "deserialize_device", device, create=True),
        patch.object(torch, "load", partial(torch.load, map_location=_cpu_storage)),
    ):
        yield


def _cpu_storage(storage: Any, _location: str) -> Any:
    return storage
