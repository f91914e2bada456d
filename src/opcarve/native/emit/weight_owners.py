"""Which kernel and which module of the model each stored weight belongs to."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from opcarve.native.emit.tables import Tables
from opcarve.native.emit.weights import WeightsFile
from opcarve.native.ir.buffers import Buffer
from opcarve.native.memory.arena import byte_count


def weights_by_kernel(tables: Tables, file: WeightsFile, modules: Mapping[Buffer, str]) -> dict[str, Counter[str]]:
    """Each kernel's bytes by module. What is stored once counts once, for the first step that reads it."""
    owned: dict[str, Counter[str]] = defaultdict(Counter)
    counted = set()
    for row in tables.rows:
        for buffer in row.buffers:
            if row.function and (offset := file.offsets.get(buffer)) is not None and offset not in counted:
                counted.add(offset)
                owned[row.function.name][modules.get(buffer, "")] += byte_count(buffer)
    return dict(owned)
