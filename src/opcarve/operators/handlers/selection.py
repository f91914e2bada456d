"""Defines the target `selection:FILE`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opcarve.common.records.verdicts import Verdict
from opcarve.errors import InputError
from opcarve.operators.plan import Options

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call
    from opcarve.capture.model import Captured
    from opcarve.common.records.select import Requirements
    from opcarve.operators.oplists.lists import OpList, Stamp
    from opcarve.operators.probe import Findings


@dataclass(frozen=True, eq=False)
class Selection:
    """A model passes if a runtime that is built from the operator list in FILE has all that it needs."""

    name: str = "selection"
    _oplist: OpList | None = None

    def with_argument(self, argument: str) -> Selection:
        from opcarve.operators.oplists.read import read_list

        return Selection(f"selection:{argument}", read_list(argument))

    @property
    def sets_onnx_flag(self) -> bool:
        return self._oplist is not None and self._oplist.runtime == "onnxruntime"

    def _require_oplist(self) -> OpList:
        if self._oplist is None:
            raise InputError("the target selection needs an operator list; write it as selection:FILE")
        return self._oplist

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.common.torch_private.graphs import OpOverload
        from opcarve.operators.oplists.shortfall import why_absent

        oplist = self._require_oplist()
        if oplist.runtime not in ("pytorch", "names"):
            return Verdict("unknown", reason=f"only converting the model shows what it needs of {oplist.runtime}")
        if isinstance(call.node.target, OpOverload) and (reason := why_absent(oplist, call.op)):
            return Verdict("unsupported", reason=reason, stage="load")
        return Verdict("supported")

    def judge(self, model: Captured) -> Findings:
        from opcarve.operators.oplists.compatibility import find_gaps

        return find_gaps(model, self._require_oplist())

    def judge_file(self, runtime: str, read: Callable[[Stamp], Requirements]) -> Findings:
        from opcarve.operators.oplists.compatibility import find_gaps_of_file

        return find_gaps_of_file(runtime, read, self._require_oplist())


HANDLER = Selection()
