"""What the legacy ONNX exporter makes of a whole module that there is no exported program of."""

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
from opcarve.operators.catalog.targets.onnx_legacy import by_registry, of_operator
from opcarve.operators.probe import Findings
from opcarve.operators.vendors.onnx import exporters
from opcarve.operators.vendors.reasons import reason_for

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)|^(.*)\((\d+)\): ', re.MULTILINE)
"""A frame of a node's source range, as scripting and as tracing write it."""
_FROZEN = "tracing keeps the value that this has on the examples, so the file is wrong on inputs that would change it"


def _site(source_range: str) -> Site:
    innermost_first = [(found[1] or found[3], int(found[2] or found[4])) for found in _FRAME.finditer(source_range)]
    file, line = model_frame(reversed(innermost_first)) or (None, None)
    return Site(file, line, "")


def _unlisted(nodes: Iterable[tuple[str, str]], opset: int, evidence: Evidence) -> tuple[Gap, ...]:
    sites: dict[str, dict[Site, None]] = {}
    for name, source_range in nodes:
        if not name.startswith("prim::") and not by_registry(name, opset).ok and not of_operator(name, opset).ok:
            sites.setdefault(name, {})[_site(source_range)] = None
    return tuple(Gap(name, "convert", by_registry(name, opset).reason, evidence, tuple(sites[name])) for name in sites)


def _frozen_values(caught: Iterable[warnings.WarningMessage], evidence: Evidence) -> tuple[Gap, ...]:
    """The lines at which the tracer turned a tensor into a Python value, such as a branch's condition."""
    sites = [
        Site(warning.filename, warning.lineno, "")
        for warning in caught
        if warning.category.__name__ == "TracerWarning"
        and str(warning.message).startswith("Converting a tensor")
        and is_model_code(warning.filename)
    ]
    return (Gap(WHOLE_MODEL, "wrong", _FROZEN, evidence, tuple(dict.fromkeys(sites))),) if sites else ()


def judge(source: EagerModel, ranges: Ranges, path: Path, opset: int, *, quick: bool) -> Findings:
    """The exporter stops at its first refusal, so the trace is searched for all the operators that it does not list."""
    evidence: Evidence = "declared" if quick else "converted"
    module, tensors = exporters.legacy_form(source.module, source.args, source.kwargs)
    refusal = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with in_onnx_export():
                gaps = _unlisted(traced_nodes(module, tensors), opset, evidence)
        except Exception as error:
            gaps, refusal = (), reason_for(error)
        if not quick:
            try:
                exporters.export_legacy_module(source, ranges, path, opset)
                exporters.validate(path)
                gaps, refusal = (), None
            except Exception as error:
                refusal = reason_for(error)
    if refusal and not any(gap.op in refusal for gap in gaps):
        gaps += (Gap(WHOLE_MODEL, "convert", refusal, evidence, ()),)
    return Findings(evidence, gaps, _frozen_values(caught, evidence))
