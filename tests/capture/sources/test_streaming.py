"""A model whose weights stay in files must load and build as it does in memory."""

import os
import subprocess
import sys
import zipfile

import pytest
import torch
import transformers
from torch import nn

import opcarve
from capture.sources.adapters import train
from capture.sources.mapping import map_everything, matrices_in_memory
from capture.sources.test_adapter import CASES, MODELS, causal, lora
from capture.sources.weights.quantised_checkpoints import SIZES, quantise
from opcarve.api import build as build_module
from opcarve.capture.pipeline import capture, capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sources.pretrained import Pretrained
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.errors import InputError
from opcarve.tasks.shared.checkpoint import Checkpoint
from tasks import saved_models
from tasks.generate import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
MAMBA = {"hidden_size": 32, "state_size": 4, "num_hidden_layers": 1, "initializer_range": 0.3}


def language_model(model_type, sizes, dtype=torch.float32):
    def save(folder):
        checkpoints.save(folder, model_type, sizes).to(dtype).save_pretrained(folder)
        return folder

    return save


def vit(folder):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=5, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def adapted_gptq(folder):
    checkpoints.save(folder, "llama", SIZES)
    train(quantise(folder, GPTQ), lora(), folder)
    return folder


FAMILIES = {
    "llama": language_model("llama", SIZES | {"tie_word_embeddings": True}, torch.bfloat16),
    "gpt2": language_model(*MODELS["gpt2"]),
    "mixtral": language_model(*MODELS["mixtral"], torch.bfloat16),
    "mamba": language_model("mamba", MAMBA),
    "t5": language_model("t5", T5),
    "bert": saved_models.bert,
    "reranker": lambda folder: saved_models.bert(folder, transformers.BertForSequenceClassification, num_labels=1),
    "whisper": saved_models.whisper,
    "vit": vit,
    "resnet": lambda folder: saved_models.resnet(
        folder, transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    ),
    "adapted-gptq": adapted_gptq,
}


@pytest.fixture
def mapping(monkeypatch):
    map_everything(monkeypatch)


def build_mapped(model, out, **options):
    """Build with the thresholds lowered, and check that the compiler did get mapped weights."""
    compile_build = build_module.compile_build

    def checked(entries, *arguments):
        weights = [weight for entry in entries.values() for weight in entry.program.state_dict.values()]
        assert any(isinstance(weight, MappedTensor) for weight in weights)
        return compile_build(entries, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        map_everything(patch)
        patch.setattr(build_module, "compile_build", checked)
        assert opcarve.build(model, out=out, **options).verification.ok


def assert_same_files(left, right, names=("model.weights", "libmodel.so")):
    for name in names:
        assert (left / name).read_bytes() == (right / name).read_bytes(), name


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("mixtral", None),
        *(sweep(family, None) for family in ("llama", "gpt2", "mamba", "t5", "bert", "whisper", "vit", "resnet")),
        sweep("adapted-gptq", None),
        sweep("llama", "generate"),
        sweep("bert", "embed"),
    ],
)
def test_in_float32_a_mapped_build_has_the_same_files(tmp_path, family, task):
    model = FAMILIES[family](tmp_path / "model")
    build_mapped(model, tmp_path / "mapped", task=task)
    opcarve.build(model, out=tmp_path / "plain", task=task)
    assert_same_files(tmp_path / "mapped", tmp_path / "plain")


@pytest.mark.parametrize(
    ("family", "task", "precision"),
    [
        ("reranker", "classify", "int8"),
        sweep("gpt2", "generate", "int4"),
        sweep("mixtral", "generate", "int4"),
        sweep("mamba", "generate", "int8"),
        sweep("t5", "generate", "bfloat16"),
        sweep("whisper", "transcribe", "int8"),
        sweep("adapted-gptq", "embed", "int4"),
        sweep("vit", "classify", "int4"),
        sweep("resnet", None, "int8"),
        sweep("llama", None, "bfloat16"),
    ],
)
def test_a_mapped_build_verifies_when_quantised(tmp_path, family, task, precision):
    # Seeded weights lose more to rounding than trained ones. The kernels are held to float32's tolerance regardless.
    bounds = {"task_bound": 0.0 if task in ("embed", "classify") else 100.0} if task else {}
    build_mapped(FAMILIES[family](tmp_path / "model"), tmp_path / "out", task=task, precision=precision, **bounds)


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["float32", "int4"])
def test_mapped_weights_fit_the_library_of_a_build_from_memory(tmp_path, precision):
    model = FAMILIES["bert"](tmp_path / "model")
    opcarve.build(model, out=tmp_path / "first", precision=precision)
    build_mapped(model, tmp_path / "second", like=tmp_path / "first")
    assert_same_files(tmp_path / "first", tmp_path / "second", ["libmodel.so"])


