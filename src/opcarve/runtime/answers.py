"""answers.npz: calls on seeded inputs, with what a build answered, to be repeated where it is deployed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opcarve.common.records.manifest import qualified_name
from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.network import Network
from opcarve.runtime.seeded_inputs import SeededInput

FILE = "answers.npz"
FORMAT = 2
"""Format 1 held arrays for inputs, and the first were the user's examples."""
EXCERPT_ELEMENTS = 1024


@dataclass(frozen=True, kw_only=True)
class StoredOutput:
    """An output, or an input that the model writes to. An element may be off by `atol + rtol * |stored|`."""

    shape: tuple[int, ...]
    excerpt: Array
    rtol: float
    atol: float


@dataclass(frozen=True, kw_only=True)
class StoredCall:
    entry: str
    inputs: Mapping[str, SeededInput | Array]
    """Arrays come only from a file of format 1, and are never written."""
    outputs: dict[str, StoredOutput]

    def arrays(self) -> dict[str, Array]:
        """Fresh inputs, which the model may write to."""
        return {
            name: value.array() if isinstance(value, SeededInput) else value.copy()
            for name, value in self.inputs.items()
        }


def excerpt_of(array: Array) -> Array:
    """Elements spread over the whole. An odd stride does not fall into step with rows, which are mostly even."""
    return array.flat[:: -(-array.size // EXCERPT_ELEMENTS) | 1]


def write_answers(folder: Path, calls: Sequence[StoredCall]) -> None:
    """The member `index` is JSON, which names the other members. A model's own names might not do for those."""
    arrays: dict[str, Any] = {}

    def member(array: Array) -> str:
        arrays[name := str(len(arrays))] = array
        return name

    index = [
        {
            "entry": call.entry,
            "inputs": {name: vars(seeded) for name, seeded in call.inputs.items()},
            "outputs": {
                name: vars(output) | {"excerpt": member(output.excerpt)} for name, output in call.outputs.items()
            },
        }
        for call in calls
    ]
    np.savez_compressed(folder / FILE, index=json.dumps({"format": FORMAT, "calls": index}).encode(), **arrays)


def read_answers(folder: Path) -> list[StoredCall]:
    """The file has matched its checksum."""
    with np.load(folder / FILE, allow_pickle=False) as archive:
        arrays = dict(archive)
    index = json.loads(arrays["index"].item())
    if (version := index["format"]) not in range(1, FORMAT + 1):
        raise InputError(f"{folder / FILE} has format {version}, which this release does not read; upgrade opcarve")

    def output(fields: dict[str, Any]) -> StoredOutput:
        shape, excerpt = tuple(fields["shape"]), arrays[fields["excerpt"]]
        return StoredOutput(shape=shape, excerpt=excerpt, rtol=fields["rtol"], atol=fields["atol"])

    return [
        StoredCall(
            entry=call["entry"],
            inputs={
                name: arrays[given] if version == 1 else SeededInput(**given) for name, given in call["inputs"].items()
            },
            outputs={name: output(fields) for name, fields in call["outputs"].items()},
        )
        for call in index["calls"]
    ]


def _difference(actual: Array, stored: StoredOutput) -> str | None:
    if actual.shape != stored.shape:
        return f"its shape is {list(actual.shape)}, not {list(stored.shape)}"
    got, want = excerpt_of(actual), stored.excerpt
    if stored.rtol or stored.atol:
        wide = np.result_type(want, float)
        wrong = ~np.isclose(got.astype(wide), want.astype(wide), stored.rtol, stored.atol, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return None
    first = wrong.argmax()
    return f"{wrong.sum()} of {want.size} stored elements differ, as {got[first]!s} does from {want[first]!s}"


def answer_problems(network: Network, calls: Sequence[StoredCall]) -> Iterator[str]:
    """The calls follow one another from the network's first state."""
    for number, call in enumerate(calls, 1):
        inputs = call.arrays()
        results = inputs | network.entries[call.entry].run(inputs)
        for name, stored in call.outputs.items():
            if difference := _difference(results[name], stored):
                yield f"{qualified_name(call.entry, name)} is wrong on stored call {number}: {difference}"
