"""Check what must hold of a program after every pass. The tests do so on every build that they make."""

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import free
from opcarve.native.ir.program import (
    Computation,
    DriverCall,
    Jump,
    Kernel,
    Label,
    Map,
    PartialMap,
    Program,
    Serial,
    Step,
    Store,
)
from opcarve.native.ir.terms import walk


class InvalidProgram(Exception):
    """A program breaks a rule of the IR. This is a fault of the compiler, never of the model."""


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise InvalidProgram(problem)


def _check_store(store: Store) -> None:
    used = store.value.free.union(*map(free, store.index))
    _require(used.issubset(store.variables), "it uses a loop variable that is not its own")
    _require(store.value.dtype == store.out.dtype, f"it stores {store.value.dtype} in {store.out.dtype}")
    for load in (Load(store.out, store.index), *(term for term in walk(store.value) if isinstance(term, Load))):
        _require(load.buffer.role == "tile" or len(load.index) == load.buffer.rank, "an index has the wrong rank")


def _check_kernel(kernel: Kernel) -> None:
    for store in kernel.stores().values():
        _check_store(store)
    if isinstance(kernel, Map):
        extents = tuple(variable.extent for variable in kernel.store.variables)
        _require(extents == kernel.out.shape, "it misses elements")
    if isinstance(kernel, Serial) or (isinstance(kernel, DriverCall) and kernel.accumulates):
        _require(kernel.out.pinned, "it updates a buffer that is not pinned")
    elif isinstance(kernel, PartialMap):
        own_reads = {load.index for load in kernel.loads() if load.buffer is kernel.out}
        _require(own_reads <= {kernel.store.index}, "it reads what its other tasks write")
    else:
        _require(kernel.out not in kernel.reads(), "it reads what its other tasks write")


def _check_reads(step: Step, written: set[Buffer]) -> None:
    for buffer in step.reads():
        buffer.check_traits()
        exists = buffer.storage.role != "temporary" or buffer.storage in written or buffer.count == 0
        _require(exists, "it reads a buffer that nothing has written")


def _check_write(step: Computation, written: set[Buffer]) -> None:
    out = step.out
    _require(out.role not in ("weight", "tile"), f"it writes a {out.role}")
    _require(out not in written or out.pinned or out.role != "temporary", "an unpinned buffer has a second writer")


def _check_stage(program: Program) -> None:
    """Check that `select` and `schedule`, if they have run, have left no step out."""
    kernels = program.kernels
    if any(isinstance(kernel, DriverCall) or kernel.nests for kernel in kernels):
        _require(len(kernels) == len(program.computations), "a typed step has no driver")
    if any(kernel.nests for kernel in kernels):
        _require(all(kernel.nests.keys() == kernel.stores().keys() for kernel in kernels), "a kernel has no schedule")


def check(program: Program) -> None:
    """Raise InvalidProgram, naming the step, if a program breaks any rule."""
    _check_stage(program)
    written: set[Buffer] = set()
    region = None
    for number, step in enumerate(program.steps):
        try:
            _check_reads(step, written)
            if isinstance(step, Jump | Label):
                _require(isinstance(step, Label) or step.target in program.steps, "it jumps to no label")
                region = None
                continue
            _require(region in (None, step.region), "it has been moved across a jump or a label")
            _check_write(step, written)
            if isinstance(step, Kernel):
                _check_kernel(step)
        except (InvalidProgram, AssertionError) as error:
            raise InvalidProgram(f"step {number}, a {type(step).__name__}: {error}") from error
        written.add(step.out.storage)
        region = step.region
