"""What the generated kernels cost: arithmetic and traffic from the IR, machine code from the built library."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from opcarve.errors import InputError
from opcarve.native.emit.folder import Written
from opcarve.native.ir.index import example
from opcarve.native.ir.program import Buffer, Kernel, Pointer, Store, Template
from opcarve.native.ir.terms import walk
from opcarve.native.ir.values import Apply, Reduce, Value
from opcarve.records.metrics import CompilerMetrics, KernelCost

SYMBOLS = "symbols.so"
"""The library before it is stripped."""
listeners: list[Callable[[CompilerMetrics], None]] = []
"""Each is told of every library that is compiled or taken from the cache."""


def _times(variables: Iterable[Any]) -> int:
    return math.prod(example(each.extent) for each in variables)


def _stores(kernel: Kernel) -> list[Store]:
    job = kernel.job.values() if isinstance(kernel, Template) else ()
    return [kernel.store, *(each for each in job if isinstance(each, Store))]


def _driver_flops(kernel: Template) -> int | None:
    """None for a driver with no formula here."""
    sizes = {name: example(v) for name, v in kernel.job.items() if not isinstance(v, float | Pointer | Store)}
    rows = sizes.get("batches", 1) * sizes.get("rows", 1)
    elements = rows * sizes.get("columns", 1)
    taps = math.prod(size for name, size in sizes.items() if name.endswith((".count", ".taps")))
    if kernel.driver == "winograd":  # Its products; the transforms' few additions are left out.
        side, area = sizes["patch"], (sizes["down.output"], sizes["across.output"])
        patches = elements // math.prod(area) * math.prod(-(-each // side) for each in area)
        return 2 * patches * (side + 2) ** 2 * sizes["channels"]
    softmax = 5  # Maximum, subtract, exp, sum, scale.
    return {
        "matmul": 2 * elements * sizes.get("depth", 1) * taps,
        "matmul_int8": 2 * elements * 4 * sizes.get("words", 0),
        "quantize": 4 * rows * sizes.get("length", 0),  # Least, most, scale, shift.
        "depthwise": 2 * elements * taps,
        "attention": sizes.get("keys", 0) * (2 * elements + rows * (2 * sizes.get("depth", 0) + 1 + softmax)),
        "softmax": softmax * elements,
        "layer_norm": 5 * elements,  # Sum, subtract, square, sum, scale.
        "sort": 0,
    }.get(kernel.driver)


def flops(kernel: Kernel) -> int | None:
    """Each floating-point primitive counts once for every value of the loops that it depends on."""
    count = _driver_flops(kernel) if isinstance(kernel, Template) else 0
    if count is None:
        return None
    for term in walk(*(store.value for store in _stores(kernel))):
        if isinstance(term, Value) and term.dtype.is_floating_point:
            if isinstance(term, Reduce):
                count += _times(term.free) * _times(term.variables)
            elif isinstance(term, Apply) and term.name != "cast":
                count += _times(term.free)
    return count


def elements_moved(kernel: Kernel) -> list[tuple[Buffer, int]]:
    """How many elements of each buffer are read, each at most once, and then how many are written."""
    job = kernel.job.values() if isinstance(kernel, Template) else ()
    operands = {each.element for each in job if isinstance(each, Pointer)}
    read: Counter[Buffer] = Counter()
    for load in kernel.loads():
        whole = example(load.buffer.count)
        read[load.buffer.storage] += whole if load in operands else min(whole, _times(load.free))
    moved = [(buffer, min(count, example(buffer.count))) for buffer, count in read.items()]
    return [*moved, (kernel.store.out, _times(kernel.store.variables))]


def _text_bytes(library: ELFFile) -> int:
    return sum(each["sh_size"] for each in library.iter_sections() if each["sh_flags"] & SH_FLAGS.SHF_EXECINSTR)


def _machine_code(folder: Path, written: Written) -> tuple[Counter[str], Counter[str], int]:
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


def measure(folder: Path, written: Written) -> CompilerMetrics:
    """`folder` holds the library, compiled with `symbols=SYMBOLS`."""
    sizes, shared, text = _machine_code(folder, written)
    moved = {row.kernel: elements_moved(row.kernel) for row in written.tables.rows if row.kernel}
    kernels = []
    for function, info in zip(written.tables.functions, written.kernels, strict=True):
        counts = [flops(kernel) for kernel in function.kernels]
        traffic = sum(n * buffer.dtype.itemsize for kernel in function.kernels for buffer, n in moved[kernel])
        total = None if None in counts else sum(filter(None, counts))
        figures = total, traffic, sizes[info.name], dict(written.kernel_weights.get(info.name, {}))
        kernels.append(KernelCost(info.name, info.kind, info.operators, info.sites, info.uses, *figures))
    uncounted = [each.name for each in kernels if each.flops is None]
    steps = [(row.function.name, moved[row.kernel]) for row in written.tables.rows if row.function and row.kernel]
    file_bytes = (folder / f"lib{written.name}.so").stat().st_size
    counters = {
        "generated_kernel_count": len(kernels),
        "generated_cpp_vec_kernel_count": sum(each.code.vectorised for each in written.tables.functions),
        "ir_nodes_pre_fusion": written.nodes_before_fusion,
        "num_bytes_accessed": sum(each.bytes_moved for each in kernels),
        "nodes_num_elem": [[name, sum(count for _, count in buffers)] for name, buffers in steps],
        "flops": None if uncounted else sum(each.flops or 0 for each in kernels),
        "kernel_code_bytes": sum(each.code_bytes for each in kernels),
        "runtime_code_bytes": text - sum(each.code_bytes for each in kernels),
        "runtime_function_bytes": shared.total(),
        "text_bytes": text,
        "data_bytes": file_bytes - text,
        "code_bytes": file_bytes,
        "weight_bytes": written.weight_bytes,
        "arena_bytes": written.arena_bytes,
    }
    reasons = {"flops": f"there is no formula for {', '.join(uncounted)}"} if uncounted else {}
    return CompilerMetrics(counters, reasons, tuple(kernels), dict(shared.most_common()))


def announce(metrics: CompilerMetrics) -> None:
    for listener in list(listeners):
        listener(metrics)


def announce_build(folder: Path, written: Written) -> None:
    """A build keeps its symbols only while someone listens, and does not ship them."""
    if (folder / SYMBOLS).exists():
        announce(measure(folder, written))
        (folder / SYMBOLS).unlink()
