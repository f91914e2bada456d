"""What the manual shows of the compiler is what the compiler does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opcarve
from docs.pages import ROOT, blocks

EXAMPLES = {"q15": "native/kernels/formats", "dot": "native/kernels"}
"""The folder of each example in extending.md."""


def test_the_walk_through_shows_real_output(tmp_path, monkeypatch, capsys):
    script, *listings = blocks(ROOT / "docs/compiler.md")
    monkeypatch.chdir(tmp_path)
    exec(script.text, {"__name__": "__main__", "opcarve": opcarve, "torch": torch})
    real = {"text": capsys.readouterr().out, "c": Path("out/net/model_kernels.c").read_text()}
    assert {listing.language for listing in listings} == real.keys()
    for listing in listings:
        assert listing.text in real[listing.language], listing.where


@pytest.mark.sweep
def test_a_format_and_a_driver_need_only_the_files_shown(tmp_path):
    shown = {block.marker.removeprefix("file: "): block.text for block in blocks(ROOT / "docs/extending.md")}
    package = shutil.copytree(Path(opcarve.__file__).parent, tmp_path / "opcarve")
    for name, folder in EXAMPLES.items():
        for file in (f"{name}.py", f"{name}.h"):
            (package / folder / file).write_text(shown[file])
        with (package / folder / "__init__.py").open("a") as registry:
            registry.write(shown[f"{name}_registration.py"])
        (tmp_path / f"test_{name}.py").write_text(shown[f"test_{name}.py"])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT / "tests")))}
    command = [sys.executable, "-m", "pytest", "-q", *(f"test_{name}.py" for name in EXAMPLES)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout[-4000:]
