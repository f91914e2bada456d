"""The cache's contents in the terminal."""

from opcarve.common.records.cache import CacheContents
from opcarve.render.terminal import byte_size, console, printable, table


def print_cache(contents: CacheContents) -> None:
    out = console()
    out.print(printable(contents.folder), style="bold", soft_wrap=True)
    rows = [(each.name, each.entries, byte_size(each.bytes), byte_size(each.max_bytes)) for each in contents.sections]
    out.print(table(rows, ("section", "entries", "size", "limit"), right=(1, 2, 3)))
    if contents.removed_bytes is not None:
        out.print(f"cleared {byte_size(contents.removed_bytes)}")
