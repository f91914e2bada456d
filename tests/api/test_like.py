"""`--like`: a new model is built, with all its accidental equalities, and its library then takes trained weights."""

import copy
import json
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_equal, in_sweeps
from native.precision.test_int8_convolutions import Blocks, pictures
from native.quantised_layers import fake_quantised, pt2e
from opcarve.capture.sources.model_paths import model_of
from opcarve.errors import InputError, VerificationError
from tasks import saved_models
from tasks.generate import checkpoints


def trained(model, seed=1):
    """Return a copy in which every parameter and statistic has moved."""
    model = copy.deepcopy(model)
    generator = torch.Generator().manual_seed(seed)
    for tensor in {id(x): x for x in model.state_dict(keep_vars=True).values() if x.is_floating_point()}.values():
        tensor.data += 0.03 * torch.rand(tensor.shape, generator=generator) - 0.01
    return model


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_only_weights_differ(first, second):
    old, new = contents(first), contents(second)
    changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    assert changed - {"answers.npz"} == {"model.weights", "manifest.json", "checksums.sha256"}
    assert opcarve.verify(second).ok


class Fresh(nn.Module):
    """As it is initialised, this has each kind of equality that training ends."""

    def __init__(self, width=64):
        super().__init__()
        self.embedding = nn.Embedding(96, width)
        self.token, self.positions = nn.Parameter(torch.zeros(1, 1, width)), nn.Parameter(torch.zeros(1, 72, width))
        layer = nn.TransformerEncoderLayer(width, 2, 64, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)  # The layers are copies.
        self.norms = nn.Sequential(nn.BatchNorm1d(width), nn.BatchNorm1d(width, affine=False))
        upsample = nn.ConvTranspose1d(width, 4, 4, 2)
        self.upsamplers = nn.ModuleList([upsample, copy.deepcopy(upsample)])
        self.decays = nn.Parameter(torch.arange(1.0, width + 1).log().repeat(6, 1))
        self.power, self.gain = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(1))
        self.head = nn.Linear(width, 96)
        self.head.weight = self.embedding.weight
        self.register_buffer("memory", torch.zeros(width))
        self.activation = nn.Tanh()

    def forward(self, ids):
        x = torch.cat([self.token.repeat(len(ids), 1, 1), self.embedding(ids)], 1) + self.positions[:, :6]
        x = self.norms(self.encoder(x * self.decays.exp() / 64).mT)
        x = self.activation(x.mT * self.gain + self.memory)
        self.memory.copy_(x.mean((0, 1)))
        return self.head(x), [upsample(x.mT) for upsample in self.upsamplers], (x + 2) ** self.power


IDS = torch.arange(10).view(2, 5) * 9


@pytest.fixture(scope="module")
def fresh():
    torch.manual_seed(0)
    return Fresh().eval()


@pytest.fixture(scope="module")
def first(fresh, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    opcarve.build(fresh, (IDS,), out=folder)
    return folder


@pytest.fixture(scope="module")
def second(fresh, first, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second") / "build"
    shutil.copytree(first, folder)
    result = opcarve.build(trained(fresh), (IDS,), out=folder, like=folder)
    assert (result.like, result.files_to_ship) == (str(folder), ("model.weights",))
    return folder


def test_a_shipped_program_takes_the_new_file(fresh, first, second, tmp_path):
    assert_only_weights_differ(first, second)
    np.save(tmp_path / "ids.npy", IDS.numpy())
    outputs = [tmp_path / f"{number}.npy" for number in range(4)]
    command = [first / "model_run", "--weights", second / "model.weights", tmp_path / "ids.npy", *outputs]
    subprocess.run(command, check=True)
    with torch.no_grad():
        assert_equal([np.load(path) for path in outputs], trained(fresh)(IDS))


def test_a_pickle_does_not_take_other_weights_for_its_own(first, second, tmp_path):
    shutil.copytree(first, tmp_path / "live")
    pickled = pickle.dumps(opcarve.load(tmp_path / "live"))
    pickle.loads(pickled)(IDS)
    shutil.copy(second / "model.weights", tmp_path / "live")
    with pytest.raises(InputError, match="no longer holds the build"):
        pickle.loads(pickled)
    assert opcarve.verify(tmp_path / "live").problems == ("model.weights has changed since it was built",)


def test_without_like_too_the_library_is_the_same_and_no_other_opens_its_weights(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh())
    other = nn.Sequential(*model[:2], nn.Sigmoid())
    for name, network in {"fresh": model, "trained": trained(model), "other": other}.items():
        opcarve.build(network, (torch.ones(1, 8),), out=tmp_path / name)
    assert_only_weights_differ(tmp_path / "fresh", tmp_path / "trained")
    shutil.copy(tmp_path / "other/model.weights", tmp_path / "fresh")
    with pytest.raises(InputError, match="is from another build"):
        opcarve.load(tmp_path / "fresh")


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "int4"},
        in_sweeps({"precision": "int8", "dynamic": {"ids:0": (2, 4)}}),
        in_sweeps({"precision": "bfloat16", "cpu": "x86-64-v3,x86-64-v4"}),
        in_sweeps({"max_weights": "120kB"}),
        in_sweeps({"target": "wasm32"}),
    ],
    ids=str,
)
def test_options_and_formats_are_the_earlier_builds(fresh, tmp_path, options):
    model = trained(fresh)
    model.encoder.layers[1].linear2.weight.data *= 6  # By itself it would now get more bits than before.
    earlier = opcarve.build(fresh, (IDS,), out=tmp_path / "old", **options)
    result = opcarve.build(model, (IDS,), out=tmp_path / "new", like=tmp_path / "old")
    assert [weight.format for weight in result.weights] == [weight.format for weight in earlier.weights]
    assert_only_weights_differ(tmp_path / "old", tmp_path / "new")


