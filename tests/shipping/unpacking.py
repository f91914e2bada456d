"""Reads all that a build folder or a package holds, so that a test can search or compare it."""

import zipfile


def files_of(folder):
    """Return the bytes of every file under the folder by name, with archives unpacked."""
    contents = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if path.suffix in (".npz", ".whl"):
            with zipfile.ZipFile(path) as archive:
                contents |= {f"{name}/{member}": archive.read(member) for member in archive.namelist()}
        elif path.is_file():
            contents[name] = path.read_bytes()
    return contents
