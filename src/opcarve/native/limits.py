"""Refuses a build that cannot serve its sizes, or that is over the user's budget of weights or memory."""

from collections.abc import Mapping

from opcarve.errors import InputError
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.emit.tables import Tables
from opcarve.native.frontend.holes import refuse_holes
from opcarve.native.frontend.lower import Lowered
from opcarve.native.memory.plan import upper_bound
from opcarve.native.precision.allocation import over_budget
from opcarve.native.settings import Settings

_MAX_WASM_WEIGHT_BYTES = (2 << 30) - 1
"""Node reads no larger file, and WebAssembly's memory of 4 GiB must hold the weights and all else."""
_LARGEST_NAMED = 4
"""How many buffers a refusal names."""


def check_sizes(graphs: Mapping[str, Lowered], settings: Settings) -> None:
    """Raise InputError if a range has holes, or if a size is not fixed where memory cannot grow."""
    if not settings.allow_holes:
        refuse_holes(graphs, for_task=settings.extension.drives_entries)
    if not settings.target.microcontroller:
        return
    rule = f"a build for {settings.target.name} has fixed sizes"
    for lowered in graphs.values():
        if lowered.axes:
            raise InputError(f"{rule}, and {lowered.axes[0].name} is dynamic; build each size as an entry")
        if lowered.program.size_slots:
            raise InputError(f"{rule}, and the model has one that depends on its data; use a mask or topk there")


def _largest_buffers(tables: Tables) -> str:
    """Return, for a message, the buffers that take the most memory, each by the call that fills it."""
    names = dict.fromkeys(tables.buffers("state"), "state")
    for row in tables.rows:
        if row.kernel and row.kernel.out.storage.role == "temporary" and row.kernel.origins:
            origin = row.kernel.origins[-1]
            names[row.kernel.out.storage] = f"{origin.op} in {origin.site.module or origin.site}"
    sizes = {buffer: upper_bound(buffer.count) * buffer.dtype.itemsize for buffer in names}
    largest = sorted(names, key=lambda buffer: -sizes[buffer])[:_LARGEST_NAMED]
    return ", ".join(f"{names[buffer]} ({sizes[buffer]:,})" for buffer in largest) or "none but scratch"


def check_budgets(sources: GeneratedSources) -> None:
    """Raise InputError if the build is over `--max-weights` or `--max-memory`, or too large for its target."""
    if sources.settings.target.system == "wasm" and sources.weight_bytes > _MAX_WASM_WEIGHT_BYTES:
        raise InputError(
            f"the weights take {sources.weight_bytes:,} bytes, past the limit of 2 GiB for WebAssembly; "
            "use --precision or --max-weights"
        )
    max_weights, max_memory = sources.settings.arithmetic.max_weights, sources.settings.max_memory
    if max_weights is not None and sources.weight_bytes > max_weights:
        raise over_budget(max_weights, sources.weight_bytes, sources.calibration.weights)
    if max_memory is not None and sources.memory_bytes > max_memory:
        raise InputError(
            f"--max-memory is {max_memory:,} bytes, and a run needs {sources.memory_bytes:,}; the largest buffers are "
            f"{_largest_buffers(sources.tables)}; use smaller inputs, or --precision int8 with --samples"
        )
