"""PyTorch operator names as people write them, checked against the real schemas."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from opcarve.errors import InputError

_NAME = re.compile(r"(?:torch\.ops\.)?(?:(\w+)::)?(\w+(?:\.\w+){0,2})", re.ASCII)
_MAX_LENGTH = 300
# torch alone defines these, so a name in them that it lacks is a mistake and not an extension's.
_CLOSED = ("aten", "prim", "prims", "quantized", "executorch_prim", "dim_order_ops")


class OperatorNames:
    """The operators that exist, by their usual spelling: `aten::add.Tensor`, `aten::relu`."""

    def __init__(self, known: Iterable[str]) -> None:
        self.known = {name.removesuffix(".default"): name for name in known}
        self.families = {name.partition(".")[0] for name in self.known}
        self.overloads = {name.partition(".")[2] for name in self.known} | {"default"}
        self.namespaces = {name.partition("::")[0] for name in self.known}

    def spell(self, typed: str) -> str | None:
        """The usual spelling, whether or not there is such an operator; None for text that is no name at all."""
        match = _NAME.fullmatch(typed.strip().partition("(")[0].rstrip()) if len(typed) < 10 * _MAX_LENGTH else None
        if match is None or len(match[0]) > _MAX_LENGTH:
            return None
        namespace, parts = match[1], match[2].split(".")
        if namespace is None:
            qualified = match[0].startswith("torch.ops.") or len(parts) == 3 or parts[0] in self.namespaces
            overloaded = f"aten::{parts[0]}" in self.families or parts[-1] in self.overloads
            bare = len(parts) == 1 or (overloaded and not qualified)
            namespace = "aten" if bare else parts.pop(0)
        return f"{namespace}::{'.'.join(parts)}".removesuffix(".default") if len(parts) <= 2 else None

    def nearest(self, name: str, cutoff: float = 0.6) -> list[str]:
        family, _, overload = name.partition(".")
        if family in self.families:
            overloads = {each.partition(".")[2]: each for each in self.known if each.partition(".")[0] == family}
            return [overloads[each] for each in closest(overload, overloads, 0)]
        # The namespace would make every name of it look near.
        bases: dict[str, list[str]] = {}
        for each in sorted(self.families, key=lambda each: (not each.startswith("aten::"), each)):
            bases.setdefault(each.partition("::")[2], []).append(each)
        namespace, _, base = family.partition("::")
        near = [closest(f"{namespace}::{each}", bases[each], 0)[0] for each in closest(base, bases, cutoff)]
        return [f"{each}.{overload}" if f"{each}.{overload}" in self.known else each for each in near]

    def resolve(self, typed: str, where: str) -> str:
        """An operator or a family of overloads. A name in an extension's own namespace is taken on trust."""
        name = self.spell(typed)
        if name is None:
            raise InputError(f"{where}: {typed[:80]!r} is not an operator name; write it like aten::add.Tensor")
        if name in self.known or name in self.families:
            return self.known.get(name, name)
        namespace = name.partition("::")[0]
        mistyped = namespace not in self.namespaces and any(
            name.replace(namespace, each, 1).partition(".")[0] in self.families
            for each in closest(namespace, self.namespaces, 0.75)
        )
        if namespace in _CLOSED or mistyped or (namespace in self.namespaces and self.nearest(name, 0.85)):
            raise InputError(f"{where}: there is no operator {name}; {suggestion(self.nearest(name)[:1])}")
        return name


def closest(typed: str, names: Collection[str], cutoff: float) -> list[str]:
    """Up to three near misses, the best first. Case does not count, and swapped letters count little."""
    lowered = {name.lower(): name for name in sorted(names)}
    near = get_close_matches(typed.lower(), lowered, 10, cutoff)
    near.sort(
        key=lambda name: (name != typed.lower(), sorted(name) != sorted(typed.lower()), name[:1] != typed.lower()[:1])
    )
    return [lowered[name] for name in near[:3]]


def suggestion(near: list[str]) -> str:
    return f"did you mean {' or '.join(near)}?" if near else "check its spelling"


def torch_names(more: Iterable[str] = ()) -> OperatorNames:
    from opcarve.common.torch_private.schemas import all_schemas

    return OperatorNames([*all_schemas(), *more])
