"""The runtimes that can do each task, and what the harness needs of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from opcarve.common.records.bench import OURS
from opcarve.errors import InputError

PEERS = {
    "embed": ("sentence-transformers", "sentence-transformers-onnx", "sentence-transformers-openvino"),
    "classify": ("transformers",),
    "generate": ("transformers",),
    "transcribe": ("transformers", "faster-whisper"),
}
"""The first is the reference. It is always measured, in float32, and the others' answers are compared with its own."""

_HOMES = {
    OURS: "native:PEER",
    "transformers": "transformers:PEER",
    "sentence-transformers": "sentence_transformers:TORCH",
    "sentence-transformers-onnx": "sentence_transformers:ONNX",
    "sentence-transformers-openvino": "sentence_transformers:OPENVINO",
    "faster-whisper": "faster_whisper:PEER",
}


@dataclass(frozen=True, kw_only=True)
class Job:
    task: str
    model: Path
    """The Hugging Face model's folder, or for opcarve the build."""
    is_narrow: bool
    """Whether a peer that can is to run in int8."""
    threads: int
    inputs: Sequence[Any]
    """Texts, pairs of texts, paths of pictures, or the samples of sounds."""


@dataclass(frozen=True)
class Session:
    answer: Callable[..., list[Any]]
    """For each input an embedding, the best label or a text. To generate, it is also given a number of tokens."""
    forget: Callable[[], None] = lambda: None
    """Drop whatever would let the next call reuse the work of the last."""


@dataclass(frozen=True, kw_only=True)
class TaskPeer:
    distribution: str
    """The package whose version is reported."""
    load: Callable[[Job, Path], Session]
    """Gets the folder that `prepare` filled."""
    settings: Callable[[Job], str]
    prepare: Callable[[Job, Path], None] | None = None
    """Converts the model into an empty folder."""


def peer_named(name: str) -> TaskPeer:
    peer: TaskPeer = resolve_name(f"{__package__}.{_HOMES[name]}")
    return peer


def choose_peers(task: str, against: str | Sequence[str]) -> list[str]:
    """opcarve, the reference, and the peers that were asked for."""
    texts = [against] if isinstance(against, str) else against
    names = [name for text in texts for part in text.split(",") if (name := part.strip())]
    for name in names:
        if name not in (*PEERS[task], OURS, "all"):
            raise InputError(f"--against: no peer {name!r} can {task}; choose from {', '.join(PEERS[task])}, or all")
    return list(dict.fromkeys([OURS, PEERS[task][0], *(PEERS[task] if "all" in names else names)]))
