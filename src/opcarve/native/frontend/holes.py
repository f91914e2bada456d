"""Refuse a range of sizes of which the build would serve only a part."""

from collections.abc import Mapping

from opcarve.errors import InputError
from opcarve.native.frontend.lower import Lowered


def refuse_holes(entries: Mapping[str, Lowered]) -> None:
    if holes := [hole for lowered in entries.values() for hole in lowered.holes]:
        raise InputError(
            f"the build cannot serve every size in its range: {'; '.join(holes)}; "
            "narrow the range, or give --allow-holes"
        )
