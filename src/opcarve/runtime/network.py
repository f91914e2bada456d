"""A built model as a Python callable."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from opcarve.compare import as_array
from opcarve.errors import InputError, first_line
from opcarve.files import user_path
from opcarve.records.manifest import UNNAMED, DynamicAxis, Port, interface_digest
from opcarve.runtime import trees
from opcarve.runtime.folder import Observer, damaged, open_library, read_manifest, this_machine

MAX_THREADS = 1024
_LEVELS = {f"x86-64-v{level}": level for level in (2, 3, 4)}

Array = NDArray[Any]


def _address(array: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]  # A third of the time of `.ctypes`.
    except (TypeError, ValueError):
        return array.ctypes.data


def _ports(entries: Any) -> tuple[Port, ...]:
    return tuple(
        Port(e["name"], np.dtype(e["dtype"]).name, tuple(e["shape"]), e["mutated"], e["default"]) for e in entries
    )


class Network:
    """One context of a build. Calls from several threads take turns; load it once for each to run side by side."""

    def __init__(self, folder: str | os.PathLike[str], threads: int = 0, cpu: str | None = None) -> None:
        if not isinstance(threads, int) or not 0 <= threads <= MAX_THREADS:
            raise InputError(f"threads is {threads!r}; give 1 to {MAX_THREADS}, or 0 for one on each core")
        if cpu is not None and cpu not in _LEVELS:
            raise InputError(f"cpu is {cpu!r}; choose from {', '.join(_LEVELS)}, or leave it out for the best")
        self.folder = user_path(folder)
        self.manifest = document = read_manifest(self.folder)
        if (target := document.get("target", this_machine())) != this_machine():
            there = f"import {document['name']}.js in Node or a browser" if target == "wasm32" else "run it there"
            raise InputError(f"the build in {self.folder} is for {target}; {there}, or build again without --target")
        self._c = open_library(self.folder, document["name"])
        try:
            self.inputs, self.outputs = _ports(document["inputs"]), _ports(document["outputs"])
            self.axes = {each["name"]: DynamicAxis(**each) for each in document["axes"]}
            self._parameters, self._result = dict(document["parameters"]), document["result"]
            intact = self._c["identity"]().decode().endswith(interface_digest(document))
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(self.folder, f"its manifest is incomplete ({first_line(error)})") from error
        if not intact:
            raise damaged(self.folder, "its manifest does not describe its library")
        self._names = [*(port.name for port in self.inputs), *(name for name in self.axes if ":" not in name)]
        self._dtypes = {port.name: np.dtype(port.dtype) for port in (*self.inputs, *self.outputs)}
        self.sizes = {axis.slot: (axis.example - axis.offset) // axis.scale for axis in self.axes.values()}
        self._buffers = (ctypes.c_void_p * (len(self._dtypes) + 1))()
        self._fixed = [(port.name, self._dtypes[port.name], port.shape) for port in self.inputs]
        self._written = [port.name for port in self.inputs if port.mutated]
        self._positional = trees.plain_tensors(self._parameters)
        self._lock = threading.Lock()
        self._observer: Any = None

        self._context = ctypes.c_void_p()
        weights = self.folder / f"{document['name']}.weights"
        highest = _LEVELS[cpu] if cpu else max(_LEVELS.values())
        if status := self._c["open_at_level"](ctypes.byref(self._context), os.fsencode(weights), threads, highest):
            raise InputError(f"cannot open {weights}: {self._c['status_text'](status).decode()}")
        self._finalizer = weakref.finalize(self, self._c["close"], self._context)
        self._finalizer.atexit = False  # A daemon thread may still be inside a run.
        level = self._c["cpu_level"](self._context)
        self.cpu = f"x86-64-v{level}" if level else str(document.get("cpu"))
        """The CPU whose kernels are in use."""
        self._shapes = self._output_shapes()

    @property
    def entries(self) -> dict[str, Self]:
        return {UNNAMED: self}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Arrays or tensors in, as the model takes them; NumPy arrays out, as it returns them."""
        plain = not kwargs and len(args) <= len(self._positional)
        inputs = dict(zip(self._positional, args)) if plain else self.bind(*args, **kwargs)  # noqa: B905
        return trees.assemble(self._result, self.run(inputs))

    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The model's arguments as buffers by name."""
        return trees.gather(self._parameters, self._names, args, kwargs)

    def structure(self, outputs: Mapping[str, Array]) -> Any:
        """Outputs by name in the tuples, lists and dicts that the model returns."""
        return trees.assemble(self._result, outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run on buffers by name, and return the outputs by name."""
        with self._lock:
            self._require_open()
            arrays, outputs, buffers = self._ready(inputs) or self._arrays(inputs), {}, self._buffers
            for place, array in enumerate(arrays.values()):
                buffers[place] = _address(array)
            for place, (name, shape) in enumerate(self._shapes.items(), len(arrays)):
                outputs[name] = array = np.empty(shape, self._dtypes[name])
                buffers[place] = _address(array)
            self._check(self._c["run_buffers"](self._context, buffers))
        for name in self._written:
            _write_back(inputs[name], arrays[name])
        return outputs

    def _ready(self, inputs: Mapping[str, Any]) -> dict[str, Array] | None:
        """The inputs, if all can be read as they are. For a small model, the general path costs as much as a layer."""
        if self.axes or self._written:
            return None
        arrays = {}
        for name, dtype, shape in self._fixed:
            try:
                array = inputs[name]
                array = array if type(array) is np.ndarray else array.numpy()
            except (KeyError, AttributeError, TypeError, RuntimeError):
                return None
            if array.dtype != dtype or array.shape != shape or not array.flags.carray:
                return None
            arrays[name] = array
        return arrays

    def _arrays(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        given = {
            port.name: self._array(port, inputs[port.name]) for port in self.inputs if inputs.get(port.name) is not None
        }
        if self.axes:
            self._set_sizes(given, inputs)
        arrays = {}
        for port in self.inputs:
            shape = self.shape_of(port) if self.axes else port.shape
            array = given.get(port.name)
            if array is None:
                if port.default is None:
                    raise InputError(
                        f"the input {port.name} is missing; the model's inputs are {', '.join(self._names)}"
                    )
                array = np.full(self.shape_of(port), port.default, port.dtype)
            if array.shape != shape:
                remedy = (
                    "axes that share a size must agree"
                    if self.axes
                    else "resize it, or build with --shape or --dynamic"
                )
                raise InputError(f"the input {port.name} has shape {list(array.shape)}, not {list(shape)}; {remedy}")
            arrays[port.name] = array
        return arrays

    def _array(self, port: Port, value: Any) -> Array:
        dtype = self._dtypes[port.name]
        try:
            array = value if type(value) is np.ndarray else as_array(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"the input {port.name} is not an array ({first_line(error)}); pass one of {dtype}"
            ) from error
        if array.dtype != dtype:
            # Python's own numbers have no dtype to disagree with, and another byte order is the same type.
            plain = isinstance(value, list | tuple | int | float) and np.can_cast(array.dtype, dtype, "same_kind")
            if array.dtype.newbyteorder("=") != dtype and not (
                plain and (dtype.kind == "f" or (array.astype(dtype) == array).all())
            ):
                raise InputError(f"the input {port.name} has dtype {array.dtype}, not {dtype}; convert it with astype")
            array = array.astype(dtype)
        if port.mutated and not array.flags.writeable:
            raise InputError(f"the model writes to its input {port.name}, which is read-only; pass a copy")
        flags = array.flags
        # A written input is always copied: it may overlap another input, and a failed run must leave it whole.
        return array if flags.c_contiguous and flags.aligned and not port.mutated else np.array(array, order="C")

    def shape_of(self, port: Port) -> tuple[int, ...]:
        """An input's shape at the present sizes."""
        axes = (self.axes[size] if isinstance(size, str) else size or 0 for size in port.shape)
        return tuple(
            axis if isinstance(axis, int) else axis.scale * self.sizes[axis.slot] + axis.offset for axis in axes
        )

    def _set_sizes(self, arrays: Mapping[str, Array], inputs: Mapping[str, Any]) -> None:
        lengths = {name: inputs[name] for name in self.axes if name in inputs}
        for port in self.inputs:
            if port.name in arrays and arrays[port.name].ndim == len(port.shape):
                lengths |= {
                    name: n
                    for name, n in zip(port.shape, arrays[port.name].shape, strict=True)
                    if isinstance(name, str)
                }
        settled = set()
        for name, length in lengths.items():
            axis = self.axes[name]
            if axis.slot not in settled and length != axis.scale * self.sizes[axis.slot] + axis.offset:
                self._check(self._c["set_size"](self._context, name.encode(), min(int(length), 2**62)))
                self.sizes[axis.slot] = (int(length) - axis.offset) // axis.scale
                self._shapes = self._output_shapes()
            settled.add(axis.slot)

    def _output_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for port in self.outputs:
            shape = (ctypes.c_int64 * len(port.shape))()
            self._check(self._c["output_shape"](self._context, port.name.encode(), shape, None))
            shapes[port.name] = tuple(max(size, 0) for size in shape)
        return shapes

    def _check(self, status: int) -> None:
        if status:
            raise InputError(self._c["last_error"](self._context).decode(errors="replace"))

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise InputError("the model has been closed; load it again")

    def reset(self) -> None:
        """Put the buffers that the model changes back to their first values."""
        with self._lock:
            self._require_open()
            self._check(self._c["reset"](self._context))

    def observe(self, observer: Callable[[int, Any], None] | None) -> None:
        """Call `observer(step, buffer addresses)` after each step; `manifest["steps"]` names each step's kernel."""
        with self._lock:
            self._require_open()
            self._observer = observer and Observer(lambda _, step, buffers: observer(step, buffers))
            self._c["observe"](self._context, self._observer, None)

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _write_back(target: Any, array: Array) -> None:
    if hasattr(target, "copy_"):
        target.detach().copy_(target.new_tensor(array))
    elif isinstance(target, np.ndarray):
        target[...] = array


def load(folder: str | os.PathLike[str], threads: int = 0, cpu: str | None = None) -> Network:
    """Open a build folder. `threads=0` uses one thread for each core that the process may use.

    Of a build for several CPUs, the best that this machine runs is used, but none above `cpu`.
    """
    return Network(folder, threads, cpu)
