"""The jobs of a measured process, which holds NumPy and one runtime."""

import ctypes
import gc
import pickle
import signal
import sys
import time
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from opcarve.benchmarking.peer import Peer, Session, peer_named

_SET_PARENT_DEATH_SIGNAL = 1


@dataclass(frozen=True)
class Footprint:
    peak_rss_bytes: int
    libraries: tuple[Path, ...]
    imports_torch: bool


@dataclass(frozen=True)
class _Loaded:
    peer: Peer
    session: Session
    written: list[tuple[Any, Any]]
    """The arrays that the model writes to, each with its first contents."""


_loaded: list[_Loaded] = []


def _read_inputs(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def die_with_parent() -> None:
    """A stopped process cannot notice that its pipe has closed."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def peak_rss_bytes() -> int:
    """getrusage's maximum survives exec, and so would be the parent's. VmHWM starts anew."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text(errors="replace").splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def start(name: str, folder: Path, threads: int, inputs_file: Path, outputs_folder: Path) -> float:
    """Seconds from importing the runtime to its first result, which is written to `outputs_folder`."""
    die_with_parent()
    peer, inputs = peer_named(name), _read_inputs(inputs_file)
    started = time.perf_counter()
    session = peer.load(folder, threads, inputs)
    result = session.run()
    seconds = time.perf_counter() - started

    from opcarve.common.compare import as_array  # Part of our own runtime, so not before the clock.

    # Through the pipe, the outputs would be copied twice and count as the runtime's memory.
    for place, leaf in enumerate(leaf for leaf in session.leaves(result) if not isinstance(leaf, str | None)):
        np.save(outputs_folder / f"{place:06}.npy", as_array(leaf))
    pairs = [
        (now.value, first.value) for now, first in zip(inputs, _read_inputs(inputs_file), strict=True) if now.dtype
    ]
    _loaded.append(_Loaded(peer, session, [pair for pair in pairs if not np.array_equal(*pair)]))
    return seconds


def turn(seconds: float, warm_up: float | None = None) -> list[float]:
    """The time of each run, for at least one run and `seconds`, after untimed runs for `warm_up` seconds."""
    if warm_up is not None:
        turn(warm_up)
    run, written, clock = _loaded[0].session.run, _loaded[0].written, time.perf_counter
    times: list[float] = []
    gc.disable()  # A collection's cost depends on what was imported, not on the run.
    end = clock() + seconds
    while not times or clock() < end:
        for array, contents in written:
            array[...] = contents
        before = clock()
        run()
        times.append(clock() - before)
    gc.enable()
    return times


def footprint() -> Footprint:
    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()]
    mapped = {fields[5] for fields in maps if len(fields) == 6 and "x" in fields[1]}
    code = {path.removeprefix("/memfd:").removesuffix(" (deleted)") for path in mapped}  # Ours runs from a copy.
    own = sorted(Path(path) for path in code if any(fnmatch(path, each) for each in _loaded[0].peer.libraries))
    return Footprint(peak_rss_bytes(), tuple(own), "torch" in sys.modules)


def unload() -> None:
    """Let the runtime remove what it unpacked."""
    _loaded.clear()
    gc.collect()
