"""Holds one handler for each target, and the registry of those and of the `opcarve.handlers` entry points.

A module here names its handler `HANDLER`. All are imported to fill the registry, so they import torch and their vendor
inside their methods. `plan.py` and `probe.py` define those methods.
"""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points

from opcarve.errors import InputError, cause_of
from opcarve.operators.plan import Executes, Handler, Registry

_FIRST = ("delegate", "native", "aten")
"""These lead the registry in this order, and the others follow alphabetically."""


def _discover() -> Iterator[Handler]:
    names = {module.name for module in pkgutil.iter_modules(__path__)}
    for name in (*_FIRST, *sorted(names.difference(_FIRST))):
        yield import_module(f"{__name__}.{name}").HANDLER
    for plugin in sorted(entry_points(group="opcarve.handlers"), key=lambda plugin: plugin.name):
        try:
            loaded = plugin.load()
            yield loaded() if isinstance(loaded, type) else loaded
        except Exception as error:
            cause = f"the handler plug-in {plugin.name!r} ({plugin.value}) does not load: {cause_of(error)}"
            raise InputError(f"{cause}; repair or uninstall its package") from error


registry = Registry(_discover)


def register_handler(handler: Handler, *, before: str | None = None, after: str | None = None) -> None:
    """Add a handler next to the one that `before` or `after` names.

    With neither, the handler's own attributes of those names count, and without those it goes just before `aten`.
    """
    if not before and not after:
        before, after = getattr(handler, "before", None), getattr(handler, "after", None)
    if not before and not after:
        before = "aten"
    registry.register(handler, before=before, after=after)


def default_order() -> list[str]:
    """Return the handlers that run a model by default. `aten` takes every call, so later ones must be named."""
    names = [handler.name for handler in registry.handlers() if isinstance(handler, Executes)]
    return names[: names.index("aten") + 1]
