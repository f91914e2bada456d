"""Choose how each buffer lies in memory, and drop the copies that this makes needless."""

from opcarve.native.ir.buffers import Load
from opcarve.native.ir.index import example, flatten, free, positions, stride
from opcarve.native.ir.program import Kernel, Map, Program, Store
from opcarve.native.ir.terms import walk
from opcarve.native.ir.values import Lookup, Reduce


def _following_reads(kernel: Map) -> tuple[int, ...]:
    """The axis order in which the kernel reads its widest operand, so that channels-last stays channels-last."""
    variables = kernel.store.variables
    moving = {each for each in variables if each.extent != 1}
    natural = tuple(range(len(variables)))
    if any(isinstance(term, Reduce) and not term.free >= moving for term in walk(kernel.store.value)):
        return natural  # Fusion put it here to be computed once for each row.
    for load in sorted(kernel.loads(), key=lambda load: load.buffer.role == "weight"):
        if load.free >= moving:
            address = load.buffer.locate(load.index)[1]
            steps = [stride(address, each) for each in variables]
            if None not in steps:
                distance = [abs(example(step or 0)) or float("inf") for step in steps]
                return tuple(sorted(natural, key=lambda axis: -distance[axis]))
    return natural


def _already_in_place(store: Store) -> bool:
    """Whether a template can read its operand where the elements already are."""
    dense = store.out.dense_axes
    if dense is None or not isinstance(store.value, Load) or any(isinstance(t, Lookup) for t in walk(store.value)):
        return False
    inner = store.variables[-dense:]
    address = store.value.address
    start = address - flatten(positions(inner), store.out.shape[-dense:])
    return free(start).isdisjoint(inner)


def choose_layouts(program: Program) -> None:
    kept = []
    for step in program.steps:
        if isinstance(step, Map):
            out = step.store.out
            if _already_in_place(step.store):
                assert isinstance(step.store.value, Load)
                out.alias = step.store.variables, step.store.value
                _credit_readers(program, step)
                continue
            if out.role == "temporary" and out.order is None and not out.pinned:
                out.order = _following_reads(step)
        kept.append(step)
    program.steps = kept


def _credit_readers(program: Program, copy: Kernel) -> None:
    """A dropped copy's views are still the model's calls, and now belong to the template that follows it."""
    for kernel in program.steps[program.steps.index(copy) + 1 :]:
        if isinstance(kernel, Kernel) and any(load.buffer is copy.store.out for load in kernel.loads()):
            kernel.origins = tuple(dict.fromkeys(copy.origins + kernel.origins))
            return
