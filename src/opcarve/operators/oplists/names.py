"""Reads PyTorch operator names as people write them, and checks them against the real schemas.

A family is an operator's name without an overload, such as `aten::add`.
"""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from opcarve.errors import InputError

_NAME = re.compile(r"(?P<torch_ops>torch\.ops\.)?(?:(?P<namespace>\w+)::)?(?P<path>\w+(?:\.\w+){0,2})", re.ASCII)
_MAX_NAME_LENGTH = 300
_MAX_SCHEMA_LENGTH = 3000
_CLOSED_NAMESPACES = ("aten", "prim", "prims", "quantized", "executorch_prim", "dim_order_ops")
"""torch alone defines these, so a name in them that it lacks is a mistake and not an extension's."""
_SIMILAR_NAMESPACE = 0.75
_SIMILAR_OPERATOR = 0.85
"""A name that is at least so like a known one, by difflib's ratio, is taken for a typing mistake."""


class OperatorNames:
    """This holds the operators that exist, by their usual spelling: `aten::add.Tensor`, `aten::relu`."""

    def __init__(self, known: Iterable[str]) -> None:
        self.known = {name.removesuffix(".default"): name for name in known}
        self.families = {name.partition(".")[0] for name in self.known}
        self.overloads = {name.partition(".")[2] for name in self.known} | {"default"}
        self.namespaces = {name.partition("::")[0] for name in self.known}

    def normalise(self, typed: str) -> str | None:
        """Return the usual spelling, whether or not there is such an operator, or None for text that is no name."""
        if len(typed) >= _MAX_SCHEMA_LENGTH:
            return None
        match = _NAME.fullmatch(typed.partition("(")[0].strip())
        if match is None or len(match[0]) > _MAX_NAME_LENGTH:
            return None
        namespace = match["namespace"]
        parts = match["path"].split(".")
        if namespace is None:
            namespace = parts.pop(0) if self._starts_with_namespace(parts, bool(match["torch_ops"])) else "aten"
        if len(parts) > 2:
            return None
        return f"{namespace}::{'.'.join(parts)}".removesuffix(".default")

    def _starts_with_namespace(self, parts: list[str], follows_torch_ops: bool) -> bool:
        """Tell a dotted name such as `mine.relu` from one such as `add.Tensor`."""
        if len(parts) == 1:
            return False
        if follows_torch_ops or len(parts) == 3 or parts[0] in self.namespaces:
            return True
        return f"aten::{parts[0]}" not in self.families and parts[-1] not in self.overloads

    def nearest(self, name: str, cutoff: float = 0.6) -> list[str]:
        """Return up to three known names that are like this one, the best first."""
        family, _, overload = name.partition(".")
        if family in self.families:
            by_overload = {known.partition(".")[2]: known for known in self.known if known.partition(".")[0] == family}
            return [by_overload[near] for near in closest(overload, by_overload, 0)]
        # The namespace is compared last, since it would make every name in it look near.
        families_by_base: dict[str, list[str]] = {}
        for known in sorted(self.families, key=lambda known: (not known.startswith("aten::"), known)):
            families_by_base.setdefault(known.partition("::")[2], []).append(known)
        namespace, _, base = family.partition("::")
        suggestions = []
        for near_base in closest(base, families_by_base, cutoff):
            near_family = closest(f"{namespace}::{near_base}", families_by_base[near_base], 0)[0]
            with_overload = f"{near_family}.{overload}"
            suggestions.append(with_overload if with_overload in self.known else near_family)
        return suggestions

    def resolve(self, typed: str, where: str) -> str:
        """Return the overload or family that was typed. A name in an extension's own namespace is taken on trust."""
        name = self.normalise(typed)
        if name is None:
            raise InputError(f"{where}: {typed[:80]!r} is not an operator name; write it like aten::add.Tensor")
        if name in self.known or name in self.families:
            return self.known.get(name, name)
        if self._is_mistake(name):
            raise InputError(f"{where}: there is no operator {name}; {suggestion(self.nearest(name)[:1])}")
        return name

    def _is_mistake(self, unknown_name: str) -> bool:
        """Return whether an unknown name is a typing mistake, and not an operator of an extension."""
        namespace, _, base = unknown_name.partition(".")[0].partition("::")
        if namespace in _CLOSED_NAMESPACES:
            return True
        if namespace in self.namespaces:
            return bool(self.nearest(unknown_name, _SIMILAR_OPERATOR))
        near_namespaces = closest(namespace, self.namespaces, _SIMILAR_NAMESPACE)
        return any(f"{near}::{base}" in self.families for near in near_namespaces)


def closest(typed: str, names: Collection[str], cutoff: float) -> list[str]:
    """Return up to three near misses, the best first. Case does not count, and swapped letters count little."""
    typed = typed.lower()
    by_lower_case = {name.lower(): name for name in sorted(names)}
    near = get_close_matches(typed, by_lower_case, n=10, cutoff=cutoff)
    near.sort(key=lambda name: (name != typed, sorted(name) != sorted(typed), name[:1] != typed[:1]))
    return [by_lower_case[name] for name in near[:3]]


def suggestion(near: list[str]) -> str:
    """Return the remedy for a misspelt name."""
    return f"did you mean {' or '.join(near)}?" if near else "check its spelling"


def torch_names(extra: Iterable[str] = ()) -> OperatorNames:
    """Return the names of this torch's operators, together with the extra ones."""
    from opcarve.common.torch_private.schemas import all_schemas

    return OperatorNames([*all_schemas(), *extra])