@pytest.mark.parametrize("target", [None, in_sweeps("cortex-m4")])
def test_calibrated_convolutions_get_new_ranges(tmp_path, target):
    torch.manual_seed(0)
    model, (example, *samples) = Blocks().eval(), pictures(5)
    retrained = trained(model)
    model.inverted[0][2].weight.data[::9] *= 30  # Only the first model calls for channel equalisation.
    opcarve.build(model, example, out=tmp_path / "old", precision="int8", samples=samples, target=target)
    assert all(manifest_of(tmp_path / "old")["choices"]["convolutions"].values())
    with pytest.raises(InputError, match=r"int8 convolutions need real inputs.*give --samples"):
        opcarve.build(retrained, example, out=tmp_path / "new", like=tmp_path / "old")
    brighter = [(3 * x + 1,) for (x,) in samples]
    result = opcarve.build(retrained, example, out=tmp_path / "new", like=tmp_path / "old", samples=brighter)
    assert {weight.format for weight in result.weights} == {"int8"} and result.verification.relative_error < 0.05
    if target is None:
        assert_only_weights_differ(tmp_path / "old", tmp_path / "new")


class ArrivesQuantised(nn.Module):
    def __init__(self, scale, zero_point, largest_code):
        super().__init__()
        self.qparams = scale, zero_point
        self.register_buffer("codes", torch.randint(-largest_code, largest_code, (8, 3, 3, 3), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(8) / 100)

    def forward(self, x):
        filters = pt2e.dequantize_per_channel(self.codes, self.scales, None, 0, -128, 127, torch.int8)
        y = torch.conv2d(fake_quantised(x, *self.qparams), filters, padding=1)
        return nn.functional.pad(fake_quantised(y, *self.qparams).relu(), (1, 1))


@pytest.mark.sweep
def test_a_model_that_arrives_quantised_may_bring_other_scales(tmp_path):
    torch.manual_seed(0)
    (example,) = pictures(1, 1, 3, 8, 8)
    opcarve.build(ArrivesQuantised(1 / 16, -128, 127), example, out=tmp_path / "old")
    opcarve.build(ArrivesQuantised(0.05, 7, 60), example, out=tmp_path / "new", like=tmp_path / "old")
    assert_only_weights_differ(tmp_path / "old", tmp_path / "new")


def save_trained(model_class, source, folder):
    shutil.copytree(source, folder)
    trained(model_class.from_pretrained(source)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("precision", ["float32", in_sweeps("int8"), in_sweeps("int4")])
def test_a_task(tmp_path, precision):
    old = saved_models.bert(tmp_path / "bert", hidden_size=64, intermediate_size=64, initializer_range=0.05)
    new = save_trained(transformers.BertModel, old, tmp_path / "tuned")
    opcarve.build(old, task="embed", out=tmp_path / "old", precision=precision, max_length=16)
    assert opcarve.build(new, out=tmp_path / "new", like=tmp_path / "old").verification.task
    assert_only_weights_differ(tmp_path / "old", tmp_path / "new")
    assert [Path(model_of(manifest_of(tmp_path / name))) for name in ("old", "new")] == [old, new]


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_a_language_model(tmp_path, precision):
    sizes = checkpoints.SIZES | {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.03}
    options = {"precision": precision, "max_length": 64, "ignore": ["guidance_scale"]}
    checkpoints.build(tmp_path, "llama", sizes, generation={"guidance_scale": 2.0}, **options)
    new = save_trained(transformers.LlamaForCausalLM, tmp_path / "model", tmp_path / "tuned")
    opcarve.build(new, out=tmp_path / "new", like=tmp_path / "build")
    assert_only_weights_differ(tmp_path / "build", tmp_path / "new")


def changed(model, **modules):
    model = trained(model)
    for name, module in modules.items():
        setattr(model, name, module)
    return model.eval()


def test_another_model_is_refused_and_the_earlier_build_stays_whole(fresh, first):
    before = contents(first)
    cases = [
        (Fresh(32).eval(), IDS, r"weight token is float32 \[1, 1, 32\], and the library's is float32 \[1, 1, 64\]"),
        (changed(fresh, activation=nn.PReLU()), IDS, "the model has the weight activation.weight"),
        (changed(fresh, norms=nn.Identity()), IDS, "the library has the weight norms.0.weight"),
        (fresh, IDS[:1], r"its input ids has the shape \[1, 5\], and the library's has \[2, 5\]"),
        (changed(fresh, activation=nn.Sigmoid()), IDS, "needs other code for .*aten::sigmoid"),
    ]
    for model, ids, message in cases:
        with pytest.raises(InputError, match=message):
            opcarve.build(model, (ids,), out=first, like=first)
    assert contents(first) == before


class Accumulator(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.register_buffer("total", total)

    def forward(self, x):
        self.total += x
        return self.total.sum()


@pytest.mark.sweep
def test_a_large_state_of_zeros_is_stored_only_if_the_earlier_one_was(tmp_path):
    example = (torch.ones(8192),)
    assert opcarve.build(Accumulator(torch.zeros(8192)), example, out=tmp_path / "zeros").weight_bytes == 64
    with pytest.raises(InputError, match=r"the library starts total as zeros.*set that buffer to zeros"):
        opcarve.build(Accumulator(torch.ones(8192)), example, out=tmp_path / "new", like=tmp_path / "zeros")
    opcarve.build(Accumulator(torch.ones(8192)), example, out=tmp_path / "ones")
    opcarve.build(Accumulator(torch.zeros(8192)), example, out=tmp_path / "new", like=tmp_path / "ones")
    assert opcarve.load(tmp_path / "new")(*example) == 8192


def test_weights_that_the_earlier_formats_do_not_suit_are_refused(tmp_path):
    torch.manual_seed(0)
    model, example = nn.Sequential(nn.Linear(64, 64)), (torch.randn(2, 64),)
    opcarve.build(model, example, out=tmp_path, precision="float16")
    with pytest.raises(VerificationError, match="With --like the formats are the earlier build's"):
        opcarve.build(model, example, out=tmp_path, like=tmp_path, error_bound=1e-9)
    model[0].weight.data[0, 0] = 1e6
    with pytest.raises(InputError, match=r"the weight of 0 as float16, and it holds 1e\+06"):
        opcarve.build(model, example, out=tmp_path, like=tmp_path)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"precision": "int8"}, "--precision int8 contradicts .* has --precision float32"),
        ({"name": "other"}, "--name other contradicts .* has --name model"),
        ({"cpu": "x86-64-v2"}, "--cpu x86-64-v2 contradicts"),
        ({"target": "wasm32"}, "--target wasm32 contradicts .* has no --target"),
        ({"winograd": False}, "--no-winograd contradicts .* has --winograd"),
        ({"dynamic": {"ids:0": (1, 4)}}, r"--dynamic ids:0=1\.\.4 contradicts"),
        ({"task": "auto"}, "--task auto contradicts .* has no --task"),
    ],
)
def test_an_option_that_contradicts_is_refused(fresh, first, tmp_path, option, message):
    with pytest.raises(InputError, match=message):
        opcarve.build(fresh, (IDS,), out=tmp_path, like=first, **option)


