"""One file a target. Each module here, and each `opcarve.handlers` entry point, gives one handler.

A module names its handler `HANDLER`. All are imported to fill the registry, so they import their vendor lazily.
"""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points

from opcarve.errors import InputError, first_line
from opcarve.plan import Handler, Registry

_FIRST = ("native",)


def _discover() -> Iterator[Handler]:
    names = {module.name for module in pkgutil.iter_modules(__path__)}
    for name in (*_FIRST, *sorted(names.difference(_FIRST))):
        yield import_module(f"{__name__}.{name}").HANDLER
    for entry in sorted(entry_points(group="opcarve.handlers"), key=lambda entry: entry.name):
        try:
            yield entry.load()
        except Exception as error:
            cause = f"the handler plug-in {entry.name!r} ({entry.value}) does not load: {first_line(error)}"
            raise InputError(f"{cause}; repair or uninstall its package") from error


registry = Registry(_discover)
