"""Compiler flags for a test that includes the shipped headers from where they lie in the source."""

from opcarve.native import headers

INCLUDE_FLAGS = sorted({f"-I{path.parent}" for path in headers.paths().values()})
