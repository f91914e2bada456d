"""Wraps ExecuTorch.

`programs` lowers and runs a program, and `selection` finds what it needs of the runtime. For `select --prove`,
`checkout` builds the C++ program in `runner/`, and `proof` compares what that computes with eager.
"""
