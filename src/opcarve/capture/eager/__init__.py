"""This package works with a module in eager PyTorch, before export or beside it.

`model` holds a module with its example inputs, and names them. `resize` gives the inputs other sizes, and `layouts`
other strides. `runs` calls the module repeatably, `index_checks` keeps such a call from reading stray memory, and
`failures` words an exception in the user's terms.
"""
