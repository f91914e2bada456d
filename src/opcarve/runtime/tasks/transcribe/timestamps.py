"""Whisper's timestamps, by which long audio is cut into windows. They are the tokens from `first` on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opcarve.runtime.arrays import Array


@dataclass(frozen=True, kw_only=True)
class Timestamps:
    first: int
    """The token before it is the one that asks for none."""
    latest_start: int | None
    """How many steps into its window the first may lie."""
    frames_per_step: int

    def restrict(self, logits: Array, written: Sequence[int], end_token: int) -> None:
        """Rule out what may not follow: a window opens with a timestamp, they come in pairs, and none goes back."""
        text, times = logits[: self.first], logits[self.first :]
        text[-1] = -np.inf
        if not written:
            text[:] = -np.inf
            if self.latest_start is not None:
                times[self.latest_start + 1 :] = -np.inf
            return
        latest = next(token for token in reversed(written) if token >= self.first) - self.first
        if written[-1] < self.first:
            times[: latest + 1] = -np.inf
        elif len(written) == 1 or written[-2] >= self.first:  # A passage has opened, so text follows.
            times[:] = -np.inf
        else:  # A passage has closed, so the next opens or the window ends.
            text[:end_token] = times[:latest] = -np.inf
        if np.logaddexp.reduce(times) > text.max():
            text[:] = -np.inf

    def settled(self, written: Sequence[int], frames: int) -> tuple[Sequence[int], int]:
        """The tokens of a window that stand, and how many of its `frames` they cover.

        A passage that the window's end has cut short is dropped, to be heard again from its start. Were that
        the window's own start, the audio would never end, so then the window counts as heard.
        """
        is_time = [token >= self.first for token in written]
        pairs = [place for place in range(len(written) - 1) if is_time[place] and is_time[place + 1]]
        if not pairs or is_time[-2:] == [False, True]:
            return written, frames
        return written[: pairs[-1]], (written[pairs[-1]] - self.first) * self.frames_per_step or frames
