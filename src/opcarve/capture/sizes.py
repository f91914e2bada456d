"""`--shape` and `--dynamic`: their syntax, and what they do to example inputs."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from opcarve.errors import InputError

MAX_ELEMENTS = 1 << 31

Shapes = Mapping[str, Sequence[int]] | Iterable[str] | None
"""`{"x": (1, 128)}` or `["x=1x128"]`."""
Dynamic = Mapping[str, tuple[int, int]] | Iterable[str] | None
"""`{"x:0": (1, 32)}` or `["x:0=1..32"]`."""
Ranges = dict[tuple[str, int], tuple[int, int]]

_NEXT_ITEM = re.compile(r"(?<=[\d\])])\s*[,; ]\s*(?=[^\W\d][^=,;]*=)")
_BRACKETS = re.compile(r"(?:torch\.Size)?\(?\[(.*)\]\)?|\((.*?),?\s*\)")
_SIZES = re.compile(r"\d{1,18}(?:(?:\s*[xX×*,]\s*|\s+)\d{1,18})*")
_AXIS = re.compile(r"(.+?)\s*(?::\s*(-?\d{1,2})|(?:\.shape)?\[(-?\d{1,2})\])")
_LIMITS = re.compile(r"(\d{1,9})\s*(?:\.\.\.?|[-–…:,]|to)\s*(\d{1,9})")


def _is_several(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _items(given: Mapping[str, Any] | Iterable[str] | None, between: str) -> Iterator[tuple[str, str, str]]:
    """Each `NAME=VALUE` as it was written, its name, and its value without brackets. One text may hold several."""
    if isinstance(given, Mapping):
        values = (between.join(map(str, each)) if _is_several(each) else each for each in given.values())
        given = [f"{name}={value}" for name, value in zip(given, values, strict=True)]
    for text in [given] if isinstance(given, str) else given or ():
        for item in _NEXT_ITEM.split(str(text).strip()):
            name, _, value = (part.strip() for part in item.rpartition("="))
            inside = _BRACKETS.fullmatch(value)
            yield item, name, (inside[1] or inside[2] or "").strip() if inside else value


def parse_shapes(given: Shapes) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text, name, sizes in _items(given, "x"):
        if not name or not _SIZES.fullmatch(sizes):
            raise InputError(f"--shape {text} is not NAME=SIZES; write it like input_ids=1x128")
        shapes[name] = tuple(map(int, re.findall(r"\d+", sizes)))
        if math.prod(max(size, 1) for size in shapes[name]) > MAX_ELEMENTS:
            raise InputError(f"--shape {text} is past the limit of {MAX_ELEMENTS:,} elements; choose a smaller one")
    return shapes


def parse_dynamic(given: Dynamic) -> Ranges:
    """An axis may count from the end."""
    ranges = {}
    for text, name, value in _items(given, ".."):
        axis, limits = _AXIS.fullmatch(name), _LIMITS.fullmatch(value)
        if not axis or not limits or not int(limits[1]) < int(limits[2]):
            raise InputError(f"--dynamic {text} is not NAME:AXIS=MIN..MAX with 0 <= MIN < MAX; write it like x:0=1..32")
        ranges[axis[1], int(axis[2] or axis[3])] = int(limits[1]), int(limits[2])
    return ranges


def _own_name(flag: str, name: str, entry: str, entries: Collection[str], bare: bool) -> str | None:
    """`name` without its entry, or None if it belongs to another."""
    owner = next((each for each in entries if name.startswith(f"{each}.")), None)
    if owner is None and not bare:
        raise InputError(
            f"{flag} {name} names none of the entries {', '.join(entries)}; "
            f"write it like {entry}.{name.rpartition('.')[2]}"
        )
    return name.removeprefix(f"{entry}.") if owner in (entry, None) else None


def of_entry(
    entry: str, entries: Collection[str], shapes: Mapping[str, tuple[int, ...]], ranges: Ranges, *, bare: bool
) -> tuple[dict[str, tuple[int, ...]], Ranges]:
    """What the options say of one entry, whose inputs they name as ENTRY.NAME or, if `bare`, also as NAME."""
    return (
        {own: shape for name, shape in shapes.items() if (own := _own_name("--shape", name, entry, entries, bare))},
        {
            (own, axis): limits
            for (name, axis), limits in ranges.items()
            if (own := _own_name("--dynamic", name, entry, entries, bare))
        },
    )


def require_input(flag: str, name: str, inputs: Iterable[str]) -> None:
    if name not in inputs:
        raise InputError(f"{flag}: the model has no input {name!r}; its inputs are {', '.join(inputs)}")


def require_rank(name: str, shape: Sequence[int], example: Sequence[int]) -> None:
    if len(shape) != len(example):
        like = "x".join(map(str, example))
        raise InputError(f"--shape: {name} has {len(example)} axes, not {len(shape)}; write it like {name}={like}")


def resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The example cropped or repeated to `shape`, so that its values stay ones that the model accepts.

    Integers that never fall along an axis, as offsets do not, stay sorted: only the last of them is repeated.
    """
    if example.numel() == 0:
        return example.new_zeros(tuple(shape))
    for axis, size in enumerate(shape):
        if size != example.shape[axis]:
            places, length = torch.arange(size), example.shape[axis]
            is_sorted = example.dtype in (torch.int32, torch.int64) and bool((example.diff(dim=axis) >= 0).all())
            example = example.index_select(axis, places.clamp(max=length - 1) if is_sorted else places % length)
    return example
