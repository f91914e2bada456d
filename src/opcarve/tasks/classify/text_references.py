"""The references of a classifier of texts: transformers' pipeline, or sentence-transformers' CrossEncoder."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError, cause_of
from opcarve.runtime.tasks.batches import Text
from opcarve.tasks.classify.scores import Answer
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.sentence_reference import load_reference
from opcarve.tasks.shared.text_lengths import Lengths
from opcarve.tasks.shared.texts import SENTENCE


class PipelineReference:
    """transformers' `text-classification` pipeline, which truncates at `limit` tokens."""

    name = "transformers' pipeline"

    def __init__(self, checkpoint: Checkpoint, lengths: Lengths) -> None:
        from transformers import pipeline

        with checkpoint.reference_folder() as folder, quiet_transformers():
            try:
                self._pipeline = pipeline("text-classification", folder, dtype=torch.float32, device="cpu")
                self.limit = lengths.reference_limit(self._pipeline.tokenizer.model_max_length)
                self._pipeline.tokenizer.model_max_length = self.limit
                self.answer(SENTENCE)
            except Exception as error:
                raise InputError(
                    f"transformers' pipeline cannot classify with {checkpoint.label}: {cause_of(error)}; "
                    "correct its files, or build without --task"
                ) from error

    @staticmethod
    def _pipeline_input(text: Text) -> str | dict[str, str]:
        return text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]}

    def model_inputs(self, text: Text) -> Mapping[str, Any]:
        """Return the tensors that the reference gives its model for one text."""
        return dict(self._pipeline.preprocess(self._pipeline_input(text), truncation=True))

    def answer(self, text: Text) -> Answer:
        """Return the score of every label for one text."""
        return list(self._pipeline([self._pipeline_input(text)], top_k=None, truncation=True)[0])


class CrossEncoderReference:
    """A `CrossEncoder`, which truncates at `limit` tokens."""

    name = "sentence-transformers' CrossEncoder"

    def __init__(self, checkpoint: Checkpoint, lengths: Lengths) -> None:
        self._model = load_reference(checkpoint, "CrossEncoder", lengths)
        self.limit: int = self._model.max_seq_length
        transformer = self._model[0]
        self.applies_template = "message" in transformer.modality_config
        self.gives_parts: bool = transformer.input_formatter.message_format == "structured"
        """Whether the template gets a message's content as a list of parts, and not as a string."""

    def model_inputs(self, text: Text) -> Mapping[str, Any]:
        """Return the tensors that the reference gives its model for one text."""
        return dict(self._model.preprocess([text]))

    def answer(self, text: Text) -> Answer:
        """Return the score of every label for one text."""
        if isinstance(text, str):  # `predict` takes only pairs.
            scores = self._model.activation_fn(self._model.eval()(self.model_inputs(text))["scores"]).numpy()
        else:
            scores = self._model.predict([text], show_progress_bar=False)
        labels = self._model.config.id2label
        return [{"label": labels[index], "score": score} for index, score in enumerate(np.ravel(scores).tolist())]
