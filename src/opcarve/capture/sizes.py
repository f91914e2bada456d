"""`--shape` and `--dynamic`: their syntax, and what they do to example inputs."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from opcarve.errors import InputError

MAX_ELEMENTS = 1 << 31

Shapes = Mapping[str, Sequence[int]] | Iterable[str] | None
"""`{"x": (1, 128)}` or `["x=1x128"]`."""
Dynamic = Mapping[str, tuple[int, int]] | Iterable[str] | None
"""`{"x:0": (1, 32)}` or `["x:0=1..32"]`."""
Ranges = dict[tuple[str, int], tuple[int, int]]


def _texts(given: Iterable[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def parse_shapes(given: Shapes) -> dict[str, tuple[int, ...]]:
    if isinstance(given, Mapping):
        given = [f"{name}={'x'.join(map(str, shape))}" for name, shape in given.items()]
    shapes = {}
    for text in _texts(given):
        match = re.fullmatch(r"(.+?)\s*=\s*(\d{1,18}(?:\s*[xX×,]\s*\d{1,18})*)", text.strip())
        if not match:
            raise InputError(f"--shape {text} is not NAME=SIZES; write it like input_ids=1x128")
        shapes[match[1]] = tuple(map(int, re.findall(r"\d+", match[2])))
        if math.prod(max(size, 1) for size in shapes[match[1]]) > MAX_ELEMENTS:
            raise InputError(f"--shape {text} is past the limit of {MAX_ELEMENTS:,} elements; choose a smaller one")
    return shapes


def parse_dynamic(given: Dynamic) -> Ranges:
    if isinstance(given, Mapping):
        given = [f"{axis}={'..'.join(map(str, limits))}" for axis, limits in given.items()]
    ranges = {}
    for text in _texts(given):
        match = re.fullmatch(r"(.+):(\d{1,2})\s*=\s*(\d{1,9})\.\.(\d{1,9})", text.strip())
        if not match or not 1 <= int(match[3]) < int(match[4]):
            raise InputError(f"--dynamic {text} is not NAME:AXIS=MIN..MAX with 1 <= MIN < MAX; write it like x:0=1..32")
        ranges[match[1], int(match[2])] = int(match[3]), int(match[4])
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
    """The example cropped or repeated to `shape`, so that its values stay ones that the model accepts."""
    if example.numel() == 0:
        return example.new_zeros(tuple(shape))
    for axis, size in enumerate(shape):
        if size != example.shape[axis]:
            example = example.index_select(axis, torch.arange(size) % example.shape[axis])
    return example
