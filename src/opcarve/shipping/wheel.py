"""Writes a build as a wheel, which needs neither opcarve nor torch.

PACKAGE/__init__.py     `load()`, and the model's class
PACKAGE/build/          the library, the weights, the manifest and the task's files
PACKAGE/_opcarve/       unchanged copies of the modules that run them
"""

import json
import mmap
import stat
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipInfo

from packaging.requirements import Requirement
from wheel.wheelfile import WheelFile

import opcarve
from opcarve.common.files import cannot_write, replacing, scratch_folder
from opcarve.common.records import manifest as manifest_file
from opcarve.common.records.redaction import redacted
from opcarve.common.task_registry import Task
from opcarve.errors import InputError
from opcarve.runtime import tasks
from opcarve.shipping.annotations import method_stubs
from opcarve.shipping.contents import Contents, Packaged, render
from opcarve.shipping.glibc import oldest_glibc
from opcarve.shipping.isa_levels import lacks_lower_levels, with_lower_levels
from opcarve.shipping.names import module_name

_OPCARVE = Path(opcarve.__file__).parent
_MODULES_THAT_RUNTIME_IMPORTS = (
    "errors.py",
    "common/compare.py",
    "common/extras.py",
    "common/paths.py",
    "common/task_registry.py",
    "common/records/manifest.py",
    "common/records/task.py",
)
_RUNTIME_MODULES_OF_COMMANDS = ("answers.py", "checksums.py", "npz.py")
"""Only `opcarve build`, `verify` and `run` use these."""
_EMPTY_PACKAGES = ("__init__.py", "common/__init__.py", "common/records/__init__.py")
_PRIVATE_MANIFEST_FIELDS = ("model", "kernels", "weights", "tensors", "choices")
"""These name the model's path, its source lines and its modules, and running it needs none of them."""
_PYPI_FILE_BYTES = 100 << 20


class _ReproducibleWheel(WheelFile):  # type: ignore[misc]
    """A wheel whose members, RECORD included, all have one date and mode, so that one build gives one file."""

    def writestr(self, name: str, content: str | bytes | mmap.mmap, compress_type: int = ZIP_DEFLATED) -> None:
        member = ZipInfo(name)  # It is dated 1980-01-01.
        member.external_attr = (stat.S_IFREG | 0o644) << 16
        super().writestr(member, content, compress_type)

    def add_file(self, name: str, source: Path) -> None:
        """Add a copy of a file."""
        if source.suffix != ".weights":
            self.writestr(name, source.read_bytes())
            return
        # `WheelFile.write` would read the weights into memory whole. They hardly shrink, and are slow to deflate.
        with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as weights:
            self.writestr(name, weights, ZIP_STORED)


def write_wheel(contents: Contents, out: Path) -> Packaged:
    """Write the wheel into the folder `out`."""
    target = contents.manifest["target"]
    if not target.endswith("-linux"):
        remedy = "use --format npm" if target == "wasm32" else "build again for Linux"
        raise InputError(f"a wheel holds a build for Linux, and {contents.folder} is for {target}; {remedy}")
    if not lacks_lower_levels(contents):
        return _write_archive(contents, out)
    try:
        with scratch_folder(out) as scratch:
            return _write_archive(with_lower_levels(contents, scratch), out)
    except OSError as error:
        raise cannot_write(out, error) from error


def _write_archive(contents: Contents, out: Path) -> Packaged:
    task = tasks.registered_task(contents.task, contents.folder) if contents.task else None
    package = module_name(contents.name)
    requirements = _requirements(contents, task)
    tag = f"py3-none-{_platform_tag(contents)}"
    path = out / f"{package}-{contents.version}-{tag}.whl"
    with replacing(path) as draft:
        named_draft = draft.with_name(path.name)  # `WheelFile` reads the project and its version from the file's name.
        with _ReproducibleWheel(named_draft, "w") as archive:
            _add_build(archive, package, contents)
            _add_python(archive, package, contents, task)
            description = render(
                "METADATA",
                contents=contents,
                package=package,
                task=task,
                requirements=requirements,
                extras=_extras(task),
            )
            archive.writestr(f"{archive.dist_info_path}/METADATA", description)
            archive.writestr(f"{archive.dist_info_path}/WHEEL", render("WHEEL", tag=tag))
        named_draft.replace(draft)
    return Packaged(path=path, requires=requirements, notes=tuple(_notes(path, contents.manifest["cpu"])))