def assert_loads_alike(folder):
    plain, mapped = (Pretrained(str(folder)).load(mapped=mapped).model for mapped in (False, True))
    assert not matrices_in_memory(mapped)
    assert list(dict(mapped.named_parameters())) == list(dict(plain.named_parameters()))  # The same ones are tied.
    for name, weight in plain.state_dict().items():
        torch.testing.assert_close(mapped.state_dict()[name].clone(), weight, rtol=1e-5, atol=1e-5, msg=name)
    return mapped


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_is_merged_into_a_file(tmp_path, mapping, case):
    base, config = CASES[case]
    checkpoints.save(tmp_path, *MODELS[base])
    train(causal(tmp_path), config, tmp_path)
    assert_loads_alike(tmp_path)


@pytest.mark.parametrize(("base", "settings"), [("llama", GPTQ), ("mixtral", GPTQ), ("gpt2", GPTQ), ("llama", FP8)])
def test_codes_are_decoded_into_a_file(tmp_path, mapping, base, settings):
    checkpoints.save(tmp_path, *MODELS[base])
    quantise(tmp_path, settings)
    assert_loads_alike(tmp_path)


def test_stacked_experts_keep_their_16_bits(tmp_path, mapping):
    experts = assert_loads_alike(FAMILIES["mixtral"](tmp_path)).model.layers[0].mlp.experts
    assert experts.gate_up_proj.stored().dtype == experts.down_proj.stored().dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["bert", "adapted-gptq"])
def test_a_reference_gets_the_mapped_weights_and_no_copy(tmp_path, mapping, family):
    from sentence_transformers import SentenceTransformer

    checkpoint = Checkpoint(FAMILIES[family](tmp_path))
    with checkpoint.pretrained.plain_folder("AutoModel") as folder:
        expected = SentenceTransformer(str(folder), device="cpu").encode("A word")
    checkpoint.load_weights("AutoModel")
    with checkpoint.reference_folder() as folder:
        reference = SentenceTransformer(folder, device="cpu")
    torch.testing.assert_close(reference.encode("A word"), expected, rtol=1e-4, atol=1e-4)
    assert not matrices_in_memory(reference)


def test_only_a_build_maps(tmp_path, mapping):
    module = capture(FAMILIES["bert"](tmp_path)).module
    assert not any(isinstance(weight, MappedTensor) for weight in module.parameters())


def test_a_checkpoint_that_changes_under_a_build_is_refused(tmp_path, mapping):
    model = Pretrained(str(FAMILIES["bert"](tmp_path))).load(mapped=True).model
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(InputError, match=r"model\.safetensors was changed or removed during the build"):
        model.get_input_embeddings().weight.sum()


