"""Wraps ONNX and ONNX Runtime.

`exporters` writes a model at one of the `opsets`, `runtime` runs it, and `selection` finds what it needs of a reduced
runtime. `opsets` imports no vendor.
"""
