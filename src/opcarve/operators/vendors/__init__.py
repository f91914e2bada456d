"""Wraps each vendor's exporter, runtime or generator once, for `check`, `select`, `run` and `bench` to share.

`onnx/`, `executorch/` and `pytorch/` each have a `selection` module, which finds what a model needs of that runtime.
`reasons` makes any vendor's error one line. A module imports its vendor as it is imported, so import it late.
"""
