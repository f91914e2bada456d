"""The reference of Whisper: its feature extractor, transformers' `generate`, and its tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError, cause_of
from opcarve.runtime.arrays import Array
from opcarve.tasks.transcribe.speech import has_tie


class _StalledError(Exception):
    """transformers decodes one window for ever if its last pair of timestamps is at zero."""


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """The reference's answer for one recording."""

    text: str
    prompt: list[int]
    first_tokens: list[int]
    """The tokens that followed the prompt in the first window, but for the last."""
    has_tie: bool
    """Whether rounding may have chosen one of the tokens."""


@dataclass(frozen=True, kw_only=True)
class Reference:
    """transformers' Whisper model, with its feature extractor and its tokenizer."""

    model: Any
    extractor: Any
    tokenizer: Any

    def features(self, samples: Array) -> Tensor:
        """Return the spectrogram of a whole recording, which has at least one window."""
        whole = {"truncation": False, "padding": "longest"} if len(samples) > self.extractor.n_samples else {}
        encoded = self.extractor(samples, sampling_rate=self.extractor.sampling_rate, return_tensors="pt", **whole)
        features: Tensor = encoded.input_features
        return features

    def first_window(self, samples: Array) -> Tensor:
        """Return the encoder's input for the first window of a recording."""
        return self.features(samples)[..., : self.extractor.nb_max_frames].contiguous()

    def _options(self, features: Tensor, language: str | None) -> dict[str, Any]:
        generation = self.model.generation_config
        options: dict[str, Any] = {"language": language, "return_dict_in_generate": False}
        if features.shape[-1] > self.extractor.nb_max_frames:
            options["return_timestamps"] = True
        if generation.max_length is None and generation.max_new_tokens is None:
            options["max_length"] = self.model.config.max_target_positions  # It would stop at 20 tokens.
        return options

    def transcribe(
        self, samples: Array, language: str | None = None, on_logits: Callable[[Tensor], None] = lambda _: None
    ) -> Transcript | None:
        """Return the transcript, or None if transformers would never end. `on_logits` gets each step's, filtered."""
        from transformers import LogitsProcessorList

        window_starts: list[int] = []
        first_window_steps: list[list[int]] = []
        ties: list[bool] = []

        def at_window(progress: Tensor) -> None:
            start = int(progress[0, 0])
            if start in window_starts:
                raise _StalledError
            window_starts.append(start)

        def at_step(tokens: Tensor, logits: Tensor) -> Tensor:
            if len(window_starts) == 1:
                first_window_steps.append(tokens[0].tolist())
            ties.append(has_tie(logits))
            on_logits(logits)
            return logits

        watchers = {"logits_processor": LogitsProcessorList([at_step]), "monitor_progress": at_window}
        try:
            with quiet_transformers(), torch.no_grad():
                features = self.features(samples)
                (tokens,) = self.model.generate(features, **self._options(features, language), **watchers)
                text = self.tokenizer.decode(tokens.long(), skip_special_tokens=True)
        except _StalledError:
            return None
        except Exception as error:
            raise InputError(
                f"transformers' generate fails with the model's own files: {cause_of(error)}; correct them"
            ) from error
        prompt = first_window_steps[0]
        first_tokens = first_window_steps[-1][len(prompt) :]
        return Transcript(text=text, prompt=prompt, first_tokens=first_tokens, has_tie=any(ties))
