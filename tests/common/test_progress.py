import logging
import os
import pty
import sys

import pytest

from opcarve.common import progress
from opcarve.common.progress import Progress, showing_progress, tracked
from opcarve.render.progress import progress_on_stderr


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(progress, "monotonic", clock := Clock())
    return clock


@pytest.fixture
def restored_log():
    log = logging.getLogger("opcarve")
    level, propagates = log.level, log.propagate
    yield log
    log.setLevel(level)
    log.propagate = propagates


def spend(clock, values, seconds):
    for _ in values:
        clock.now += seconds


def test_a_pipe_gets_a_line_now_and_then_and_none_for_a_short_stage(clock, capsys, restored_log):
    with progress_on_stderr(verbose=False):
        spend(clock, tracked("reading", range(9), "files"), 1)
        spend(clock, tracked("rounding", range(20), "weights"), 5)
        spend(clock, tracked("comparing", iter(range(3)), "answers"), 5)
    assert capsys.readouterr().err.splitlines() == [
        "rounding 2 of 20 weights, about 2 min left",
        "rounding 8 of 20 weights, about 60 s left",
        "rounding 14 of 20 weights, about 30 s left",
        "comparing answers, 2 so far",
    ]


def test_the_time_left_forgets_items_that_came_from_a_cache(clock):
    lines = []
    with showing_progress(lines.append):
        stage = Progress("rounding", 2000, "weights", done=100)
        for number in range(1000):
            clock.now += 0 if number < 900 else 10
            stage.advance()
    assert lines[0] == "rounding 100 of 2,000 weights"
    assert lines[-2:] == ["rounding 1,100 of 2,000 weights, about 2 h 30 min left", ""]


def test_a_terminal_has_one_line_that_is_redrawn_under_the_log(clock, monkeypatch, restored_log):
    reader, writer = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")
    with os.fdopen(writer, "w", encoding="utf-8") as terminal, os.fdopen(reader, "rb", buffering=0):
        monkeypatch.setattr(sys, "stderr", terminal)
        with pytest.raises(KeyboardInterrupt), progress_on_stderr(verbose=False):
            stage = Progress("rounding", 3, "large weights")
            restored_log.info("a note")
            clock.now += 20
            stage.advance()
            raise KeyboardInterrupt
        terminal.write("end\n")
        terminal.flush()
        shown = b""
        while not shown.endswith(b"end\r\n"):
            shown += os.read(reader, 4096)
    assert shown.decode().split("\r\x1b[2K") == [
        "rounding 0 of 3 large weights",
        "a note\r\nrounding 0 of 3 large weights",
        "rounding 1 of 3 large weights, about 4…",
        "end\r\n",
    ]
