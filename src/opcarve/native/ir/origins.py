"""Lead from a step or a check back to the model's source."""

from dataclasses import dataclass

from opcarve.common.records.verdicts import Site


@dataclass(frozen=True)
class Origin:
    """The call of the model that a step was derived from: its operator and its line."""

    op: str
    site: Site
