"""The examples in C and Rust, built as their READMEs say."""

import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import opcarve
from docs.pages import blocks, opcarve_arguments

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def follow_readme(tmp_path, cli, monkeypatch):
    """Run an example's commands in a scratch folder, and return the lines that the last one prints."""

    def follow(example):
        shutil.copytree(EXAMPLES / example, tmp_path / "examples" / example)
        monkeypatch.chdir(tmp_path)
        (block,) = blocks(EXAMPLES / example / "README.md")
        for command in block.commands:
            if arguments := opcarve_arguments(command):
                done = cli(*arguments)
            else:
                done = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return follow


def test_rust_gets_pythons_answer_and_the_librarys_messages(follow_readme):
    scores = np.float32(follow_readme("rust"))
    np.testing.assert_array_equal(scores, opcarve.load("out/demo")(np.full((1, 3, 32, 32), 0.5, np.float32))[0])
    refused = subprocess.run(["out/classify", "out/demo/model.h"], capture_output=True, text=True)
    assert refused.returncode == 2 and "no weights file" in refused.stderr


@pytest.mark.sweep
def test_two_models_link_into_one_program(tmp_path, follow_readme):
    printed = follow_readme("two_models")
    models = runpy.run_path(EXAMPLES / "two_models/models.py")
    expected = models["scorer"]()[0](models["encoder"]()[0](torch.tensor([[5, 17, 42]])))[0]
    torch.testing.assert_close(torch.tensor([float(line) for line in printed[-3:]]), expected)

    program = "out/two_models/two_models"
    swapped = subprocess.run(
        [program, *["out/scorer/scorer.weights"] * 2, "1"], cwd=tmp_path, capture_output=True, text=True
    )
    assert swapped.returncode == 2 and "from another build" in swapped.stderr
