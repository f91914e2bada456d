"""Makes names from a user's model safe as C text, and keeps lines of C to a readable width."""

import re
from collections.abc import Iterable, Iterator

WIDTH = 120
_RESERVED = frozenset(
    re.findall(
        r"\w+",
        """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl complex concept const
        consteval constexpr constinit context continue decltype default delete do double else enum errno explicit export
        extern false float for friend goto if imaginary inline int linux long mutable namespace new noexcept not not_eq
        nullptr operator or or_eq private protected public register requires restrict return short signed sizeof static
        stderr stdin stdout struct switch template this thread_local throw true try typedef typeid typename typeof union
        unix unsigned using virtual void volatile while xor xor_eq""",
    )
)
_BREAK = re.compile(r"(?<=[,:]) ")
"""A line of code may break after a comma, or after a case's label."""
_NOT_PLAIN_CODE = re.compile(r'^[#*]|"|/\*|//|\\$')
"""Finds a directive, a comment, a string or a continued line, in which a break could change the meaning."""


def identifier(name: str) -> str:
    """Return a form of the name that C and C++ take, and that no common macro claims."""
    plain = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "tensor"
    if plain[0].isdigit():
        plain = f"tensor_{plain}"
    is_taken = plain in _RESERVED or plain.endswith(("_t", "_cast", "_assert")) or plain.startswith("co_")
    return f"{plain}_" if is_taken else plain


def _escaped(byte: int) -> str:
    is_plain = ord(" ") <= byte <= ord("~") and byte not in b'"\\?'  # A question mark could begin a trigraph.
    return chr(byte) if is_plain else f"\\{byte:03o}"


def string(text: str) -> str:
    """Return the text as a string literal."""
    return '"' + "".join(map(_escaped, text.encode(errors="replace"))) + '"'


def comment(text: object) -> str:
    """Return a form of the text that cannot end a comment, begin one, or continue its line."""
    plain = re.sub(r"[^ -~]|[\\?]", "_", str(text))
    return re.sub(r"\*(?=/)|/(?=\*)", lambda match: match.group() + " ", plain)


def packed_lines(items: Iterable[str], width: int) -> Iterator[str]:
    """Yield lines that hold as many of the items as fit, with a space between them. No item is split."""
    line = ""
    for item in items:
        if line and len(line) + 1 + len(item) > width:
            yield line
            line = ""
        line = f"{line} {item}" if line else item
    yield line


def _wrapped(line: str) -> str:
    code = line.lstrip()
    if len(line) <= WIDTH or _NOT_PLAIN_CODE.search(code):
        return line
    indent = " " * (len(line) - len(code))
    continuation = indent if code.startswith(("{", "case ")) else indent + "    "
    return indent + f"\n{continuation}".join(packed_lines(_BREAK.split(code), WIDTH - len(continuation)))


def wrap_c(source: str) -> str:
    """Break the lines of C that are too long, where they hold nothing but code."""
    return "\n".join(map(_wrapped, source.split("\n")))
