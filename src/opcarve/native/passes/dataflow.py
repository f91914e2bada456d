"""Which steps read and write which buffers, and the removal of steps that nothing needs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.program import Computation, Kernel, Program, Step
from opcarve.native.ir.values import Checked


def readers_of(program: Program) -> defaultdict[Buffer, dict[Kernel, None]]:
    """Return the kernels that read each buffer's memory, as an ordered set."""
    readers: defaultdict[Buffer, dict[Kernel, None]] = defaultdict(dict)
    for kernel in program.kernels:
        for load in kernel.loads():
            readers[load.buffer.storage][kernel] = None
    return readers


def writers_of(program: Program) -> defaultdict[Buffer, list[Kernel]]:
    """Return the kernels that write each buffer's memory, in order."""
    writers = defaultdict(list)
    for kernel in program.kernels:
        writers[kernel.out.storage].append(kernel)
    return writers


def touched(step: Step) -> Iterator[Buffer]:
    """Yield the memory that a step writes or reads."""
    if isinstance(step, Kernel):
        yield step.out.storage
    yield from (buffer.storage for buffer in step.reads())


def merged_origins(steps: Iterable[Computation]) -> tuple[Origin, ...]:
    """Return the model's calls that these steps came from, in order and without repeats."""
    return tuple(dict.fromkeys(origin for step in steps for origin in step.origins))


def _has_effect(step: Step) -> bool:
    """Return whether a step matters even if nothing reads it, as control flow, outputs, state and checks do."""
    if not isinstance(step, Computation) or step.out.role != "temporary":
        return True
    return isinstance(step, Kernel) and step.out.pinned and isinstance(step.store.value, Checked)


def remove_dead(program: Program) -> None:
    """Drop the steps that no output, state or check needs."""
    writers = defaultdict(list)
    for computation in program.computations:
        writers[computation.out.storage].append(computation)
    pending = [step for step in program.steps if _has_effect(step)]
    live = set(pending)
    while pending:
        for buffer in pending.pop().reads():
            needed = [step for step in writers.pop(buffer.storage, []) if step not in live]
            live.update(needed)
            pending.extend(needed)
    program.steps = [step for step in program.steps if step in live]