def test_a_folder_that_cannot_serve_is_refused_from_the_command_line(first, cli, tmp_path):
    shutil.copytree(first, tmp_path / "damaged")
    (tmp_path / "damaged/libmodel.so").write_bytes(b"")
    cases = {
        Path(__file__).parents[1] / "released/second_build": "an earlier release",
        tmp_path / "damaged": "libmodel.so has changed",
        tmp_path / "nowhere": "does not exist",
    }
    for folder, message in cases.items():
        done = cli("build", "demo", "--like", folder, "-o", tmp_path / "out")
        assert done.returncode == 2 and message in " ".join(done.stderr.split())


@pytest.mark.sweep
def test_a_build_that_gave_up_winograd_is_followed_without_it(tmp_path):
    """On small integers the direct convolution is exact, and Winograd's is not."""
    torch.manual_seed(0)
    models = [nn.Conv2d(32, 32, 3, padding=1, bias=False) for _ in range(2)]
    for model in models:
        model.weight.data = torch.randint(-3, 4, model.weight.shape).float()
    old, new = (Fn(lambda convolution, x: convolution(x.round()), model) for model in models)
    example = (torch.randn(1, 32, 24, 24),)
    opcarve.build(old, example, out=tmp_path / "old", rtol=0, atol=0)
    manifest = manifest_of(tmp_path / "old")
    assert manifest["options"]["winograd"] and not manifest["choices"]["winograd"]
    opcarve.build(new, example, out=tmp_path / "new", like=tmp_path / "old", rtol=0.01, atol=0.01)
    assert_only_weights_differ(tmp_path / "old", tmp_path / "new")
