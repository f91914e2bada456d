"""The `.pt2` loader that `torch.export.load` wraps. It keeps the real cause of a failure, and every graph."""

from torch.export.pt2_archive._package import load_pt2

__all__ = ["load_pt2"]
