"""A loaded build, as a Python callable."""

import copy
import os
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from ..common.paths import user_path
from ..common.records.manifest import X86_LEVELS, DynamicAxis, Signatures, TensorSpec, interface_digest, signatures_of
from ..common.task_registry import task_with_method
from ..errors import InputError, first_line
from .arrays import Array
from .context import Context, OpenOptions
from .entry import Entry
from .folder import damaged, read_manifest, this_machine
from .library import Functions, Observer, open_library

MAX_THREADS = 1024


def check_threads(threads: Any) -> None:
    """Refuse a number of threads that no network can have."""
    if not isinstance(threads, int) or not 0 <= threads <= MAX_THREADS:
        raise InputError(f"threads is {threads!r}; give 1 to {MAX_THREADS}, or 0 for one on each core")


def _require_this_machine(folder: Path, manifest: Mapping[str, Any]) -> None:
    target = manifest["target"]
    if target != this_machine():
        remedy = f"import {manifest['name']}.js in Node or a browser" if target == "wasm32" else "run it there"
        raise InputError(f"the build in {folder} is for {target}; {remedy}, or build again without --target")


def _checked_signatures(folder: Path, manifest: Mapping[str, Any], functions: Functions) -> Signatures:
    """Return the manifest's signatures if they are the library's. Wrong ones could make it overrun a buffer."""
    try:
        signatures = signatures_of(manifest)
    except (AttributeError, KeyError, TypeError) as error:
        raise damaged(folder, f"its manifest is incomplete ({first_line(error)})") from error
    if not functions["identity"]().decode().endswith(interface_digest(signatures)):
        raise damaged(folder, "its manifest does not describe its library")
    return signatures


class Network:
    """A network is one open context of a build. Calls from several threads take turns.

    Load the build once for each thread to run them side by side. Each entry is an attribute, as in
    `network.encode(x)`, and a network with only one entry can itself be used as that entry.
    """

    # Users' pickles hold the attributes by name, the private ones too, so none may be renamed.
    folder: Path
    manifest: dict[str, Any]
    entries: dict[str, Entry]
    _context: Context
    _only: Entry | None
    """The only entry, or None if there are several."""

    def __init__(
        self, folder: str | os.PathLike[str], threads: int = 0, cpu: str | None = None, *, check_weights: bool = True
    ) -> None:
        check_threads(threads)
        if cpu is not None and cpu not in X86_LEVELS:
            raise InputError(f"cpu is {cpu!r}; choose from {', '.join(X86_LEVELS)}, or leave it out for the best")
        self.folder = user_path(folder)
        self.manifest = read_manifest(self.folder)
        _require_this_machine(self.folder, self.manifest)
        functions = open_library(self.folder, self.manifest["name"])
        signatures = _checked_signatures(self.folder, self.manifest, functions)
        options = OpenOptions(
            weights=self.folder.absolute() / f"{self.manifest['name']}.weights",
            threads=threads,
            max_isa_level=X86_LEVELS[cpu] if cpu else max(X86_LEVELS.values()),
            check_weights=check_weights,
        )
        self._context = Context(functions, options)
        self.entries = {name: Entry(name, signature, self._context) for name, signature in signatures.items()}
        self._only = next(iter(self.entries.values())) if len(self.entries) == 1 else None

    def __getattr__(self, name: str) -> Entry:
        entries: dict[str, Entry] = vars(self).get("entries", {})  # Unpickling asks before any attribute is set.
        if name not in entries:
            hint = f"; to {name}, build the model with --task" if task_with_method(name) else ""
            raise AttributeError(
                f"the network has no attribute or entry {name!r}; its entries: {', '.join(entries)}{hint}"
            )
        return entries[name]

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *self.entries})

    def _only_entry(self) -> Entry:
        if self._only is None:
            raise InputError(
                f"the build in {self.folder} has several entries: {', '.join(self.entries)}; "
                f"name one, as in network.{next(iter(self.entries))}(...)"
            )
        return self._only

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on arrays or tensors, given as the model takes them, and return NumPy arrays as it returns them."""
        return self._only_entry()(*args, **kwargs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run on inputs by name, and return the outputs by name."""
        return self._only_entry().run(inputs)

    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the model's arguments as inputs by name, which `run` takes."""
        return self._only_entry().bind(*args, **kwargs)

    def structure(self, outputs: Mapping[str, Array]) -> Any:
        """Arrange the outputs of `run` in the tuples, lists and dicts that the model returns."""
        return self._only_entry().structure(outputs)

    def shape_of(self, spec: TensorSpec) -> tuple[int, ...]:
        """Return an input's shape at the sizes of the latest call."""
        return self._only_entry().shape_of(spec)

    @property
    def cpu(self) -> str:
        """The name of the CPU or x86-64 level whose kernels are in use."""
        names = {isa_level: name for name, isa_level in X86_LEVELS.items()}
        return names.get(self._context.isa_level, str(self.manifest.get("cpu")))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The input tensors, in the order of the C API."""
        return self._only_entry().inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The output tensors, in the order of the C API."""
        return self._only_entry().outputs

    @property
    def axes(self) -> dict[str, DynamicAxis]:
        """The dynamic axes, by names such as `input_ids:1`."""
        return self._only_entry().axes

    @property
    def sizes(self) -> dict[int, int]:
        """The value of each dynamic size in the latest call, by slot."""
        return self._only_entry().sizes

    def reset(self) -> None:
        """Put the buffers that the model changes back to their initial values."""
        with self._context.lock:
            self._context.call("reset")

    def seed(self, seed: int) -> None:
        """Restart the model's random numbers from a seed. It is 0 at first, and `reset` restarts from the latest."""
        if not isinstance(seed, Integral) or not 0 <= seed < 2**64:
            raise InputError(f"the seed is {seed!r}; give a whole number from 0 to 2**64 - 1")
        if "seed" in self._context.functions:  # A library without it draws no random numbers.
            with self._context.lock:
                self._context.call("seed", int(seed))

    def observe(self, observer: Callable[[int, Any], None] | None) -> None:
        """Call `observer(step, buffer addresses)` after each step; `manifest["steps"]` names each step's kernel."""
        if observer is None:
            self._context.observe(None)
        else:
            self._context.observe(Observer(lambda _user, step, buffers: observer(step, buffers)))

    def use_threads_of(self, other: "Network") -> None:
        """Give up this network's threads, and share another's.

        While one of the two runs on those threads, the other runs on its caller's thread alone.
        """
        self._context.use_threads_of(other._context)

    def close(self) -> None:
        """Free the context's memory and threads. Any later call is refused."""
        self._context.close()

    def __copy__(self) -> Self:
        """Give even a shallow copy its own context, since closing a shared one would close both networks."""
        return copy.deepcopy(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
