"""The C examples, built as their READMEs say."""

import runpy
import subprocess
from pathlib import Path

import torch

from docs.pages import blocks, opcarve_arguments

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_two_models_link_into_one_program(tmp_path, cli, monkeypatch):
    (tmp_path / "examples").mkdir()
    subprocess.run(["cp", "-r", EXAMPLES / "two_models", tmp_path / "examples"], check=True)
    monkeypatch.chdir(tmp_path)
    (block,) = blocks(EXAMPLES / "two_models/README.md")
    for command in block.commands:
        arguments = opcarve_arguments(command)
        done = cli(*arguments) if arguments else subprocess.run(["sh", "-c", command], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    models = runpy.run_path(EXAMPLES / "two_models/models.py")
    expected = models["scorer"]()[0](models["encoder"]()[0](torch.tensor([[5, 17, 42]])))[0]
    torch.testing.assert_close(torch.tensor([float(line) for line in done.stdout.splitlines()[-3:]]), expected)

    program = "out/two_models/two_models"
    swapped = subprocess.run(
        [program, *["out/scorer/scorer.weights"] * 2, "1"], cwd=tmp_path, capture_output=True, text=True
    )
    assert swapped.returncode == 2 and "from another build" in swapped.stderr
