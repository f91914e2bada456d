"""What the generated kernels cost: arithmetic and traffic from the IR, machine code from the built library."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from opcarve.common.records.metrics import CompilerMetrics, KernelCost
from opcarve.errors import InputError
from opcarve.native.emit.folder import GeneratedSources
from opcarve.native.emit.weight_summary import describe_weights
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import example
from opcarve.native.ir.program import DriverCall, Kernel
from opcarve.native.ir.terms import walk
from opcarve.native.ir.values import Apply, Reduce, Value

SYMBOLS = "symbols.so"
"""The library before it is stripped."""


def _times(variables: Iterable[Any]) -> int:
    return math.prod(example(each.extent) for each in variables)


def flops(kernel: Kernel) -> int:
    """Each floating-point primitive counts once for every value of the loops that it depends on."""
    count = example(kernel.flops) if isinstance(kernel, DriverCall) else 0
    for term in walk(*(store.value for store in kernel.stores().values())):
        if isinstance(term, Value) and term.dtype.is_floating_point:
            if isinstance(term, Reduce):
                count += _times(term.free) * _times(term.variables)
            elif isinstance(term, Apply) and term.name != "cast":
                count += _times(term.free)
    return count


def elements_moved(kernel: Kernel) -> list[tuple[Buffer, int]]:
    """How many elements of each buffer are read, each at most once, and then how many are written."""
    operands = {each.element for each in kernel.pointers().values()} if isinstance(kernel, DriverCall) else set()
    read: Counter[Buffer] = Counter()
    for load in kernel.loads():
        whole = example(load.buffer.count)
        read[load.buffer.storage] += whole if load in operands else min(whole, _times(load.free))
    moved = [(buffer, min(count, example(buffer.count))) for buffer, count in read.items()]
    return [*moved, (kernel.store.out, _times(kernel.store.variables))]


def _text_bytes(library: ELFFile) -> int:
    return sum(each["sh_size"] for each in library.iter_sections() if each["sh_flags"] & SH_FLAGS.SHF_EXECINSTR)


def _machine_code(folder: Path, written: GeneratedSources) -> tuple[Counter[str], Counter[str], int]:
    """Bytes by kernel; by function for the rest; and the size of the shipped library's code sections."""
    names = sorted((each.name for each in written.kernels), key=len, reverse=True)
    owner = re.compile(rf"({'|'.join(names)})(?:[_.]|$)")
    with (folder / SYMBOLS).open("rb") as twin, (folder / f"lib{written.name}.so").open("rb") as shipped:
        library, text = ELFFile(twin), _text_bytes(ELFFile(shipped))
        table: Any = library.get_section_by_name(".symtab")
        if table is None or _text_bytes(library) != text:
            raise InputError("the C compiler does not keep symbols, so kernels cannot be measured; remove -s from CC")
        # The compiler merges equal functions, which then share an address.
        symbols = sorted(table.iter_symbols(), key=lambda each: each.name, reverse=True)
        functions = {each["st_value"]: each for each in symbols if each["st_info"]["type"] == "STT_FUNC"}
    sizes, shared = Counter[str](), Counter[str]()
    for symbol in functions.values():
        if names and (match := owner.match(symbol.name)):
            sizes[match.group(1)] += symbol["st_size"]
        else:
            shared[symbol.name.partition(".")[0]] += symbol["st_size"]
    return sizes, +shared, text


def measure(folder: Path, written: GeneratedSources) -> CompilerMetrics:
    """`folder` holds the library, compiled with `symbols=SYMBOLS`."""
    sizes, shared, text = _machine_code(folder, written)
    moved = {row.kernel: elements_moved(row.kernel) for row in written.tables.rows if row.kernel}
    kernels = []
    for function, info in zip(written.tables.functions, written.kernels, strict=True):
        traffic = sum(n * buffer.dtype.itemsize for kernel in function.kernels for buffer, n in moved[kernel])
        kernels.append(
            KernelCost(
                name=info.name,
                kind=info.kind,
                operators=info.operators,
                sites=info.sites,
                uses=info.uses,
                flops=sum(map(flops, function.kernels)),
                bytes_moved=traffic,
                code_bytes=sizes[info.name],
                weight_bytes=dict(written.kernel_weights.get(info.name, {})),
            )
        )
    steps = [(row.function.name, moved[row.kernel]) for row in written.tables.rows if row.function and row.kernel]
    file_bytes = (folder / f"lib{written.name}.so").stat().st_size
    counters = {
        "generated_kernel_count": len(kernels),
        "generated_cpp_vec_kernel_count": sum(each.code.vectorised for each in written.tables.functions),
        "ir_nodes_pre_fusion": written.nodes_before_fusion,
        "num_bytes_accessed": sum(each.bytes_moved for each in kernels),
        "nodes_num_elem": [[name, sum(count for _, count in buffers)] for name, buffers in steps],
        "flops": sum(each.flops or 0 for each in kernels),
        "kernel_code_bytes": sum(each.code_bytes for each in kernels),
        "runtime_code_bytes": text - sum(each.code_bytes for each in kernels),
        "runtime_function_bytes": shared.total(),
        "text_bytes": text,
        "data_bytes": file_bytes - text,
        "code_bytes": file_bytes,
        "weight_bytes": written.weight_bytes,
        "arena_bytes": written.arena_bytes,
    }
    return CompilerMetrics(counters, {}, tuple(kernels), dict(shared.most_common()), describe_weights(written.weights))
