"""The operators that coremltools translates, once export has rewritten in-place calls and views."""

from functools import cache

from opcarve.operators.catalog.declared import Declared


@cache
def coreml() -> Declared:
    from opcarve.operators.vendors.coreml import translates

    return Declared(translates, {}, "coremltools does not list {}", takes_scripts=True)
