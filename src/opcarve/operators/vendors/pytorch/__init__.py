"""Wraps PyTorch as a runtime to trim.

`selection` traces what a model needs under the `scenarios`, and `torchscript` does the same for a saved script.
`torchgen` runs the generator that builds only that.
"""
