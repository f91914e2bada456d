"""The names that a package may have."""

from hypothesis import given
from hypothesis import strategies as st

import opcarve
from opcarve.shipping.names import checked_name

NAMES = st.text(max_size=30) | st.sampled_from(["json", "numpy", "class", "fs", "3d", "a" * 300])


@given(NAMES, st.sampled_from(["wheel", "npm"]))
def test_a_refused_name_comes_with_one_that_would_do(name, kind):
    try:
        assert checked_name(name, kind) == name and name.isascii() and " " not in name
    except opcarve.InputError as error:
        suggestion = str(error).rpartition("--name ")[2]
        assert checked_name(suggestion, kind) == suggestion
