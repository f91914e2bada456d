"""Reports how far a long stage has come, through the log."""

import logging

log = logging.getLogger(__name__)


class Progress:
    """A Progress counts the items of one stage, such as the weights that are being rounded."""

    def __init__(self, stage: str, total: int, items: str) -> None:
        self._stage, self._total, self._items = stage, total, items
        self._done = 0

    def advance(self) -> None:
        """Note that one more item is finished."""
        self._done += 1
        log.debug("%s %d of %d %s", self._stage, self._done, self._total, self._items)
