"""This module groups the calls that a target refuses into the gaps that users are shown."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from opcarve.common.records.verdicts import Gap, Verdict

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call


def group_gaps(refused: Iterable[tuple[Call, Verdict]]) -> tuple[Gap, ...]:
    """Return one gap for each operator, stage and reason, in the model's order."""
    groups: dict[tuple[str, str, str], list[tuple[Call, Verdict]]] = {}
    for call, verdict in refused:
        groups.setdefault((call.op, verdict.stage, verdict.reason), []).append((call, verdict))
    gaps = []
    for group in groups.values():
        call, verdict = group[0]
        sites = tuple(dict.fromkeys(member.site for member, _ in group))
        gaps.append(
            Gap(
                op=call.op,
                stage=verdict.stage,
                reason=verdict.reason,
                evidence=verdict.evidence,
                sites=sites,
                written=call.written,
            )
        )
    return tuple(gaps)
