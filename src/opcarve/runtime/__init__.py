"""The Python runtime, which loads a build folder with ctypes and NumPy. Nothing here imports torch.

    loading, network, entry    `load`, the object that it returns, and one callable graph of that object
    context, library, locks    an open C context, the shared library behind it, and the lock around it
    arrays, trees              from the caller's values to C buffers, and back
    folder, checksums          a build's manifest, and the checksums of its files
    answers, seeded_inputs     the stored calls that `opcarve verify` repeats
    upgrade, old_libraries     the stored files and the libraries of earlier releases
    old_generation             the decoding loop that those libraries need
    npz                        inputs and outputs as NumPy's files
    tasks/                     builds that take text, pictures or audio

Wheels carry an unchanged copy of this package under another name, so its imports of opcarve are all relative.
"""

from .entry import Entry
from .loading import load
from .network import Network

__all__ = ["Entry", "Network", "load"]
