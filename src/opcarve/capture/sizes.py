"""This module parses `--shape` and `--dynamic`, and finds what they say about one entry."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from opcarve.errors import InputError

MAX_ELEMENTS = 1 << 31

Shapes = Mapping[str, Sequence[int]] | Iterable[str] | None
"""The user writes `--shape` as `{"x": (1, 128)}` or `["x=1x128"]`."""
Dynamic = Mapping[str, tuple[int, ...] | str] | Iterable[str] | None
"""The user writes `--dynamic` as `{"x:0": (1, 32), "x:2": (64, 640, 32)}` or `["x:0=1..32", "x:2=64..640/32"]`."""


class AxisRange(tuple[int, int]):
    """A range holds the least and the greatest length of a dynamic axis. Every length is a multiple of `step`."""

    step: int

    def __new__(cls, ends: tuple[int, int], step: int = 1) -> Self:
        axis_range = super().__new__(cls, ends)
        axis_range.step = step
        return axis_range

    def __str__(self) -> str:
        low, high = self
        return f"{low}..{high}/{self.step}" if self.step > 1 else f"{low}..{high}"

    def takes(self, length: int) -> bool:
        """Return whether a length is in the range."""
        low, high = self
        return low <= length <= high and length % self.step == 0

    def traceable(self, length: int) -> int:
        """Return a length in the range near this one, above 1 if possible, since export takes 0 and 1 as fixed."""
        low, high = self
        return min(math.ceil(max(length, low, 2) / self.step) * self.step, high)

    def neighbours(self, length: int) -> list[int]:
        """Return the next length above this one and the next below it, where the range has them."""
        return [neighbour for neighbour in (length + self.step, length - self.step) if self.takes(neighbour)]


InputShapes = Mapping[str, tuple[int, ...]]
"""A parsed `--shape` maps an input's name to its shape."""
Ranges = dict[tuple[str, int], AxisRange]
"""A parsed `--dynamic` maps an input's name and an axis to that axis's range."""

_ITEM_SEPARATOR = re.compile(r"(?<=[\d\])])\s*[,; ]\s*(?=[^\W\d][^=,;]*=)")
"""This matches between the end of one value and the next `NAME=`."""
_BRACKETS = re.compile(r"(?:torch\.Size)?\(?\[(.*)\]\)?|\((.*?),?\s*\)")
"""This matches `[1, 3]`, `torch.Size([1, 3])` and `(1, 3)`."""
_SIZES = re.compile(r"\d{1,18}(?:(?:\s*[xX×*,]\s*|\s+)\d{1,18})*")
_AXIS = re.compile(r"(?P<input>.+?)\s*(?::\s*(?P<axis>-?\d{1,2})|(?:\.shape)?\[(?P<index>-?\d{1,2})\])")
"""This matches `x:0`, `x[0]` and `x.shape[0]`."""
_LIMITS = re.compile(r"(\d{1,9})\s*(?:\.\.\.?|[-–…:,]|to)\s*(\d{1,9})(?:\s*/\s*(\d{1,9}))?")
"""This matches `1..32`, `64..640/32`, and other ways to write a range."""


class _Item(NamedTuple):
    """An item is one `NAME=VALUE` of an option."""

    text: str
    name: str
    value: str
    """The value without its brackets."""


def shape_text(sizes: Iterable[Any]) -> str:
    """Return a shape as `--shape` takes it, such as `1x128`."""
    return "x".join(map(str, sizes))


def _range_text(numbers: Iterable[Any]) -> str:
    texts = [str(number) for number in numbers]
    ends, step = texts[:2], texts[2:]
    return "/".join(["..".join(ends), *step])


def _as_texts(option: Mapping[str, Any] | Iterable[str] | None, as_text: Callable[[Any], str]) -> list[str]:
    """Return an option as the command line would give it. `as_text` writes a value that is a sequence of numbers."""
    if isinstance(option, str):
        return [option]
    if not isinstance(option, Mapping):
        return [str(text) for text in option or ()]
    texts = []
    for name, value in option.items():
        is_sequence = isinstance(value, Iterable) and not isinstance(value, str)
        texts.append(f"{name}={as_text(value) if is_sequence else value}")
    return texts


