"""A corpus on Ray. Each scenario of on_ray.py runs in namespaces of its own, which no process or packet can leave."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

import opcarve
from tasks import saved_models

pytestmark = pytest.mark.sweep

NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
ROWS = 60_000


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    opcarve.build(saved_models.bert(folder / "bert"), task="embed", cpu="native", out=folder / "embedder")
    opcarve.build(saved_models.wav2vec2(folder / "ctc"), task="transcribe", cpu="native", out=folder / "transcriber")
    return folder / "embedder", folder / "transcriber"


def write_corpora(folder):
    """Write texts and recordings, with one bad row among each."""
    seeded = random.Random(0)
    texts = ["".join(seeded.choices("abc ", k=seeded.randrange(30))) for _ in range(ROWS)]
    texts[ROWS // 2] = None
    rows = (json.dumps({"id": index, "text": text}) for index, text in enumerate(texts))
    (folder / "texts.jsonl").write_text("\n".join(rows))
    (folder / "recordings").mkdir()
    for index in range(6):
        samples = np.random.default_rng(index).normal(0, 0.1, saved_models.RATE)
        soundfile.write(folder / f"recordings/{index}.wav", samples, saved_models.RATE)
    (folder / "recordings/3.wav").write_bytes(b"no sound")


@pytest.mark.parametrize("scenario", ["whole", "killed", "local"])
def test_the_output_on_ray_equals_the_local_one(builds, tmp_path, scenario):
    write_corpora(tmp_path)
    # With this file in its home, Ray does not ask the clouds' metadata servers where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory() as short_path:  # Ray's sockets lie in it, and their paths have a limit.
        environment = os.environ | {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short_path,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes loopback for a node's address, without a search.
        }
        program = [sys.executable, Path(__file__).with_name("on_ray.py"), scenario, *builds]
        command = [*NAMESPACES, *WITH_LOOPBACK, *program]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-4000:]
