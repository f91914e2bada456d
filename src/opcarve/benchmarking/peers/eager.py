"""This peer is eager PyTorch: the user's own module, in inference mode."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.benchmarking.inputs import Input
from opcarve.benchmarking.peer import Peer, Session, Settings
from opcarve.benchmarking.user_code import import_operators, is_importable, save_operator_imports

if TYPE_CHECKING:
    from opcarve.capture.model import Captured

_MODULE_FILE = "module.pt"
_GRAPH_FILE = "graph.pt2"


def _save_module(captured: Captured, path: Path) -> bool:
    """Pickle the module with its examples, and return whether a fresh process will be able to load them."""
    import torch

    if captured.module is None:
        return False
    try:
        torch.save((captured.module, captured.args, captured.kwargs), path)
    except Exception:  # Pickling raises whatever an attribute's class chooses: a lambda, a lock, a local class.
        path.unlink(missing_ok=True)
        return False
    if all(map(is_importable, torch.serialization.get_unsafe_globals_in_checkpoint(path))):
        return True
    path.unlink()
    return False


def _save_graph(captured: Captured, path: Path) -> None:
    """Save the model's ATen calls with flat inputs and outputs, since the user's containers may not be importable."""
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
    """Save the module itself if that is possible, and otherwise its exported graph."""
    save_operator_imports(captured, folder)
    if _save_module(captured, folder / _MODULE_FILE):
        return "the module, in inference mode"
    _save_graph(captured, folder / _GRAPH_FILE)
    return "the exported graph, in inference mode"


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    """Load whichever of the two `prepare` saved."""
    import torch

    from opcarve.common.torch_private.graphs import pytree

    torch.set_num_threads(threads)
    import_operators(folder)
    module: Any
    leaves = [leaf.for_torch() for leaf in inputs]
    if (folder / _MODULE_FILE).exists():
        # Unpickling is safe: this peer's artifact is never kept, so this very run wrote the file.
        module, *examples = torch.load(folder / _MODULE_FILE, weights_only=False)
        args, kwargs = pytree.tree_unflatten(leaves, pytree.tree_structure(examples))
    else:
        module = torch.export.load(folder / _GRAPH_FILE).module(check_guards=False)
        module.validate_inputs = False
        args, kwargs = leaves, {}
    return Session(partial(torch.inference_mode()(module), *args, **kwargs), pytree.tree_leaves)


PEER = Peer(
    name="eager",
    prepare=prepare,
    load=load,
    distributions=("torch",),
    libraries=("*/torch/lib/*", "*/torch.libs/*"),
    keepable=False,
)
