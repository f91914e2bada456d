"""Lower all the entries of a build, each with the variants that `coverage.py` finds for it, over one shared state."""

from collections.abc import Mapping

from opcarve.capture.model import Captured
from opcarve.capture.pipeline import export_with_shared_state
from opcarve.native.frontend.cache import FrontendCache
from opcarve.native.frontend.coverage import Coverage
from opcarve.native.frontend.lower import Lowered, lower
from opcarve.native.frontend.results import varying_results
from opcarve.native.frontend.state import State


def _variant_keys(entry: str, coverage: Coverage) -> list[str]:
    """Return the entry's name for its first variant, and `NAME#N` for the others. No entry's name has a `#`."""
    return [entry, *(f"{entry}#{number}" for number in range(1, len(coverage.domains)))]


def _lower_variants(
    entries: Mapping[str, Captured], coverages: Mapping[str, Coverage], cache: FrontendCache
) -> dict[str, Lowered]:
    graphs = dict(entries)
    for name, coverage in coverages.items():
        graphs |= zip(_variant_keys(name, coverage), [entries[name], *coverage.further_variants], strict=True)
    graphs = export_with_shared_state(graphs)
    state = State(map(cache.decomposed, graphs.values()))
    lowered = {}
    for name, coverage in coverages.items():
        keys = _variant_keys(name, coverage)
        varying = varying_results([graphs[key] for key in keys])
        for key, domain in zip(keys, coverage.domains, strict=True):
            lowered[key] = lower(graphs[key], cache.decomposed(graphs[key]), state, domain, varying)
            lowered[key].variant_of = None if key == name else name
    return {key: lowered[key] for key in graphs}


def lower_entries(entries: Mapping[str, Captured], cache: FrontendCache) -> dict[str, Lowered]:
    """Return each entry lowered under its name, followed by the further variants, whose `variant_of` names their entry.

    If any call is refused, no variants are looked for.
    """
    state = State(map(cache.decomposed, entries.values()))
    lowered = {name: lower(captured, cache.decomposed(captured), state) for name, captured in entries.items()}
    if any(entry.refusals for entry in lowered.values()):
        return lowered
    coverages = {name: cache.coverage(captured) for name, captured in entries.items()}
    if any(coverage.further_variants for coverage in coverages.values()):
        lowered = _lower_variants(entries, coverages, cache)
    else:
        for name, coverage in coverages.items():
            lowered[name].domain = coverage.domains[0]
    for name, coverage in coverages.items():
        lowered[name].holes = coverage.holes
        lowered[name].hole_free_ranges = coverage.hole_free_ranges
    return lowered
