"""A build or a package holds none of the user's inputs and no absolute path."""

import zipfile

import torch
from hypothesis import given
from hypothesis import strategies as st

import opcarve
from opcarve.common.records.redaction import redacted

MODEL = """
import torch

class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(50, 4)

    def forward(self, ids, record):
        if not torch.compiler.is_exporting() and ids.shape[0] == 3:
            raise ValueError(f"cannot take {record.tolist()}")
        return self.table(ids).sum(0) + record, record.clone()

def factory():
    torch.manual_seed(0)
    return Lookup().eval(), torch.load(__file__ + ".inputs")
"""


def files_of(folder):
    """The bytes of every file by name, with archives unpacked."""
    found = {}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.suffix in (".npz", ".whl"):
            with zipfile.ZipFile(path) as archive:
                found |= {f"{name}/{member}": archive.read(member) for member in archive.namelist()}
        else:
            found[name] = path.read_bytes()
    return found


def build_from(place, seed):
    """The same model at another path, with other examples and samples."""
    generator = torch.Generator().manual_seed(seed)
    example, sample = [
        (torch.randint(50, (5,), generator=generator), 100 * torch.rand(4, generator=generator)) for _ in range(2)
    ]
    place.mkdir()
    (place / "lookup.py").write_text(MODEL)
    torch.save(example, place / "lookup.py.inputs")
    options = {"dynamic": ["ids:0=3..9"], "samples": [sample], "cpu": "native"}
    result = opcarve.build(f"{place / 'lookup.py'}:factory", out=place / "out/build", **options)
    assert str(place) in result.verification.skipped[0] and "cannot take [" in result.verification.skipped[0]
    opcarve.package(place / "out/build", format="wheel", out=place / "out/dist")
    return place / "out"


def test_other_inputs_at_another_path_give_the_same_files(tmp_path):
    first, second = build_from(tmp_path / "Ann's work", 1), build_from(tmp_path / "other", 2)
    assert opcarve.verify(first / "build").samples == 2
    one, other = files_of(first), files_of(second)
    differing = {name.rpartition("/")[2] for name in one if one[name] != other[name]}
    assert differing <= {"manifest.json", "checksums.sha256", "RECORD"}
    manifests = [opcarve.load(folder / "build").manifest for folder in (first, second)]
    for manifest in manifests:
        del manifest["verification"]["max_error"]
    assert manifests[0] == manifests[1] and manifests[0]["model"] == "lookup.py:factory"
    assert not [name for name, content in one.items() if bytes(tmp_path) in content or b"site-packages" in content]


FOLDER_NAMES = st.text("aé世1 '().-_", min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(FOLDER_NAMES, min_size=1, max_size=4))
def test_a_manifest_keeps_the_names_of_files_and_not_their_folders(folders):
    def manifest(folder):
        return {
            "model": f"{folder}net.py:make",
            "kernels": [{"sites": [{"file": f"{folder}net.py", "line": 3}, {"file": None}]}],
            "holes": [f"n / 2 == n // 2 (at {folder}a.py:1, called from {folder}b.py:2); give x:0=8..64/8"],
        }

    assert redacted(manifest(f"/{'/'.join(folders)}/")) == manifest("")
