"""The formats in which a corpus is read and written, by the suffixes of their files."""

import os
from pathlib import Path

from opcarve.errors import InputError

INPUT_FORMATS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".txt": "lines",
    "": "lines",
}
OUTPUT_SUFFIXES = (".parquet", ".jsonl", ".csv", ".tsv", ".npy")
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_ARRAY_SUFFIXES = (".npz", ".npy")
_ARRAY_MAGIC = (b"PK\x03\x04", b"\x93NUM")


def format_suffix(path: Path) -> str:
    """Return the suffix that says a file's format, which is the one before that of its compression."""
    return (Path(path.stem) if path.suffix.lower() in CODECS else path).suffix.lower()


def input_format(path: Path) -> str:
    """Return the format of a file that holds a corpus, or refuse one that has none of them."""
    suffix = format_suffix(path)
    is_compressed = path.suffix.lower() in CODECS
    if suffix not in INPUT_FORMATS or (is_compressed and INPUT_FORMATS[suffix] == "parquet"):
        raise InputError(
            f"{path} is not named as a corpus is; give a .parquet, .csv, .tsv or .jsonl file, a .txt file with a text "
            "on each line, or a folder of pictures or recordings"
        )
    return INPUT_FORMATS[suffix]


def holds_arrays(path: Path) -> bool:
    """Return whether a file is one of NumPy's, by its suffix, or by its first bytes if it is not named as a corpus."""
    suffix = format_suffix(path)
    if suffix in _ARRAY_SUFFIXES:
        return True
    if (suffix and suffix in INPUT_FORMATS) or not os.path.isfile(path):  # noqa: PTH113 - Path raises on long names.
        return False
    with path.open("rb") as file:
        return file.read(4) in _ARRAY_MAGIC
