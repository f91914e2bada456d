"""Operators to loop IR, one file a family. Every file here is imported, so there is no list to keep."""

import pkgutil
from importlib import import_module

from opcarve.native.lowering.registry import LOWERINGS, REWRITES, adopt_foreign_operators

__all__ = ["LOWERINGS", "REWRITES"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
adopt_foreign_operators()
