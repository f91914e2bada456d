"""`--shape` and `--dynamic`: their syntax, and what they do to example inputs."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from opcarve.errors import InputError

MAX_ELEMENTS = 1 << 31

Shapes = Mapping[str, Sequence[int]] | Iterable[str] | None
"""`{"x": (1, 128)}` or `["x=1x128"]`."""
Dynamic = Mapping[str, tuple[int, ...] | str] | Iterable[str] | None
"""`{"x:0": (1, 32), "x:2": (64, 640, 32)}` or `["x:0=1..32", "x:2=64..640/32"]`."""


class AxisRange(tuple[int, int]):
    """The least and the greatest length of a dynamic axis. Every length is a multiple of `step`."""

    step: int

    def __new__(cls, ends: tuple[int, int], step: int = 1) -> Self:
        made = super().__new__(cls, ends)
        made.step = step
        return made

    def __str__(self) -> str:
        return f"{self[0]}..{self[1]}" + (f"/{self.step}" if self.step > 1 else "")

    def takes(self, length: int) -> bool:
        return self[0] <= length <= self[1] and length % self.step == 0

    def traceable(self, length: int) -> int:
        """A length in the range near this one, and above 1 if there is one, since export takes 0 and 1 as fixed."""
        return min(math.ceil(max(length, self[0], 2) / self.step) * self.step, self[1])

    def neighbours(self, length: int) -> list[int]:
        """The next length above this one and the next below it, where the range has them."""
        return [other for other in (length + self.step, length - self.step) if self.takes(other)]


Ranges = dict[tuple[str, int], AxisRange]

_NEXT_ITEM = re.compile(r"(?<=[\d\])])\s*[,; ]\s*(?=[^\W\d][^=,;]*=)")
_BRACKETS = re.compile(r"(?:torch\.Size)?\(?\[(.*)\]\)?|\((.*?),?\s*\)")
_SIZES = re.compile(r"\d{1,18}(?:(?:\s*[xX×*,]\s*|\s+)\d{1,18})*")
_AXIS = re.compile(r"(.+?)\s*(?::\s*(-?\d{1,2})|(?:\.shape)?\[(-?\d{1,2})\])")
_LIMITS = re.compile(r"(\d{1,9})\s*(?:\.\.\.?|[-–…:,]|to)\s*(\d{1,9})(?:\s*/\s*(\d{1,9}))?")


def _is_several(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _shape_text(sizes: Iterable[Any]) -> str:
    return "x".join(map(str, sizes))


def _range_text(numbers: Iterable[Any]) -> str:
    texts = [str(number) for number in numbers]
    return "/".join(["..".join(texts[:2]), *texts[2:]])


def _items(
    given: Mapping[str, Any] | Iterable[str] | None, as_text: Callable[[Iterable[Any]], str]
) -> Iterator[tuple[str, str, str]]:
    """Each `NAME=VALUE` as it was written, its name, and its value without brackets. One text may hold several."""
    if isinstance(given, Mapping):
        values = (as_text(value) if _is_several(value) else value for value in given.values())
        given = [f"{name}={value}" for name, value in zip(given, values, strict=True)]
    for text in [given] if isinstance(given, str) else given or ():
        for item in _NEXT_ITEM.split(str(text).strip()):
            name, _, value = (part.strip() for part in item.rpartition("="))
            inside = _BRACKETS.fullmatch(value)
            yield item, name, (inside[1] or inside[2] or "").strip() if inside else value


def parse_shapes(given: Shapes) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text, name, sizes in _items(given, _shape_text):
        if not name or not _SIZES.fullmatch(sizes):
            raise InputError(f"--shape {text} is not NAME=SIZES; write it like input_ids=1x128")
        shapes[name] = tuple(map(int, re.findall(r"\d+", sizes)))
        if math.prod(max(size, 1) for size in shapes[name]) > MAX_ELEMENTS:
            raise InputError(f"--shape {text} is past the limit of {MAX_ELEMENTS:,} elements; choose a smaller one")
    return shapes


def parse_dynamic(given: Dynamic) -> Ranges:
    """An axis may count from the end."""
    ranges = {}
    for text, name, value in _items(given, _range_text):
        axis, limits = _AXIS.fullmatch(name), _LIMITS.fullmatch(value)
        if not axis or not limits or not int(limits[1]) < int(limits[2]):
            raise InputError(
                f"--dynamic {text} is not NAME:AXIS=MIN..MAX with 0 <= MIN < MAX; "
                "write it like x:0=1..32, or x:2=64..640/32 for multiples of 32"
            )
        low, high, step = (int(number) for number in limits.groups("1"))
        multiples = range(math.ceil(low / step) * step, high + 1, step) if step else range(0)
        if len(multiples) < 2:
            raise InputError(
                f"--dynamic {text} has fewer than two multiples of {step}; widen it, or give one size with --shape"
            )
        ranges[axis[1], int(axis[2] or axis[3])] = AxisRange((multiples[0], multiples[-1]), step)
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


def sizes_for_entry(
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
        like = _shape_text(example)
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
