"""`selection:FILE`: a runtime built from an operator list."""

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
    name: str = "selection"
    _oplist: OpList | None = None

    def with_argument(self, argument: str) -> Selection:
        from opcarve.operators.oplists.read import read_list

        return Selection(f"selection:{argument}", read_list(argument))

    @property
    def sets_onnx_flag(self) -> bool:
        return self._oplist is not None and self._oplist.runtime == "onnxruntime"

    def _list(self) -> OpList:
        if self._oplist is None:
            raise InputError("the target selection needs an operator list; write it as selection:FILE")
        return self._oplist

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.common.torch_private.graphs import OpOverload
        from opcarve.operators.oplists.shortfall import absence

        oplist = self._list()
        if oplist.runtime not in ("pytorch", "names"):
            return Verdict("unknown", reason=f"only converting the model shows what it needs of {oplist.runtime}")
        absent = absence(oplist, call.op) if isinstance(call.node.target, OpOverload) else None
        return Verdict("unsupported", reason=absent, stage="load") if absent else Verdict("supported")

    def judge(self, model: Captured) -> Findings:
        from opcarve.operators.oplists.compatibility import judge

        return judge(model, self._list())

    def judge_file(self, runtime: str, read: Callable[[Stamp], Requirements]) -> Findings:
        from opcarve.operators.oplists.compatibility import judge_file

        return judge_file(runtime, read, self._list())


HANDLER = Selection()
