"""The packages that opcarve imports go to the network only when asked."""

import os
import subprocess
import sys

PROGRAM = """
import opcarve
import onnxruntime, openvino, openvino_telemetry
from huggingface_hub.utils import build_hf_headers

assert openvino_telemetry.Telemetry().consent is False
assert "torch" not in build_hf_headers()["user-agent"]

import os
assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "1"
"""


def test_no_peer_reports_usage_or_keeps_an_identifier_in_the_users_home(tmp_path):
    # Without the variables by which they would take this for a CI job, or that this process has set.
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    assert list(tmp_path.iterdir()) == []


def test_the_users_own_setting_stands():
    program = "import opcarve, os; print(os.environ['HF_HUB_DISABLE_TELEMETRY'])"
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "0\n"
