"""Makes a build's test cases: the samples that it is run on, and what eager PyTorch gives for them."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from opcarve.common.progress import tracked
from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.common.scratch import USUAL_MEMORY_BYTES
from opcarve.errors import InputError
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.frontend.lower import Lowered, variants_of
from opcarve.native.frontend.signature import Signature
from opcarve.native.verify.random_numbers import BuildRandomNumbers
from opcarve.native.verify.stored_calls import SeededCall, seeded_calls
from opcarve.reference.comparison import Comparator
from opcarve.reference.eager import EagerReference, ReferenceEntry, ReferenceResult
from opcarve.reference.samples import round_robin
from opcarve.reference.sizes import Lengths, SizeRange, costly_axes_of
from opcarve.reference.synthetic import sample_candidates
from opcarve.reference.tolerance import Tolerance
from opcarve.runtime import trees

log = logging.getLogger(__name__)

_FAST_PATH_NOTE = (
    "under torch.no_grad(), eager's nn.TransformerEncoder gives zeros at padded positions; "
    "the build gives the values that eager computes there while it records gradients"
)


@dataclass(frozen=True, kw_only=True)
class TestCases:
    """TestCases holds the samples of one build with eager's results, and the reference that gave those."""

    reference: EagerReference
    ranges: Mapping[str, SizeRange]
    """The sizes that each entry takes."""
    sequences: list[list[ReferenceResult]]
    """The examples with their synthetic variations, and then any given samples. Each starts from the first state."""
    seeded: list[SeededCall]
    """The calls to store for `opcarve verify`. They start from the first state too, and cannot fail the build."""
    skipped: tuple[str, ...]
    """A line for each sample or size that was left out."""
    notes: tuple[str, ...]


def _reference_entry(variants: Sequence[Lowered], signature: Signature) -> ReferenceEntry:
    first, *further = variants
    return ReferenceEntry(
        program=first.captured.program,
        eager=first.captured.eager,
        python_state=[state for variant in variants for state in variant.captured.notes.python_state],
        outputs=[name if kind in ("tensor", "number") else None for kind, name in trees.leaves(signature.result)],
        written=[spec.name for spec in signature.inputs if spec.mutated],
        variants={variant.captured.program: variant.serves for variant in further},
    )


def _caches(sources: GeneratedSources) -> set[str]:
    """Return the inputs in which an extension that drives the entries keeps their state, such as a KV cache."""
    if not sources.settings.extension.drives_entries:
        return set()
    return {spec.name for signature in sources.signatures.values() for spec in signature.inputs if spec.mutated}


def _size_range(variants: Sequence[Lowered], signature: Signature) -> SizeRange:
    def unmet_guard(lengths: Lengths) -> str | None:
        unmet = [variant.domain.unmet(lengths) for variant in variants]
        return f"the model was traced for sizes where {unmet[0].text}" if unmet[0] and all(unmet) else None

    of_further_variants = [lengths for variant in variants[1:] for lengths in variant.domain.lengths_to_verify()]
    return SizeRange(signature.axes, unmet_guard, of_further_variants, costly_axes_of(variants[0].captured.inputs))


def _fast_path_differs(reference: EagerReference, expected: list[ReferenceResult]) -> bool:
    """Return whether eager gives other results when nn.TransformerEncoder may take its fast path."""
    layers = [layer for entry in reference.entries.values() for layer in entry.eager.modules()]
    if not any(isinstance(layer, torch.nn.TransformerEncoder) and layer.use_nested_tensor for layer in layers):
        return False
    # Marked as synthetic, a sample that the fast path refuses is left out and raises nothing.
    samples = [[replace(result.sample, origin="synthetic")] for result in expected]
    with warnings.catch_warnings(action="ignore"):  # torch warns that its nested tensors are a prototype.
        fast, refused = replace(reference, fast_path=True).run(samples)
    if refused:
        return False
    return Comparator(reference, expected, Tolerance()).compare([result.values for result in fast]).fault is not None


def make_test_cases(sources: GeneratedSources) -> TestCases:
    """Run eager PyTorch on the samples. A given sample that it or the build would refuse raises InputError."""
    log.info("running eager PyTorch")
    graphs, given = sources.graphs, sources.settings.samples
    entries, ranges = {}, {}
    for entry, signature in sources.signatures.items():
        variants = list(variants_of(entry, graphs).values())
        entries[entry], ranges[entry] = _reference_entry(variants, signature), _size_range(variants, signature)
    reference = EagerReference(entries, memory_bytes=USUAL_MEMORY_BYTES)
    if any(lowered.generator for lowered in graphs.values()):
        reference = replace(reference, make_rng_scope=lambda: BuildRandomNumbers().run)
    for sample in given:
        if reason := ranges[sample.entry].refusal(ranges[sample.entry].lengths_of(sample.inputs)):
            raise InputError(f"{sample} does not fit the build: {reason}; resize it, or change --dynamic")

    synthetic, skipped = [], []
    for entry in entries:
        sizes, excluded = ranges[entry].choices()
        synthetic.append(sample_candidates(entry, graphs[entry].captured.inputs, sizes, _caches(sources)))
        skipped += excluded if entry == UNNAMED_ENTRY else [f"{entry}: {line}" for line in excluded]
    sequences = []
    for samples in (round_robin(synthetic), [[sample] for sample in given]):
        if samples:
            expected, refused = reference.run(tracked("running eager PyTorch on", samples, "samples"))
            sequences.append(expected)
            skipped += refused
    notes = (_FAST_PATH_NOTE,) if _fast_path_differs(reference, sequences[0]) else ()
    seeded = seeded_calls(sources, reference, ranges)
    return TestCases(
        reference=reference, ranges=ranges, sequences=sequences, seeded=seeded, skipped=tuple(skipped), notes=notes
    )
