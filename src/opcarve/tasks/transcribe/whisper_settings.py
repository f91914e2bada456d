"""The audit of the settings in Whisper's files, and the reading of those that are honoured."""

from dataclasses import asdict
from typing import Any

import numpy as np

from opcarve.errors import InputError, cause_of
from opcarve.runtime.tasks.transcribe.spectrogram import Spectrogram
from opcarve.runtime.tasks.transcribe.timestamps import Timestamps
from opcarve.tasks.shared import generation_config
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.processors import ProcessorSettings, audit_decoding

GENERATION_HONOURED = {
    *("eos_token_id", "decoder_start_token_id", "forced_decoder_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("is_multilingual", "language", "lang_to_id", "task", "task_to_id", "max_length", "max_new_tokens"),
    *("no_timestamps_token_id", "return_timestamps", "max_initial_timestamp_index"),
}
GENERATION_WITHOUT_EFFECT = {
    *("bos_token_id", "pad_token_id"),
    # Whisper samples only if the call gives a temperature.
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    # These serve a call that gives a prompt, or asks for the times of words.
    *("prev_sot_token_id", "prompt_condition_type", "alignment_heads", "return_token_timestamps", "num_frames"),
}
EXTRACTOR_KNOWN = {
    *("feature_size", "sampling_rate", "hop_length", "chunk_length", "n_fft"),
    # The extractor computes these anew, whatever the file says.
    *("mel_filters", "n_samples", "nb_max_frames"),
    # The encoder takes no mask.
    "return_attention_mask",
}
EXTRACTOR_NEUTRAL = {"dither": 0, "padding_value": 0, "padding_side": "right", "model_input_names": ["input_features"]}
DECODING_KNOWN = {"backend_tokenizer", "all_special_ids", "clean_up_tokenization_spaces"}
"""A BPE tokenizer cleans up only if a second setting insists, and that one is refused."""


def audit(checkpoint: Checkpoint, model_class: type) -> Any:
    """Note every setting that is not honoured, and return the feature extractor."""
    honoured = GENERATION_HONOURED | GENERATION_WITHOUT_EFFECT
    stated = generation_config.audit_generation_config(checkpoint, model_class, honoured)
    if isinstance(stated.get("temperature"), list):  # The temperatures of further attempts.
        checkpoint.audit.note_unhonoured_value("temperature", stated["temperature"], generation_config.FILE)
    if np.size(stated.get("eos_token_id", 0)) != 1:
        checkpoint.audit.note_obstacle(f"eos_token_id is {stated['eos_token_id']}", "give Whisper one end token")
    audit_decoding(checkpoint, DECODING_KNOWN)
    extractor = ProcessorSettings(checkpoint, "AutoFeatureExtractor")
    extractor.audit(EXTRACTOR_KNOWN, EXTRACTOR_NEUTRAL)
    return extractor.reference()


def _languages(generation: Any) -> dict[str, int]:
    """Return each language's token, by its code and by its English name."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    by_code = {name.strip("<|>"): token for name, token in (getattr(generation, "lang_to_id", None) or {}).items()}
    return by_code | {name: by_code[code] for name, code in TO_LANGUAGE_CODE.items() if code in by_code}


def _prompts(model: Any) -> dict[str, Any]:
    """Return the settings of the tokens that open each window, but for the one that asks for no timestamps."""
    generation = model.generation_config
    languages = _languages(generation)
    language = getattr(generation, "language", None)
    task = getattr(generation, "task", None)
    tasks = getattr(generation, "task_to_id", None)
    after_language = [tasks[task or "transcribe"]] if tasks else []
    forced = getattr(generation, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None)
    language_token, later_tokens = None, []
    if language or task:
        language_token = languages[language.lower().strip("<|>")] if language else None
        later_tokens = after_language
    elif forced and forced[0][0] == 1:  # These are pairs of a position and a token.
        language_token, *later_tokens = (token for _, token in forced)
    prompt = [generation.decoder_start_token_id]
    is_detected = language_token is None and bool(languages)
    if is_detected:
        prompt.append(None)
    no_timestamps = getattr(generation, "no_timestamps_token_id", None)
    prompt += [token for token in (language_token, *later_tokens) if token not in (None, no_timestamps)]
    return {
        "prompt": prompt,
        "after_language": after_language,
        "languages": languages if is_detected or getattr(generation, "is_multilingual", True) else {},
    }


def _spectrogram(extractor: Any) -> Spectrogram:
    filters = []
    for weights in extractor.mel_filters.T:
        first = int((weights != 0).argmax())
        filters.append((first, np.trim_zeros(weights[first:], "b").tolist()))
    return Spectrogram(
        frame_length=extractor.n_fft, hop=extractor.hop_length, window_frames=extractor.nb_max_frames, filters=filters
    )


def _timestamps(model: Any, extractor: Any) -> dict[str, Any] | None:
    no_timestamps = getattr(model.generation_config, "no_timestamps_token_id", None)
    if no_timestamps is None:
        return None
    timestamps = Timestamps(
        first=no_timestamps + 1,
        latest_start=getattr(model.generation_config, "max_initial_timestamp_index", None),
        frames_per_step=extractor.nb_max_frames // model.config.max_source_positions,
    )
    return asdict(timestamps)


def read_settings(model: Any, extractor: Any, label: str) -> dict[str, Any]:
    """Return what the runtime's `Whisper` reads from task.json, but for the settings of its decoder."""
    generation = model.generation_config
    vocabulary = range(model.config.vocab_size)
    try:
        (end_token,) = np.ravel(generation.eos_token_id).tolist()
        return {
            "spectrogram": asdict(_spectrogram(extractor)),
            "timestamps": _timestamps(model, extractor),
            "always_timestamps": bool(getattr(generation, "return_timestamps", False)),
            **_prompts(model),
            "end_token": end_token,
            "suppressed": [token for token in generation.suppress_tokens or () if token in vocabulary],
            "suppressed_first": [token for token in generation.begin_suppress_tokens or () if token in vocabulary],
            "max_new_tokens": generation.max_new_tokens or model.config.max_target_positions,
            "max_length": None if generation.max_new_tokens else generation.max_length,
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the generation config of {label} is not Whisper's ({cause_of(error)}); correct it"
        ) from error
