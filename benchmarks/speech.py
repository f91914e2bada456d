"""This module finds the real speech in Debian's package pocketsphinx-testdata."""

import sys
from pathlib import Path

import numpy as np

from opcarve.runtime.tasks.audio import read_audio

FOLDER = Path("/usr/share/pocketsphinx/test/data")
RATE = 16_000


def clips(collection="*"):
    """Return the WAV files of a collection: `librivox` has five excerpts of a novel, `cards` five short phrases."""
    files = sorted(FOLDER.glob(f"{collection}/*.wav"))
    if not files:
        sys.exit(f"there is no speech in {FOLDER}; install Debian's package pocketsphinx-testdata")
    return files


def joined(files):
    """Return the samples of the files as one recording."""
    return np.concatenate([read_audio(file, RATE) for file in files])
