"""Finds the legacy ONNX exporter's gaps in a whole module that `torch.export` cannot capture."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.sites import is_model_code, model_frame
from opcarve.capture.sizes import Ranges
from opcarve.common.records.check import WHOLE_MODEL
from opcarve.common.records.verdicts import Evidence, Gap, Site
from opcarve.common.torch_private.onnx_flag import in_onnx_export
from opcarve.common.torch_private.onnx_registries import traced_nodes
from opcarve.operators.catalog.targets.onnx_legacy import operator_verdict, registry_verdict
from opcarve.operators.probe import Findings
from opcarve.operators.vendors.onnx import exporters
from opcarve.operators.vendors.reasons import reason_for

_FRAME = re.compile(
    r'^\s*File "(?P<scripted_file>.*)", line (?P<scripted_line>\d+)|^(?P<traced_file>.*)\((?P<traced_line>\d+)\): ',
    re.MULTILINE,
)
"""It matches a frame of a node's source range, as scripting and as tracing write it."""
_FROZEN = "tracing keeps the value that this has on the examples, so the file is wrong on inputs that would change it"


def _site(source_range: str) -> Site:
    innermost_first = [
        (frame["scripted_file"] or frame["traced_file"], int(frame["scripted_line"] or frame["traced_line"]))
        for frame in _FRAME.finditer(source_range)
    ]
    file, line = model_frame(reversed(innermost_first)) or (None, None)
    return Site(file, line, "")


def _unlisted_operators(nodes: Iterable[tuple[str, str]], opset: int, evidence: Evidence) -> tuple[Gap, ...]:
    """Return a gap for each traced operator that the exporter does not take. A node is a name and a source range."""
    sites_by_name: dict[str, list[Site]] = {}
    for name, source_range in nodes:
        if not (name.startswith("prim::") or registry_verdict(name, opset).ok or operator_verdict(name, opset).ok):
            sites_by_name.setdefault(name, []).append(_site(source_range))
    return tuple(
        Gap(name, "convert", registry_verdict(name, opset).reason, evidence, tuple(dict.fromkeys(sites)))
        for name, sites in sites_by_name.items()
    )


def _frozen_values(caught: Iterable[warnings.WarningMessage], evidence: Evidence) -> tuple[Gap, ...]:
    """Return a remark with the lines at which the tracer turned a tensor into a Python value, as in a branch."""
    sites = [
        Site(warning.filename, warning.lineno, "")
        for warning in caught
        if warning.category.__name__ == "TracerWarning"
        and str(warning.message).startswith("Converting a tensor")
        and is_model_code(warning.filename)
    ]
    return (Gap(WHOLE_MODEL, "wrong", _FROZEN, evidence, tuple(dict.fromkeys(sites))),) if sites else ()


def find_gaps(source: EagerModel, ranges: Ranges, path: Path, opset: int, *, quick: bool) -> Findings:
    """Search the module's trace for operators that the exporter lacks, and unless `quick`, export it to `path`.

    The export alone would name only the first of them.
    """
    evidence: Evidence = "declared" if quick else "converted"
    module, tensors = exporters.legacy_form(source.module, source.args, source.kwargs)
    gaps: tuple[Gap, ...] = ()
    refusal = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with in_onnx_export():
                gaps = _unlisted_operators(traced_nodes(module, tensors), opset, evidence)
        except Exception as error:
            refusal = reason_for(error)
        if not quick:
            try:
                exporters.export_legacy_module(source, ranges, path, opset)
                exporters.validate(path)
            except Exception as error:
                refusal = reason_for(error)
            else:
                gaps, refusal = (), None
    if refusal and not any(gap.op in refusal for gap in gaps):
        gaps += (Gap(WHOLE_MODEL, "convert", refusal, evidence, ()),)
    return Findings(evidence, gaps, _frozen_values(caught, evidence))
