"""One file a target. Each module here, and each `opcarve.handlers` entry point, gives one handler.

A module names its handler `HANDLER`. All are imported to fill the registry, so they import their vendor lazily.
"""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points

from opcarve.errors import InputError, cause_of
from opcarve.operators.plan import Executes, Handler, Registry

_FIRST = ("delegate", "native", "aten")


def _discover() -> Iterator[Handler]:
    names = {module.name for module in pkgutil.iter_modules(__path__)}
    for name in (*_FIRST, *sorted(names.difference(_FIRST))):
        yield import_module(f"{__name__}.{name}").HANDLER
    for entry in sorted(entry_points(group="opcarve.handlers"), key=lambda entry: entry.name):
        try:
            loaded = entry.load()
            yield loaded() if isinstance(loaded, type) else loaded
        except Exception as error:
            cause = f"the handler plug-in {entry.name!r} ({entry.value}) does not load: {cause_of(error)}"
            raise InputError(f"{cause}; repair or uninstall its package") from error


registry = Registry(_discover)


def register_handler(handler: Handler, *, before: str | None = None, after: str | None = None) -> None:
    """Add a handler next to the one that `before` or `after` names. With neither, it goes just before `aten`."""
    before, after = (before, after) if before or after else (getattr(handler, s, None) for s in ("before", "after"))
    registry.register(handler, before=before or (None if after else "aten"), after=after)


def default_order() -> list[str]:
    """`aten` takes every call, so the handlers that follow it run only when they are named."""
    names = [handler.name for handler in registry.handlers() if isinstance(handler, Executes)]
    return names[: names.index("aten") + 1]
