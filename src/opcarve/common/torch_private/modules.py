"""This module reaches into `nn.Module`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch


def member_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Return the dicts that hold a module's parameters, buffers and submodules."""
    tables = (vars(module).get(name) for name in ("_parameters", "_buffers", "_modules"))
    return [table for table in tables if isinstance(table, dict)]


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dict that holds a module's own buffers, which the caller may change."""
    return module._buffers


@contextmanager
def calls_inside(module: torch.nn.Module, context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Run every outermost call of the module, with its hooks, inside `context()`.

    This is no hook itself, since a hook would turn off the module's fast paths.
    """
    attributes = vars(module)
    name = "_compiled_call_impl"
    earlier = {name: attributes[name]} if name in attributes else {}
    depth = 0

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            if depth > 1:
                return module._call_impl(*args, **kwargs)
            with context():
                return module._call_impl(*args, **kwargs)
        finally:
            depth -= 1

    attributes[name] = call
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)
