"""Kernels that only reorder elements: the `sort` driver, and transpose.h, which the transposes pass calls."""
