"""The formats of a build's weights in the terminal."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from opcarve.common.records.weights import WeightInfo
from opcarve.render.terminal import byte_size

_MOST_NAMED = 3


def format_rows(weights: Sequence[WeightInfo]) -> Iterator[tuple[str, str]]:
    """A label and a line: for each format, for the weights that cost the most, and for each that was left wide."""
    for name, alike in groupby(sorted(weights, key=lambda each: each.format), lambda each: each.format):
        group = list(alike)
        count = "1 weight" if len(group) == 1 else f"{len(group)} weights"
        share = sum(each.error_share for each in group)
        yield name, f"{count}, {byte_size(sum(each.bytes for each in group))}, {share:.0%} of the error"
    worst = sorted((each for each in weights if each.error_share), key=lambda each: -each.error_share)
    if len(worst) > 1:
        yield "most error", ", ".join(f"{each.name} {each.error_share:.0%}" for each in worst[:_MOST_NAMED])
    yield from (("left wide", f"{each.name} is in {each.format}: {each.note}") for each in weights if each.note)
