"""The sizes at which a build is verified."""

import pytest
import torch

from opcarve.common.records.manifest import DynamicAxis
from opcarve.reference.sizes import UNBOUNDED_ABOVE, SizeRange, costly_axes_of


@pytest.mark.parametrize(("width", "longest"), [(1000, 21), (1 << 19, 3)])
def test_an_unbounded_axis_is_tried_past_its_example_but_not_far_if_that_is_costly(width, longest):
    axis = DynamicAxis(name="pool:0", low=2, high=UNBOUNDED_ABOVE, example=2, slot=0, scale=1, offset=0)
    sizes = SizeRange([axis], lambda _: None, costly_axes=costly_axes_of({"pool": torch.empty(2, width), "count": 3}))
    assert max(lengths["pool:0"] for lengths in sizes.choices()[0]) == longest
