"""Whole-graph passes: decomposition and constant folding before lowering, layouts after it."""
