"""This module holds `explain`, which gathers all that is known of one operator."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opcarve.api.census import Extensions, extension_names
from opcarve.common.records.census import Operator
from opcarve.common.records.explain import Dispatch, Explanation, Overload
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private import dispatcher
from opcarve.common.torch_private.schemas import all_schemas
from opcarve.errors import InputError
from opcarve.operators.catalog.extensions import load_extensions
from opcarve.operators.checking.targets import named_handlers, why_skipped
from opcarve.operators.handlers import registry
from opcarve.operators.oplists.names import OperatorNames, suggestion
from opcarve.operators.plan import Handler
from opcarve.operators.probe import JudgesModel

log = logging.getLogger(__name__)

_PYTHON_PREFIX = re.compile(
    r"^(?:torch\.(?!ops\.))?(?:nn\.functional\.|F\.|Tensor\.|(?P<submodule>linalg|fft|special)\.)?"
)
_LONGEST_QUOTED_NAME = 80


def _without_python_prefix(text: str) -> str:
    """Return `relu` for `torch.nn.functional.relu`, and `linalg_inv` for `torch.linalg.inv`."""
    return _PYTHON_PREFIX.sub(lambda match: f"{match['submodule']}_" if match["submodule"] else "", text)


def _find_overloads(text: str, names: OperatorNames) -> tuple[str, list[str]]:
    """Return the usual spelling of what the user typed, and its overloads: all of them, unless one is named."""
    name = names.normalise(_without_python_prefix(text.strip()))
    if name is None:
        quoted = text[:_LONGEST_QUOTED_NAME]
        raise InputError(f"{quoted!r} is not an operator name; write it like aten::add.Tensor, or add")
    if "." in name or text.strip().endswith(".default"):
        overloads = [name] if name in names.known else []
    else:
        overloads = sorted(overload for overload in names.known if overload.partition(".")[0] == name)
    if not overloads:
        advice = suggestion(names.nearest(name))
        if name.partition("::")[0] not in names.namespaces:
            advice += " (an extension's operator needs --import or --load-library)"
        raise InputError(f"there is no operator {name}; {advice}")
    return name, overloads


def _chosen_targets(targets: str | Iterable[str] | None) -> tuple[dict[str, Handler], dict[str, str]]:
    """Return the handlers to consult, and the reason for skipping each other one.

    A handler that only runs models, or that compares a whole model with a file, is consulted only if it is named.
    """
    if targets is not None:
        return named_handlers(targets), {}
    available, skipped = [], {}
    for handler in registry.handlers():
        if getattr(handler, "runs_only", False) or isinstance(handler, JudgesModel):
            continue
        if reason := why_skipped(handler.name):
            skipped[handler.name] = reason
        else:
            available.append(handler.name)
    return named_handlers(available), skipped


def _support(overloads: Sequence[str], handlers: Mapping[str, Handler]) -> dict[str, dict[str, Verdict]]:
    """Return each target's verdict on those of the overloads that have a schema."""
    from opcarve.operators.catalog.overloads import overload_named
    from opcarve.operators.catalog.support_table import support_of

    if not (overloads and handlers):
        return {}
    log.info("consulting %s", ", ".join(handlers))
    defined = [overload for overload in overloads if overload_named(overload)]
    return dict(zip(defined, support_of(defined, handlers, log.isEnabledFor(logging.DEBUG)), strict=True))


def _describe(op: str, operator: Operator, dispatch: dict[str, Dispatch], verdicts: dict[str, Verdict]) -> Overload:
    from opcarve.capture.export.tracing import quiet_torch
    from opcarve.operators.catalog.decompositions import decomposition_of
    from opcarve.operators.catalog.overloads import overload_named

    with quiet_torch():
        overload = overload_named(op)
        decomposition = decomposition_of(op, operator)
    return Overload(
        op=op,
        schema=operator.schema,
        source=operator.source,
        tags=tuple(sorted({tag.name for tag in overload.tags})) if overload else (),
        registrations=operator.kernels,
        dispatch=dispatch,
        decomposition=decomposition,
        targets=verdicts,
    )


def explain(
    op: Any, *, targets: str | Iterable[str] | None = None, imports: Extensions = (), libraries: Extensions = ()
) -> Explanation:
    """Describe an operator's overloads: their schemas, tags, kernels, decompositions and support on each target.

    `op` is `torch.ops.aten.add` itself, or a name such as `aten::add.Tensor`, `torch.add` or `add`. Without an overload
    it stands for all of them. An unknown name raises `InputError`, which suggests the nearest ones.

    The dispatcher is that of this process, after it has loaded the shared `libraries` and imported the modules or
    `.py` files in `imports`. By default every installed target is consulted, and each imports its tools, so naming a
    few `targets`, or none with `targets=[]`, is faster.
    """
    handlers, skipped = _chosen_targets(targets)
    load_extensions(extension_names(imports), extension_names(libraries))
    schemas = all_schemas()
    name, overloads = _find_overloads(str(op), OperatorNames([*schemas, *dispatcher.operator_names()]))

    # The dispatcher is read before anything else is imported, since the targets' tools register kernels of their own.
    registered, torchscript_only = {}, []
    for overload in overloads:
        if operator := dispatcher.registrations(overload):
            registered[overload] = operator, dispatcher.computed_table(overload)
        else:
            torchscript_only.append(str(schemas[overload]))

    support = _support(list(registered), handlers)
    described = [
        _describe(overload, operator, dispatch, support.get(overload, {}))
        for overload, (operator, dispatch) in registered.items()
    ]
    return Explanation(name, tuple(described), tuple(torchscript_only), skipped)
