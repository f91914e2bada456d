"""`opcarve.report`. It is the one public function whose product is a rendering, so it stands above `api`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from opcarve.api.report import gather
from opcarve.benchmarking.peer import DEFAULT_PEERS
from opcarve.capture.model import Model
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.common.records.report import Report
from opcarve.reference.user_samples import Samples
from opcarve.render.pages.page import check_destination, write_page


def report(
    model: Model,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    targets: str | Iterable[str] | None = None,
    quick: bool = False,
    bench: bool = False,
    against: str | Sequence[str] | None = None,
    threads: int = 0,
    precision: str = "float32",
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
    max_weights: int | str | None = None,
    samples: Samples | None = None,
) -> Report:
    """Check, build and time a model, and write all of it to the page `out`.

    `bench` adds the peers, and so does naming some in `against`. A model that has gaps or does not build still gets
    its page; `ok` is then False.
    """
    if out is not None:
        check_destination(out)
    result = gather(
        model,
        args,
        kwargs,
        targets=targets,
        quick=quick,
        against=against or (DEFAULT_PEERS if bench else None),
        threads=threads,
        precision=precision,
        max_weights=max_weights,
        samples=samples,
        shapes=shapes,
        dynamic=dynamic,
        entry=entry,
    )
    if out is not None:
        write_page(result, out)
    return result
