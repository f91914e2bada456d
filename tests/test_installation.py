"""What an installation holds, and what works before torch is imported. tests/sweeps/installation.py installs it."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/opcarve"


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "src/opcarve", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("opcarve/")}
    assert packed == {str(path.relative_to(package.parent)) for path in package.rglob("*") if path.is_file()}
    assert {"opcarve/py.typed", "opcarve/native/csrc/simd/simd.h"} <= packed


def test_every_dependency_is_imported():
    nodes = [node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 0}
    owners = packages_distributions()
    imported = {name.lower() for module in modules for name in owners.get(module.partition(".")[0], ())}
    imported.add("expecttest")  # torch's OpInfo imports it without declaring it.
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", requirement)[0] for requirement in declared} <= imported


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["build", "--help"]], ids=" ".join)
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "opcarve", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "typer" in imported and not imported & {"torch", "numpy", "sympy", "rich", "jinja2", "yaml"}


@pytest.mark.parametrize(("typed", "offered"), [("opcarve bu", "build"), ("opcarve check demo --qu", "--quick")])
def test_bash_completes_commands_and_options(typed, offered):
    script = f"""
        source <(opcarve --show-completion; true)
        COMP_WORDS=({typed}) COMP_CWORD={len(typed.split()) - 1}
        _opcarve_completion opcarve
        echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == [offered]
