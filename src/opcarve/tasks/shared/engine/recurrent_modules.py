"""Gives each module that keeps a recurrent state a `forward` in which rows take turns at their slots.

The module's own code for one token is traced, with a batch of rows, and `recurrences.py` rewrites that graph. The
result stands in for the module only if it agrees with the module's own answers for one row after another.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule
from transformers.cache_utils import Cache

from opcarve.capture.export.tracing import quiet_torch
from opcarve.common.torch_private.graphs import pytree
from opcarve.errors import cause_of
from opcarve.native.frontend.row_scan import unpack_states
from opcarve.tasks.shared.engine.recurrences import NotScannable, scan_recurrences

PROBE_SLOTS = 1, 0, 1, 1, 0, 1, 1
"""The slots of the rows on which a rewritten module is tried."""
_TOLERANCE = 1e-4
"""How far a rewritten module may be from the original, as a share of a tensor's largest element."""

CacheOf = Callable[[Mapping[Any, Tensor]], Cache]
"""Returns a cache that holds these states, which a module then updates in place."""


def _flatten(args: Any, kwargs: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten((args, kwargs), is_leaf=lambda value: isinstance(value, Cache))


def _tensors_in(args: Any, kwargs: Any) -> list[Tensor]:
    return [leaf for leaf in _flatten(args, kwargs)[0] if isinstance(leaf, Tensor)]


def _has_rows(tensor: Tensor) -> bool:
    return tensor.shape[:1] == (len(PROBE_SLOTS),)


@dataclass(eq=False)
class ModuleCall:
    """One call of a module in a probing step, with the states that its own code or its submodules' took."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keys: dict[Hashable, None] = field(default_factory=dict)
    takes_state_itself: bool = False


class StateUsers:
    """Finds out which modules take which states from the cache."""

    def __init__(self) -> None:
        self._open: list[ModuleCall] = []
        self.calls: list[ModuleCall] = []
        """The outermost calls whose own code takes a state, in order."""

    def note(self, key: Hashable) -> None:
        """Record that the innermost module which is running takes a state."""
        for call in self._open:
            call.keys[key] = None
        if self._open:
            self._open[-1].takes_state_itself = True

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._open.append(ModuleCall(module, args, dict(kwargs)))

    def _leave(self, *_: Any) -> None:
        if (call := self._open.pop()).takes_state_itself:
            inside = set(call.module.modules()) - {call.module}
            self.calls = [*(earlier for earlier in self.calls if earlier.module not in inside), call]

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield


class _Isolated(nn.Module):
    """A module's call as a function of tensors alone, in the form that `scan_recurrences` takes."""

    def __init__(self, call: ModuleCall, cache_of: CacheOf) -> None:
        super().__init__()
        self.module = call.module
        self._keys, self._cache_of = list(call.keys), cache_of
        leaves, self._structure = _flatten(call.args, call.kwargs)
        self._leaves = [
            Tensor if isinstance(leaf, Tensor) else Cache if isinstance(leaf, Cache) else leaf for leaf in leaves
        ]

    def forward(self, tensors: list[Tensor], slots: Tensor, states: list[Tensor]) -> tuple[Any, list[Tensor]]:
        states, given = [state.clone() for state in states], iter(tensors)
        cache = self._cache_of(dict(zip(self._keys, states, strict=True)))
        leaves = [next(given) if leaf is Tensor else cache if leaf is Cache else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return self.module.forward(*args, **kwargs), states


@dataclass(frozen=True)
class ScanningForward:
    """A rewritten `forward`. It takes a module's weights as arguments, so that all layers of a kind can share it."""

    graph: GraphModule
    weights: Sequence[str | Tensor]
    """The name of each of the module's parameters and buffers that the graph takes, or else a constant."""
    structure: Any
    """How the graph's flat results make up the module's result and the new states."""

    def __call__(
        self, module: nn.Module, tensors: Sequence[Tensor], table: Tensor, slots: Tensor, starts: Sequence[int]
    ) -> tuple[Any, list[Tensor]]:
        """Return the module's result, and the new contents of its states' columns, which begin at `starts`."""
        stored = dict(module.named_parameters(remove_duplicate=False)) | dict(
            module.named_buffers(remove_duplicate=False)
        )
        weights = [stored[weight] if isinstance(weight, str) else weight for weight in self.weights]
        results = self.graph.forward(*weights, *tensors, slots, table, *starts)
        result, columns = pytree.tree_unflatten(results, self.structure)
        return result, columns


def _rewrite(call: ModuleCall, shapes: Sequence[torch.Size], cache_of: CacheOf, max_rows: int) -> ScanningForward:
    states = [torch.zeros(len(PROBE_SLOTS), *shape) for shape in shapes]
    tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in _tensors_in(call.args, call.kwargs)]
    examples, rows = (
        (tensors, torch.tensor(PROBE_SLOTS), states),
        Dim("rows", min=1, max=max(max_rows, len(PROBE_SLOTS))),
    )
    axes = pytree.tree_map(lambda tensor: {0: rows} if _has_rows(tensor) else None, examples)
    try:
        with quiet_torch():
            exported = torch.export.export(_Isolated(call, cache_of), examples, dynamic_shapes=axes, strict=False)
            program = exported.run_decompositions({})
    except Exception as error:
        raise NotScannable(f"it cannot be traced on its own: {cause_of(error)}") from error
    signature = program.graph_signature
    if any(spec.kind is not OutputKind.USER_OUTPUT for spec in signature.output_specs):
        raise NotScannable("it writes to a tensor that is not in the cache")
    weights: list[str | Tensor] = [
        program.constants[target] if spec.kind is InputKind.CONSTANT_TENSOR else target.removeprefix("module.")
        for spec in signature.input_specs
        if (target := spec.target)
    ]
    return ScanningForward(scan_recurrences(program.graph, len(shapes)), weights, program.call_spec.out_spec)


def _is_close(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, Tensor):
        return bool(actual == expected)
    largest = float(expected.abs().max())
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=0, atol=_TOLERANCE * largest)


