"""Long lines of generated C are broken only where that cannot change their meaning."""

import pytest

from opcarve.native.emit.text import WIDTH, wrap_c

ARGUMENTS = ", ".join(f"argument{number}" for number in range(30))


def test_a_long_line_breaks_after_commas_and_keeps_its_tokens():
    line = f"    call({ARGUMENTS});"
    first, *rest = wrap_c(line).splitlines()
    assert rest and all(len(part) <= WIDTH for part in (first, *rest))
    assert first.startswith("    call(") and all(part.startswith("        argument") for part in rest)
    assert " ".join([first, *rest]).split() == line.split()


@pytest.mark.parametrize("form", ["#define ALL {}", '    "{}",', "    // {}", "    x; /* {} */", "    f({}); \\"])
def test_a_directive_a_string_or_a_comment_stays_whole(form):
    assert wrap_c(form.format(ARGUMENTS)) == form.format(ARGUMENTS)
