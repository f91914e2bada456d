"""A build or a package holds none of the user's inputs and no absolute path."""

import torch

import opcarve
from shipping.unpacking import files_of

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


def build_from(folder, seed):
    """Build and package the model in this folder, on inputs from this seed, and return where both lie."""
    generator = torch.Generator().manual_seed(seed)
    example, sample = [
        (torch.randint(50, (5,), generator=generator), 100 * torch.rand(4, generator=generator)) for _ in range(2)
    ]
    folder.mkdir()
    (folder / "lookup.py").write_text(MODEL)
    torch.save(example, folder / "lookup.py.inputs")
    options = {"dynamic": ["ids:0=3..9"], "samples": [sample], "cpu": "native"}
    result = opcarve.build(f"{folder / 'lookup.py'}:factory", out=folder / "out/build", **options)
    assert str(folder) in result.verification.skipped[0] and "cannot take [" in result.verification.skipped[0]
    opcarve.package(folder / "out/build", format="wheel", out=folder / "out/dist")
    return folder / "out"


def test_other_inputs_at_another_path_give_the_same_files(tmp_path):
    first, second = build_from(tmp_path / "Ann's work", 1), build_from(tmp_path / "other", 2)
    assert opcarve.verify(first / "build").samples == 2
    first_files, second_files = files_of(first), files_of(second)
    differing = {name.rpartition("/")[2] for name in first_files if first_files[name] != second_files[name]}
    assert differing <= {"manifest.json", "checksums.sha256", "RECORD"}
    manifests = [opcarve.load(folder / "build").manifest for folder in (first, second)]
    for manifest in manifests:
        del manifest["verification"]["max_error"]
    assert manifests[0] == manifests[1] and manifests[0]["model"] == "lookup.py:factory"
    for name, content in first_files.items():
        assert bytes(tmp_path) not in content and b"site-packages" not in content, name
