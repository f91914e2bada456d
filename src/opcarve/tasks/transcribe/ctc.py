"""A CTC model that takes the waveform, such as wav2vec 2.0 or HuBERT, by the rules of transformers' pipeline."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opcarve.capture.eager.model import EagerModel
from opcarve.errors import InputError
from opcarve.runtime.tasks.transcribe import Transcriber
from opcarve.runtime.tasks.transcribe.ctc import ENTRY, STRIDE_DIVISOR, CtcModel
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.measures import WORD_ERRORS, kl_divergence
from opcarve.tasks.shared.processors import ProcessorFile, audit_decoding
from opcarve.tasks.transcribe import quality
from opcarve.tasks.transcribe.ctc_reference import Reference, compare_scripted
from opcarve.tasks.transcribe.speech import babble, given_sounds, texts_compared

EXTRACTOR_KNOWN = {
    *("sampling_rate", "do_normalize"),
    # These act only where a batch is padded.
    *("feature_size", "padding_side", "padding_value", "return_attention_mask", "model_input_names"),
}
DECODING_KNOWN = {
    *("decoder", "all_special_ids", "all_special_tokens", "pad_token", "unk_token"),
    *("word_delimiter_token", "replace_word_delimiter_char", "do_lower_case", "clean_up_tokenization_spaces"),
}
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
    replaced = {tokenizer.word_delimiter_token: tokenizer.replace_word_delimiter_char, tokenizer.pad_token: ""}
    joined = _JOINED if tokenizer.clean_up_tokenization_spaces else ()
    return {
        "pieces": [replaced.get(piece, piece) for piece in tokenizer.convert_ids_to_tokens(list(range(tokens)))],
        "lower_case": bool(tokenizer.do_lower_case),
        "replacements": [[f" {ending}", ending.strip()] for ending in joined],
    }


def _shortest(model: Any) -> int:
    """The fewest samples that give two frames. Export takes a length of one for a case apart."""
    frames = model._get_feat_extract_output_lengths(torch.arange(1, 16 * model.config.inputs_to_logits_ratio))
    return int((frames < 2).sum()) + 1


def _audit(checkpoint: Checkpoint) -> Any:
    """Note every setting that is not honoured. Returns the feature extractor."""
    file, tokenizer = ProcessorFile(checkpoint, "AutoFeatureExtractor"), checkpoint.tokenizer
    if file.reference().model_input_names[0] != "input_values" or not hasattr(tokenizer, "replace_word_delimiter_char"):
        raise InputError(
            f"{checkpoint.label} has a {file.kind.__name__} and a {type(tokenizer).__name__}, and --task "
            "transcribe takes CTC models from a waveform to characters; build it without --task"
        )
    file.audit(EXTRACTOR_KNOWN, {})
    audit_decoding(checkpoint, DECODING_KNOWN)
    others = (checkpoint.read_json(name, {}) for name in ("processor_config.json", "tokenizer_config.json"))
    if any(str(settings.get("processor_class")).endswith("WithLM") for settings in (file.stated, *others)):
        checkpoint.audit.unhonoured("language_model", "the n-gram language model that its processor decodes with")
    return file.reference()


def prepare(request: Request) -> Recipe:
    checkpoint = request.checkpoint
    extractor, tokenizer = _audit(checkpoint), checkpoint.tokenizer
    rate, frame = extractor.sampling_rate, checkpoint.config.inputs_to_logits_ratio
    given = given_sounds(request.samples, rate)
    model = checkpoint.model()
    window_frames, shortest = request.max_length or round(WINDOW_SECONDS * rate / frame), _shortest(model)
    window = window_frames * frame
    if window < (least := STRIDE_DIVISOR * (shortest + frame)):
        raise InputError(
            f"--max-length is {window_frames} frames, too few to overlap; give {least // frame + 1} or more"
        )
    if short := [label for label, samples in given.items() if len(samples) < shortest]:
        raise InputError(f"{short[0]} is shorter than the model's {shortest} samples; leave it out")
    sounds = {"made-up speech": babble(2.5, rate), "silence": np.zeros(rate // 2, np.float32), **given}
    reference = Reference(model=model, extractor=extractor, tokenizer=tokenizer, window_frames=window_frames)
    expected = {label: reference.transcribe(samples) for label, samples in sounds.items()}
    by_words = quality.has_words_enough(expected[label][0] for label in given)

    def compare(network: Transcriber) -> Iterator[Comparison]:
        ctc = network.speech_model
        assert isinstance(ctc, CtcModel)
        yield from compare_scripted(ctc, reference, shortest)
        for label, (wanted, met_tie) in expected.items():
            text, figure, weight = network.transcribe(sounds[label]), None, 1
            if request.is_quantised and not by_words:
                values = reference.first_window(sounds[label])
                logits = model(values).logits.numpy()
                figure, weight = kl_divergence(ctc.entry(values.numpy()), logits), logits.shape[1]
            elif request.is_quantised and label in given:
                figure, weight = quality.word_error_rate(text, wanted)
            yield from texts_compared(label, text, wanted, met_tie, figure, weight)

    settings = {
        **_spelling(tokenizer, model.config.vocab_size),
        "normalizes": bool(extractor.do_normalize),
        "shortest": shortest,
        "samples_per_frame": frame,
        "window_frames": window_frames,
    }
    return Recipe(
        entries={ENTRY: EagerModel(Logits(model).eval(), (reference.first_window(babble(1, rate)),), {})},
        dynamic={f"{ENTRY}.input_values:1": (shortest, window)},
        entry_samples={ENTRY: [{"input_values": reference.first_window(samples)} for samples in given.values()]},
        settings={"sampling_rate": rate, "ctc": settings},
        reference="transformers' pipeline",
        compare=compare,
        measure=WORD_ERRORS if by_words else quality.FRAME_DIVERGENCE,
        notes=[f"audio longer than {window / rate:g} s is cut into chunks, as by the pipeline's chunk_length_s"],
    )
