"""answers.npz: calls on seeded inputs and the build's answers to them, to be repeated where the build is deployed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..common.records.manifest import qualified_name
from .arrays import Array
from .network import Network
from .upgrade import StoredInput, check_format, upgrade_stored_input

FILE = "answers.npz"
FORMAT = 2
EXCERPT_ELEMENTS = 1024
"""The most elements that are stored of one output."""


@dataclass(frozen=True, kw_only=True)
class StoredOutput:
    """The expected value of an output, or of an input that the model writes to.

    An element of the excerpt may be off by `atol + rtol * |stored|`.
    """

    shape: tuple[int, ...]
    excerpt: Array
    rtol: float
    atol: float


@dataclass(frozen=True, kw_only=True)
class StoredCall:
    """One call of an entry, with the outputs that the verified build gave."""

    entry: str
    inputs: Mapping[str, StoredInput]
    outputs: dict[str, StoredOutput]

    def arrays(self) -> dict[str, Array]:
        """Return fresh input arrays, which the model may write to."""
        return {name: stored.array() for name, stored in self.inputs.items()}


def excerpt_of(array: Array) -> Array:
    """Return at most `EXCERPT_ELEMENTS` elements, spread evenly over the array."""
    least_stride = -(-array.size // EXCERPT_ELEMENTS)
    # Rows mostly have an even length, so an odd stride does not keep landing in the same columns.
    odd_stride = least_stride | 1
    return array.flat[::odd_stride]


def write_answers(folder: Path, calls: Sequence[StoredCall]) -> None:
    """Write the calls as a JSON member called `index`, and one member for each excerpt.

    Those members are numbered, since a model's own names may not be valid in an archive.
    """
    members: dict[str, Any] = {}
    indexed_calls = []
    for call in calls:
        inputs = {name: vars(seeded) for name, seeded in call.inputs.items()}
        outputs = {}
        for name, output in call.outputs.items():
            member = str(len(members))
            members[member] = output.excerpt
            outputs[name] = vars(output) | {"excerpt": member}
        indexed_calls.append({"entry": call.entry, "inputs": inputs, "outputs": outputs})
    index = json.dumps({"format": FORMAT, "calls": indexed_calls})
    np.savez_compressed(folder / FILE, index=index.encode(), **members)


def read_answers(folder: Path) -> list[StoredCall]:
    """Return a build's stored calls. The caller has checked the file against its checksum, so it is trusted."""
    with np.load(folder / FILE, allow_pickle=False) as archive:
        members = dict(archive)
    index = json.loads(members["index"].item())
    check_format(folder / FILE, index["format"], FORMAT)
    calls = []
    for call in index["calls"]:
        inputs = {
            name: upgrade_stored_input(stored, index["format"], members) for name, stored in call["inputs"].items()
        }
        outputs = {name: _stored_output(fields, members) for name, fields in call["outputs"].items()}
        calls.append(StoredCall(entry=call["entry"], inputs=inputs, outputs=outputs))
    return calls


def _stored_output(fields: Mapping[str, Any], members: Mapping[str, Array]) -> StoredOutput:
    excerpt = members[fields["excerpt"]]
    return StoredOutput(shape=tuple(fields["shape"]), excerpt=excerpt, rtol=fields["rtol"], atol=fields["atol"])


def _describe_mismatch(output: Array, stored: StoredOutput) -> str | None:
    """Say how an output differs from the stored one, or return None if it is within the tolerance."""
    if output.shape != stored.shape:
        return f"its shape is {list(output.shape)}, not {list(stored.shape)}"
    actual, expected = excerpt_of(output), stored.excerpt
    if stored.rtol or stored.atol:
        wide = np.result_type(expected, float)
        wrong = ~np.isclose(actual.astype(wide), expected.astype(wide), stored.rtol, stored.atol, equal_nan=True)
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    first = wrong.argmax()
    count = f"{wrong.sum()} of {expected.size} stored elements differ"
    return f"{count}, as {actual[first]!s} does from {expected[first]!s}"


def answer_problems(network: Network, calls: Sequence[StoredCall]) -> Iterator[str]:
    """Repeat the calls in order, and describe each wrong output. The network must be in its initial state."""
    for number, call in enumerate(calls, 1):
        inputs = call.arrays()
        results = inputs | network.entries[call.entry].run(inputs)
        for name, stored in call.outputs.items():
            if mismatch := _describe_mismatch(results[name], stored):
                yield f"{qualified_name(call.entry, name)} is wrong on stored call {number}: {mismatch}"
