"""These functions are the jobs of a measured process, which holds only NumPy and one runtime."""

import gc
import pickle
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from opcarve.benchmarking.inputs import Input
from opcarve.benchmarking.peer import Peer, Session, peer_named


@dataclass(frozen=True)
class Footprint:
    """A footprint is what a runtime has brought into its process."""

    peak_rss_bytes: int
    libraries: tuple[Path, ...]
    """These are the loaded libraries that count as the runtime's code."""
    imports_torch: bool


@dataclass(frozen=True)
class _LoadedModel:
    peer: Peer
    session: Session
    mutated_inputs: list[tuple[Any, Any]]
    """These are the arrays that the model writes to, each with a copy of its first contents."""


_model: _LoadedModel | None = None
"""Each job is a call of its own, so the model waits here between them."""


def peak_rss_bytes() -> int:
    """Return this process's peak resident memory."""
    # getrusage's maximum survives exec, and so would be the parent's. VmHWM starts anew.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text(errors="replace").splitlines())
    kibibytes, _ = status["VmHWM"].split()
    return 1024 * int(kibibytes)


def _read_inputs(path: Path) -> list[Input]:
    with path.open("rb") as file:
        inputs: list[Input] = pickle.load(file)
    return inputs


def _save_outputs(leaves: Sequence[Any], folder: Path) -> None:
    """Write the outputs to files. Through the pipe they would be copied twice, and count as the runtime's memory."""
    from opcarve.common.compare import as_array  # Our own runtime imports it, so it must not precede the cold start.

    numeric = [leaf for leaf in leaves if not isinstance(leaf, str | None)]
    for index, leaf in enumerate(numeric):
        np.save(folder / f"{index:06}.npy", as_array(leaf))


def start(name: str, artifact: Path, threads: int, inputs_file: Path, outputs_folder: Path) -> float:
    """Return the seconds from importing a runtime to its first result, which is written to `outputs_folder`."""
    global _model
    peer, inputs = peer_named(name), _read_inputs(inputs_file)
    started = time.perf_counter()
    session = peer.load(artifact, threads, inputs)
    result = session.run()
    seconds = time.perf_counter() - started

    _save_outputs(session.leaves(result), outputs_folder)
    mutated_inputs = [
        (used.value, original.value)
        for used, original in zip(inputs, _read_inputs(inputs_file), strict=True)
        if used.dtype and not np.array_equal(used.value, original.value)
    ]
    _model = _LoadedModel(peer, session, mutated_inputs)
    return seconds


def turn(seconds: float, warm_up: float | None = None) -> list[float]:
    """Run the model for `seconds`, and at least once, and return each run's time. Untimed runs go first to warm up."""
    assert _model
    if warm_up is not None:
        turn(warm_up)
    run, clock = _model.session.run, time.perf_counter  # No attribute is looked up between the clock's readings.
    times: list[float] = []
    gc.disable()  # A collection's cost depends on what was imported, not on the run.
    deadline = clock() + seconds
    while not times or clock() < deadline:
        for array, contents in _model.mutated_inputs:
            array[...] = contents
        before = clock()
        run()
        times.append(clock() - before)
    gc.enable()
    return times


def _executable_files() -> set[str]:
    """Return the paths of the files that are mapped into this process as code."""
    paths = set()
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        match line.split(maxsplit=5):
            case [_addresses, permissions, _offset, _device, _inode, path] if "x" in permissions:
                # Our runtime runs a copy of the library, in an anonymous file that is named after the original.
                paths.add(path.removeprefix("/memfd:").removesuffix(" (deleted)"))
    return paths


def footprint() -> Footprint:
    """Return the footprint of the loaded runtime."""
    assert _model
    patterns = _model.peer.libraries
    libraries = [Path(path) for path in _executable_files() if any(fnmatch(path, pattern) for pattern in patterns)]
    return Footprint(peak_rss_bytes(), tuple(sorted(libraries)), imports_torch="torch" in sys.modules)


def unload() -> None:
    """Drop the model, so that the runtime removes whatever it unpacked."""
    global _model
    _model = None
    gc.collect()
