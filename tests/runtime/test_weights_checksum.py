"""The C runtime's CRC-32, with which it checks the weights, is zlib's."""

import ctypes
import subprocess
import zlib

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from native.csrc.includes import INCLUDE_FLAGS

TASK_BYTES = 4 << 20
DATA = np.random.default_rng(0).integers(0, 2**63, 3 * TASK_BYTES // 8).view(np.uint8)
SOURCE = """
#define _GNU_SOURCE
#include "checksum.h"
uint32_t checksum(const char *bytes, size_t length, int threads) {
    oc_pool *pool = threads > 1 ? oc_pool_create(threads) : NULL;
    const uint32_t crc = oc_crc32(bytes, length, pool);
    oc_pool_release(pool);
    return crc;
}
"""


@pytest.fixture(scope="module")
def checksum(tmp_path_factory):
    library = tmp_path_factory.mktemp("checksum") / "checksum.so"
    command = ["cc", "-Os", "-shared", "-fPIC", *INCLUDE_FLAGS, "-xc", "-", "-pthread", "-o", library]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    function = ctypes.CDLL(str(library)).checksum
    function.restype, function.argtypes = ctypes.c_uint32, (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


@given(st.integers(0, 2), st.integers(0, 40_000), st.integers(1, 3))
@example(0, 0, 1)
@example(0, 300 * 16, 1)
@example(0, 301 * 16, 1)
@example(0, 1024 * 16, 1)
@example(2, 0, 2)
def test_it_is_zlibs_at_any_length_on_any_number_of_threads(checksum, whole_tasks, more_bytes, threads):
    length = whole_tasks * TASK_BYTES + more_bytes
    assert checksum(DATA.ctypes.data, length, threads) == zlib.crc32(DATA[:length])