class Tied(nn.Module):
    """Its parameters are tied or are views of one another, and it has state."""

    def __init__(self, writes_a_parameter=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.head.weight = self.embedding.weight
        self.first, self.second = (nn.Parameter(half.T, requires_grad=False) for half in torch.randn(2, 16, 16))
        self.total = nn.Buffer(torch.zeros(3, 50))
        self.writes_a_parameter = writes_a_parameter

    def forward(self, tokens):
        if self.writes_a_parameter:
            self.second.mul_(0.5)
        return self.total.add_(self.head(self.embedding(tokens) @ self.first @ self.second)) + 1


def exported(model):
    return torch.export.export(model, (torch.tensor([1, 7, 49]),))


def mapped_names(path):
    entries = capture_entries(ModelRequest(path, mapped=True)).captured.values()
    weights = (item for entry in entries for item in entry.program.state_dict.items())
    return {name for name, weight in weights if isinstance(weight, MappedTensor)}


def test_an_archive_builds_the_same_from_its_mapped_members(tmp_path):
    torch.export.save(exported(Tied()), tmp_path / "net.pt2")
    build_mapped(tmp_path / "net.pt2", tmp_path / "mapped")
    opcarve.build(tmp_path / "net.pt2", out=tmp_path / "plain")
    assert_same_files(tmp_path / "mapped", tmp_path / "plain")


@pytest.mark.sweep
def test_the_programs_of_one_archive_share_their_state_and_their_mapped_weights(tmp_path):
    from torch.export.pt2_archive._package import package_pt2

    package_pt2(str(tmp_path / "net.pt2"), exported_programs={name: exported(Tied()) for name in ("one", "two")})
    build_mapped(tmp_path / "net.pt2", tmp_path / "mapped")
    opcarve.build(tmp_path / "net.pt2", out=tmp_path / "plain")
    assert_same_files(tmp_path / "mapped", tmp_path / "plain")


def test_state_and_compressed_members_are_read_into_memory(tmp_path, mapping):
    torch.export.save(exported(Tied()), stored := tmp_path / "stored.pt2")
    assert mapped_names(stored) == {"embedding.weight", "head.weight", "first", "second"}
    torch.export.save(exported(Tied(writes_a_parameter=True)), tmp_path / "written.pt2")
    assert not mapped_names(tmp_path / "written.pt2")
    with zipfile.ZipFile(stored) as source, zipfile.ZipFile(tmp_path / "packed.pt2", "w", zipfile.ZIP_DEFLATED) as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name))
    assert not mapped_names(tmp_path / "packed.pt2")


PEAK_OF_A_BUILD = """
import re, sys
import opcarve
from opcarve.capture.sources import pretrained
from opcarve.capture.sources.weights import shards
pretrained.MIN_MAPPED_MODEL = shards._MAX_BYTES_KEPT_MAPPED = 0
opcarve.build(sys.argv[1], out=sys.argv[2], shapes=["input_ids=1x8"])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.sweep
def test_peak_memory_does_not_follow_the_model(tmp_path):
    """Verification maps the build's own weights, so the peak may grow by those, but not by a copy in float32."""
    peaks, counts = [], []
    for layers in (1, 7):
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": layers, "num_attention_heads": 8}
        model = checkpoints.save(tmp_path / str(layers), "llama", sizes)
        model.bfloat16().save_pretrained(tmp_path / str(layers))
        command = [sys.executable, "-c", PEAK_OF_A_BUILD, tmp_path / str(layers), tmp_path / "out"]
        peak = int(subprocess.run(command, capture_output=True, check=True).stdout) * 1024
        peaks.append(peak - (tmp_path / "out/model.weights").stat().st_size)
        counts.append(model.num_parameters())
    assert peaks[1] - peaks[0] < counts[1] - counts[0], "the peak grows by more than a byte for each weight"


def test_a_missing_or_cut_shard_is_named_when_mapped_too(tmp_path, mapping, cli):
    model = checkpoints.save(tmp_path / "model", "llama", SIZES)
    (tmp_path / "model/model.safetensors").unlink()
    model.save_pretrained(tmp_path / "model", max_shard_size="100KB")
    shard = max((tmp_path / "model").glob("model-0*"))
    for damage, words in ((lambda: os.truncate(shard, 999), "is cut short"), (shard.unlink, "lacks the shard")):
        damage()
        done = cli("build", tmp_path / "model", "-o", tmp_path / "out")
        assert done.returncode == 2 and words in done.stderr and shard.name in done.stderr


def test_a_full_disk_is_named_while_weights_are_merged(tmp_path, mapping, monkeypatch):
    checkpoints.save(tmp_path, "llama", SIZES)
    train(causal(tmp_path), lora(), tmp_path)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: open("/dev/full", "r+b"))  # noqa: PTH123, SIM115
    with pytest.raises(InputError, match=r"^cannot write a temporary file .* No space left on device; free some space"):
        Pretrained(str(tmp_path)).load(mapped=True)


def test_each_merged_weight_leaves_memory_before_the_next_is_merged(tmp_path, mapping, monkeypatch):
    from peft.tuners.lora import Linear

    checkpoints.save(tmp_path, "llama", SIZES)
    train(causal(tmp_path), lora(target_modules="all-linear"), tmp_path)
    merge, merged = Linear.merge, []

    def watched(layer, **options):
        assert not any(map(matrices_in_memory, merged))
        merge(layer, **options)
        merged.append(layer.get_base_layer())

    monkeypatch.setattr(Linear, "merge", watched)
    Pretrained(str(tmp_path)).load(mapped=True)
    assert len(merged) == 7
