"""This module says what the harness needs of a runtime, and finds the runtimes by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.common import extras
from opcarve.common.records.bench import OURS
from opcarve.errors import InputError

if TYPE_CHECKING:
    from opcarve.benchmarking.inputs import Input
    from opcarve.capture.model import Captured

PEERS = ("eager", "onnxruntime", "openvino", "aoti", "executorch")
DEFAULT_PEERS = ("eager", "onnxruntime")


@dataclass(frozen=True)
class Settings:
    """Settings hold what the user asked of every runtime in a benchmark."""

    threads: int
    cpu: str
    precision: str


@dataclass(frozen=True)
class Session:
    """A session is a loaded model, bound to its inputs."""

    run: Callable[[], Any]
    """This is the call that is timed."""
    leaves: Callable[[Any], Sequence[Any]] = list
    """This flattens what `run` returned into the leaves of the model's result."""


@dataclass(frozen=True, kw_only=True)
class Peer:
    """A peer is a runtime that can be measured. opcarve's own runtime is described by one too.

    A peer's module imports the runtime only inside `prepare` and `load`, so that a cold start includes the import.
    """

    name: str
    prepare: Callable[[Captured, Path, Settings], str]
    """This writes the artifact into an empty folder, and returns its settings in words."""
    load: Callable[[Path, int, Sequence[Input]], Session]
    """This opens that folder with a number of threads."""
    distributions: tuple[str, ...]
    """These are the runtime's own package, then the others that shape its artifact."""
    libraries: tuple[str, ...]
    """These patterns match the paths of the loaded libraries that count as the runtime's code."""
    library_bytes: Callable[[Path], int] = lambda path: path.stat().st_size
    extra: str | None = None
    """This extra of opcarve installs the runtime."""
    compiles_for_threads: bool = False
    """This is true if each thread count needs an artifact of its own."""
    reduced_precisions: tuple[str, ...] = ()
    """The runtime has a counterpart of these precisions. Under any other it stays in float32."""
    keepable: bool = True
    """This is true if an artifact from an earlier run may stand in for a new one."""

    def precision_for(self, requested: str) -> str:
        """Return the precision in which this runtime runs when the user asks for `requested`."""
        return requested if requested in self.reduced_precisions else "float32"


def peer_named(name: str) -> Peer:
    """Return the peer of this name, without importing its runtime."""
    module = "native" if name == OURS else name
    peer: Peer = import_module(f"opcarve.benchmarking.peers.{module}").PEER
    return peer


def installed_peers(against: str | Sequence[str]) -> list[Peer]:
    """Return the peers that `--against` names, or raise `InputError` if one is unknown or is not installed."""
    listed = against if isinstance(against, str) else ",".join(against)
    names = [name.strip() for name in listed.split(",") if name.strip()]
    for name in names:
        if name not in (*PEERS, OURS, "all"):
            raise InputError(f"--against: there is no peer {name!r}; choose from {', '.join(PEERS)}, or all")
    chosen = PEERS if "all" in names else dict.fromkeys(names)
    peers = [peer_named(name) for name in chosen if name != OURS]
    for peer in peers:
        if peer.extra:
            extras.require(peer.extra, f"the peer {peer.name}")
    return peers
