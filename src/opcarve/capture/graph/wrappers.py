"""This module names the operators that only wrap another, for readers of graphs with torch and without it."""

EFFECT_WRAPPERS = (
    "higher_order::with_effects",
    "higher_order::auto_functionalized",
    "higher_order::auto_functionalized_v2",
)
"""Decomposition puts an operator that has side effects inside one of these."""
