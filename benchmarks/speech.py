"""Real speech, from Debian's pocketsphinx-testdata."""

import sys
from pathlib import Path

import numpy as np

from opcarve.runtime.tasks.audio import read_audio

FOLDER = Path("/usr/share/pocketsphinx/test/data")
RATE = 16_000


def clips(kind="*"):
    """`librivox` has five passages of a novel, and `cards` five short phrases."""
    if not (files := sorted(FOLDER.glob(f"{kind}/*.wav"))):
        sys.exit(f"there is no speech in {FOLDER}; install Debian's package pocketsphinx-testdata")
    return files


def joined(files):
    return np.concatenate([read_audio(file, RATE) for file in files])