def _agrees(forward: ScanningForward, call: ModuleCall, shapes: Sequence[torch.Size], cache_of: CacheOf) -> bool:
    """Return whether a rewritten `forward` gives the results and states that a module gives, row after row."""
    tensors, slots, slot_count = _tensors_in(call.args, call.kwargs), torch.tensor(PROBE_SLOTS), max(PROBE_SLOTS) + 1
    sizes = [shape.numel() for shape in shapes]
    starts = [sum(sizes[:number]) for number in range(len(sizes))]
    try:
        result, columns = forward(call.module, tensors, torch.zeros(slot_count, sum(sizes)), slots, starts)
    except (RuntimeError, KeyError, TypeError, IndexError):  # It was traced from a module of another kind.
        return False
    original = _Isolated(call, cache_of)
    states = [[torch.zeros(1, *shape) for shape in shapes] for _ in range(slot_count)]
    results = []
    for row, slot in enumerate(PROBE_SLOTS):
        of_row = [tensor[row : row + 1] if _has_rows(tensor) else tensor for tensor in tensors]
        row_result, states[slot] = original.forward(of_row, slots, states[slot])
        results.append(pytree.tree_leaves(row_result))
    actual = [*pytree.tree_leaves(result), *map(unpack_states, columns, shapes)]
    by_leaf = (*zip(*results, strict=True), *zip(*states, strict=True))
    expected = [torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0] for parts in by_leaf]
    return len(actual) == len(expected) and all(map(_is_close, actual, expected))


@dataclass(frozen=True)
class ScanningModule:
    """A module of the model, the `forward` that stands in for its own, and the states that this takes, in order."""

    module: nn.Module
    forward: ScanningForward
    keys: Sequence[Hashable]


@torch.no_grad()
def rewrite_modules(
    calls: Sequence[ModuleCall], shapes: Mapping[Any, torch.Size], cache_of: CacheOf, max_rows: int
) -> list[ScanningModule]:
    """Rewrite the modules that made these calls, or raise NotScannable. `shapes` has each state's, for one row."""
    taken = [key for call in calls for key in call.keys]
    if sorted(taken) != sorted(shapes) or len({call.module for call in calls}) != len(calls):  # type: ignore[type-var]
        raise NotScannable("its recurrent states are not each kept by one module that runs once")
    rewritten: list[ScanningModule] = []
    by_kind: dict[object, ScanningForward] = {}
    for call in calls:
        own_shapes = tuple(shapes[key] for key in call.keys)
        weight_shapes = tuple((name, weight.shape) for name, weight in call.module.state_dict().items())
        kind = type(call.module), own_shapes, weight_shapes
        # Tracing takes a second or two, so a layer first tries the graph of the last one like it.
        if kind not in by_kind or not _agrees(by_kind[kind], call, own_shapes, cache_of):
            try:
                by_kind[kind] = _rewrite(call, own_shapes, cache_of, max_rows)
                if not _agrees(by_kind[kind], call, own_shapes, cache_of):
                    raise NotScannable("it gives other answers when its rows take turns")
            except NotScannable as cause:
                raise NotScannable(f"in {type(call.module).__name__}, {cause}") from cause
        rewritten.append(ScanningModule(call.module, by_kind[kind], list(call.keys)))
    return rewritten


@contextmanager
def scanning(
    modules: Sequence[ScanningModule], starts: Mapping[Any, int], table: Tensor, slots: Tensor
) -> Iterator[None]:
    """Let the modules scan their rows for one call of the model, and then write the new states to `table`.

    `starts` has each state's first column, in the order of the columns.
    """
    columns: dict[Hashable, Tensor] = {}

    def forward(scanned: ScanningModule, /, *args: Any, **kwargs: Any) -> Any:
        own_starts = [starts[key] for key in scanned.keys]
        result, new = scanned.forward(scanned.module, _tensors_in(args, kwargs), table, slots, own_starts)
        columns.update(zip(scanned.keys, new, strict=True))
        return result

    for scanned in modules:
        vars(scanned.module)["forward"] = partial(forward, scanned)
    try:
        yield
    finally:
        for scanned in modules:
            del vars(scanned.module)["forward"]
    table.copy_(torch.ops.opcarve.join_states(table, [columns[key] for key in starts]))
