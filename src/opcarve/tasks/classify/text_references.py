"""What a classifier of texts is held against: transformers' pipeline, or sentence-transformers' CrossEncoder."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError, cause_of
from opcarve.runtime.tasks.batches import Text
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.sentence_reference import load_reference
from opcarve.tasks.shared.text_encoder import Lengths
from opcarve.tasks.shared.texts import TEXTS


class PipelineReference:
    name = "transformers' pipeline"

    def __init__(self, checkpoint: Checkpoint, lengths: Lengths) -> None:
        from transformers import pipeline

        with checkpoint.reference_folder() as folder, quiet_transformers():
            try:
                self._pipeline = pipeline("text-classification", folder, dtype=torch.float32, device="cpu")
                self.limit = lengths.for_reference(self._pipeline.tokenizer.model_max_length)
                self._pipeline.tokenizer.model_max_length = self.limit
                self.answer(TEXTS[0])
            except Exception as error:
                raise InputError(
                    f"transformers' pipeline cannot classify with {checkpoint.label}: {cause_of(error)}; "
                    "correct its files, or build without --task"
                ) from error

    @staticmethod
    def _item(text: Text) -> str | dict[str, str]:
        return text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]}

    def inputs(self, text: Text) -> Mapping[str, Any]:
        return dict(self._pipeline.preprocess(self._item(text), truncation=True))

    def answer(self, text: Text) -> list[dict[str, Any]]:
        return list(self._pipeline([self._item(text)], top_k=None, truncation=True)[0])


class CrossEncoderReference:
    name = "sentence-transformers' CrossEncoder"

    def __init__(self, checkpoint: Checkpoint, lengths: Lengths) -> None:
        self._model = load_reference(checkpoint, "CrossEncoder", lengths)
        self.limit: int = self._model.max_seq_length

    def inputs(self, text: Text) -> Mapping[str, Any]:
        return dict(self._model.preprocess([text]))

    def answer(self, text: Text) -> list[dict[str, Any]]:
        if isinstance(text, str):  # `predict` takes only pairs.
            scores = self._model.activation_fn(self._model.eval()(self.inputs(text))["scores"]).numpy()
        else:
            scores = self._model.predict([text], show_progress_bar=False)
        labels = self._model.config.id2label
        return [{"label": labels[place], "score": score} for place, score in enumerate(np.ravel(scores).tolist())]
