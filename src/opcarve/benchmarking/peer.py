"""What the harness needs of a runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.common.records.bench import OURS
from opcarve.errors import InputError

if TYPE_CHECKING:
    from opcarve.benchmarking.inputs import Input
    from opcarve.capture.model import Captured

PEERS = ("eager", "onnxruntime", "openvino", "aoti", "executorch")
DEFAULT_PEERS = ("eager", "onnxruntime")


@dataclass(frozen=True)
class Settings:
    threads: int
    cpu: str
    precision: str


@dataclass(frozen=True)
class Session:
    """A loaded model, bound to its inputs."""

    run: Callable[[], Any]
    """The call that is timed."""
    leaves: Callable[[Any], Sequence[Any]] = list
    """What `run` returned, as the leaves of the model's result."""


@dataclass(frozen=True)
class Peer:
    """A runtime. Its module imports the runtime only inside these functions, so that a cold start includes it."""

    name: str
    prepare: Callable[[Captured, Path, Settings], str]
    """Write the artifact into an empty folder, and return the settings in words."""
    load: Callable[[Path, int, Sequence[Input]], Session]
    """Open that folder with a number of threads."""
    distributions: tuple[str, ...]
    """The runtime's own package, then the others that shape its artifact."""
    libraries: tuple[str, ...]
    """Patterns for the paths of those loaded libraries that are the runtime's code."""
    library_bytes: Callable[[Path], int] = lambda path: path.stat().st_size
    extra: str | None = None
    compiles_for_threads: bool = False
    reduced_precisions: tuple[str, ...] = ()
    """Those that it has a counterpart of. Under any other it stays in float32."""
    keepable: bool = True
    """Whether an artifact from an earlier run may stand in for a new one."""

    def precision_for(self, asked: str) -> str:
        return asked if asked in self.reduced_precisions else "float32"


def peer_named(name: str) -> Peer:
    peer: Peer = import_module(f"opcarve.benchmarking.peers.{'native' if name == OURS else name}").PEER
    return peer


def parse_peers(against: str | Sequence[str]) -> list[Peer]:
    texts = [against] if isinstance(against, str) else against
    names = [name for text in texts for part in text.split(",") if (name := part.strip())]
    for name in names:
        if name not in (*PEERS, OURS, "all"):
            raise InputError(f"--against: there is no peer {name!r}; choose from {', '.join(PEERS)}, or all")
    return [peer_named(name) for name in (PEERS if "all" in names else dict.fromkeys(names)) if name != OURS]
