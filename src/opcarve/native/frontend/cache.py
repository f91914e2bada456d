"""The frontend's slow results, kept for whoever lowers one model more than once."""

import threading
from weakref import WeakKeyDictionary

from torch.export import ExportedProgram

from opcarve.capture.model import Captured
from opcarve.native.frontend.coverage import Coverage, find_coverage
from opcarve.native.frontend.decompose import decompose


class FrontendCache:
    """Holds each model's decomposed program and its variants for as long as the model lives.

    Both take further traces of the model, while lowering itself is quick. One model is often lowered twice: for a
    verdict and then for a build, or for a second build without Winograd's convolution.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._decomposed: WeakKeyDictionary[ExportedProgram, ExportedProgram] = WeakKeyDictionary()
        self._coverages: WeakKeyDictionary[Captured, Coverage] = WeakKeyDictionary()

    def decomposed(self, captured: Captured) -> ExportedProgram:
        with self._lock:
            if captured.program not in self._decomposed:
                self._decomposed[captured.program] = decompose(captured.program, captured.calls)
            return self._decomposed[captured.program]

    def coverage(self, captured: Captured) -> Coverage:
        if captured not in self._coverages:
            self._coverages[captured] = find_coverage(captured, self.decomposed)
        return self._coverages[captured]
