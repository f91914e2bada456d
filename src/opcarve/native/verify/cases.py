"""What a build is asked, and what eager answers: the oracle, set up for the entries of one build."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.errors import InputError
from opcarve.native.emit.folder import GeneratedSources
from opcarve.native.frontend.lower import Lowered, variants_of
from opcarve.native.frontend.signature import Signature
from opcarve.native.verify.random_numbers import BuildRandomNumbers
from opcarve.native.verify.stored_calls import SeededCall, seeded_calls
from opcarve.reference.comparison import Comparator
from opcarve.reference.eager import EagerReference, ReferenceEntry, ReferenceResult
from opcarve.reference.samples import Sample, round_robin
from opcarve.reference.sizes import Lengths, SizeRange
from opcarve.reference.synthetic import sample_candidates
from opcarve.reference.tolerance import Tolerance
from opcarve.runtime import trees

_FAST_PATH_NOTE = (
    "under torch.no_grad(), eager's nn.TransformerEncoder gives zeros at padded positions; "
    "the build gives the values that eager computes there while it records gradients"
)


@dataclass(frozen=True, kw_only=True)
class TestCases:
    oracle: EagerReference
    ranges: Mapping[str, SizeRange]
    """By entry."""
    sequences: list[list[ReferenceResult]]
    """Each starts from the model's first state: the examples with their variations, then the user's samples if any."""
    seeded: list[SeededCall]
    """The calls to store for `opcarve verify`. They start from the first state too, and do not judge the build."""
    skipped: tuple[str, ...]
    notes: tuple[str, ...]


def _subject(variants: Sequence[Lowered], signature: Signature) -> ReferenceEntry:
    return ReferenceEntry(
        program=variants[0].captured.program,
        eager=variants[0].captured.eager,
        python_state=[state for variant in variants for state in variant.captured.notes.python_state],
        outputs=[name if kind in ("tensor", "number") else None for kind, name in trees.leaves(signature.result)],
        written=[port.name for port in signature.inputs if port.mutated],
        variants={each.captured.program: each.serves for each in variants[1:]},
    )


def _size_range(variants: Sequence[Lowered], signature: Signature) -> SizeRange:
    def unmet_guard(lengths: Lengths) -> str | None:
        unmet = [each.domain.unmet(lengths) for each in variants]
        return f"the model was traced for sizes where {unmet[0].text}" if unmet[0] and all(unmet) else None

    return SizeRange(
        signature.axes, unmet_guard, [lengths for each in variants[1:] for lengths in each.domain.lengths_to_verify()]
    )


def _fast_path_differs(oracle: EagerReference, answers: list[ReferenceResult]) -> bool:
    layers = [layer for subject in oracle.entries.values() for layer in subject.eager.modules()]
    if not any(isinstance(layer, torch.nn.TransformerEncoder) and layer.use_nested_tensor for layer in layers):
        return False
    # As invented ones, samples that the fast path refuses are left out rather than raised.
    samples = [[replace(answer.sample, origin="synthetic")] for answer in answers]
    with warnings.catch_warnings(action="ignore"):  # torch warns that its nested tensors are a prototype.
        fast, refused = replace(oracle, fast_path=True).run(samples)
    return (
        not refused
        and Comparator(oracle, answers, Tolerance()).compare([each.values for each in fast]).fault is not None
    )


def questions_for(written: GeneratedSources, given: Sequence[Sample]) -> TestCases:
    """Raises InputError if the build would refuse one of the user's samples, or eager does."""
    entries = {
        entry: (list(variants_of(entry, written.entries).values()), signature)
        for entry, signature in written.signatures.items()
    }
    oracle = EagerReference({entry: _subject(*parts) for entry, parts in entries.items()})
    if any(each.generator for each in written.entries.values()):
        oracle = replace(oracle, make_rng_scope=lambda: BuildRandomNumbers().run)
    ranges = {entry: _size_range(*parts) for entry, parts in entries.items()}
    for sample in given:
        if reason := ranges[sample.entry].refusal(ranges[sample.entry].lengths_of(sample.inputs)):
            raise InputError(f"{sample} does not fit the build: {reason}; resize it, or change --dynamic")
    queues, skipped = [], []
    for entry in entries:
        sizes, excluded = ranges[entry].choices()
        queues.append(sample_candidates(entry, written.entries[entry].captured.inputs, sizes))
        skipped += excluded if entry == UNNAMED_ENTRY else [f"{entry}: {line}" for line in excluded]
    sequences = []
    for samples in filter(None, [round_robin(queues), [[sample] for sample in given]]):
        answers, refused = oracle.run(samples)
        sequences.append(answers)
        skipped += refused
    notes = (_FAST_PATH_NOTE,) if _fast_path_differs(oracle, sequences[0]) else ()
    seeded = seeded_calls(written, oracle, ranges)
    return TestCases(
        oracle=oracle, ranges=ranges, sequences=sequences, seeded=seeded, skipped=tuple(skipped), notes=notes
    )
