"""Puts the programs that the tests need, and that this machine lacks, into the virtual environment that runs this.

Debian's packages are unpacked there with those of their dependencies that the system does not have, so it needs no
root and changes nothing outside the environment. Each program gets a launcher beside the environment's Python.
"""

import hashlib
import io
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import urllib.request
from pathlib import Path

BIN = Path(sysconfig.get_path("scripts"))
ROOT = Path(sys.prefix, "debian")
CHROMIUMS = ("chromium", "chromium-browser", "google-chrome")

NPM = "https://registry.npmjs.org/npm/-/npm-10.9.2.tgz"
NPM_SHA256 = "5cd1e5ab971ea6333f910bc2d50700167c5ef4e66da279b2a3efc874c6b116e4"

DEBIAN = {
    "cmake": ("cmake", "usr/bin/cmake"),
    "curl": ("curl", "usr/bin/curl"),
    "gcc": ("gcc", "usr/bin/gcc"),
    "g++": ("g++", "usr/bin/g++"),
    "rustc": ("rustc", "usr/bin/rustc"),
    "qemu-x86_64": ("qemu-user", "usr/bin/qemu-x86_64"),
    "qemu-aarch64": ("qemu-user", "usr/bin/qemu-aarch64"),
    "qemu-system-arm": ("qemu-system-arm", "usr/bin/qemu-system-arm"),
    "chromium": ("chromium", "usr/lib/chromium/chromium"),  # /usr/bin/chromium is a script full of absolute paths.
}
"""Each program's package, and its file there."""


def is_missing(program):
    search = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return not any(shutil.which(name, path=search) for name in (CHROMIUMS if program == "chromium" else [program]))


def unpack(packages):
    with tempfile.TemporaryDirectory() as place:
        for folder in ("lists/partial", "archives/partial"):
            Path(place, folder).mkdir(parents=True)
        # The last line drops the system's hooks, which act on the system's own folders.
        Path(place, "apt.conf").write_text(
            f'Dir::State::lists "{place}/lists"; Dir::Cache "{place}"; Debug::NoLocking "true";\n'
            'APT::Sandbox::User "root"; Acquire::Languages "none";\n'
            "#clear APT::Update;\n"
        )
        apt = ["apt-get", "-qq", "--config-file", f"{place}/apt.conf"]
        subprocess.run([*apt, "update"], check=False)  # A source that fails may be one that is not needed.
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for package in Path(place).glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, ROOT], check=True)


def outside(path):
    """Where a path under ROOT would be, had its package been installed."""
    return Path("/", path.relative_to(ROOT))


def join_with_system():
    """The unpacked files expect the system's beside them."""
    # g++ looks for the C compiler's headers, objects and libraries in its own folder.
    for folder in ROOT.glob("usr/lib*/gcc/*/*"):
        for entry in outside(folder).glob("*"):
            if not os.path.lexists(folder / entry.name):
                (folder / entry.name).symlink_to(entry)
    for link in [path for path in ROOT.rglob("*") if path.is_symlink() and not path.exists()]:
        meant = Path(os.path.normpath(outside(link).parent / link.readlink()))
        link.unlink()
        link.symlink_to(meant if meant.exists() else ROOT / meant.relative_to("/"))


def environment():
    """What an unpacked program needs in order to find its libraries and fonts."""
    patterns = "lib/*-linux-gnu", "usr/lib/*-linux-gnu", "usr/lib/*-linux-gnu/pulseaudio"
    library_folders = [str(folder) for pattern in patterns for folder in ROOT.glob(pattern)]
    variables = {"LD_LIBRARY_PATH": os.pathsep.join(library_folders)}
    if (ROOT / "etc/fonts/fonts.conf").exists():  # The system has none, and this one names the system's folders.
        fonts = ROOT / "fonts.conf"
        folders = f"<dir>{ROOT}/usr/share/fonts</dir><dir>/usr/share/fonts</dir><cachedir>{ROOT}/font-cache</cachedir>"
        fonts.write_text(f"<fontconfig>{folders}</fontconfig>\n")
        variables["FONTCONFIG_FILE"] = str(fonts)
    return {name: value for name, value in variables.items() if value}


def write_launcher(program, file, variables):
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    (BIN / program).write_text("\n".join(["#!/bin/sh", *exports, f'exec {shlex.quote(str(file))} "$@"', ""]))
    (BIN / program).chmod(0o755)


def install_npm():
    """From its own registry: Debian's is spread over hundreds of packages that run only from /usr."""
    with urllib.request.urlopen(NPM, timeout=300) as answer:
        data = answer.read()
    if hashlib.sha256(data).hexdigest() != NPM_SHA256:
        sys.exit(f"{NPM} is not the expected file; install npm with the system's package manager")
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        archive.extractall(Path(sys.prefix, "npm"), filter="data")
    (script := Path(sys.prefix, "npm/package/bin/npm-cli.js")).chmod(0o755)
    write_launcher("npm", script, {})


def main():
    if sys.prefix == sys.base_prefix:
        sys.exit("run this with the Python of a virtual environment, as `make test` does")
    if is_missing("node"):
        # Debian's Node.js runs only from /usr. Playwright, which the tests install and run anyway, comes with one.
        write_launcher("node", Path(sysconfig.get_path("platlib"), "playwright/driver/node"), {})
    if is_missing("npm"):
        install_npm()
    if not (missing := list(filter(is_missing, DEBIAN))):
        return
    remedy = f"the tests need {', '.join(missing)}; install them with the system's package manager"
    if not shutil.which("apt-get"):
        sys.exit(remedy)
    print(f"unpacking {', '.join(missing)} into {ROOT}", flush=True)
    try:
        unpack(sorted({DEBIAN[program][0] for program in missing}))
    except subprocess.CalledProcessError:
        sys.exit(remedy)
    join_with_system()
    variables = environment()
    for program in missing:
        if (file := ROOT / DEBIAN[program][1]).exists():
            write_launcher(program, file, variables)
    if missing := list(filter(is_missing, missing)):  # Ubuntu's chromium is a snap, for one.
        sys.exit(f"this system's packages hold no {', '.join(missing)}; install it another way and put it on PATH")


if __name__ == "__main__":
    main()
