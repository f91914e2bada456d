"""The passes, which take a program from typed steps to scheduled kernels. `pipeline.py` lists them in order.

`backends.py` says what differs between targets, and `dataflow.py` holds the analyses that passes share.
"""
