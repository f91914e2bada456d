"""Drivers with no C of their own, which expand a step into loops.

`loops` is the fallback for the steps that a tuned driver declines, and `quantization` quantises and dequantises.
"""
