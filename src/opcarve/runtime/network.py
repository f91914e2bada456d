"""A built model as a Python callable."""

import copy
import os
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from opcarve.common.files import user_path
from opcarve.common.records.manifest import X86_LEVELS, DynamicAxis, TensorSpec, interface_digest, signatures_of
from opcarve.common.records.task import TASKS
from opcarve.errors import InputError, first_line
from opcarve.runtime.arrays import Array
from opcarve.runtime.context import Context, OpenOptions
from opcarve.runtime.entry import Entry
from opcarve.runtime.folder import damaged, read_manifest, this_machine
from opcarve.runtime.library import Observer, open_library

MAX_THREADS = 1024


class Network:
    """One context of a build. Calls from several threads take turns; load it once for each to run side by side.

    Each entry is an attribute: `network.encode(x)`. A network with only one can itself be used as that entry.
    """

    folder: Path
    manifest: dict[str, Any]
    entries: dict[str, Entry]

    def __init__(
        self, folder: str | os.PathLike[str], threads: int = 0, cpu: str | None = None, *, check_weights: bool = True
    ) -> None:
        if not isinstance(threads, int) or not 0 <= threads <= MAX_THREADS:
            raise InputError(f"threads is {threads!r}; give 1 to {MAX_THREADS}, or 0 for one on each core")
        if cpu is not None and cpu not in X86_LEVELS:
            raise InputError(f"cpu is {cpu!r}; choose from {', '.join(X86_LEVELS)}, or leave it out for the best")
        self.folder = user_path(folder)
        self.manifest = document = read_manifest(self.folder)
        if (target := document.get("target", this_machine())) != this_machine():
            there = f"import {document['name']}.js in Node or a browser" if target == "wasm32" else "run it there"
            raise InputError(f"the build in {self.folder} is for {target}; {there}, or build again without --target")
        functions = open_library(self.folder, document["name"])
        try:
            signatures = signatures_of(document)
        except (AttributeError, KeyError, TypeError) as error:
            raise damaged(self.folder, f"its manifest is incomplete ({first_line(error)})") from error
        if not functions["identity"]().decode().endswith(interface_digest(signatures)):
            raise damaged(self.folder, "its manifest does not describe its library")

        highest = X86_LEVELS[cpu] if cpu else max(X86_LEVELS.values())
        weights = self.folder.absolute() / f"{document['name']}.weights"
        options = OpenOptions(weights=weights, threads=threads, highest_level=highest, check_weights=check_weights)
        self._context = Context(functions, options)
        self.entries = {name: Entry(name, signature, self._context) for name, signature in signatures.items()}
        self._only = next(iter(self.entries.values())) if len(self.entries) == 1 else None

    def __getattr__(self, name: str) -> Entry:
        entries: dict[str, Entry] = vars(self).get("entries", {})
        if name not in entries:
            hint = f"; to {name}, build the model with --task" if name in (*TASKS, "stream") else ""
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
        """Arrays or tensors in, as the model takes them; NumPy arrays out, as it returns them."""
        return self._only_entry()(*args, **kwargs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run on buffers by name, and return the outputs by name."""
        return self._only_entry().run(inputs)

    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The model's arguments as buffers by name."""
        return self._only_entry().bind(*args, **kwargs)

    def structure(self, outputs: Mapping[str, Array]) -> Any:
        """Outputs by name in the tuples, lists and dicts that the model returns."""
        return self._only_entry().structure(outputs)

    def shape_of(self, port: TensorSpec) -> tuple[int, ...]:
        """An input's shape at the present sizes."""
        return self._only_entry().shape_of(port)

    @property
    def cpu(self) -> str:
        """The CPU whose kernels are in use."""
        names = {level: name for name, level in X86_LEVELS.items()}
        return names.get(self._context.level, str(self.manifest.get("cpu")))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._only_entry().inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._only_entry().outputs

    @property
    def axes(self) -> dict[str, DynamicAxis]:
        return self._only_entry().axes

    @property
    def sizes(self) -> dict[int, int]:
        return self._only_entry().sizes

    def reset(self) -> None:
        """Put the buffers that the model changes back to their first values."""
        with self._context.lock:
            self._context.call("reset")

    def seed(self, seed: int) -> None:
        """Start the model's random numbers afresh. The seed is 0 at first, and `reset` returns to its start."""
        if not isinstance(seed, Integral) or not 0 <= seed < 2**64:
            raise InputError(f"the seed is {seed!r}; give a whole number from 0 to 2**64 - 1")
        if "seed" in self._context.functions:  # A library without it draws no numbers.
            with self._context.lock:
                self._context.call("seed", int(seed))

    def observe(self, observer: Callable[[int, Any], None] | None) -> None:
        """Call `observer(step, buffer addresses)` after each step; `manifest["steps"]` names each step's kernel."""
        self._context.observe(observer and Observer(lambda _, step, buffers: observer(step, buffers)))

    def use_threads_of(self, other: "Network") -> None:
        """Give up this network's threads for another's. While one runs on them, the other runs on its caller's."""
        self._context.use_threads_of(other._context)

    def close(self) -> None:
        self._context.close()

    def __copy__(self) -> Self:
        """A context of its own: with a shared one, closing either network would close both."""
        return copy.deepcopy(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
