"""Importing the modules of a registered task.

Each is imported only when a command needs it, so `package` and a measured process of `bench` never pay for the torch
that a recipe imports. For the same reason a task's `__init__.py` holds nothing but its docstring.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol

from opcarve.common.task_registry import Task

if TYPE_CHECKING:
    from collections.abc import Mapping

    from tokenizers import Tokenizer

    from opcarve.reference.raw_samples import RawSamples
    from opcarve.tasks.benchmark import Peer, Session, Workload
    from opcarve.tasks.npm import JavaScript
    from opcarve.tasks.recipe import Fit, Recipe, Request
    from opcarve.tasks.shared.checkpoint import Checkpoint


class RecipeModule(Protocol):
    """A task's recipe.py."""

    def fit(self, checkpoint: "Checkpoint") -> "Fit":
        """Return how well the model suits the task, from its settings alone."""

    def prepare(self, request: "Request") -> "Recipe":
        """Load the model, and return what to compile and what to compare the result with."""


class WorkloadModule(Protocol):
    """A task's workload.py."""

    def workload(self, checkpoint: "Checkpoint", samples: "RawSamples") -> "Workload":
        """Return what to time the task on: the user's samples, or a default where one is fair."""


class PeersModule(Protocol):
    """A task's peers.py. It may run in another Python environment, so at its top it imports only NumPy."""

    PEERS: "Mapping[str, Peer]"
    """The peers by name. The first is the reference: it is always measured, and all answers are compared with its."""

    def own_session(self, network: Any) -> "Session":
        """Return the session that times a loaded build of the task."""


class NpmModule(Protocol):
    """A task's npm.py."""

    def javascript(self, settings: dict[str, Any], tokenizer: "Tokenizer") -> "JavaScript":
        """Return the task's part of an npm package, given the settings of its task.json and its tokenizer."""


def _import_part(task: Task, part: str) -> Any:
    return import_module(f"{__package__}.{task.name}.{part}")


def recipe_module(task: Task) -> RecipeModule:
    """Import the module that builds the task."""
    module: RecipeModule = _import_part(task, "recipe")
    return module


def workload_module(task: Task) -> WorkloadModule:
    """Import the module that chooses what `bench` times."""
    module: WorkloadModule = _import_part(task, "workload")
    return module


def peers_module(task: Task) -> PeersModule:
    """Import the module that loads each runtime for `bench`."""
    module: PeersModule = _import_part(task, "peers")
    return module


def npm_module(task: Task) -> NpmModule | None:
    """Import the module that packages the task for npm, or return None if the task has no JavaScript."""
    if find_spec(f"{__package__}.{task.name}.npm") is None:
        return None
    module: NpmModule = _import_part(task, "npm")
    return module
