"""Measures what the generated kernels cost: arithmetic and traffic from the IR, and machine code from the library."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from opcarve.common.records.metrics import CompilerMetrics, KernelCost
from opcarve.errors import InputError
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import example
from opcarve.native.ir.program import DriverCall, Kernel
from opcarve.native.ir.terms import walk
from opcarve.native.ir.values import Apply, Reduce, Value


@dataclass(frozen=True, kw_only=True)
class _MachineCode:
    """A _MachineCode holds the sizes of a library's functions, in bytes."""

    by_kernel: Counter[str]
    shared: Counter[str]
    """The sizes of the drivers' and the runtime's functions, by name."""
    text_bytes: int
    """The size of all its sections of code."""


def _iterations(variables: Iterable[Any]) -> int:
    return math.prod(example(variable.extent) for variable in variables)


def _flops(kernel: Kernel) -> int:
    """Count each floating-point primitive once for every iteration of the loops that it depends on."""
    count = example(kernel.flops) if isinstance(kernel, DriverCall) else 0
    for term in walk(*(store.value for store in kernel.stores().values())):
        if isinstance(term, Value) and term.dtype.is_floating_point:
            if isinstance(term, Reduce):
                count += _iterations(term.free) * _iterations(term.variables)
            elif isinstance(term, Apply) and term.name != "cast":
                count += _iterations(term.free)
    return count


def _elements_moved(kernel: Kernel) -> list[tuple[Buffer, int]]:
    """Return how many elements of each buffer are read, counting each at most once, and then how many are written."""
    pointers = kernel.pointers().values() if isinstance(kernel, DriverCall) else ()
    driver_operands = {pointer.element for pointer in pointers}
    read: Counter[Buffer] = Counter()
    for load in kernel.loads():
        whole = example(load.buffer.count)
        read[load.buffer.storage] += whole if load in driver_operands else min(whole, _iterations(load.free))
    moved = [(buffer, min(count, example(buffer.count))) for buffer, count in read.items()]
    return [*moved, (kernel.out, _iterations(kernel.store.variables))]


def _text_bytes(library: ELFFile) -> int:
    sections = library.iter_sections()
    return sum(section["sh_size"] for section in sections if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR)


def _machine_code(kernel_names: Sequence[str], library: Path, unstripped: Path) -> _MachineCode:
    with unstripped.open("rb") as unstripped_file, library.open("rb") as library_file:
        with_symbols, text_bytes = ELFFile(unstripped_file), _text_bytes(ELFFile(library_file))
        table: Any = with_symbols.get_section_by_name(".symtab")
        if table is None or _text_bytes(with_symbols) != text_bytes:
            raise InputError("the C compiler does not keep symbols, so kernels cannot be measured; remove -s from CC")
        # The compiler merges equal functions, which then share an address.
        symbols = sorted(table.iter_symbols(), key=lambda symbol: symbol.name, reverse=True)
        functions = {symbol["st_value"]: symbol for symbol in symbols if symbol["st_info"]["type"] == "STT_FUNC"}
    # A kernel's callbacks are named KERNEL_FIELD, and the compiler's clones of a function FUNCTION.SUFFIX.
    owner = re.compile(rf"({'|'.join(sorted(kernel_names, key=len, reverse=True))})(?:[_.]|$)")
    by_kernel, shared = Counter[str](), Counter[str]()
    for function in functions.values():
        if kernel_names and (match := owner.match(function.name)):
            by_kernel[match.group(1)] += function["st_size"]
        elif function["st_size"]:
            shared[function.name.partition(".")[0]] += function["st_size"]
    return _MachineCode(by_kernel=by_kernel, shared=shared, text_bytes=text_bytes)


def measure_costs(sources: GeneratedSources, library: Path, unstripped: Path) -> CompilerMetrics:
    """Return the costs of a compiled library. `unstripped` is the same library, linked with its symbols."""
    functions, rows = sources.tables.functions, sources.tables.rows
    code = _machine_code([function.name for function in functions], library, unstripped)
    moved = {row.kernel: _elements_moved(row.kernel) for row in rows if row.kernel}
    kernels = []
    for function in functions:
        info = function.info
        traffic = (count * buffer.dtype.itemsize for kernel in function.kernels for buffer, count in moved[kernel])
        kernels.append(
            KernelCost(
                name=info.name,
                kind=info.kind,
                operators=info.operators,
                sites=info.sites,
                uses=info.uses,
                flops=sum(map(_flops, function.kernels)),
                bytes_moved=sum(traffic),
                code_bytes=code.by_kernel[info.name],
                weight_bytes=dict(sources.kernel_weights.get(info.name, {})),
            )
        )
    steps = [(row.function.name, moved[row.kernel]) for row in rows if row.function and row.kernel]
    file_bytes = library.stat().st_size
    counters = {
        "generated_kernel_count": len(kernels),
        "generated_cpp_vec_kernel_count": sum(function.code.vectorised for function in functions),
        "ir_nodes_pre_fusion": sources.scheduled.kernels_before_fusion,
        "num_bytes_accessed": sum(kernel.bytes_moved for kernel in kernels),
        "nodes_num_elem": [[name, sum(count for _, count in buffers)] for name, buffers in steps],
        "flops": sum(kernel.flops or 0 for kernel in kernels),
        "kernel_code_bytes": code.by_kernel.total(),
        "runtime_code_bytes": code.text_bytes - code.by_kernel.total(),
        "runtime_function_bytes": code.shared.total(),
        "text_bytes": code.text_bytes,
        "data_bytes": file_bytes - code.text_bytes,
        "code_bytes": file_bytes,
        "weight_bytes": sources.weight_bytes,
        "arena_bytes": sources.memory.arena_bytes(),
    }
    return CompilerMetrics(counters, {}, tuple(kernels), dict(code.shared.most_common()), sources.calibration.summary)
