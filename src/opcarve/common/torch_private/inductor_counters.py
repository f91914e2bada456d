"""This module reads Inductor's counters, which are global to the process, as their change over a block."""

import dataclasses
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx, config, metrics

_LOGGED = ("num_bytes_accessed", "nodes_num_elem", "node_runtimes")
"""These fill only while the `inductor_metrics` log is on."""
_lock = threading.RLock()
_open_tallies: list["Tally"] = []
_patches = ExitStack()


def _read_counters() -> dict[str, Any]:
    """Return a copy of every counter and list in Inductor's `metrics` module."""
    values = {name: value for name, value in vars(metrics).items() if type(value) in (int, list) and name[0] != "_"}
    return {name: list(value) if isinstance(value, list) else value for name, value in values.items()}


def _as_plain_data(item: Any) -> Any:
    """Return an item of one of Inductor's lists as plain data."""
    if isinstance(item, tuple):
        node, figure = item
        return [node.get_name(), float(figure) if isinstance(figure, float) else int(figure)]
    return dataclasses.asdict(item)


class _AlwaysOn:
    """This logger claims to be enabled even under `logging.disable`, and prints only what the real one would."""

    def __init__(self, log: logging.Logger) -> None:
        self.info = log.info

    def isEnabledFor(self, _level: int) -> bool:
        return True


class Tally:
    """A tally sums how far Inductor's counters have moved since it was made or reset."""

    def __init__(self) -> None:
        self.counting = True
        self.reset()

    def reset(self) -> None:
        self.last_read = _read_counters()
        self._totals = {name: type(value)() for name, value in self.last_read.items()}

    def totals(self) -> dict[str, Any]:
        """Return the totals by name. The lists of nodes hold pairs of a node's name and its figure."""
        if self.counting:
            now = _read_counters()
            for name, value in now.items():
                before = self.last_read[name]
                increase = (
                    list(map(_as_plain_data, value[len(before) :])) if isinstance(value, list) else value - before
                )
                self._totals[name] = self._totals[name] + increase
            self.last_read = now
        return dict(self._totals)


def _install() -> None:
    """Patch Inductor to fill all its counters, and to let the open tallies read them before any reset."""
    original_reset = metrics.reset
    start = _read_counters()

    def reset() -> None:
        for tally in _open_tallies:
            tally.totals()
        original_reset()
        start.update(_read_counters())
        for tally in _open_tallies:
            tally.last_read = _read_counters()

    def forget_logged() -> None:
        for name in _LOGGED:
            if isinstance(start[name], list):
                getattr(metrics, name)[:] = start[name]
            else:
                setattr(metrics, name, start[name])

    _patches.enter_context(patch.object(metrics, "reset", reset))
    if not compile_fx.inductor_metrics_log.isEnabledFor(logging.INFO):
        _patches.callback(forget_logged)
    _patches.enter_context(patch.object(compile_fx, "inductor_metrics_log", _AlwaysOn(compile_fx.inductor_metrics_log)))


@contextmanager
def counting() -> Iterator[Tally]:
    """Yield a tally of what Inductor compiles within the block.

    The graph caches are off meanwhile, since a hit replays only some counters. Compiled C++ is still reused.
    """
    with _lock:
        if not _open_tallies:
            _install()
        tally = Tally()
        _open_tallies.append(tally)
    try:
        with (
            config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
            autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        ):
            yield tally
    finally:
        with _lock:
            tally.totals()
            tally.counting = False
            _open_tallies.remove(tally)
            if not _open_tallies:
                _patches.close()


def mark_dynamic(tensor: torch.Tensor, axis: int) -> None:
    """Ask `torch.compile` to keep an axis dynamic, if the model lets it."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)
