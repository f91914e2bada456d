"""Refuse a range of sizes of which the build would serve only a part."""

from collections.abc import Mapping

from opcarve.common.records.manifest import UNNAMED_ENTRY, qualified_name
from opcarve.errors import InputError
from opcarve.native.frontend.lower import Lowered


def _remedy(entry: str, lowered: Lowered) -> str:
    """Linked inputs, such as tokens and their mask, take their range from the first of them."""
    followers = lowered.captured.linked[1:]
    ranges = {
        qualified_name(entry, name): limits
        for name, limits in lowered.hole_free_ranges.items()
        if name.rpartition(":")[0] not in followers
    }
    dynamic = [f"{name}={limits}" for name, limits in ranges.items() if limits[0] < limits[1]]
    fixed = " and ".join(name for name, (low, high) in ranges.items() if low == high)
    if lowered.captured.module is None:
        exported = [*dynamic, *([f"{fixed} fixed"] if fixed else [])]
        return f"export it again with {', '.join(exported)}"
    parts = [
        f"give --dynamic {' --dynamic '.join(dynamic)}" if dynamic else "",
        fixed and f"leave {fixed} out of --dynamic",
    ]
    return " and ".join(filter(None, parts))


def refuse_holes(entries: Mapping[str, Lowered], *, for_task: bool = False) -> None:
    """A task chooses its own ranges, so the caller cannot narrow them with `--dynamic`."""
    holed = {entry: lowered for entry, lowered in entries.items() if lowered.holes}
    if not holed:
        return
    holes = [
        f"  {hole}" if entry == UNNAMED_ENTRY else f"  {entry}: {hole}"
        for entry, lowered in holed.items()
        for hole in lowered.holes
    ]
    if for_task:
        remedy = "give a --max-length below those sizes"
    else:
        remedy = "; ".join(_remedy(entry, lowered) for entry, lowered in holed.items())
    lines = [
        "the range has sizes that eager takes and the build would refuse:",
        *holes,
        f"{remedy}; or accept these holes with --allow-holes",
    ]
    raise InputError("\n".join(lines))
