"""Names from a user's model as C text that stays text."""

import re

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


def identifier(name: str) -> str:
    """A name that C and C++ take, and that no common macro claims."""
    plain = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "tensor"
    plain = f"tensor_{plain}" if plain[0].isdigit() else plain
    return (
        f"{plain}_"
        if plain in _RESERVED or plain.endswith(("_t", "_cast", "_assert")) or plain.startswith("co_")
        else plain
    )


def string(text: str) -> str:
    """A string literal. `?` is escaped too, since it could begin a trigraph."""
    raw = text.encode(errors="replace")
    return (
        '"' + "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in raw) + '"'
    )


def comment(text: object) -> str:
    """Text that cannot end a comment, begin one, or continue its line."""
    plain = "".join(each if each.isascii() and each.isprintable() and each not in "\\?" else "_" for each in str(text))
    return re.sub(r"\*(?=/)|/(?=\*)", lambda match: match.group() + " ", plain)
