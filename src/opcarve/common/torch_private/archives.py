"""This module exposes the `.pt2` loader behind `torch.export.load`, which keeps every graph and a failure's cause."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._export.serde import serialize
from torch.export.pt2_archive import _package
from torch.export.pt2_archive._package import load_pt2

from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.common.torch_private.tracing import exporting

__all__ = ["load_pt2", "loading_on_cpu", "mapping_parameters"]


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


@contextmanager
def mapping_parameters(members: Mapping[str, tuple[int, Callable[[], torch.Tensor]]]) -> Iterator[None]:
    """Make the loader leave parameters in the file. `members` gives a member's size, and a function that maps it."""

    def file_map(reader: Any, config: Any, folder: str) -> Any:
        payloads = config.config.values()
        others = {payload.path_name for payload in payloads if payload.use_pickle or not payload.is_param}
        mapped = {}
        for payload in payloads:
            if payload.path_name not in others and (member := members.get(folder + payload.path_name)):
                dtype = serialize.deserialize_scalar_type(payload.tensor_meta.dtype)
                if dtype in (torch.float32, torch.float16, torch.bfloat16):
                    mapped[payload.path_name] = _flat_tensor(*member, dtype)
        rest = {name: payload for name, payload in config.config.items() if payload.path_name not in mapped}
        return read_into_memory(reader, replace(config, config=rest), folder) | mapped

    with exporting:
        read_into_memory = _package._build_file_map
        with patch.object(_package, "_build_file_map", file_map):
            yield


def _flat_tensor(byte_count: int, open_bytes: Callable[[], torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return MappedTensor.of(lambda: open_bytes().view(dtype), torch.Size([byte_count // dtype.itemsize]), dtype)


def _cpu_storage(storage: Any, _location: str) -> Any:
    return storage
