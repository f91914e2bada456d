"""From the targets as the user typed them to their handlers."""

from collections.abc import Iterable, Mapping

from opcarve.common import extras
from opcarve.common.cache import versions
from opcarve.operators.handlers import registry
from opcarve.operators.plan import Handler
from opcarve.operators.probe import Cacheable, HasAlternatives, NeedsExtra

DEFAULT_TARGETS = ("onnx:20", "onnxruntime", "executorch", "native")


def named_handlers(targets: str | Iterable[str]) -> dict[str, Handler]:
    """Each target's handler. One whose extra is missing is an error."""
    handlers = {name: registry.get(name) for name in ([targets] if isinstance(targets, str) else targets)}
    for name, handler in handlers.items():
        if isinstance(handler, NeedsExtra):
            extras.require(handler.extra, f"the target {name}")
    return handlers


def why_skipped(target: str) -> str | None:
    handler = registry.get(target)
    if isinstance(handler, NeedsExtra) and not extras.installed(handler.extra):
        return f"needs the extra opcarve[{handler.extra}]; run {extras.install_command(handler.extra)}"
    return None


def with_alternatives(handlers: Mapping[str, Handler]) -> dict[str, Handler]:
    others = [name for each in handlers.values() if isinstance(each, HasAlternatives) for name in each.alternatives()]
    return {**{name: registry.get(name) for name in others}, **handlers}


def tool_versions(handlers: Iterable[Handler]) -> dict[str, str]:
    """The versions of opcarve, torch and these targets' tools, by package. Nothing is imported to find them."""
    pins = [pin for handler in handlers if isinstance(handler, Cacheable) for pin in handler.identity()]
    pairs = (pin.partition("==") for pin in (*versions("opcarve", "torch"), *pins))
    return {name: version for name, _, version in pairs if version}
