"""A build that cannot fit is refused before its long work, and one that can is not."""

import shutil

import pytest
import torch
import transformers

import opcarve
from capture.sources.mapping import map_everything
from opcarve.api import build_resources
from opcarve.capture.sources.pretrained import Pretrained
from opcarve.common import memory_limit
from opcarve.errors import InputError
from tasks import saved_models
from tasks.generate import checkpoints

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "architectures": ["LlamaForCausalLM"],
}


@pytest.fixture
def large(tmp_path):
    """A folder with the config of a large model. No weights are needed to refuse it."""
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(tmp_path / "model")
    checkpoints.tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def leave_free(monkeypatch, free_bytes):
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free_bytes()))


@pytest.mark.parametrize("flags", [[], ["--task", "generate"]])
def test_too_little_disk_is_refused_with_both_figures(large, tmp_path, monkeypatch, cli, flags):
    leave_free(monkeypatch, lambda: 5e9)
    done = cli("build", large, "--precision", "int4", "-o", tmp_path / "new/out", *flags)
    message = done.stderr.splitlines()[-1]
    assert done.returncode == 2 and not (tmp_path / "new").exists()
    assert "needs at least 1.5 GB of memory and " in message and "has 5.0 GB free" in message
    assert "3.6 GB for the build, 3.3 GB for temporary files" in message and "-o or OPCARVE_CACHE_DIR" in message
    assert ("for calibration's cache" in message) == bool(flags)


def test_too_little_memory_is_refused_with_both_figures(large, tmp_path, monkeypatch):
    leave_free(monkeypatch, lambda: 1e12)
    monkeypatch.setattr(build_resources, "memory_limit", lambda: 1e9)
    with pytest.raises(InputError, match=r"1\.5 GB of memory and 7\.2 GB of disk .* container has 1\.0 GB of memory"):
        opcarve.build(large, out=tmp_path / "out", precision="int8")


def test_the_draft_of_a_killed_build_is_cleared_before_the_disk_is_measured(large, tmp_path, monkeypatch, cli):
    (draft := tmp_path / ".opcarve-draft-killed/build").mkdir(parents=True)
    leave_free(monkeypatch, lambda: 0 if draft.exists() else 1e12)
    *_, estimate, message = cli("build", large, "-o", tmp_path / "out").stderr.splitlines()
    assert estimate.endswith("14.5 GB of disk to build") and "has no weights" in message


def test_a_build_is_not_refused_with_just_the_room_that_it_takes(tmp_path, monkeypatch):
    """Without a task, only the encoder of an encoder-decoder is built."""
    model = checkpoints.save(tmp_path / "model", "bart", checkpoints.BART | {"decoder_layers": 8})
    model.bfloat16().save_pretrained(tmp_path / "model")
    map_everything(monkeypatch)
    options = {"shapes": ["input_ids=1x8"], "precision": "bfloat16"}
    opcarve.build(tmp_path / "model", out=tmp_path / "out", **options)
    taken = (tmp_path / "out/model.weights").stat().st_size
    leave_free(monkeypatch, lambda: taken)
    assert opcarve.build(tmp_path / "model", out=tmp_path / "out", **options).verification.ok
    leave_free(monkeypatch, lambda: taken // 4)
    with pytest.raises(InputError, match="for the build"):
        opcarve.build(tmp_path / "model", out=tmp_path / "out", **options)


def test_only_the_largest_tower_of_a_composite_model_is_counted(tmp_path, monkeypatch):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=tower, vision_config=tower | {"image_size": 32})
    torch.manual_seed(0)
    (model := transformers.CLIPModel(config)).save_pretrained(tmp_path / "clip")
    bert = saved_models.bert(tmp_path / "bert")
    map_everything(monkeypatch)
    sizes = []
    loaded = [Pretrained(str(folder)).load(check_size=sizes.append) for folder in (tmp_path / "clip", bert)]
    assert [size.weights for size in sizes] == [model.text_model.num_parameters(), loaded[1].model.num_parameters()]


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}, 5000),
        ("0::/hidden/from/the/container", {"memory.max": "7000"}, 7000),
        ("3:cpu:/c\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "6000", "c/memory.max": "1"}, 6000),
        ("0::/", {}, 100 * 1024),
    ],
)
def test_the_memory_limit_is_the_least_of_the_cgroups_and_counts_swap(tmp_path, monkeypatch, cgroup, files, expected):
    for name, text in (files | {"self/cgroup": cgroup, "meminfo": "MemTotal:  100 kB\nSwapTotal: 2 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory_limit, "_PROC", tmp_path)
    monkeypatch.setattr(memory_limit, "_CGROUPS", tmp_path)
    assert memory_limit.memory_limit() == expected + 2048
