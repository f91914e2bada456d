"""`--samples` takes every form of the user's own inputs, and says how a bad one is wrong."""

import dataclasses
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from torch import nn

import opcarve
from cases.edge_cases import Fn
from opcarve.capture.pipeline import capture
from opcarve.native.lowering import LOWERINGS
from opcarve.reference.raw_samples import as_pictures, as_recordings, read_raw_samples
from opcarve.reference.user_samples import load_samples


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 3)

    def forward(self, ids, scale, power=2):
        return (self.table(ids) * scale) ** power


IDS, SCALE = np.int64([[3, 1, 4, 1]]), np.float32([0.5, 2, -1])
EXAMPLES = torch.tensor([[5, 2, 7, 2]]), torch.tensor([1.0, 3.0, 2.0]), 2


@pytest.fixture(scope="module")
def scaled():
    return capture(Scaled(), EXAMPLES, dynamic=["ids:1=1..6"])


def loaded(source, captured):
    return [sample.inputs for sample in load_samples(source, {"run": captured})]


def test_every_spelling_of_a_sample_gives_the_same_inputs(scaled, tmp_path):
    np.savez(tmp_path / "plain.npz", ids=IDS, scale=SCALE)
    np.savez(tmp_path / "unnamed.npz", IDS, SCALE)
    np.savez_compressed(tmp_path / "cast.npz", scale=SCALE.astype(">f8"), ids=IDS.astype(np.int32), label=[7])
    (tmp_path / "labels.csv").write_text("not a sample")
    (tmp_path / "._plain.npz").write_text("what macOS leaves")
    tensors = torch.tensor(IDS), torch.tensor(SCALE)
    samples = loaded(tmp_path, scaled) + loaded(str(tmp_path / "plain.npz"), scaled)
    samples += loaded(iter([tensors, (IDS, SCALE, 2), {"scale": SCALE, "ids": IDS}]), scaled)
    samples += loaded([tmp_path / "cast.npz"], scaled)
    assert len(samples) == 8
    for inputs in samples:
        assert list(inputs) == ["ids", "scale", "power"]
        torch.testing.assert_close(tuple(inputs.values()), (*tensors, 2), rtol=0, atol=0)


def test_numbered_files_run_in_their_numbers_order(scaled, tmp_path):
    for number in (10, 2, 1):
        np.savez(tmp_path / f"step{number}.npz", ids=IDS, scale=SCALE * 0 + number)
    assert [inputs["scale"][0] for inputs in loaded(tmp_path, scaled)] == [1, 2, 10]


def test_the_folders_of_classes_take_turns(tmp_path):
    names = ["cover.jpg", "cats/1.jpg", "dogs/old/1.PNG", "cats/2.jpg", "cats/10.jpg"]
    for name in (*names, ".thumbnails/1.jpg", "cats/notes.txt", "out/manifest.json", "out/answers.npz"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).touch()
    (tmp_path / "dogs/all").symlink_to(tmp_path)
    assert list(read_raw_samples(tmp_path).values()) == [tmp_path / name for name in names]


def test_a_task_takes_videos_and_what_is_in_memory_and_drops_only_the_other_medium(tmp_path):
    (video := tmp_path / "talk.mp4").write_bytes(b"\0\xff\xfe")
    (cover := tmp_path / "cover.jpg").touch()
    assert list(as_recordings(read_raw_samples(tmp_path)).values()) == [video]
    assert list(as_pictures(read_raw_samples([str(cover), b"bytes"])).values()) == [cover, b"bytes"]
    with pytest.raises(opcarve.InputError, match=r"samples\[1\] is not audio"):
        as_recordings(read_raw_samples([video, "some words"]))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "ids is missing, and the sample is empty"),
        ({"tokens": IDS, "scale": SCALE}, "ids is missing, and the sample holds tokens, scale"),
        ({"ids": IDS[0], "scale": SCALE}, r"ids has shape \[4\], not \[1, any\]"),
        ({"ids": IDS, "scale": SCALE[:2]}, r"scale has shape \[2\], not \[3\]"),
        ({"ids": IDS.astype(np.float32), "scale": SCALE}, "ids has dtype float32, not int64"),
        ({"ids": IDS, "scale": SCALE.astype(str)}, "scale has dtype <U"),
        ({"ids": np.array([{}], dtype=object), "scale": SCALE}, "more than plain arrays"),
        ({"ids": IDS, "scale": SCALE, "powr": 3}, "no input powr, and the sample lacks power"),
        ({"ids": IDS, "scale": SCALE, "power": 3}, "power was 2 in the examples"),
    ],
)
def test_a_bad_sample_is_refused_by_name(scaled, tmp_path, arrays, message):
    np.savez(tmp_path / "good.npz", ids=IDS, scale=SCALE)
    np.savez(tmp_path / "odd.npz", **arrays)
    with pytest.raises(opcarve.InputError, match=f"odd.npz.*{message}"):
        loaded(tmp_path, scaled)


