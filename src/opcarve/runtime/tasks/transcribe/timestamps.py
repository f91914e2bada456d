"""Whisper's timestamp tokens, by which long audio is cut into windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...arrays import Array


@dataclass(frozen=True, kw_only=True)
class Timestamps:
    """The rules for timestamps. A segment of text stands between two of them."""

    first: int
    """The id of the timestamp 0. All later ids are timestamps too."""
    latest_start: int | None
    """The most steps into its window at which the first segment may open."""
    frames_per_step: int

    @property
    def no_timestamps_token(self) -> int:
        """The token by which a prompt asks for no timestamps."""
        return self.first - 1

    def filter_logits(self, logits: Array, generated: Sequence[int], end_token: int) -> None:
        """Rule out what may not follow: a window opens with a timestamp, they come in pairs, and none goes back."""
        text, times = logits[: self.first], logits[self.first :]
        text[self.no_timestamps_token] = -np.inf
        if not generated:
            text[:] = -np.inf
            if self.latest_start is not None:
                times[self.latest_start + 1 :] = -np.inf
            return
        latest = next(token for token in reversed(generated) if token >= self.first) - self.first
        if generated[-1] < self.first:
            times[: latest + 1] = -np.inf
        elif len(generated) == 1 or generated[-2] >= self.first:  # A segment has opened, so text follows.
            times[:] = -np.inf
        else:  # A segment has closed, so the next opens or the window ends.
            text[:end_token] = times[:latest] = -np.inf
        if np.logaddexp.reduce(times) > text.max():
            text[:] = -np.inf

    def complete_segments(self, generated: Sequence[int], frames: int) -> tuple[Sequence[int], int]:
        """Return the tokens of a window's complete segments, and how many of its `frames` they cover.

        A segment that the window's end has cut short is dropped, to be decoded again from its start. Were that the
        window's own start, the audio would never end, so then the whole window counts as covered.
        """
        is_time = [token >= self.first for token in generated]
        boundaries = [index for index in range(len(generated) - 1) if is_time[index] and is_time[index + 1]]
        ends_with_closed_segment = is_time[-2:] == [False, True]
        if not boundaries or ends_with_closed_segment:
            return generated, frames
        last = boundaries[-1]
        covered = (generated[last] - self.first) * self.frames_per_step
        return generated[:last], covered or frames
