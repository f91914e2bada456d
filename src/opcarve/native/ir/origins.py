"""Where in the model something comes from."""

from dataclasses import dataclass

from opcarve.common.records.verdicts import Site


@dataclass(frozen=True)
class Origin:
    """The call of the model that something was derived from."""

    op: str
    site: Site
