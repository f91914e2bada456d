import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

import opcarve  # noqa: F401 - before any test imports a package whose telemetry it turns off.
import programs
import speedups

os.environ.update(speedups.ENVIRONMENT, PATH=f"{programs.BIN}{os.pathsep}{os.environ['PATH']}")
speedups.collect_garbage_rarely()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_SLOW_FOLDERS = ("tasks", "docs", "operators", "api", "native", "shipping")


def pytest_collection_modifyitems(config, items):
    """The slow files go first, so that the workers finish together."""
    ranks = {name: rank for rank, name in enumerate(_SLOW_FOLDERS)}
    items.sort(key=lambda item: ranks.get(item.path.relative_to(config.rootpath / "tests").parts[0], len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def less_repeated_work(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    objects = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "objects"
    objects.mkdir(exist_ok=True)
    os.environ[speedups.OBJECTS] = str(objects)
    speedups.apply()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or writes the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPCARVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def checked_ir():
    """Every build that a test makes in this process has its IR checked after each pass."""
    from opcarve.native.ir.check import check
    from opcarve.native.passes.pipeline import watching

    with watching(lambda _, program: check(program)):
        yield


@pytest.fixture
def cli(monkeypatch, capfd):
    """Run the command in this process, which has torch imported already."""
    from opcarve.cli.app import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["opcarve", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(arguments, stop.value.code or 0, *capfd.readouterr())

    return run
