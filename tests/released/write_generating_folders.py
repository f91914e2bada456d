"""Build saved models with whichever release of opcarve is on the path, and record what the builds answer.

python write_generating_folders.py FOLDER NAME...

FOLDER/NAME is a saved model. Its build goes to FOLDER/NAME.build, and the answers to FOLDER/NAME.json.
"""

import json
import sys
from pathlib import Path

import numpy as np

import opcarve


def answers_of(network):
    """Ask only in ways that every release's manual has."""
    if network.manifest["task"] == "transcribe":
        sounds = (np.random.default_rng(length).normal(0, 0.1, length).astype(np.float32) for length in (9000, 40000))
        return [network.transcribe(sound, language=language) for sound in sounds for language in (None, "de")]
    first = [1, *range(10, 40)]
    options = {"min_new_tokens": 9, "max_new_tokens": 9}
    answers = [list(network.generate_tokens(prompt, **options)) for prompt in (first, [*first, 7], first[:3])]
    answers.append(list(network.generate_tokens(first, do_sample=True, temperature=1.5, seed=3, **options)))
    return [*answers, network.generate("The ferry", **options), "".join(network.stream("The ferry", **options))]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name in sys.argv[2:]:
        opcarve.build(folder / name, task="auto", out=folder / f"{name}.build")
        (folder / f"{name}.json").write_text(json.dumps(answers_of(opcarve.load(folder / f"{name}.build"))))
