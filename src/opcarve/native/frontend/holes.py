"""Refuse a range of sizes of which the build would serve only a part."""

from collections.abc import Mapping

from opcarve.common.records.manifest import UNNAMED_ENTRY, qualified_name
from opcarve.errors import InputError
from opcarve.native.frontend.lower import Lowered


def _remedy(entry: str, lowered: Lowered) -> str:
    """Tell the user which ranges to ask for, so that an entry has no holes."""
    # Linked inputs, such as tokens and their mask, take their range from the first of them.
    followers = lowered.captured.linked[1:]
    ranges = {
        qualified_name(entry, axis): axis_range
        for axis, axis_range in lowered.hole_free_ranges.items()
        if axis.rpartition(":")[0] not in followers
    }
    dynamic = [f"{axis}={axis_range}" for axis, axis_range in ranges.items() if axis_range[0] < axis_range[1]]
    fixed = " and ".join(axis for axis, (low, high) in ranges.items() if low == high)
    if lowered.captured.module is None:
        declarations = [*dynamic, f"{fixed} fixed"] if fixed else dynamic
        return f"export it again with {', '.join(declarations)}"
    actions = []
    if dynamic:
        actions.append(f"give --dynamic {' --dynamic '.join(dynamic)}")
    if fixed:
        actions.append(f"leave {fixed} out of --dynamic")
    return " and ".join(actions)


def refuse_holes(entries: Mapping[str, Lowered], *, for_task: bool = False) -> None:
    """Raise InputError if any entry has holes. A task chooses its own ranges, so `--dynamic` is no remedy for one."""
    with_holes = {entry: lowered for entry, lowered in entries.items() if lowered.holes}
    if not with_holes:
        return
    holes = [
        f"  {hole}" if entry == UNNAMED_ENTRY else f"  {entry}: {hole}"
        for entry, lowered in with_holes.items()
        for hole in lowered.holes
    ]
    if for_task:
        remedy = "give a --max-length below those sizes"
    else:
        remedy = "; ".join(_remedy(entry, lowered) for entry, lowered in with_holes.items())
    lines = [
        "the range has sizes that eager takes and the build would refuse:",
        *holes,
        f"{remedy}; or accept these holes with --allow-holes",
    ]
    raise InputError("\n".join(lines))
