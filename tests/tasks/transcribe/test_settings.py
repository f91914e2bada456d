"""Every setting of a speech model's files is honoured, refused, or without effect on an answer.

The fields are those that the installed transformers reads, so one that a later release adds fails here.
"""

import shutil

import pytest
import transformers

import opcarve
from opcarve.errors import InputError
from opcarve.tasks.shared import audit, generation_config
from opcarve.tasks.shared.processors import decoding_fields, processor_fields
from opcarve.tasks.transcribe import ctc, whisper_settings
from opcarve.tasks.transcribe.speech import synthetic_speech
from opcarve.tasks.transcribe.whisper_reference import Reference
from tasks import saved_models
from tasks.recipes import edit_json, recipe_of, refused
from tasks.saved_models import RATE

WHISPER = transformers.WhisperForConditionalGeneration
REFUSED = {
    **{"num_beams": 3, "num_return_sequences": 2, "min_length": 5, "min_new_tokens": 5, "max_time": 1.0},
    **{"repetition_penalty": 1.2, "encoder_repetition_penalty": 1.2, "exponential_decay_length_penalty": [2, 1.5]},
    **{"no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 2, "bad_words_ids": [[4]], "stop_strings": ["a"]},
    **{"forced_bos_token_id": 4, "forced_eos_token_id": 4, "sequence_bias": [[[4], 1.0]], "token_healing": True},
    **{"guidance_scale": 2.0, "watermarking_config": {"bias": 2.0}, "penalty_alpha": 0.5, "dola_layers": "high"},
    **{"constraints": [[4]], "force_words_ids": [[4]], "is_assistant": True, "assistant_ensemble_weight": 0.5},
    **{"no_speech_threshold": 0.6, "logprob_threshold": -1.0, "compression_ratio_threshold": 2.4},
    **{"condition_on_prev_tokens": True, "force_unique_generate_call": True, "cache_implementation": "quantized"},
}
WITHOUT_EFFECT = {
    **{"do_sample": True, "temperature": 9.0, "top_k": 2, "top_p": 0.5, "min_p": 0.5, "top_h": 0.5, "typical_p": 0.2},
    **{"epsilon_cutoff": 0.5, "eta_cutoff": 0.5, "bos_token_id": 4, "pad_token_id": 34, "prev_sot_token_id": 4},
    **{"prompt_condition_type": "all-segments", "alignment_heads": [[0, 0]], "return_token_timestamps": True},
    "num_frames": 7,
}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return saved_models.whisper(tmp_path_factory.mktemp("whisper"))


def test_every_field_of_whispers_generation_config_is_accounted_for(whisper, tmp_path):
    read = vars(transformers.GenerationConfig()).keys() | audit.attributes_read(WHISPER, "generation_config")
    fields = {name for name in read if name[0] != "_" and not callable(getattr(transformers.GenerationConfig, name, 0))}
    known = whisper_settings.GENERATION_HONOURED | generation_config.WITHOUT_EFFECT | {"json"}  # The file's suffix.
    known |= generation_config.ONLY_WITH_BEAMS  # Whisper's beams are refused.
    assert fields - known == REFUSED.keys() | WITHOUT_EFFECT.keys()
    assert WITHOUT_EFFECT.keys() == whisper_settings.GENERATION_WITHOUT_EFFECT

    folder = shutil.copytree(whisper, tmp_path / "model")
    edit_json(folder / "generation_config.json", **REFUSED, **WITHOUT_EFFECT, read_by_nothing=1)
    with refused(*REFUSED):
        recipe_of(folder, "transcribe")

    processor = transformers.AutoProcessor.from_pretrained(whisper)
    model = WHISPER.from_pretrained(whisper)
    reference = Reference(model=model, extractor=processor.feature_extractor, tokenizer=processor.tokenizer)
    expected = reference.transcribe(synthetic_speech(1.5, RATE))
    vars(model.generation_config).update(WITHOUT_EFFECT)
    assert reference.transcribe(synthetic_speech(1.5, RATE)) == expected


def test_whispers_other_files_are_refused_with_it_and_can_be_ignored(whisper, tmp_path):
    folder = shutil.copytree(whisper, tmp_path / "model")
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    edit_json(folder / "generation_config.json", temperature=[0.0, 0.2], logprob_threshold=-1.0)
    edit_json(folder / "preprocessor_config.json", dither=0.1, padding_side="left", padding_value=0.5, unread=1)
    edit_json(folder / "tokenizer_config.json", clean_up_tokenization_spaces=True, **{insists: True})
    names = "temperature", "logprob_threshold", "dither", "padding_side", "padding_value", insists
    with refused(*names):
        opcarve.build(folder, task="transcribe", out=tmp_path / "out")
    assert recipe_of(folder, "transcribe", ignore=names).settings == recipe_of(whisper, "transcribe").settings


def test_settings_on_which_transformers_fails_are_refused(whisper, tmp_path):
    folder = shutil.copytree(whisper, tmp_path / "model")
    edit_json(folder / "generation_config.json", max_new_tokens=19)
    with pytest.raises(InputError, match=r"generate fails with the model's own files.*max_target_positions"):
        recipe_of(folder, "transcribe")


def test_every_field_of_the_extractors_and_tokenizers_is_accounted_for():
    whisper_fields = whisper_settings.EXTRACTOR_KNOWN | whisper_settings.EXTRACTOR_NEUTRAL.keys()
    assert processor_fields(transformers.WhisperFeatureExtractor) == whisper_fields
    assert processor_fields(transformers.Wav2Vec2FeatureExtractor) == ctc.EXTRACTOR_KNOWN
    assert decoding_fields(transformers.Wav2Vec2CTCTokenizer) == ctc.DECODING_KNOWN
    assert decoding_fields(transformers.WhisperTokenizer) - whisper_settings.DECODING_KNOWN == {
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    }


def test_a_language_model_and_a_setting_of_a_later_release_are_refused(tmp_path, monkeypatch):
    def emphasised(self, samples):
        return samples * self.preemphasis

    monkeypatch.setattr(transformers.Wav2Vec2FeatureExtractor, "emphasised", emphasised, raising=False)
    monkeypatch.setattr(
        audit, "_method_sources", audit._method_sources.__wrapped__
    )  # Its cache has the class as it was.
    folder = saved_models.wav2vec2(tmp_path)
    edit_json(folder / "preprocessor_config.json", processor_class="Wav2Vec2ProcessorWithLM", preemphasis=0.97)
    with refused("language_model", "preemphasis"):
        recipe_of(folder, "transcribe")
    assert recipe_of(folder, "transcribe", ignore=["language_model", "preemphasis"]).entries
