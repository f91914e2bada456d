"""This package handles the state that a module keeps in Python objects, which `torch.export` would freeze.

`reachable` finds every mutable object of a module, as the `containers` that can be saved and restored. `tracking`
watches what a trace changes in them, and `carrier` turns the tensors among those changes into buffers. For all other
changes, `frozen` tests with an `unknown` value whether a later result depends on them. `rotary` makes dynamic rotary
embeddings traceable.
"""
