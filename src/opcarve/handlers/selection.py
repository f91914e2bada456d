"""`selection:FILE`: a runtime built from an operator list."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opcarve.errors import InputError
from opcarve.plan import Options
from opcarve.records.verdicts import Verdict

if TYPE_CHECKING:
    from opcarve.capture.calls import Call
    from opcarve.capture.model import Captured
    from opcarve.oplists.lists import OpList, Stamp
    from opcarve.probe import Findings
    from opcarve.records.select import Requirements


@dataclass(frozen=True, eq=False)
class Selection:
    name: str = "selection"
    _oplist: OpList | None = None

    def with_argument(self, argument: str) -> Selection:
        from opcarve.oplists.read import read_list

        return Selection(f"selection:{argument}", read_list(argument))

    @property
    def sets_onnx_flag(self) -> bool:
        return self._oplist is not None and self._oplist.runtime == "onnxruntime"

    def _list(self) -> OpList:
        if self._oplist is None:
            raise InputError("the target selection needs an operator list; write it as selection:FILE")
        return self._oplist

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.oplists.shortfall import absence
        from opcarve.torch_private.graphs import OpOverload

        oplist = self._list()
        if oplist.runtime not in ("pytorch", "names"):
            return Verdict("unknown", reason=f"only converting the model shows what it needs of {oplist.runtime}")
        absent = absence(oplist, call.op) if isinstance(call.node.target, OpOverload) else None
        return Verdict("unsupported", reason=absent, stage="load") if absent else Verdict("supported")

    def judge(self, model: Captured) -> Findings:
        from opcarve.oplists.compatibility import judge

        return judge(model, self._list())

    def judge_file(self, runtime: str, read: Callable[[Stamp], Requirements]) -> Findings:
        from opcarve.oplists.compatibility import judge_file

        return judge_file(runtime, read, self._list())


HANDLER = Selection()
