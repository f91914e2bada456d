"""Loads a build with ctypes and NumPy. Nothing here imports torch."""

from opcarve.runtime.entry import Entry
from opcarve.runtime.loading import load
from opcarve.runtime.network import Network

__all__ = ["Entry", "Network", "load"]
