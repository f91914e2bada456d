"""Eager PyTorch: the user's own module, in inference mode."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.benchmarking.inputs import Input
from opcarve.benchmarking.peer import Peer, Session, Settings
from opcarve.benchmarking.user_code import import_operators, importable, note_operators

if TYPE_CHECKING:
    from opcarve.capture.model import Captured


def _save_module(captured: Captured, path: Path) -> bool:
    """Whether a fresh process will be able to load it."""
    import torch

    if captured.module is None:
        return False
    try:
        torch.save((captured.module, captured.args, captured.kwargs), path)
    except Exception:  # Pickling raises whatever an attribute's class chooses: a lambda, a lock, a local class.
        path.unlink(missing_ok=True)
        return False
    if all(map(importable, torch.serialization.get_unsafe_globals_in_checkpoint(path))):
        return True
    path.unlink()
    return False


def _save_graph(captured: Captured, path: Path) -> None:
    """The same ATen calls, with plain tuples around them, since the user's own containers cannot be imported."""
    import torch

    from opcarve.common.torch_private.graphs import pytree

    leaves, structure = pytree.tree_flatten((captured.args, captured.kwargs))

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = captured.program.module(check_guards=False)

        def forward(self, *leaves: Any) -> tuple[Any, ...]:
            args, kwargs = pytree.tree_unflatten(leaves, structure)
            return tuple(pytree.tree_leaves(self.model(*args, **kwargs)))

    with torch.no_grad():
        torch.export.save(torch.export.export(Flat(), tuple(leaves), strict=False), path)


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    note_operators(captured, folder)
    if _save_module(captured, folder / "module.pt"):
        return "the module, in inference mode"
    _save_graph(captured, folder / "graph.pt2")
    return "the exported graph, in inference mode"


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    import torch

    from opcarve.common.torch_private.graphs import pytree

    torch.set_num_threads(threads)
    import_operators(folder)
    module: Any
    args, kwargs = [each.for_torch() for each in inputs], {}
    if (folder / "module.pt").exists():
        module, *examples = torch.load(folder / "module.pt", weights_only=False)  # Never kept, so this run wrote it.
        args, kwargs = pytree.tree_unflatten(args, pytree.tree_structure(examples))
    else:
        module = torch.export.load(folder / "graph.pt2").module(check_guards=False)
        module.validate_inputs = False
    return Session(partial(torch.inference_mode()(module), *args, **kwargs), pytree.tree_leaves)


PEER = Peer("eager", prepare, load, ("torch",), ("*/torch/lib/*", "*/torch.libs/*"), keepable=False)