def _items(texts: Iterable[str]) -> Iterator[_Item]:
    """Yield the items of an option. One text may hold several."""
    for text in texts:
        for item in _ITEM_SEPARATOR.split(text.strip()):
            name, _, value = (part.strip() for part in item.rpartition("="))
            if inside := _BRACKETS.fullmatch(value):
                value = (inside[1] or inside[2] or "").strip()
            yield _Item(item, name, value)


def parse_shapes(option: Shapes) -> dict[str, tuple[int, ...]]:
    """Parse `--shape`."""
    shapes = {}
    for text, name, sizes in _items(_as_texts(option, shape_text)):
        if not name or not _SIZES.fullmatch(sizes):
            raise InputError(f"--shape {text} is not NAME=SIZES; write it like input_ids=1x128")
        shapes[name] = tuple(map(int, re.findall(r"\d+", sizes)))
        if math.prod(max(size, 1) for size in shapes[name]) > MAX_ELEMENTS:
            raise InputError(f"--shape {text} is past the limit of {MAX_ELEMENTS:,} elements; choose a smaller one")
    return shapes


def parse_dynamic(option: Dynamic) -> Ranges:
    """Parse `--dynamic`. A negative axis, which counts from the end, stays negative."""
    ranges = {}
    for text, name, value in _items(_as_texts(option, _range_text)):
        axis, limits = _AXIS.fullmatch(name), _LIMITS.fullmatch(value)
        if not axis or not limits or int(limits[1]) >= int(limits[2]):
            raise InputError(
                f"--dynamic {text} is not NAME:AXIS=MIN..MAX with 0 <= MIN < MAX; "
                "write it like x:0=1..32, or x:2=64..640/32 for multiples of 32"
            )
        low, high, step = map(int, limits.groups(default="1"))
        multiples = range(math.ceil(low / step) * step, high + 1, step) if step else range(0)
        if len(multiples) < 2:
            raise InputError(
                f"--dynamic {text} has fewer than two multiples of {step}; widen it, or give one size with --shape"
            )
        ranges[axis["input"], int(axis["axis"] or axis["index"])] = AxisRange((multiples[0], multiples[-1]), step)
    return ranges


def sizes_for_entry(
    entry: str, entries: Collection[str], shapes: InputShapes, ranges: Ranges, *, bare: bool
) -> tuple[dict[str, tuple[int, ...]], Ranges]:
    """Return the shapes and ranges of one entry. The options name its inputs ENTRY.NAME or, if `bare`, also NAME."""

    def input_name(flag: str, name: str) -> str | None:
        """Return the name without its entry, or None if it belongs to another entry."""
        owner = next((candidate for candidate in entries if name.startswith(f"{candidate}.")), None)
        if owner is None and not bare:
            raise InputError(
                f"{flag} {name} names none of the entries {', '.join(entries)}; "
                f"write it like {entry}.{name.rpartition('.')[2]}"
            )
        return name.removeprefix(f"{entry}.") if owner in (entry, None) else None

    entry_shapes, entry_ranges = {}, {}
    for qualified_name, shape in shapes.items():
        if name := input_name("--shape", qualified_name):
            entry_shapes[name] = shape
    for (qualified_name, axis), limits in ranges.items():
        if name := input_name("--dynamic", qualified_name):
            entry_ranges[name, axis] = limits
    return entry_shapes, entry_ranges


def require_input(flag: str, name: str, inputs: Collection[str]) -> None:
    """Refuse an option that names no input of the model."""
    if name not in inputs:
        raise InputError(f"{flag}: the model has no input {name!r}; its inputs are {', '.join(inputs)}")


def require_rank(name: str, shape: Sequence[int], example: Sequence[int]) -> None:
    """Refuse a `--shape` with another number of axes than the example's shape."""
    if len(shape) != len(example):
        like = shape_text(example)
        raise InputError(f"--shape: {name} has {len(example)} axes, not {len(shape)}; write it like {name}={like}")
