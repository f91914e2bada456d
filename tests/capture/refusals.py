"""This module catches a refusal, and checks that none of torch's jargon reaches the user in it."""

import re

import pytest

from opcarve.errors import InputError


def refusal(call, *args, **kwargs):
    """Return the message of the InputError that a call raises."""
    with pytest.raises(InputError) as caught:
        call(*args, **kwargs)
    assert not re.search(r"L\[|\.size\(\)|<string>|TORCH_LOGS|draft_export|\*args|:;", str(caught.value))
    return str(caught.value)
