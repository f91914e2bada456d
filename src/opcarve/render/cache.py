"""This module prints the result of `opcarve cache`."""

from opcarve.common.records.cache import CacheContents
from opcarve.render.formatting import byte_size
from opcarve.render.terminal import console, print_line, print_title, table


def print_cache(contents: CacheContents) -> None:
    """Print the cache's folder, the size of each section, and how much was cleared."""
    print_title(contents.folder)
    rows = [
        (section.name, section.entries, byte_size(section.bytes), byte_size(section.max_bytes))
        for section in contents.sections
    ]
    console().print(table(rows, ("section", "entries", "size", "limit"), right=(1, 2, 3)))
    if contents.removed_bytes is not None:
        print_line(f"cleared {byte_size(contents.removed_bytes)}")
