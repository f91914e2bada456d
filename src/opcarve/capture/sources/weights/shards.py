"""This module maps the files that hold a checkpoint's tensors, and names any that is missing or cut short."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from opcarve.capture.sources.mapped_files import while_unchanged
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.errors import InputError, first_line

_REMEDY = "download or save the model again"
_MAX_BYTES_KEPT_MAPPED = 512 << 20
"""So many bytes of `mapped` tensors keep their pages between reads. The others are mapped anew each time."""


def _is_safetensors(path: Path) -> bool:
    return path.suffix == ".safetensors"


def _read_index(location: str, path: Path) -> dict[str, str]:
    """Return the name of the shard that holds each tensor."""
    try:
        return {name: str(shard) for name, shard in json.loads(path.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"cannot read {path.name} of {location}: {first_line(error)}; {_REMEDY}") from error


class Shards(Mapping[str, torch.Tensor]):
    """Shards gives each tensor of some files by name, as it is stored.

    A tensor of a safetensors file has a mapping of its own, so its pages leave the process when the tensor does.
    """

    def __init__(self, location: str, files: Iterable[Path]) -> None:
        """Check the `files`, each of which holds tensors or is the index of shards that do."""
        self.location = location
        """The model as the user named it, for messages."""
        self.headers: dict[str, torch.Tensor] = {}
        """Each tensor's shape and dtype, as a tensor on the meta device."""
        self.paths: dict[str, Path] = {}
        """The file of each tensor."""
        self._pickled: dict[str, torch.Tensor] = {}
        self._kept_mapped: dict[str, torch.Tensor] = {}
        self._bytes_kept_mapped = 0
        for path in files:
            if path.name.endswith(".index.json"):
                self._add_index(path)
            else:
                self._add_file(path)

    def _add_index(self, index: Path) -> None:
        shard_of = _read_index(self.location, index)
        for shard in sorted(set(shard_of.values())):
            if not (index.parent / shard).is_file():
                raise InputError(f"{self.location} lacks the shard {shard}, which {index.name} names; {_REMEDY}")
            self._add_file(index.parent / shard)

    def _add_file(self, path: Path) -> None:
        from safetensors import safe_open

        try:
            if _is_safetensors(path):
                with safe_open(path, framework="pt") as file:
                    tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - It is no dict.
            else:
                tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                tensors = {name: value for name, value in tensors.items() if isinstance(value, torch.Tensor)}
                self._pickled |= tensors
        except Exception as error:  # Either reader has errors of its own.
            raise InputError(
                f"{path.name} of {self.location} is cut short or damaged ({first_line(error)}); {_REMEDY}"
            ) from error
        self.headers |= {name: tensor.to("meta") for name, tensor in tensors.items()}
        self.paths |= dict.fromkeys(tensors, path)

    def __getitem__(self, name: str) -> torch.Tensor:
        from safetensors import safe_open

        if not _is_safetensors(self.paths[name]):
            return self._pickled[name]
        with safe_open(self.paths[name], framework="pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def mapped(self, name: str) -> torch.Tensor:
        """Return a tensor of floats as float32, whose elements stay in the file until an operator reads them."""
        header = self.headers[name]
        if name not in self._kept_mapped and self._bytes_kept_mapped + header.nbytes <= _MAX_BYTES_KEPT_MAPPED:
            self._bytes_kept_mapped += header.nbytes
            self._kept_mapped[name] = self[name].contiguous()

        def open_stored() -> torch.Tensor:
            return self._kept_mapped[name] if name in self._kept_mapped else self[name].contiguous()

        return MappedTensor.of(while_unchanged(self.paths[name], open_stored), header.shape, torch.float32)

    def __contains__(self, name: object) -> bool:
        return name in self.headers

    def __iter__(self) -> Iterator[str]:
        return iter(self.headers)

    def __len__(self) -> int:
        return len(self.headers)