def _platform_tag(contents: Contents) -> str:
    major, minor = oldest_glibc(contents.folder / f"lib{contents.prefix}.so")
    architecture = contents.manifest["target"].removesuffix("-linux")
    return f"manylinux_{major}_{minor}_{architecture}"


def _with_versions(name: str) -> str:
    """Return a requirement of a distribution, at the versions that opcarve itself asks for."""
    declared = map(Requirement, metadata.requires("opcarve") or [])
    versions = {requirement.name.lower(): requirement.specifier for requirement in declared}
    return f"{name}{versions.get(name, '')}"


def _requirements(contents: Contents, task: Task | None) -> tuple[str, ...]:
    """Return the wheel's dependencies."""
    names = ["numpy"]
    if task is not None:
        names += tasks.network_class(task).required_packages(contents.task_settings())
    return tuple(map(_with_versions, names))


def _extras(task: Task | None) -> dict[str, str]:
    """Return the requirement of each extra that the wheel offers."""
    packages = tasks.network_class(task).optional_packages if task else {}
    return {extra: _with_versions(name) for extra, name in packages.items()}


def _add_build(archive: _ReproducibleWheel, package: str, contents: Contents) -> None:
    for name in contents.runtime_files():
        archive.add_file(f"{package}/build/{name}", contents.folder / name)
    manifest = redacted(contents.manifest)
    public = {field: value for field, value in manifest.items() if field not in _PRIVATE_MANIFEST_FIELDS}
    archive.writestr(f"{package}/build/{manifest_file.FILE}", json.dumps(public))


def _add_python(archive: _ReproducibleWheel, package: str, contents: Contents, task: Task | None) -> None:
    methods = method_stubs(manifest_file.signatures_of(contents.manifest))
    archive.writestr(f"{package}/__init__.py", render("package.py", contents=contents, task=task, methods=methods))
    archive.writestr(f"{package}/py.typed", "")
    for name in _EMPTY_PACKAGES:
        archive.writestr(f"{package}/_opcarve/{name}", "")
    for module in runtime_modules(task):
        archive.add_file(f"{package}/_opcarve/{module.relative_to(_OPCARVE).as_posix()}", module)


def runtime_modules(task: Task | None) -> list[Path]:
    """Return the source files of opcarve that a wheel for this task carries."""
    shared = [_OPCARVE / name for name in _MODULES_THAT_RUNTIME_IMPORTS]
    runtime = [path for path in (_OPCARVE / "runtime").glob("*.py") if path.name not in _RUNTIME_MODULES_OF_COMMANDS]
    return [*shared, *sorted(runtime), *tasks.source_files(task)]


def _notes(wheel: Path, cpus: str) -> Iterator[str]:
    """Yield what may surprise whoever publishes the wheel. `cpus` lists its CPUs from the lowest up, with commas."""
    lowest_cpu = cpus.partition(",")[0]
    _baseline, *higher_levels = manifest_file.X86_LEVELS
    if lowest_cpu in higher_levels:
        every_level = ",".join(manifest_file.X86_LEVELS)
        yield f"it refuses CPUs below {lowest_cpu}; to serve them all, build with --cpu {every_level}"
    size = wheel.stat().st_size
    if size > _PYPI_FILE_BYTES:
        yield (
            f"it takes {size >> 20} MiB, and PyPI takes files of up to {_PYPI_FILE_BYTES >> 20} MiB unless a project "
            "asks for more; use another index, or build with --precision or --max-weights"
        )
