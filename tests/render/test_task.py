import io
import sys

import pytest

from opcarve.render.task import listening


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_gives_way_to_text_and_an_interrupt_ends_the_line(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setattr(sys, "stderr", terminal)
    with pytest.raises(KeyboardInterrupt), listening(as_json=False) as listener:
        listener.progress(1, 4)
        listener.text("said")
        listener.progress(2, 4)
        raise KeyboardInterrupt
    assert terminal.getvalue() == "\r 25%\r    \rsaid\n"


def test_nothing_but_the_text_goes_to_a_file(capsys):
    with listening(as_json=False) as listener:
        listener.progress(1, 4)
        listener.text("said\n")
    assert capsys.readouterr() == ("said\n", "")
