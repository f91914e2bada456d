"""Inductor's counters, which are global to the process, as the change over a block."""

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
_open: list["Tally"] = []
_patches = ExitStack()


def _read() -> dict[str, Any]:
    values = {name: value for name, value in vars(metrics).items() if type(value) in (int, list) and name[0] != "_"}
    return {name: list(value) if isinstance(value, list) else value for name, value in values.items()}


def _plain(item: Any) -> Any:
    if isinstance(item, tuple):
        return [item[0].get_name(), float(item[1]) if isinstance(item[1], float) else int(item[1])]
    return dataclasses.asdict(item)


class _AlwaysOn:
    """Answers yes even under `logging.disable`, and prints only what the real log would."""

    def __init__(self, log: logging.Logger) -> None:
        self.info = log.info

    def isEnabledFor(self, _level: int) -> bool:
        return True


class Tally:
    def __init__(self) -> None:
        self.counting = True
        self.reset()

    def reset(self) -> None:
        self.mark = _read()
        self._totals = {name: type(value)() for name, value in self.mark.items()}

    def totals(self) -> dict[str, Any]:
        """By name. The lists of nodes hold pairs of a node's name and its figure."""
        if self.counting:
            now = _read()
            for name, value in now.items():
                before = self.mark[name]
                more = list(map(_plain, value[len(before) :])) if isinstance(value, list) else value - before
                self._totals[name] = self._totals[name] + more
            self.mark = now
        return dict(self._totals)


def _install() -> None:
    own_reset, start = metrics.reset, _read()

    def reset() -> None:
        for tally in _open:
            tally.totals()
        own_reset()
        start.update(_read())
        for tally in _open:
            tally.mark = _read()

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
    """The graph caches are off meanwhile, since a hit replays only some counters. Compiled C++ is still reused."""
    with _lock:
        if not _open:
            _install()
        _open.append(tally := Tally())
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
            _open.remove(tally)
            if not _open:
                _patches.close()


def mark_dynamic(tensor: torch.Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)
