"""The recipe of a CTC model that takes the waveform, such as wav2vec 2.0. Its reference is transformers' pipeline."""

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
from opcarve.tasks.shared.measures import kl_divergence
from opcarve.tasks.shared.processors import ProcessorSettings, audit_decoding
from opcarve.tasks.transcribe import quality
from opcarve.tasks.transcribe.ctc_reference import Reference, compare_scripted
from opcarve.tasks.transcribe.speech import SYNTHETIC_SPEECH, compare_transcripts, read_recordings, synthetic_speech

LOADER = "AutoModelForCTC"
EXTRACTOR_KNOWN = {
    *("sampling_rate", "do_normalize"),
    # These act only where a batch is padded.
    *("feature_size", "padding_side", "padding_value", "return_attention_mask", "model_input_names"),
}
DECODING_KNOWN = {
    *("decoder", "all_special_ids", "all_special_tokens", "pad_token", "unk_token"),
    *("word_delimiter_token", "replace_word_delimiter_char", "do_lower_case", "clean_up_tokenization_spaces"),
}
DEFAULT_WINDOW_SECONDS = 30
_ATTACHED_ENDINGS = (".", "?", "!", ",", "' ", "n't", "'m", "'s", "'ve", "'re")
"""`clean_up_tokenization_spaces` drops the space before each of these."""


class Logits(nn.Module):
    """The entry, which takes [1, samples] and returns [1, frames, tokens]."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_values: Tensor) -> Tensor:
        logits: Tensor = self.model(input_values, return_dict=True).logits
        return logits


def _detokenizer_settings(tokenizer: Any, vocabulary_size: int) -> dict[str, Any]:
    """Return what the runtime needs in order to turn tokens into the tokenizer's text."""
    replaced = {tokenizer.word_delimiter_token: tokenizer.replace_word_delimiter_char, tokenizer.pad_token: ""}
    pieces = tokenizer.convert_ids_to_tokens(list(range(vocabulary_size)))
    endings = _ATTACHED_ENDINGS if tokenizer.clean_up_tokenization_spaces else ()
    return {
        "pieces": [replaced.get(piece, piece) for piece in pieces],
        "lower_case": bool(tokenizer.do_lower_case),
        "replacements": [[f" {ending}", ending.strip()] for ending in endings],
    }


def _min_samples(model: Any) -> int:
    """Return the fewest samples that give two frames. Export treats a length of one as a special case."""
    frames = model._get_feat_extract_output_lengths(torch.arange(1, 16 * model.config.inputs_to_logits_ratio))
    return int((frames < 2).sum()) + 1


def _audit(checkpoint: Checkpoint) -> Any:
    """Note every setting that is not honoured, and return the feature extractor."""
    extractor = ProcessorSettings(checkpoint, "AutoFeatureExtractor")
    tokenizer = checkpoint.tokenizer
    takes_waveform = extractor.reference().model_input_names[0] == "input_values"
    if not takes_waveform or not hasattr(tokenizer, "replace_word_delimiter_char"):
        raise InputError(
            f"{checkpoint.label} has a {extractor.name} and a {type(tokenizer).__name__}, and --task "
            "transcribe takes CTC models from a waveform to characters; build it without --task"
        )
    extractor.audit(EXTRACTOR_KNOWN, {})
    audit_decoding(checkpoint, DECODING_KNOWN)
    other_files = (checkpoint.read_json(name, {}) for name in ("processor_config.json", "tokenizer_config.json"))
    if any(str(settings.get("processor_class")).endswith("WithLM") for settings in (extractor.stated, *other_files)):
        checkpoint.audit.note_unhonoured("language_model", "the n-gram language model that its processor decodes with")
    return extractor.reference()


def _choose_window_frames(request: Request, rate: int, samples_per_frame: int, min_samples: int) -> int:
    """Return the frames of one window. It must be long enough that its overlap with the next can run by itself."""
    window_frames = request.max_length or round(DEFAULT_WINDOW_SECONDS * rate / samples_per_frame)
    min_window = STRIDE_DIVISOR * (min_samples + samples_per_frame)
    if window_frames * samples_per_frame < min_window:
        least = min_window // samples_per_frame + 1
        raise InputError(f"--max-length is {window_frames} frames, too few to overlap; give {least} or more")
    return window_frames


def prepare(request: Request) -> Recipe:
    """Return the recipe of a CTC model. For it `--max-length` counts the frames of a window."""
    checkpoint = request.checkpoint
    extractor = _audit(checkpoint)
    rate = extractor.sampling_rate
    samples_per_frame = checkpoint.config.inputs_to_logits_ratio
    user_recordings = read_recordings(request.samples, rate)
    model = checkpoint.load_model()
    min_samples = _min_samples(model)
    window_frames = _choose_window_frames(request, rate, samples_per_frame, min_samples)
    for label, samples in user_recordings.items():
        if len(samples) < min_samples:
            raise InputError(f"{label} is shorter than the model's {min_samples} samples; leave it out")

    reference = Reference(model=model, extractor=extractor, tokenizer=checkpoint.tokenizer, window_frames=window_frames)
    recordings = {SYNTHETIC_SPEECH: synthetic_speech(2.5, rate), "silence": np.zeros(rate // 2, np.float32)}
    recordings |= user_recordings
    expected = {label: reference.transcribe(samples) for label, samples in recordings.items()}
    counts_words = quality.has_enough_words([expected[label].text for label in user_recordings])

    def compare(network: Transcriber) -> Iterator[Comparison]:
        ctc = network.speech_model
        assert isinstance(ctc, CtcModel)
        yield from compare_scripted(ctc, reference, min_samples)
        for label, transcript in expected.items():
            text = network.transcribe(recordings[label])
            figure, weight = None, 1
            if request.is_quantised and not counts_words:
                values = reference.first_window(recordings[label])
                logits = model(values).logits.numpy()
                figure = kl_divergence(ctc.entry(values.numpy()), logits)
                weight = logits.shape[1]
            elif request.is_quantised and label in user_recordings:
                figure, weight = quality.weighted_word_errors(text, transcript.text)
            yield from compare_transcripts(label, text, transcript.text, transcript.has_tie, figure, weight)

    settings = {
        **_detokenizer_settings(checkpoint.tokenizer, model.config.vocab_size),
        "normalizes": bool(extractor.do_normalize),
        "shortest": min_samples,
        "samples_per_frame": samples_per_frame,
        "window_frames": window_frames,
    }
    example = reference.first_window(synthetic_speech(1, rate))
    user_windows = [reference.first_window(samples) for samples in user_recordings.values()]
    window_seconds = reference.window / rate
    return Recipe(
        entries={ENTRY: EagerModel(Logits(model).eval(), (example,), {})},
        dynamic={f"{ENTRY}.input_values:1": (min_samples, reference.window)},
        entry_samples={ENTRY: [{"input_values": values} for values in user_windows]},
        settings={"sampling_rate": rate, "ctc": settings},
        reference="transformers' pipeline",
        compare=compare,
        measure=quality.WORD_ERRORS if counts_words else quality.FRAME_DIVERGENCE,
        notes=[f"audio longer than {window_seconds:g} s is cut into chunks, as by the pipeline's chunk_length_s"],
    )
