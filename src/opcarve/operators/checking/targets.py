"""Turns the targets that the user typed into their handlers."""

from collections.abc import Iterable, Mapping

from opcarve.common import extras
from opcarve.common.cache import versions
from opcarve.operators.handlers import registry
from opcarve.operators.plan import Handler
from opcarve.operators.probe import Cacheable, HasAlternatives, NeedsExtra

DEFAULT_TARGETS = ("onnx:20", "onnxruntime", "executorch", "native")


def named_handlers(targets: str | Iterable[str]) -> dict[str, Handler]:
    """Return each target's handler. Raise an InputError for one whose extra is not installed."""
    if isinstance(targets, str):
        targets = [targets]
    handlers = {target: registry.get(target) for target in targets}
    for target, handler in handlers.items():
        if isinstance(handler, NeedsExtra):
            extras.require(handler.extra, f"the target {target}")
    return handlers


def why_skipped(target: str) -> str | None:
    """Return how to install the extra that the target lacks, or None if it lacks none."""
    handler = registry.get(target)
    if isinstance(handler, NeedsExtra) and not extras.installed(handler.extra):
        return f"needs the extra opcarve[{handler.extra}]; run {extras.install_command(handler.extra)}"
    return None


def with_alternatives(handlers: Mapping[str, Handler]) -> dict[str, Handler]:
    """Return the handlers together with those of the neighbouring targets that may be tried as fixes."""
    neighbours = {}
    for handler in handlers.values():
        if isinstance(handler, HasAlternatives):
            neighbours.update({target: registry.get(target) for target in handler.alternatives()})
    return {**neighbours, **handlers}


def tool_versions(handlers: Iterable[Handler]) -> dict[str, str]:
    """Return the versions of opcarve, torch and these targets' tools by package, without importing any."""
    identities = [item for handler in handlers if isinstance(handler, Cacheable) for item in handler.identity()]
    pins = (item.partition("==") for item in (*versions("opcarve", "torch"), *identities))
    return {package: version for package, _, version in pins if version}
