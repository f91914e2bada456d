"""Makes tiny models stay in their files, as only large ones do otherwise."""

import pytest

from opcarve.capture.sources import mapped_files, pretrained
from opcarve.capture.sources.weights import offload, shards
from opcarve.common import scratch
from opcarve.common.torch_private.mapped import MappedTensor


def map_everything(patch: pytest.MonkeyPatch):
    patch.setattr(pretrained, "MIN_MAPPED_MODEL", 0)
    patch.setattr(offload, "MIN_MAPPED_ELEMENTS", 1)
    patch.setattr(scratch, "MIN_SPILLED_BYTES", 1)
    patch.setattr(shards, "_MAX_BYTES_KEPT_MAPPED", 20_000)
    patch.setattr(mapped_files, "MIN_MAPPED_ARCHIVE_BYTES", 0)
    patch.setattr(mapped_files, "MIN_MAPPED_MEMBER_BYTES", 256)


def matrices_in_memory(model):
    """Return the names of the matrices that take memory."""
    matrices = {name: weight for name, weight in model.named_parameters() if weight.dim() > 1}
    assert matrices
    return [name for name, weight in matrices.items() if not isinstance(weight, MappedTensor) or weight.is_written]
