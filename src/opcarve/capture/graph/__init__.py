"""This package reads exported programs.

`calls` lists a program's calls, looking through `wrappers`, and `signature` finds its inputs, outputs, weights and
state. `recording` keeps the values that every call receives, with which `excerpt` exports some calls alone. `overlap`
finds tensors that share memory, and `gaps` groups the calls that a target refuses.
"""
