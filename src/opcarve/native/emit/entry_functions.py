"""The C that picks an entry's variant for the present sizes."""

import functools
import operator
from collections.abc import Mapping

import torch

from opcarve.native.emit.body import Bindings, Body
from opcarve.native.frontend.domain import Domain
from opcarve.native.ir.values import constant

_NO_VARIANT = (
    "the build has no code for these sizes; "
    'the model itself refuses them, unless they are among the "holes" in manifest.json'
)


def choose_body(domains: Mapping[int, Domain], faults: list[str]) -> str | None:
    """Returns the number of the first domain that has the sizes, or else -1 less the place of a message in `faults`.

    None if there is nothing to choose or refuse.
    """
    (first, own), *others = domains.items()
    if not own.conditions:
        return None
    body = Body(Bindings(), sizes="sizes")

    def refusal(message: str) -> str:
        faults.append(message)
        return f"return {-len(faults)};"

    for condition in own.conditions:
        if all(condition.text in {other.text for other in domain.conditions} for _, domain in others):
            message = f"the model was traced for sizes where {condition.text}; {condition.remedy}"
            body.line(f"if (!{body.scalar(condition.holds)}) {refusal(message)}")
    if not others:
        body.line(f"return {first};")
        return body.text()
    for number, domain in domains.items():
        holds = functools.reduce(operator.and_, (each.holds for each in domain.conditions), constant(True, torch.bool))
        body.line(f"if ({body.scalar(holds)}) return {number};")
    body.line(refusal(_NO_VARIANT))
    return body.text()
