"""What a manifest keeps of the paths on the machine that built it."""

from hypothesis import given
from hypothesis import strategies as st

from opcarve.common.records.redaction import redacted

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
