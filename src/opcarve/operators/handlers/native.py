"""Defines the target and handler `native`."""

from __future__ import annotations

import threading
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Declined, Options, Runner

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import Node

    from opcarve.capture.graph.calls import Call
    from opcarve.capture.model import Captured
    from opcarve.capture.partition import Partition
    from opcarve.native.frontend.cache import FrontendCache


class Native:
    """This handler takes the calls that opcarve's own compiler lowers, and compiles a partition of them to C."""

    name = "native"
    compiles_weights = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A verdict takes a lowering of the whole program, so all of a program's are kept.
        self._verdicts: WeakKeyDictionary[ExportedProgram, dict[Node, Verdict]] = WeakKeyDictionary()

    @cached_property
    def frontend_cache(self) -> FrontendCache:
        """Return the decompositions and variants that `check`, `run` and `build` share when they work on one model."""
        from opcarve.native.frontend.cache import FrontendCache

        return FrontendCache()

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.native import support

        if not options.static_kernels:
            return Verdict("unsupported", reason="static kernels are turned off")
        assert call.program is not None
        with self._lock:
            if call.node not in self._verdicts.get(call.program, ()):
                self._verdicts[call.program] = support.lower_for_verdicts(call.program, self.frontend_cache)
            return self._verdicts[call.program][call.node]

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.native import native_support

        return native_support().operator_verdict(op)

    def require_whole_ranges(self, model: Captured) -> None:
        from opcarve.common.records.manifest import UNNAMED_ENTRY
        from opcarve.native import support
        from opcarve.native.frontend.holes import refuse_holes

        graphs = support.lower_or_refuse({UNNAMED_ENTRY: model}, self.frontend_cache)
        for lowered in graphs.values():
            self._verdicts[lowered.captured.program] = support.verdicts_of(lowered)
        refuse_holes(graphs)

    def prepare(self, partition: Partition, options: Options) -> Runner:
        from opcarve.native.partitions import PartitionRefused, prepare

        try:
            return prepare(partition, options.threads, self.frontend_cache)
        except PartitionRefused as refusal:
            raise Declined(str(refusal), refusal.calls) from refusal


HANDLER = Native()
