"""Follows one page as a reader does, in the current folder."""

import re
import shutil
import subprocess
import sys
from functools import partial
from itertools import filterfalse
from pathlib import Path

import numpy as np
import torch

import opcarve
import processes
from cases import tiny
from docs.pages import ROOT, blocks, opcarve_arguments

_DOWNLOADS_OR_TIMES = re.compile(r"\shf:|\s--bench\b|^opcarve bench\b")


def _furnish():
    """The files and the names that the pages take for granted."""
    for name in ("examples", "tests", "benchmarks"):
        Path(name).symlink_to(ROOT / name)
    shutil.copy(tiny.__file__, "net.py")
    model, (x,) = tiny.model()
    torch.export.save(torch.export.export(model, (x,)), "net.pt2")
    for name in ("model", "encoder", "other"):
        shutil.copy("net.pt2", f"{name}.pt2")
    np.savez("in.npz", x=x.numpy())
    return {"__name__": "__main__", "opcarve": opcarve, "torch": torch, "np": np, "model": model, "x": x}


def _exit_code(command):
    if (arguments := opcarve_arguments(command)) is None:
        return subprocess.run(["bash", "-o", "pipefail", "-c", command]).returncode
    try:
        processes.opcarve(*arguments)
    except SystemExit as stop:
        return stop.code or 0


def follow(page):
    names = _furnish()
    say = partial(print, file=sys.stderr, flush=True)
    for block in blocks(page):
        if block.marker.startswith("file:"):
            Path(block.marker.removeprefix("file:").strip()).write_text(block.text)
        elif block.runs and block.language == "python":
            say(block.where)
            exec(compile(block.text, block.where, "exec"), names)
        for command in filterfalse(_DOWNLOADS_OR_TIMES.search, block.commands if block.runs else ()):
            say(f"{block.where}: {command}")
            code = _exit_code(command)
            assert code == 0 or block.marker == f"exits {code}", f"{block.where}: {command} exits with {code}"
