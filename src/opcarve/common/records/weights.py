"""How a build stores each weight."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WeightInfo:
    """A matrix, a convolution's filters or an embedding's table. Biases and other constants are not listed."""

    name: str
    """The module that reads it first, or else that line."""
    format: str
    elements: int
    bytes: int
    error_share: float
    """An estimate of its share, from 0 to 1, of what narrow formats cost the outputs."""
    note: str | None = None
    """Why it has a wider format than was asked for."""
