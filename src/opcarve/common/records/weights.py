"""How a build stores each weight."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WeightInfo:
    """How a matrix, a convolution's filters or an embedding table is stored. Biases and the like are not listed."""

    name: str
    """The name of the module that reads it first, or else that line of the model."""
    format: str
    """Its storage format, such as `float32` or `int8`."""
    elements: int
    bytes: int
    error_share: float
    """An estimate of its share, from 0 to 1, of the error that quantisation adds to the outputs."""
    note: str | None = None
    """Why it has a more precise format than was asked for."""
