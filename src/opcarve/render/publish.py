"""This module holds `opcarve.report`, which stands above `api` because its product is a page."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from opcarve.api.report import gather_report
from opcarve.benchmarking.peer import DEFAULT_PEERS
from opcarve.capture.model import Model
from opcarve.capture.request import ModelRequest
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
    """Check, build and time a model, and write all that was found to the HTML file `out`, if that is given.

    `model`, `args`, `kwargs`, `shapes`, `dynamic` and `entry` name the model, as `help(opcarve)` describes.

    `targets` and `quick` are as for `check`. `precision`, `max_weights` and `samples` are as for `build`, but the
    build is not kept. It is timed on `threads` threads, or with 0 on one for each core. `bench` also measures eager
    PyTorch and ONNX Runtime, and `against` names other peers, as for `opcarve.bench`.

    A model that has gaps, or that does not build, still gets its page, and the result's `ok` is then false.
    """
    if out is not None:
        check_destination(out)
    if bench and not against:
        against = DEFAULT_PEERS
    result = gather_report(
        ModelRequest(model, args, kwargs, shapes, dynamic, entry),
        targets=targets,
        quick=quick,
        against=against,
        threads=threads,
        precision=precision,
        max_weights=max_weights,
        samples=samples,
    )
    if out is not None:
        write_page(result, out)
    return result
