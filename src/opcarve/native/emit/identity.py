"""Computes a build's identity, which a weights file must have for the library to open it.

It is a digest of the code that reads the weights, so it says where each tensor lies and how it is packed. It covers
neither their values nor the names of the model's lines and modules.
"""

import hashlib
import re

from opcarve.native.emit.sources import shipped_headers

LENGTH = 32
_FAULT_MESSAGES = re.compile(r"^static const char \*const faults\[\] = \{$.*?^\};$", re.MULTILINE | re.DOTALL)
_COMMENT_OR_SPACE = re.compile(r'(?P<string>"[^"\n]*")|/\*.*?\*/|\s+', re.DOTALL)
"""A string is matched so that it can be kept whole. `text.string` leaves no quotation mark inside one."""


def essential_code(source: str) -> str:
    """Return generated C without its comments, its spaces and the messages of its checks."""
    return _COMMENT_OR_SPACE.sub(r"\g<string>", _FAULT_MESSAGES.sub("", source))


def identity_of(kernels_source: str, interface_digest: str) -> str:
    """Return the identity of the build that has this NAME_kernels.c. It ends with the digest of its interface."""
    headers = shipped_headers([kernels_source])
    texts = essential_code(kernels_source), *(headers[path] for path in sorted(headers))
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[: LENGTH - len(interface_digest)] + interface_digest
