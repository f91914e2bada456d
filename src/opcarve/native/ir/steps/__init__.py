"""Typed steps, which say what is computed and nothing of how.

A step's operands may have any dtype that its operator takes. Its result is not yet rounded: from 16-bit floats, it
gives float32. `weighted.py` has the steps that read a weight, and `unweighted.py` the others.
"""

from opcarve.native.ir.steps.base import TypedStep
from opcarve.native.ir.steps.unweighted import (
    Attention,
    CachedAttention,
    Elimination,
    LayerNorm,
    Method,
    RmsNorm,
    RoiAlign,
    Rotary,
    Softmax,
    Sort,
    Suppression,
)
from opcarve.native.ir.steps.weighted import (
    Cell,
    Convolution,
    Embedding,
    MatMul,
    QuantizedInput,
    Recurrent,
    RoutedMatMul,
    TransposedPart,
    WeightedStep,
    Window,
)

__all__ = [
    "Attention",
    "CachedAttention",
    "Cell",
    "Convolution",
    "Elimination",
    "Embedding",
    "LayerNorm",
    "MatMul",
    "Method",
    "QuantizedInput",
    "Recurrent",
    "RmsNorm",
    "RoiAlign",
    "Rotary",
    "RoutedMatMul",
    "Softmax",
    "Sort",
    "Suppression",
    "TransposedPart",
    "TypedStep",
    "WeightedStep",
    "Window",
]