def test_sources_that_hold_no_samples_are_refused(scaled, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty.npz").touch()
    (tmp_path / "empty.txt").write_text("\n \n")
    (tmp_path / "words.txt").write_text("a text\n")
    (tmp_path / "long.txt").write_text("a\n" * 10_001)
    torch.save([EXAMPLES], tmp_path / "saved.pt")
    for source, message in (
        (tmp_path / "missing.npz", "missing.npz does not exist"),
        (tmp_path / "folder", "folder holds no samples"),
        (tmp_path / "empty.npz", "empty.npz is empty"),
        (tmp_path / "empty.txt", "empty.txt is empty"),
        (tmp_path / "words.txt", "line 1 of .*words.txt is text, which only a Hugging Face model"),
        (tmp_path / "long.txt", "limit of 10,000"),
        (tmp_path / "saved.pt", "saved.pt is neither an .npz nor Unicode text"),
        ([], "samples is empty"),
        (torch.ones(3), "give a path, or a list"),
        ([EXAMPLES, (*EXAMPLES, 1)], r"samples\[1\] has 4 arguments"),
    ):
        with pytest.raises(opcarve.InputError, match=message):
            loaded(source, scaled)


def test_samples_say_which_entry_takes_them(scaled, tmp_path):
    entries = {"encode": scaled, "decode": capture(nn.ReLU(), (torch.ones(2),))}

    def order(source):
        samples = load_samples(source, entries)
        return [(sample.entry, int(next(iter(sample.inputs.values())).sum())) for sample in samples]

    for folder in ("flat", "nested/encode", "nested/decode"):
        (tmp_path / folder).mkdir(parents=True)
    np.savez(tmp_path / "flat/1.npz", **{"decode.input": [1.0, 0], "encode.ids": IDS, "encode.scale": SCALE})
    np.savez(tmp_path / "flat/2.npz", **{"decode.input": [2.0, 0]})
    np.savez(tmp_path / "nested/encode/1.npz", ids=IDS, scale=SCALE)
    for number in (1, 2):
        np.savez(tmp_path / f"nested/decode/{number}.npz", input=[float(number), 0])
    in_python = {"decode": [torch.tensor([1.0, 0]), torch.tensor([2.0, 0])], "encode": [(IDS, SCALE)]}
    for source in (tmp_path / "flat", tmp_path / "nested", in_python):
        assert order(source) == [("encode", 9), ("decode", 1), ("decode", 2)]
    np.savez(tmp_path / "flat/3.npz", **{"decode.input": [2.0, 0], "encod.ids": IDS})
    (tmp_path / "nested/decode").rename(tmp_path / "nested/decoder")
    for source in (tmp_path / "flat", tmp_path / "nested", tmp_path / "nested/encode", [(IDS, SCALE)], {"other": []}):
        with pytest.raises(opcarve.InputError, match="The entries are encode, decode"):
            order(source)


def test_a_build_is_verified_on_the_samples_and_refuses_those_it_cannot_take(scaled, tmp_path):
    plain = opcarve.build(scaled, out=tmp_path).verification
    sampled = opcarve.build(scaled, out=tmp_path, samples=[(IDS, SCALE), (IDS[:, :2], SCALE)]).verification
    assert (sampled.samples, sampled.given_samples, plain.given_samples) == (plain.samples + 2, 2, 0)
    for ids, message in ((np.tile(IDS, 2), "ids:1 is 8, outside its range of 1..6"), (IDS + 9, "index out of range")):
        with pytest.raises(opcarve.InputError, match=rf"samples\[1\].*{message}"):
            opcarve.build(scaled, out=tmp_path, samples=[(IDS, SCALE), (ids, SCALE)])
    assert json.loads((tmp_path / "manifest.json").read_text())["verification"]["given_samples"] == 2


def clamped():
    return Fn(lambda x: torch.minimum(x, torch.tensor(100.0))), (torch.rand(4),)


def test_a_fault_that_only_real_inputs_reach_is_caught_on_them(tmp_path, monkeypatch, cli):
    op = torch.ops.aten.minimum.default
    monkeypatch.setitem(LOWERINGS, op, dataclasses.replace(LOWERINGS[op], function=lambda x, y, out: x))
    np.save(tmp_path / "small.npy", np.float32([1, 2, 3, 4]))
    np.save(tmp_path / "large.npy", np.float32([1, 2, 300, 4]))
    command = "build", f"{__file__}:clamped", "-o", tmp_path / "out", "--samples"
    assert "4 sets of inputs (1 of them yours)" in cli(*command, tmp_path / "small.npy").stdout
    done = cli(*command, tmp_path)
    assert done.returncode == 1 and "large.npy: 1 of 4 elements differ" in done.stderr


def stand_in(folder, examples, dynamic=None):
    """Return a capture with a Hugging Face model's inputs and location. Reading samples never runs the model."""

    class Model(nn.Module):
        config = transformers.PretrainedConfig(name_or_path=str(folder))

        def forward(self, input_ids=0, attention_mask=0, pixel_values=0, input_values=0, input_features=0):
            return input_ids + attention_mask + pixel_values + input_values + input_features

    return capture(Model(), (), examples, dynamic=dynamic)


@pytest.fixture
def tokenizer_folder(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "small", "library", "cafe"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    return tmp_path


def tokens(*shape):
    return {name: torch.ones(shape, dtype=torch.int64) for name in ("input_ids", "attention_mask")}


def test_texts_are_padded_and_cut_to_fit(tokenizer_folder):
    texts = ["a library", "a small small small small library", "café"]
    fixed = loaded(texts, stand_in(tokenizer_folder, tokens(2, 5)))
    assert [inputs["input_ids"].tolist() for inputs in fixed] == [
        [[2, 5, 7, 3, 0], [2, 5, 6, 6, 3]],
        [[2, 8, 3, 0, 0], [2, 5, 7, 3, 0]],
    ]
    assert fixed[1]["attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]]
    dynamic = stand_in(tokenizer_folder, tokens(1, 5), [f"{name}:1=4..7" for name in tokens()])
    expected = [[[2, 5, 7, 3]], [[2, 5, 6, 6, 6, 6, 3]], [[2, 8, 3, 0]]]
    for encoding, line_end in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", " \r\n\r\n"), ("utf-8", "\r")):
        (path := tokenizer_folder / "lines.txt").write_bytes(line_end.join(texts).encode(encoding))
        assert [inputs["input_ids"].tolist() for inputs in loaded(path, dynamic)] == expected


def test_texts_are_padded_to_a_multiple_that_the_build_takes(tokenizer_folder):
    captured = stand_in(tokenizer_folder, tokens(1, 4), [f"{name}:1=4..12/4" for name in tokens()])
    assert [inputs["input_ids"].shape[1] for inputs in loaded(["a", "a " * 3, "a " * 20], captured)] == [4, 8, 12]


def test_a_misspelt_mask_is_not_taken_for_one_that_was_left_out(tmp_path):
    captured = dataclasses.replace(
        stand_in(tmp_path, tokens(1, 3)), defaults={"attention_mask": 1}, linked=list(tokens())
    )
    ids, mask = np.int64([[5, 6, 0]]), np.int64([[1, 1, 0]])
    assert loaded([{"input_ids": ids, "label": [1]}], captured)[0]["attention_mask"].tolist() == [[1, 1, 1]]
    assert loaded([{"input_ids": ids, "attention_mask": mask, "labels": ids}], captured)[0]["attention_mask"].sum() == 2
    for name, value in (("atention_mask", mask[0]), ("padding", mask)):
        with pytest.raises(opcarve.InputError, match=f"no input {name}, and the sample lacks attention_mask"):
            loaded([{"input_ids": ids, name: value}], captured)


def test_a_model_without_its_tokenizer_says_so(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(opcarve.InputError, match="save it beside the model"):
        loaded(["a text"], stand_in(tmp_path, tokens(1, 5)))


def test_images_go_through_the_models_processor(tmp_path):
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    Image.new("RGB", (20, 30), (255, 0, 255)).save(tmp_path / "1.png")
    Image.new("L", (5, 5), 255).save(tmp_path / "2.JPG")
    for size in (8, 6):
        model = stand_in(tmp_path, {"pixel_values": torch.zeros(1, 3, size, size)})
        pixels = torch.cat([inputs["pixel_values"] for inputs in loaded(tmp_path, model)])
        torch.testing.assert_close(pixels, torch.tensor([[1.0, -1, 1], [1, 1, 1]])[..., None, None].expand_as(pixels))
    (tmp_path / "3.png").write_text("no picture")
    with pytest.raises(opcarve.InputError, match=r"3\.png"):
        loaded(tmp_path, model)


def test_sounds_are_mixed_resampled_and_fitted(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)

    soundfile.write(tmp_path / "tone.wav", np.stack([1.5 * tone(44_100), 0.5 * tone(44_100)], 1), 44_100)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path)
    (inputs,) = loaded(tmp_path, stand_in(tmp_path, {"input_values": torch.zeros(1, 2000)}))
    np.testing.assert_allclose(inputs["input_values"][0, 100:1500], tone(16_000)[100:1500], atol=1e-3)
    assert not inputs["input_values"][0, 1600:].any()
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(tmp_path)
    (inputs,) = loaded(tmp_path, stand_in(tmp_path, {"input_features": torch.zeros(1, 80, 100)}))
    assert inputs["input_features"][0, :, 5].argmax() == 11  # The mel band of 440 Hz.
