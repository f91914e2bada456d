"""Compiled kernels are reused, and never in place of what another source, flag or compiler would give."""

import ctypes
import itertools
import os
import shutil

import pytest

from opcarve.common.cache import Cache
from opcarve.errors import InputError
from opcarve.native.toolchain import object_cache
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import runnable_cpus

CPUS = runnable_cpus()


class Project:
    """A project is the least that a toolchain compiles, with a `cc` that logs its commands."""

    def __init__(self, root):
        self._root, self._numbers = root, itertools.count()
        self.compiler, self._log, self._system = root / "bin/cc", root / "log", shutil.which("cc")
        self.compiler.parent.mkdir()
        self.set_compiler()

    def set_compiler(self, flags=""):
        self.compiler.write_text(f'#!/bin/sh\necho "$@" >> {self._log}\nexec {self._system} {flags} "$@"\n')
        self.compiler.chmod(0o755)

    def build(self, value="1", cpu=CPUS[0]):
        """Return what the kernels answer, and whether the compiler was given them."""
        (folder := self._root / str(next(self._numbers))).mkdir()
        (folder / "opcarve").mkdir()
        (folder / "opcarve/value.h").write_text(f"#ifndef VALUE\n#define VALUE {value}\n#endif\n")
        answer = '__attribute__((visibility("default"))) int answer(void) { return VALUE; }'
        (folder / "m_kernels.c").write_text(f'#include "opcarve/value.h"\n{answer}\n')
        (folder / "m.c").write_text("int unused;\n")
        (folder / "m_run.c").write_text("int main(void) { return 0; }\n")
        self._log.write_text("")
        find_toolchain().compile(folder, "m", cpu)
        return ctypes.CDLL(folder / "libm.so").answer(), "m_kernels.c" in self._log.read_text()


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", f"{project.compiler.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OPCARVE_CACHE_DIR", str(tmp_path / "cache"))
    toolchain = type(find_toolchain())  # The tests' own sharing of objects would hide what is compiled.
    monkeypatch.setattr(toolchain, "_compile_unit", toolchain._compile_unit.__wrapped__)
    assert project.build() == (1, True)
    return project


def test_kernels_are_compiled_again_only_if_a_header_a_flag_or_the_compiler_has_changed(project):
    assert project.build() == (1, False)
    assert project.build(value="2") == (2, True)
    assert project.build(cpu=CPUS[-1]) == (1, len(CPUS) > 1)
    project.set_compiler("-DVALUE=3")
    assert project.build() == (3, True)


def test_a_compiler_that_cc_names_is_always_run(project, monkeypatch):
    monkeypatch.setenv("CC", str(project.compiler))
    assert project.build() == (1, True)


def test_a_damaged_entry_is_compiled_again(project):
    (entry,) = Cache(object_cache.SECTION).entries()
    entry.path.write_text(entry.path.read_text().replace("AAAA", "AAAB", 1))
    assert project.build() == (1, True)
    assert project.build() == (1, False)


def test_the_cache_does_not_hide_a_compiler_that_has_broken(project, tmp_path):
    (flags := tmp_path / "flags").write_text("")
    project.set_compiler(f"@{flags}")
    assert [project.build(), project.build()] == [(1, True), (1, False)]
    flags.write_text("-include /no/such/header.h")
    with pytest.raises(InputError, match=r"failed: .*/no/such/header\.h"):
        project.build()
