"""`explain`: all that is known of one operator."""

import logging
import re
from collections.abc import Iterable
from typing import Any

from opcarve.api.census import Extensions, names_in
from opcarve.common.records.explain import Explanation, Overload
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

_PYTHON_PREFIX = re.compile(r"^(?:torch\.(?!ops\.))?(?:nn\.functional\.|F\.|Tensor\.|(linalg|fft|special)\.)?")


def _matching(typed: str, names: OperatorNames) -> tuple[str, list[str]]:
    """The usual spelling, and the overloads that it stands for: all of them unless one is named."""
    name = names.normalise(_PYTHON_PREFIX.sub(lambda match: f"{match[1]}_" if match[1] else "", typed.strip()))
    if name is None:
        raise InputError(f"{typed[:80]!r} is not an operator name; write it like aten::add.Tensor, or add")
    exact = "." in name or typed.strip().endswith(".default")
    found = sorted(each for each in names.known if (each if exact else each.partition(".")[0]) == name)
    if not found:
        advice = suggestion(names.nearest(name))
        if name.partition("::")[0] not in names.namespaces:
            advice += " (an extension's operator needs --import or --load-library)"
        raise InputError(f"there is no operator {name}; {advice}")
    return name, found


def _chosen_targets(targets: str | Iterable[str] | None) -> tuple[dict[str, Handler], dict[str, str]]:
    """The handlers to consult, and why others were skipped. Those that judge a model by a file must be named."""
    if targets is not None:
        return named_handlers(targets), {}
    listed = (handler for handler in registry.handlers() if not getattr(handler, "runs_only", False))
    every = [handler.name for handler in listed if not isinstance(handler, JudgesModel)]
    skipped = {name: why for name in every if (why := why_skipped(name))}
    return named_handlers(name for name in every if name not in skipped), skipped


def explain(
    op: Any, *, targets: str | Iterable[str] | None = None, imports: Extensions = (), libraries: Extensions = ()
) -> Explanation:
    """Explain an operator of this process, given by name or as `torch.ops.aten.add`.

    `targets` narrows the targets that are consulted, each of which imports its tools.
    """
    chosen, skipped = _chosen_targets(targets)
    load_extensions(names_in(imports), names_in(libraries))
    schemas = all_schemas()
    name, overloads = _matching(str(op), OperatorNames([*schemas, *dispatcher.operator_names()]))
    # Read before the targets' tools are imported, since they register kernels of their own.
    registered = {each: found for each in overloads if (found := dispatcher.registrations(each))}
    tables = {each: dispatcher.computed_table(each) for each in registered}

    from opcarve.capture.export.tracing import quiet_torch
    from opcarve.operators.catalog.decompositions import decomposition_of
    from opcarve.operators.catalog.overloads import overload_named
    from opcarve.operators.catalog.support_table import support_of

    if chosen and registered:
        log.info("consulting %s", ", ".join(chosen))
    defined = [overload for overload in registered if chosen and overload_named(overload)]
    support = dict(zip(defined, support_of(defined, chosen, log.isEnabledFor(logging.DEBUG)), strict=True))
    explained = []
    with quiet_torch():
        for each, found in registered.items():
            overload = overload_named(each)
            tags = tuple(sorted({tag.name for tag in overload.tags})) if overload else ()
            decomposition = decomposition_of(each, found)
            explained.append(
                Overload(
                    op=each,
                    schema=found.schema,
                    source=found.source,
                    tags=tags,
                    registrations=found.kernels,
                    dispatch=tables[each],
                    decomposition=decomposition,
                    targets=support.get(each, {}),
                )
            )
    script_only = tuple(str(schemas[each]) for each in overloads if each not in registered)
    return Explanation(name, tuple(explained), script_only, skipped)
