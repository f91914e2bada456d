"""Declares the operators that coremltools translates, once export has rewritten in-place calls and views."""

from functools import cache

from opcarve.operators.catalog.declared import DeclaredSupport


@cache
def coreml_support() -> DeclaredSupport:
    """Return the support that coremltools' registry of torch operators declares."""
    from opcarve.operators.vendors.coreml import translates

    return DeclaredSupport(translates, {}, "coremltools does not list {}", takes_scripts=True)
