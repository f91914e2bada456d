"""The options of `build` that a manifest records, and how `--like` takes them from an earlier build."""

from dataclasses import dataclass, fields, replace
from typing import Any

from opcarve.capture.sizes import Dynamic, Shapes, parse_dynamic, parse_shapes, shape_text
from opcarve.common.task_registry import AUTO, find_task
from opcarve.errors import InputError
from opcarve.native.earlier_build import EarlierBuild
from opcarve.native.toolchain.cpus import resolve_cpus
from opcarve.native.toolchain.targets import resolve_target

_FLAGS = {"shapes": "--shape"}
"""The flags that are not their option's name."""
_CHECKS = ("rtol", "atol", "error_bound", "task_bound", "max_memory", "allow_holes")
"""These only decide whether a build passes, so one with `--like` may have its own."""


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """BuildOptions holds what a caller gave, as JSON values. An option that was left out is None."""

    name: str | None = None
    target: str | None = None
    static: bool | None = None
    cpu: str | None = None
    shapes: list[str] | None = None
    dynamic: list[str] | None = None
    precision: str | None = None
    max_weights: int | None = None
    winograd: bool | None = None
    task: str | None = None
    max_length: int | None = None
    rtol: float | None = None
    atol: float | None = None
    error_bound: float | None = None
    task_bound: float | None = None
    max_memory: int | None = None
    allow_holes: bool | None = None

    def with_defaults(self) -> "BuildOptions":
        """Return the same, with the defaults that are plain values."""
        defaults: dict[str, Any] = {"name": "model", "precision": "float32", "winograd": True}
        return replace(self, **{option: value for option, value in defaults.items() if getattr(self, option) is None})


def shape_texts(shapes: Shapes) -> list[str] | None:
    """Return `--shape` in one spelling."""
    return [f"{name}={shape_text(sizes)}" for name, sizes in parse_shapes(shapes).items()] or None


def dynamic_texts(dynamic: Dynamic) -> list[str] | None:
    """Return `--dynamic` in one spelling."""
    return [f"{name}:{axis}={limits}" for (name, axis), limits in parse_dynamic(dynamic).items()] or None


def _as_typed(option: str, value: Any) -> str:
    flag = _FLAGS.get(option, f"--{option.replace('_', '-')}")
    if value is None:
        return f"no {flag}"
    if isinstance(value, bool):
        return flag if value else flag.replace("--", "--no-")
    return " ".join(f"{flag} {item}" for item in (value if isinstance(value, list) else [value]))


def _agrees(option: str, given: Any, old: BuildOptions, earlier: EarlierBuild) -> bool:
    """Return whether a given option asks for what the earlier build has."""
    if option == "cpu":
        return bool(resolve_cpus(given, resolve_target(old.target, bool(old.static))) == earlier.manifest["cpu"])
    if option == "task":
        return old.task is not None and (given == AUTO or find_task(given) == find_task(old.task))
    if option in ("shapes", "dynamic"):
        return set(given) == set(getattr(old, option) or ())
    return bool(given == getattr(old, option))


def inherited(given: BuildOptions, earlier: EarlierBuild) -> BuildOptions:
    """Return the earlier build's options, with any checks that were given. Raise InputError for a contradiction."""
    options = [field.name for field in fields(BuildOptions)]
    old = BuildOptions(**{option: earlier.manifest["options"].get(option) for option in options})
    values = {option: value for option in options if (value := getattr(given, option)) is not None}
    for option, value in values.items():
        if option not in _CHECKS and not _agrees(option, value, old, earlier):
            had = earlier.manifest["cpu"] if option == "cpu" else getattr(old, option)
            raise InputError(
                f"{_as_typed(option, value)} contradicts the build in {earlier.folder}, which has "
                f"{_as_typed(option, had)}; leave the option out, or build without --like"
            )
    return replace(old, **{option: value for option, value in values.items() if option in _CHECKS})
