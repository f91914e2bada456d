"""The files of earlier releases are read in the present form. tests/released/ opens whole folders."""

import json
from pathlib import Path
from unittest.mock import ANY

import pytest

from opcarve.common.records.metrics import metrics_from_json
from opcarve.errors import InputError
from opcarve.runtime.folder import read_manifest, this_machine
from opcarve.runtime.upgrade import check_format, upgrade_compiler_metrics, upgrade_task_settings

FIRST_BUILD = Path(__file__).parents[1] / "released/first_build"


@pytest.mark.parametrize("stored_format", [0, 3, None, "1", [1]])
def test_an_unknown_format_is_refused(stored_format):
    with pytest.raises(InputError, match=r"saved\.json has format .*; upgrade opcarve"):
        check_format("saved.json", stored_format, newest_format=2)


def test_an_old_manifest_gains_the_later_fields_and_keeps_its_own(tmp_path):
    stored = json.loads((FIRST_BUILD / "manifest.json").read_bytes())
    later_fields = {"cpu_was_given": False, "allow_holes": False, "checks_weights": False, "weights_checksum": ""}
    assert read_manifest(FIRST_BUILD) == stored | later_fields
    del stored["target"]
    (tmp_path / "manifest.json").write_text(json.dumps(stored))
    assert read_manifest(tmp_path)["target"] == this_machine()


@pytest.mark.parametrize(("states_length", "max_new_tokens"), [(True, 20), (False, -1)])
def test_format_1_of_task_json_keeps_only_a_length_that_the_model_stated(states_length, max_new_tokens):
    stored = {"defaults": {"max_new_tokens": 20}, "states_length": states_length, "chat": {"template": ""}}
    assert upgrade_task_settings({"format": 1, "settings": stored}, Path("task.json")) == {
        "defaults": {"max_new_tokens": max_new_tokens},
        "chat": {"template": "", "control_tokens": None, "reply_format": None, "tools_refusal": ANY},
    }


def test_saved_metrics_without_shared_code_or_weights_are_read():
    metrics = metrics_from_json(upgrade_compiler_metrics({"counters": {"flops": 8}, "reasons": {}, "kernels": []}))
    assert (metrics.flops, metrics.shared_code, metrics.weights) == (8, {}, ())
