"""A CTC model that takes the waveform, such as wav2vec 2.0 or HuBERT, by the rules of transformers' pipeline."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opcarve.capture.source import Source
from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.transcribe import Transcriber
from opcarve.runtime.tasks.transcribe.ctc import CONTEXT_SHARE, ENTRY, Ctc
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.transcribe.sounds import babble, features_compared, given_sounds, has_tie, texts_compared

WINDOW_SECONDS = 30
_JOINED = (".", "?", "!", ",", "' ", "n't", "'m", "'s", "'ve", "'re")
"""Cleaning up drops the space before each of these."""


class Logits(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_values: Tensor) -> Tensor:
        logits: Tensor = self.model(input_values, return_dict=True).logits
        return logits


def _spelling(tokenizer: Any, tokens: int) -> dict[str, Any]:
    replaced = {tokenizer.pad_token: "", tokenizer.word_delimiter_token: tokenizer.replace_word_delimiter_char}
    joined = _JOINED if tokenizer.clean_up_tokenization_spaces else ()
    return {
        "pieces": [replaced.get(piece, piece) for piece in tokenizer.convert_ids_to_tokens(list(range(tokens)))],
        "lower_case": bool(tokenizer.do_lower_case),
        "replacements": [[f" {each}", each.strip()] for each in joined],
    }


def _shortest(model: Any) -> int:
    """The fewest samples that give two frames. Export takes a length of one for a case apart."""
    frames = model._get_feat_extract_output_lengths(torch.arange(1, 16 * model.config.inputs_to_logits_ratio))
    return int((frames < 2).sum()) + 1


def _expected(model: Any, extractor: Any, tokenizer: Any, samples: Array, window: int) -> tuple[str, list[bool]]:
    from transformers import pipeline

    recognizer = pipeline(
        "automatic-speech-recognition", model=model, feature_extractor=extractor, tokenizer=tokenizer, device="cpu"
    )
    chunking = {"chunk_length_s": window / extractor.sampling_rate} if len(samples) > window else {}
    ties: list[bool] = []
    with model.register_forward_hook(lambda _module, _inputs, output: ties.append(has_tie(output.logits))):
        return recognizer(samples, **chunking)["text"], ties


def prepare(request: Request) -> Recipe:
    checkpoint = request.checkpoint
    extractor, tokenizer = checkpoint.load("AutoFeatureExtractor"), checkpoint.tokenizer
    if extractor.model_input_names[0] != "input_values" or not hasattr(tokenizer, "replace_word_delimiter_char"):
        raise InputError(
            f"{checkpoint.label} has a {type(extractor).__name__} and a {type(tokenizer).__name__}, and --task "
            "transcribe takes CTC models from a waveform to characters; build it without --task"
        )
    rate, frame = extractor.sampling_rate, checkpoint.config.inputs_to_logits_ratio
    given = given_sounds(request.samples, rate)
    model = checkpoint.model()
    window_frames, shortest = request.max_length or round(WINDOW_SECONDS * rate / frame), _shortest(model)
    window = window_frames * frame
    if window < (least := CONTEXT_SHARE * (shortest + frame)):
        raise InputError(
            f"--max-length is {window_frames} frames, too few to overlap; give {least // frame + 1} or more"
        )
    if short := [label for label, samples in given.items() if len(samples) < shortest]:
        raise InputError(f"{short[0]} is shorter than the model's {shortest} samples; leave it out")
    sounds = {"made-up speech": babble(2.5, rate), "silence": np.zeros(rate // 2, np.float32), **given}

    def values(samples: Array) -> Tensor:
        tensor: Tensor = extractor(samples[:window], sampling_rate=rate, return_tensors="pt").input_values
        return tensor

    def compare(network: Transcriber) -> Iterator[Comparison]:
        ctc = network.method
        assert isinstance(ctc, Ctc)
        frames = np.random.default_rng(0).integers(model.config.vocab_size, size=2000).tolist()
        is_equal = ctc.text_of(frames) == tokenizer.decode(frames)
        yield Comparison(label="seeded tokens", difference=None if is_equal else "their text differs", exact=True)
        for label, samples in sounds.items():
            yield features_compared(label, ctc.input_values(samples[:window]), values(samples)[0].numpy())
            expected, ties = _expected(model, extractor, tokenizer, samples, window)
            yield from texts_compared(label, network.transcribe(samples), expected, ties)

    notes = [f"audio longer than {window / rate:g} s is heard in windows of that length, which overlap"]
    if checkpoint.read_json("preprocessor_config.json", {}).get("processor_class", "").endswith("WithLM"):
        notes.append("the model's language model is not used: each frame gives its likeliest token")
    settings = {
        **_spelling(tokenizer, model.config.vocab_size),
        "normalizes": bool(extractor.do_normalize),
        "shortest": shortest,
        "samples_per_frame": frame,
        "window_frames": window_frames,
    }
    return Recipe(
        entries={ENTRY: Source(Logits(model).eval(), (values(babble(1, rate)),), {})},
        dynamic={f"{ENTRY}.input_values:1": (shortest, window)},
        entry_samples={ENTRY: [{"input_values": values(samples)} for samples in given.values()]},
        settings={"sampling_rate": rate, "ctc": settings},
        reference="transformers' pipeline",
        compare=compare,
        notes=notes,
    )
